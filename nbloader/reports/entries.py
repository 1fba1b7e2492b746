"""Finds the images, with their labels and keys, in anyone's sample or batch."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from nbloader.reports.scaling import hwc, is_stack

_LABEL_NAMES = ("label", "labels", "target", "targets", "class", "y")
_KEPT_SIDE = 768
_Array = torch.Tensor | np.ndarray


class Entry(NamedTuple):
    image: Any  # a PIL image, or a CHW, HWC or HW tensor or array
    label: Any = None
    key: str = ""
    is_original: bool = False
    zoom: float = 1  # the image's size over the size that its boxes refer to

    def lightened(self) -> "Entry":
        """With only some pixels of a large image: sixteen photos as floats would take gigabytes."""
        step = max(self.image.size if isinstance(self.image, Image.Image) else self.image.shape) // _KEPT_SIDE
        if step < 2:
            return self
        return self._replace(image=hwc(self.image)[::step, ::step].copy(), zoom=self.zoom / step)


def entries_in(value: Any, most: int) -> list[Entry]:
    """The images of the first `most` samples. A 2-D array is one only where nothing is more like an image."""
    found = _samples(value, most, least_dimensions=3) or _samples(value, most, least_dimensions=2)
    return [entry for views in found for entry in views]


def _samples(value: Any, most: int, least_dimensions: int) -> list[list[Entry]]:
    """For each sample, its images: one, or several views."""
    if isinstance(value, Image.Image):
        return [[Entry(value)]]
    if isinstance(value, _Array):
        if value.ndim < least_dimensions or (
            isinstance(value, np.ndarray) and value.dtype.kind not in "biuf"
        ):
            return []
        return [[Entry(image) for image in _unstacked(each)] for each in _rows(value)[:most]]

    parts = _parts(value)
    if isinstance(value, list | tuple) and value and _is_list_of_samples(value, least_dimensions):
        return [views for item in value[:most] for views in _samples(item, most, least_dimensions)][:most]
    columns = {name: _samples(part, most, least_dimensions) for name, part in parts.items()}
    columns = {name: column for name, column in columns.items() if column and not _is_target(parts[name])}
    if not columns:
        return []
    others = {name: part for name, part in parts.items() if name not in columns}
    count = _length(parts[next(iter(columns))])
    label, key = _label_and_key(others)
    return [
        [_labelled(entry, _item(label, at, count), _item(key, at, count)) for views in row for entry in views]
        for at, row in enumerate(zip(*columns.values(), strict=False))
    ]


def _rows(values: _Array) -> Any:
    return values if is_stack(values) else [values]


def _unstacked(values: _Array) -> Iterator[_Array]:
    if values.ndim > 3:  # frames or crops
        for each in values:
            yield from _unstacked(each)
    else:
        yield values


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _is_list_of_samples(items: list[Any] | tuple[Any, ...], least_dimensions: int) -> bool:
    """As against the parts of one sample or batch, of which some are no images or each is many."""
    return all(not _is_target(item) and len(_samples(item, 2, least_dimensions)) == 1 for item in items[:4])


def _is_target(value: Any) -> bool:
    """Whether this is a detection target, or a list of them. Its masks are no images to show."""
    if isinstance(value, list | tuple):
        return bool(value) and _is_target(value[0])
    return isinstance(value, Mapping) and "boxes" in value and not {"image", "pixel_values"} & set(value)


def _length(images: Any) -> int | None:
    """How many samples a batch's images are; None for one sample's."""
    is_many = is_stack(images) if isinstance(images, _Array) else isinstance(images, list | tuple)
    return len(images) if is_many else None


def _label_and_key(others: dict[Any, Any]) -> tuple[Any, Any]:
    if "boxes" in others:
        return others, None
    named = [others[name] for name in _LABEL_NAMES if name in others]
    texts = [part for part in others.values() if isinstance(_item(part, 0, _length(part)), str)]
    rest = [part for part in others.values() if not any(part is text for text in texts)]
    return next(iter(named + rest), None), next(iter(texts), None)


def _item(column: Any, at: int, count: int | None) -> Any:
    """A sample's own part of a column, or all of it where it is not one item a sample."""
    if count and isinstance(column, Mapping):
        return {name: _item(part, at, count) for name, part in column.items()}
    has_items = isinstance(column, list | tuple) or (isinstance(column, _Array) and column.ndim > 0)
    return column[at] if count and has_items and len(column) == count else column


def _labelled(entry: Entry, label: Any, key: Any) -> Entry:
    own_label = label if entry.label is None else entry.label
    return entry._replace(label=own_label, key=entry.key or (key if isinstance(key, str) else ""))
