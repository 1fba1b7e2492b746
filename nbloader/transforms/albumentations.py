"""Calling Albumentations' transforms, which take keywords and have generators of their own."""

from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert

from nbloader.decode.forms import as_array, size_of
from nbloader.transforms.steps import like
from nbloader.transforms.targets import Target, tracked

#: Each of its box formats as torchvision's, and whether it counts in shares of the image's size.
_FORMATS = {
    "pascal_voc": ("xyxy", False),
    "coco": ("xywh", False),
    "albumentations": ("xyxy", True),
    "yolo": ("cxcywh", True),
}


def call(step: Any, image: Any, target: Target | None) -> tuple[Any, Target | None]:
    if target is not None:
        step = _following_boxes(step)
    if hasattr(step, "set_random_seed"):
        step.set_random_seed(int(torch.randint(2**31, ())))
    if target is None:
        return like(image, step(image=as_array(image))["image"]), None

    settings = step.processors["bboxes"].params
    form, relative = _FORMATS[settings.format]
    corners = target["boxes"].as_subclass(torch.Tensor).double() / _unit(image, relative)
    kept = (corners[:, 2:] > corners[:, :2]).all(1)
    labels = target["labels"][kept]
    rows = torch.column_stack([box_convert(corners[kept], "xyxy", form), labels.double()]).numpy()
    named = {field: labels.tolist() for field in settings.label_fields or ()}
    result = step(image=as_array(image), bboxes=rows, **named)

    image = like(image, result["image"])
    moved = torch.from_numpy(np.array(result["bboxes"], float).reshape(len(result["bboxes"]), rows.shape[1]))
    corners = box_convert(moved[:, :4], form, "xyxy") * _unit(image, relative)
    return image, target | {"boxes": tracked(corners, size_of(image) or (0, 0)), "labels": moved[:, 4].long()}


def _unit(image: Any, relative: bool) -> torch.Tensor:
    return torch.tensor(2 * ((relative and size_of(image)) or (1, 1)))


def _following_boxes(step: Any) -> Any:
    import albumentations

    if isinstance(step, albumentations.Compose) and "bboxes" in step.processors:
        return step
    steps, chance = (step.transforms, step.p) if type(step) is albumentations.Compose else ([step], 1.0)
    moves_pixels = any(not isinstance(each, albumentations.ImageOnlyTransform) for each in steps)
    if not moves_pixels:  # Albumentations warns where no step takes the boxes
        steps = [*steps, albumentations.NoOp()]
    return albumentations.Compose(steps, albumentations.BboxParams("pascal_voc", clip=True), p=chance)
