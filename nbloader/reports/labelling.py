"""Shows a sample's label on its tile: as a title, as boxes or as a mask's overlay."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nbloader.formatting import counted
from nbloader.reports import tiles
from nbloader.reports.fonts import can_draw
from nbloader.reports.tiles import Tile
from nbloader.sources.files import IMAGE_SUFFIXES
from nbloader.sources.index import UNLABELLED, Index

_MOST_NUMBERS = 3
_LEAST_SHARE = 0.05  # of a soft label: label smoothing gives every class a little
_IGNORED = 255


class LegibleNames(Sequence[str]):
    """Holds the class names and colours of one sheet.

    A name that no installed font has is drawn as its number, and `legend` says which.
    """

    def __init__(self, classes: Sequence[str], mask_classes: Sequence[str] | None = None) -> None:
        self._classes = classes
        self.mask_classes = classes if mask_classes is None else mask_classes
        self.legend: dict[str, str] = {}
        self._places: dict[Hashable, int] = {}  # in the palette
        self._lock = threading.Lock()

    @classmethod
    def of(cls, dataset: Any) -> "LegibleNames":
        """Returns the names of an ImageDataset, whose masks may have other classes than its labels."""
        return cls(dataset.classes, mask_classes(dataset.index))

    def __len__(self) -> int:
        return len(self._classes)

    def __getitem__(self, number: Any) -> Any:
        name = str(self._classes[number])
        if can_draw(name):
            return name
        self.legend[f"class {number}"] = name
        return f"class {number}"

    def colour(self, label: Hashable) -> str:
        """Returns a class's colour. That follows from its number, unless another class has taken it."""
        with self._lock:
            if label not in self._places:
                count, taken = len(tiles.COLOURS), set(self._places.values())
                first = label - 1 if isinstance(label, int) else 0
                places = [(first + step) % count for step in range(count)]
                self._places[label] = next((place for place in places if place not in taken), places[0])
            return tiles.COLOURS[self._places[label]]


def mask_classes(index: Index) -> Sequence[str]:
    """Returns the names of the masks' indices. In a written data set with no labels, they are its classes."""
    if index.masks is not None:
        return index.masks.classes
    has_labels = not isinstance(index.labels, np.ndarray) or bool((index.labels != UNLABELLED).any())
    return () if has_labels else index.classes


def labelled_tile(
    pixels: np.ndarray,
    label: Any,
    classes: Sequence[str],
    side: int,
    key: str = "",
    zoom: float = 1,
    mask: Any = None,
) -> Tile:
    """Makes a tile of HWC uint8 pixels, titled by class, or by file name where there is none.

    Boxes and masks are drawn at `side`. `zoom` is the pixels' size over the size that the boxes refer to.
    """
    names = classes if isinstance(classes, LegibleNames) else LegibleNames(classes)
    name = key.rpartition("/")[2] if key.lower().endswith(IMAGE_SUFFIXES) else key
    tile = Tile(pixels, title(label, names) or name, tooltip=key)
    if not has_boxes(label) and mask is None:
        return tile
    drawn = np.asarray(tiles.fitted(pixels, side))
    tile = tile._replace(image=drawn)
    if mask is not None:
        tile = _with_mask(tile, mask, names)
    if has_boxes(label):
        scale = np.tile(np.divide(drawn.shape[1::-1], pixels.shape[1::-1]), 2)
        tile = _with_target(tile, label, _corners(label["boxes"]) * zoom * scale, names)
    return tile


def has_boxes(label: Any) -> bool:
    return isinstance(label, Mapping) and "boxes" in label


def class_indices(mask: Any) -> np.ndarray:
    """Returns HW integers for any mask. One with a plane for each class counts its planes from 1."""
    values = _array(mask)
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, posinf=0, neginf=0).round()
    planes = values.reshape(-1, *values.shape[-2:])
    if len(planes) != 1:
        return np.concatenate([np.zeros((1, *planes.shape[1:]), bool), planes > 0]).argmax(0)
    return planes[0] if planes.dtype.kind in "iu" else planes[0].astype(np.int32)


def is_ignored(value: int, classes: Sequence[str]) -> bool:
    """Tells whether a mask's value is one that losses pass over."""
    return value < 0 or (value == _IGNORED and len(classes) <= _IGNORED)


