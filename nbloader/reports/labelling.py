"""A sample's label as a tile shows it: a title, and boxes with their class names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nbloader.formatting import counted
from nbloader.reports.fonts import can_draw
from nbloader.reports.tiles import Tile, with_boxes
from nbloader.sources.index import UNLABELLED

_MOST_NUMBERS = 3
_LEAST_SHARE = 0.05  # of a soft label: label smoothing gives every class a little


class LegibleNames(Sequence[str]):
    """Class names for drawing. One that no installed font has is its number, and `legend` says which."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self.legend: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._classes)

    def __getitem__(self, number: Any) -> Any:
        name = str(self._classes[number])
        if can_draw(name):
            return name
        self.legend[f"class {number}"] = name
        return f"class {number}"


def labelled_tile(
    pixels: np.ndarray, label: Any, classes: Sequence[str], side: int, key: str = "", zoom: float = 1
) -> Tile:
    """HWC uint8 pixels, titled by class, or by file name where there is none. Boxes are drawn at `side`."""
    if not (isinstance(label, Mapping) and "boxes" in label):
        return Tile(pixels, title(label, classes) or key.rpartition("/")[2])
    corners = _corners(label["boxes"]) * zoom
    names = [title(each, classes) for each in label.get("labels", [None] * len(corners))]
    return Tile(with_boxes(pixels, corners, names, side), counted(len(corners), "box", "boxes"))


def title(label: Any, classes: Sequence[str]) -> str:
    if isinstance(label, str):
        return label
    if isinstance(label, torch.Tensor | np.ndarray | np.generic):
        label = label.tolist() if label.ndim < 2 else None
    numbers = list(label) if isinstance(label, list | tuple) else [label]
    if not numbers or not all(isinstance(number, int | float) for number in numbers):
        return ""
    if len(numbers) == 1 and isinstance(number := numbers[0], int):
        return "" if number == UNLABELLED else str(classes[number] if 0 <= number < len(classes) else number)
    if len(numbers) == len(classes) > 1 and all(0 <= number <= 1 for number in numbers):
        largest = sorted(range(len(numbers)), key=lambda at: -numbers[at])[:_MOST_NUMBERS]
        return " + ".join(str(classes[at]) for at in largest if numbers[at] >= _LEAST_SHARE)
    first = [f"{number:.4g}" for number in numbers[:_MOST_NUMBERS]]
    return ", ".join(first + ["…"] * (len(numbers) > _MOST_NUMBERS))


def _corners(boxes: Any) -> np.ndarray:
    """XYXY, also from torchvision's boxes in another format."""
    if hasattr(boxes, "format"):
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        boxes = convert_bounding_box_format(boxes, new_format="XYXY")
    return np.nan_to_num(
        np.array(boxes.tolist() if hasattr(boxes, "tolist") else boxes, float).reshape(-1, 4)
    )
