"""Boxes in torchvision's detection form."""

from typing import Any

import torch
from torchvision import tv_tensors

Target = dict[str, Any]  # "boxes", XYXY in pixels, and "labels"


def tracked(corners: Any, size: tuple[int, int]) -> tv_tensors.BoundingBoxes:
    """Boxes that torchvision's v2 steps will move with an image of this width and height."""
    plain = torch.as_tensor(corners, dtype=torch.float32).as_subclass(torch.Tensor).reshape(-1, 4)
    return tv_tensors.BoundingBoxes(plain, format="XYXY", canvas_size=(size[1], size[0]))


def settled(target: Target, size: tuple[int, int] | None) -> Target:
    """Plain tensors, inside the image, without the empty boxes that detection models refuse."""
    boxes = target["boxes"].as_subclass(torch.Tensor)
    if size:
        boxes = torch.minimum(boxes.clamp(min=0), torch.tensor(2 * size))
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return target | {"boxes": boxes[kept], "labels": target["labels"][kept]}