def mask_class_name(value: int, classes: Sequence[str]) -> str:
    if is_ignored(value, classes):
        return f"ignored ({value})"
    return str(classes[value]) if value < len(classes) else f"class {value}"


def _with_mask(tile: Tile, mask: Any, names: LegibleNames) -> Tile:
    indices = class_indices(tiles.resampled(_array(mask), tile.image.shape[:2]))
    colours = {
        value: tiles.IGNORED_COLOUR if is_ignored(value, names.mask_classes) else names.colour(value)
        for value in np.unique(indices).tolist()
        if value
    }
    legend = {f"{mask_class_name(0, names.mask_classes)} (clear)": ""} if not indices.all() else {}
    legend |= {mask_class_name(value, names.mask_classes): colour for value, colour in colours.items()}
    return tile._replace(image=tiles.with_regions(tile.image, indices, colours), legend=legend)


def _with_target(tile: Tile, target: Mapping[str, Any], corners: np.ndarray, names: LegibleNames) -> Tile:
    labels = target.get("labels", [None] * len(corners))
    labels = [label.item() if hasattr(label, "item") else label for label in labels]
    tags, colours = [title(label, names) for label in labels], [names.colour(label) for label in labels]
    pixels, side = tile.image, max(tile.image.shape[:2])
    masks = target.get("masks")
    has_masks = getattr(masks, "ndim", 0) >= 3 and len(masks) == len(corners) > 0  # type: ignore[arg-type]
    if has_masks:
        planes = (
            tiles.resampled(_array(masks), pixels.shape[:2]).reshape(len(corners), *pixels.shape[:2]) > 0.5
        )
        instances = np.zeros(pixels.shape[:2], np.int32)
        for at in np.argsort(-planes.sum(axis=(1, 2))):  # Small objects are drawn over large ones.
            instances[planes[at]] = at + 1
        pixels = tiles.with_regions(pixels, instances, dict(enumerate(colours, 1)))
    is_crowded = tiles.is_crowded(pixels, corners, tags)
    legend = {tag: colour for tag, colour in zip(tags, colours, strict=True) if tag}
    return tile._replace(
        image=tiles.with_boxes(pixels, corners, [""] * len(tags) if is_crowded else tags, side, colours),
        title=counted(len(corners), "box", "boxes"),
        legend={**tile.legend, **legend} if is_crowded or has_masks else tile.legend,
    )


def _array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.float() if values.is_floating_point() else values).numpy()


def title(label: Any, classes: Sequence[str]) -> str:
    """Returns a label in words: a class, the tags or mixed classes of a vector, or its numbers."""
    if isinstance(label, str):
        return label
    if isinstance(label, torch.Tensor | np.ndarray | np.generic):
        label = label.tolist() if label.ndim < 2 else None
    numbers = list(label) if isinstance(label, list | tuple) else [label]
    if not numbers or not all(isinstance(number, int | float) for number in numbers):
        return ""
    if len(numbers) == 1 and isinstance(number := numbers[0], int):
        return "" if number == UNLABELLED else str(classes[number] if 0 <= number < len(classes) else number)
    if len(numbers) == len(classes) and set(numbers) == {UNLABELLED}:
        return ""
    if len(numbers) == len(classes) > 1 and all(0 <= number <= 1 for number in numbers):
        if set(numbers) <= {0, 1}:
            return " + ".join(str(classes[at]) for at, number in enumerate(numbers) if number) or "no tags"
        largest = sorted(range(len(numbers)), key=lambda at: -numbers[at])[:_MOST_NUMBERS]
        return " + ".join(str(classes[at]) for at in largest if numbers[at] >= _LEAST_SHARE)
    first = [f"{number:.4g}" for number in numbers[:_MOST_NUMBERS]]
    return ", ".join(first + ["…"] * (len(numbers) > _MOST_NUMBERS))


def _corners(boxes: Any) -> np.ndarray:
    """Returns XYXY, also for torchvision's boxes in another format."""
    if hasattr(boxes, "format"):
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        boxes = convert_bounding_box_format(boxes, new_format="XYXY")
    return np.nan_to_num(
        np.array(boxes.tolist() if hasattr(boxes, "tolist") else boxes, float).reshape(-1, 4)
    )
