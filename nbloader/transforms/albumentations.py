"""Calls Albumentations' transforms, which take keywords and have generators of their own."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert

from nbloader.decode.forms import as_array, size_of
from nbloader.transforms.fused import FusedImage
from nbloader.transforms.generators import seeded_generators
from nbloader.transforms.steps import library_of, like, name_of
from nbloader.transforms.targets import Followers, Target

#: Each of its box formats as torchvision's, and whether it counts in shares of the image's size.
_FORMATS = {
    "pascal_voc": ("xyxy", False),
    "coco": ("xywh", False),
    "albumentations": ("xyxy", True),
    "yolo": ("cxcywh", True),
}
_COMPOSITIONS = ("Compose", "Sequential", "OneOf", "SomeOf", "RandomOrder", "OneOrOther")


def call(step: Any, image: Any, followers: Followers | None, finished: Callable[[str], None] | None) -> Any:
    """Returns the step's image. `finished` hears the name of each step inside a Compose, as it ends."""
    target, mask = (followers.target, followers.mask) if followers else (None, None)
    if target is not None:
        step = _following_boxes(step)
    data = {"image": image.export_array() if isinstance(image, FusedImage) else as_array(image)}
    if mask is not None:
        data["mask"] = _channels_last(mask)
    if target is not None:
        data |= _box_arguments(step, target, data["image"])
    with seeded_generators(step):
        if finished and _holds_steps(step):
            timer = _InnerTimer(step, finished)
            result = timer.start(step)(**data)
            timer.stop()
        else:
            result = step(**data)

    image = like(image, result["image"])
    if followers and mask is not None:
        followers.mask = _channels_first(result["mask"], size_of(image), mask.ndim > 2)
    if followers and target is not None:
        _take_boxes(step, result, followers, image)
    return image


def _channels_last(mask: torch.Tensor) -> np.ndarray:
    """Returns a copy of a mask as HW or HWC, in a dtype that OpenCV takes."""
    if mask.dtype not in (torch.uint8, torch.float64):
        mask = mask.float() if mask.is_floating_point() else mask.int()
    return np.array(
        mask.numpy() if mask.ndim == 2 else mask.flatten(0, -3).numpy().transpose(1, 2, 0), order="C"
    )


def _channels_first(mask: Any, size: Any, has_channels: bool) -> Any:
    # ToTensorV2 may have moved the channels already.
    is_last = has_channels and mask.ndim == 3 and tuple(mask.shape[1::-1]) == size
    return np.moveaxis(np.asarray(mask), 2, 0) if is_last else mask


def _box_arguments(step: Any, target: Target, image: Any) -> dict[str, Any]:
    """Each box carries its row, by which the other entries of the boxes that are left are found."""
    settings = step.processors["bboxes"].params
    form, relative = _FORMATS[settings.format]
    corners = target["boxes"].double() / _unit(image, relative)
    rows = torch.nonzero((corners[:, 2:] > corners[:, :2]).all(1))[:, 0]
    data = {"bboxes": torch.column_stack([box_convert(corners[rows], "xyxy", form), rows.double()]).numpy()}
    if len(target.get("masks", ())):
        data["masks"] = target["masks"].numpy().copy()
    return data | {field: target["labels"][rows].tolist() for field in settings.label_fields or ()}


def _take_boxes(step: Any, result: dict[str, Any], followers: Followers, image: Any) -> None:
    form, relative = _FORMATS[step.processors["bboxes"].params.format]
    moved = torch.from_numpy(np.array(result["bboxes"], float).reshape(len(result["bboxes"]), 5))
    rows = moved[:, 4].long()
    changes = {"boxes": (box_convert(moved[:, :4], form, "xyxy") * _unit(image, relative)).float()}
    if "masks" in result:
        changes["masks"] = torch.from_numpy(np.stack([np.asarray(mask) for mask in result["masks"]]))[rows]
    elif "masks" in followers.target:
        changes["masks"] = torch.zeros((0, *(size_of(image) or (0, 0))[::-1]), dtype=torch.uint8)
    followers.update_target(changes, rows)


def _unit(image: Any, relative: bool) -> torch.Tensor:
    return torch.tensor(2 * ((relative and size_of(image)) or (1, 1)))


def _following_boxes(step: Any) -> Any:
    import albumentations

    if isinstance(step, albumentations.Compose) and "bboxes" in step.processors:
        return step
    steps, chance = (step.transforms, step.p) if type(step) is albumentations.Compose else ([step], 1.0)
    moves_pixels = any(not isinstance(each, albumentations.ImageOnlyTransform) for each in steps)
    if not moves_pixels:  # Albumentations warns where no step takes the boxes.
        steps = [*steps, albumentations.NoOp()]
    return albumentations.Compose(steps, albumentations.BboxParams("pascal_voc", clip=True), p=chance)


def inner_names(step: Any) -> dict[int, str]:
    """Names the steps that a Compose holds at any depth, by their ids and in order. No two share a name."""
    names, uses = {}, Counter[str]()
    for each in _innermost(step) if _holds_steps(step) else ():
        uses[name := name_of(each)] += 1
        names[id(each)] = name if uses[name] == 1 else f"{name} #{uses[name]}"
    return names


def _holds_steps(step: Any) -> bool:
    return type(step).__name__ in _COMPOSITIONS and library_of(step) == "albumentations"


def _innermost(step: Any) -> list[Any]:
    return [each for inner in step.transforms for each in _innermost(inner)] if _holds_steps(step) else [step]


class _InnerTimer:
    """Tells `finished` when each step inside a Compose has ended."""

    def __init__(self, compose: Any, finished: Callable[[str], None]) -> None:
        self._names, self._finished, self._running = inner_names(compose), finished, ""

    def start(self, step: Any) -> Any:
        """Returns what to call for a step. For a composition that is a twin, whose own steps are timed."""
        self.stop()
        if not _holds_steps(step):
            self._running = self._names[id(step)]
            return step
        twin, steps = object.__new__(type(step)), _TimedSteps(step.transforms)  # copy.copy would seed it anew
        steps.timer = self
        vars(twin).update(vars(step), transforms=steps)
        return twin

    def stop(self) -> None:
        if self._running:
            self._finished(self._running)
        self._running = ""


class _TimedSteps(list[Any]):
    """A composition's steps. It takes each one just before it calls it, so the last one has ended by then."""

    timer: _InnerTimer

    def __getitem__(self, at: Any) -> Any:
        return self.timer.start(super().__getitem__(at))

    def __iter__(self) -> Iterator[Any]:
        yield from map(self.timer.start, super().__iter__())
        self.timer.stop()
