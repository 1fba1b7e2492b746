"""A transform as a list of steps that can be changed. Nothing here alters the user's own objects."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbloader.notebook.widgets.studio.catalogue import CHANCE, KINDS, Kind, Knob
from nbloader.transforms.steps import flatten, name_of

_TO_FLOATS = ("ToTensor", "ToDtype", "ConvertImageDtype", "Normalize")
_FROM_ARRAYS = ("ToImage", "ToPILImage")


def torchvision_name(transform: Any) -> str | None:
    """The class's name, where it is torchvision's own and no subclass."""
    name = type(transform).__name__
    return name if type(transform) in (getattr(v1, name, None), getattr(v2, name, None)) else None


def arguments_of(transform: Any) -> dict[str, Any]:
    """What builds one of torchvision's steps again. Raises AttributeError where it does not keep them all."""
    parameters = inspect.signature(type(transform)).parameters.values()
    return {
        each.name: getattr(transform, each.name) for each in parameters if each.kind < each.VAR_POSITIONAL
    }


@dataclass(frozen=True)
class Step:
    stream: int  # its draws come from this, wherever it stands and whatever is switched off
    core: Any  # the transform itself
    chance: float = 1  # of the RandomApply around it
    is_on: bool = True

    @classmethod
    def of(cls, stream: int, transform: Any) -> "Step":
        if torchvision_name(transform) == "RandomApply" and len(transform.transforms) == 1:
            inner = cls(stream, transform.transforms[0], transform.p)
            if inner.kind and inner.kind.is_optional:
                return inner
        return cls(stream, transform)

    @property
    def kind(self) -> Kind | None:
        """None for a fixed step."""
        return KINDS.get(torchvision_name(self.core) or "")

    @property
    def label(self) -> str:
        return self.kind.label if self.kind else name_of(self.core)

    @property
    def makes_floats(self) -> bool:
        return torchvision_name(self.core) in _TO_FLOATS

    @property
    def transform(self) -> Any:
        if self.chance == 1:
            return self.core
        library = v2 if isinstance(self.core, v2.Transform) else v1
        return library.RandomApply([self.core], p=self.chance)

    def positions(self) -> dict[Knob, Any]:
        """Its sliders, and where each stands."""
        if self.kind is None:
            return {}
        found = {knob: knob.read(getattr(self.core, knob.argument)) for knob in self.kind.knobs}
        found |= {CHANCE: self.chance} if self.kind.is_optional else {}
        return {knob: position for knob, position in found.items() if position is not None}

    def turned(self, knob: Knob, position: Any) -> "Step":
        """With one argument changed. Those that have no slider, such as `fill`, stay as the user set them."""
        if knob is CHANCE and self.kind and self.kind.is_optional:
            return replace(self, chance=position)
        arguments = arguments_of(self.core)
        arguments[knob.argument] = knob.write(position, arguments[knob.argument])
        if type(self.core) is v1.ColorJitter:  # it keeps None for what it leaves alone, but takes only 0
            arguments = {name: value or 0 for name, value in arguments.items()}
        return replace(self, core=type(self.core)(**arguments))


def steps_of(transform: Any) -> list[Step]:
    return [Step.of(place, each) for place, each in enumerate(flatten(transform))]


def with_added(steps: list[Step], name: str, size: int, stream: int, on_arrays: bool) -> list[Step]:
    """The steps with a new one where plain torchvision can run it: erasing on floats, the others before."""
    kind, build = KINDS[name], getattr(v2, name)
    sized = {"size": (size, size)} if "size" in inspect.signature(build).parameters else {}
    new, names = [build(**sized, **kind.first)], [torchvision_name(step.core) for step in steps]
    if name == "RandomErasing":
        if all(names) and not any(step.makes_floats for step in steps):
            new = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), *new]
        at = len(steps)
    else:
        ends = (at for at, step in enumerate(steps) if step.makes_floats or names[at] is None)
        floats = (at for at, step in enumerate(steps) if step.makes_floats)
        at = next(floats, next(ends, len(steps)))  # the user's own code may be what makes the tensor
        if on_arrays and not set(names[:at]) & set(_FROM_ARRAYS):  # v2's steps pass over arrays in silence
            new = [v2.ToPILImage(), *new]
        elif not on_arrays and names[at - 1 : at] == ["ToImage"]:
            at -= 1
    return [*steps[:at], *(Step(stream + more, each) for more, each in enumerate(new)), *steps[at:]]


def can_swap(steps: list[Step], upper: int) -> bool:
    """Whether this step and the next can trade places. None crosses a change in the image's form."""
    pair = steps[upper : upper + 2] if upper >= 0 else []
    return len(pair) == 2 and not any(
        step.makes_floats or torchvision_name(step.core) in _FROM_ARRAYS for step in pair
    )


def composed(steps: list[Step], like: Any) -> Any:
    """The steps that are on, in a list where the user's were in one, and else in a Compose."""
    transforms = [step.transform for step in steps if step.is_on] or [v2.Identity()]
    return transforms if isinstance(like, list | tuple) else v2.Compose(transforms)
