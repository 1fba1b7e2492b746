"""Holds a transform as a list of steps, and finds where a new step works. It alters none of the user's."""

import inspect
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbloader.errors import OptionError
from nbloader.formatting import counted
from nbloader.notebook.widgets.studio.catalogue import (
    CHANCE,
    STEP_TYPES,
    SliderSpec,
    StepType,
    arguments_of,
    torchvision_name,
)
from nbloader.notebook.widgets.studio.code import source_of
from nbloader.transforms.steps import flatten, name_of

_CONVERSIONS = ("ToTensor", "PILToTensor", "ToImage", "ToPILImage", "ToDtype", "ConvertImageDtype")
_SIZING = ("Resize", "CenterCrop", "RandomResizedCrop", "RandomCrop")
MOST_CHANNELS = 32  # A tensor with more is taken to have its channels last.


class ImageForm(NamedTuple):
    """Says what an image is at one place in a transform."""

    container: str  # "pil", "tensor" (CHW), "array" (HWC) or "other"
    is_bytes: bool = False
    has_levels: bool = False  # it is bytes, or floats from 0 to 1
    channels: int = 3

    @classmethod
    def of(cls, image: Any) -> "ImageForm":
        if isinstance(image, Image.Image):
            is_bytes = image.mode not in ("F", "I") and ";" not in image.mode
            return cls("pil", is_bytes, is_bytes, len(image.getbands()))
        if isinstance(image, np.ndarray) and image.ndim in (2, 3):
            container, channels = "array", np.atleast_3d(image).shape[2]
        elif isinstance(image, torch.Tensor) and image.ndim == 3 and len(image) <= MOST_CHANNELS:
            container, channels = "tensor", len(image)
        else:
            return cls("other")
        is_bytes = str(image.dtype).endswith("uint8")
        is_float = "float" in str(image.dtype)
        has_levels = is_bytes or (is_float and bool(image.min() >= -0.05 and image.max() <= 1.05))
        return cls(container, is_bytes, has_levels, channels)


@dataclass(frozen=True)
class Step:
    """Holds one step of the studio's list."""

    stream: int  # Its draws come from this, wherever it stands and whatever is switched off.
    core: Any  # the transform itself
    type: StepType | None = None  # None for a fixed step
    chance: float = 1  # of the RandomApply around it
    is_on: bool = True
    gives: ImageForm | None = None  # known beforehand for a conversion that the studio added

    @classmethod
    def of(cls, stream: int, transform: Any) -> "Step":
        if torchvision_name(transform) == "RandomApply" and len(transform.transforms) == 1:
            inner = cls.of(stream, transform.transforms[0])
            if inner.type and inner.type.is_optional and inner.chance == 1:
                return replace(inner, chance=transform.p)
        known = STEP_TYPES.get(torchvision_name(transform) or "")
        # A step whose arguments cannot be written down stays fixed, so that the code can name the user's own.
        return cls(stream, transform, known if known and source_of(transform) else None)

    @property
    def label(self) -> str:
        return self.type.label if self.type else name_of(self.core)

    @property
    def transform(self) -> Any:
        if self.chance == 1:
            return self.core
        library = v2 if isinstance(self.core, v2.Transform) else v1
        return library.RandomApply([self.core], p=self.chance)

    def positions(self) -> dict[SliderSpec, Any]:
        """Returns its sliders, and where each stands."""
        if self.type is None:
            return {}
        found = {slider: slider.read(getattr(self.core, slider.argument)) for slider in self.type.sliders}
        found |= {CHANCE: self.chance} if self.type.is_optional else {}
        return {slider: position for slider, position in found.items() if position is not None}

    def moved(self, slider: SliderSpec, position: Any) -> "Step":
        """Returns the step with one argument changed. Those with no slider, such as `fill`, are kept."""
        if slider is CHANCE and self.type and self.type.is_optional:
            return replace(self, chance=position)
        arguments = arguments_of(self.core)
        arguments[slider.argument] = slider.write(position, arguments[slider.argument])
        if type(self.core) is v1.ColorJitter:  # It keeps None for what it leaves alone, but takes only 0.
            arguments = {name: value or 0 for name, value in arguments.items()}
        return replace(self, core=type(self.core)(**arguments))


def steps_of(transform: Any) -> list[Step]:
    return [Step.of(place, each) for place, each in enumerate(flatten(transform))]


def transforms_of(steps: list[Step]) -> list[Any]:
    """Returns the steps that are switched on, as torchvision takes them."""
    return [step.transform for step in steps if step.is_on] or [v2.Identity()]


