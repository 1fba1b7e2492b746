"""Calls Albumentations' transforms, which take keywords and have generators of their own."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert

from nbloader.decode.forms import as_array, size_of
from nbloader.transforms.steps import library_of, like, name_of
from nbloader.transforms.targets import Followers, Target

#: Each of its box formats as torchvision's, and whether it counts in shares of the image's size.
_FORMATS = {
    "pascal_voc": ("xyxy", False),
    "coco": ("xywh", False),
    "albumentations": ("xyxy", True),
    "yolo": ("cxcywh", True),
}


def call(step: Any, image: Any, followers: Followers | None, finished: Callable[[str], None] | None) -> Any:
    """Returns the step's image. `finished` hears the name of each step inside a Compose, as it ends."""
    target, mask = (followers.target, followers.mask) if followers else (None, None)
    if target is not None:
        step = _following_boxes(step)
    if hasattr(step, "set_random_seed"):
        step.set_random_seed(int(torch.randint(2**31, ())))
    if finished and library_of(step) and type(step).__name__ == "Compose":
        step = _reporting(step, finished)
    data = {"image": as_array(image)}
    if mask is not None:
        data["mask"] = _channels_last(mask)
    if target is not None:
        data |= _box_arguments(step, target, image)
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
    is_last = (
        has_channels and mask.ndim == 3 and tuple(mask.shape[1::-1]) == size
    )  # ToTensorV2 may have moved it.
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


class _ReportingSteps(list[Any]):
    """A Compose's steps. When its loop asks for the next one, the last one has finished."""

    finished: Callable[[str], None]

    def __iter__(self) -> Iterator[Any]:
        for step in super().__iter__():
            yield step
            self.finished(name_of(step))


def _reporting(compose: Any, finished: Callable[[str], None]) -> Any:
    """Returns a twin that runs the same code on the same steps. `copy.copy` would seed it anew."""
    twin, steps = object.__new__(type(compose)), _ReportingSteps(compose.transforms)
    steps.finished = finished
    vars(twin).update(vars(compose), transforms=steps)
    return twin