@dataclass(frozen=True)
class StepRules:
    """Says where steps can go, from the forms that real images took on their way through the transform."""

    given: ImageForm
    after: dict[int, ImageForm]  # by the id of each fixed step; no other step changes the form
    targets: str = ""  # "boxes" or "masks", where those follow the image
    ends_in_floats: bool = False  # A PIL image that is left at the end is made a tensor anyway.

    def forms(self, steps: list[Step]) -> list[ImageForm]:
        """Returns what each step is given, and then what the last one gives."""
        forms = [self.given]
        for step in steps:
            forms.append(step.gives or self.after.get(id(step.core), forms[-1]))
        return forms

    def can_swap(self, steps: list[Step], upper: int) -> bool:
        """Returns whether this step and the next can trade places. None crosses a change of form."""
        if not 0 <= upper < len(steps) - 1:
            return False
        names = {torchvision_name(step.core) for step in steps[upper : upper + 2]}
        return len(set(self.forms(steps)[upper : upper + 3])) == 1 and not names & {
            *_CONVERSIONS,
            "Normalize",
        }

    def objection(self, steps: list[Step], name: str) -> str | None:
        """Returns why a step cannot work on these samples, as the end of a sentence, or None if it can."""
        wanted, at = STEP_TYPES[name], self._place(steps, name)
        if self.targets and not wanted.follows_targets:
            return f"would leave the {self.targets} behind"
        if at is None:
            return "cannot work on what this transform is given: neither an image nor an array of bytes"
        form = self.forms(steps)[at]
        if wanted.channels and form.channels not in wanted.channels:
            return f"cannot work on {counted(form.channels, 'channel')}"
        if wanted.needs_levels and not form.has_levels:
            return "would clip values outside 0 to 1" + " (see value_range)" * self.ends_in_floats
        return None

    def with_added(self, steps: list[Step], name: str, size: int, stream: int) -> list[Step]:
        """Returns the steps with a new one, and with the conversions that plain torchvision needs for it."""
        at, build = self._place(steps, name), getattr(v2, name)
        if (objection := self.objection(steps, name)) or at is None:
            raise OptionError(f"{STEP_TYPES[name].label} {objection}.")
        form, arguments = self.forms(steps)[at], dict(STEP_TYPES[name].first)
        if "size" in inspect.signature(build).parameters:
            arguments["size"] = size, size
        if name == "RandomSolarize" and not form.is_bytes:
            arguments["threshold"] = 0.5
        pil, tensor = form._replace(container="pil"), form._replace(container="tensor")
        new: list[tuple[Any, ImageForm | None]] = [(build(**arguments), None)]
        if form.container == "array":  # The steps of v2 pass over an array in silence.
            takes_pil = at < len(steps) and torchvision_name(steps[at].core) in ("ToTensor", "ToImage")
            new = [(v2.ToPILImage(), pil), *new, *[(np.array, form)] * (not takes_pil)]
        elif name == "RandomErasing" and form.container == "pil" and self.ends_in_floats:
            floats = (v2.ToDtype(torch.float32, scale=True), tensor._replace(is_bytes=False))
            new = [
                (v2.ToImage(), tensor),
                *([floats, *new] if at == len(steps) else [*new, (v2.ToPILImage(), pil)]),
            ]
        added = [replace(Step.of(stream + more, each), gives=gives) for more, (each, gives) in enumerate(new)]
        return [*steps[:at], *added, *steps[at:]]

    def remarks(self, steps: list[Step], first_steps: list[Step]) -> list[str]:
        """Returns warnings about steps that do nothing, or that can fail on images that are not in view."""
        found, is_sized, is_changed = [], False, False
        for place, (step, form) in enumerate(zip(steps, self.forms(steps), strict=False)):
            is_changed = is_changed or first_steps[place : place + 1] != [step]
            if not step.is_on:
                continue
            name = torchvision_name(step.core)
            if step.type and form.container == "array" and isinstance(step.core, v2.Transform):
                found.append(
                    f"{step.label} is given a NumPy array, and does nothing to it. Remove it and add it anew."
                )
            if name == "RandomCrop" and is_changed and not (is_sized or step.core.pad_if_needed):
                found.append(
                    "This random crop fails on any image that is smaller than its size. "
                    "Put a resize before it, or remove it and add it anew, which pads such images."
                )
            is_sized = is_sized or name in _SIZING
        return found

    def _place(self, steps: list[Step], name: str) -> int | None:
        """Returns where a new step goes: erasing on the last tensor, others on the last plain image."""
        forms, names = self.forms(steps), [torchvision_name(step.core) for step in steps]
        images = [at for at, form in enumerate(forms) if form.container in ("pil", "tensor")]
        if name == "RandomErasing" and images:
            return images[-1]
        stop = names.index("Normalize") if "Normalize" in names else len(steps)
        images = [at for at in images if at <= stop]
        arrays = [at for at in range(stop + 1) if forms[at].container == "array" and forms[at].is_bytes]
        choices = (
            [at for at in images if forms[at].is_bytes]
            or arrays
            or [at for at in images if forms[at].has_levels]
            or images
        )
        if not choices:
            return None
        at = choices[-1]
        while at - 1 in choices and names[at - 1] in _CONVERSIONS:
            at -= 1
        return at
