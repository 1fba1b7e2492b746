"""An output's label and fields in the forms that are stored. What has no such form raises ValueError."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from nbloader.decode.forms import describe
from nbloader.errors import TransformError
from nbloader.export.encoding import as_numpy
from nbloader.sources.index import UNLABELLED
from nbloader.sources.labelled import composed
from nbloader.sources.labelling.values import MOST_CLASSES

CLASS, BOXES = "a class", "boxes"
_DEEPEST = 32


def flattened(values: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    if above.count("/") > _DEEPEST:
        raise ValueError(f"its dicts are nested more than {_DEEPEST} deep. Does one hold itself?")
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{above}{name}/")
        else:
            yield f"{above}{name}", value


def plain_field(name: str, value: Any, depth: int = 0) -> Any:
    """Plain JSON, but for NumPy arrays and bfloat16 tensors."""
    if isinstance(value, torch.Tensor):
        is_kept = value.dtype == torch.bfloat16
        return value.as_subclass(torch.Tensor).detach().cpu() if is_kept else as_numpy(value)
    if isinstance(value, np.ndarray | np.generic | Image.Image):
        array = np.asarray(value)
        if array.dtype.kind in "biufc" and array.dtype.char not in "gG":  # torch has no long double
            return array.astype(array.dtype.newbyteorder("="), copy=False)
        if array.dtype.kind in "UOT":
            return plain_field(name, array.tolist(), depth + 1)
    elif value is None or isinstance(value, bool | int | float | str):
        return value
    elif isinstance(value, list | tuple) and depth < _DEEPEST:
        return [plain_field(name, each, depth + 1) for each in value]
    elif isinstance(value, Mapping) and depth < _DEEPEST:  # within a list
        return {str(at): plain_field(name, each, depth + 1) for at, each in value.items()}
    raise ValueError(f"its field {name!r} holds {describe(value)}. Give numbers, strings, arrays or lists")


def kind_of_field(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        return "a string"
    return "an array" if isinstance(value, list) or np.ndim(value) else "a number"


def plain_label(label: Any) -> tuple[Any, str]:
    """The label as plain JSON, and its kind."""
    if type(label) is int and UNLABELLED <= label < MOST_CLASSES:
        return label, CLASS
    if isinstance(label, Mapping):
        return _plain_boxes(label), BOXES
    if isinstance(label, str) and label.strip():
        return composed(label.strip()), CLASS
    array = np.asarray(UNLABELLED) if label is None else _numbers(label)
    if array is None or array.ndim > 1 or not array.size:
        raise ValueError(
            f"its label is {label!r:.60}. Give a class's index or name, a float, a vector of floats, or a "
            'dict with "boxes" and "labels". Put anything else in a field of its own'
        )
    if array.ndim or array.dtype.kind == "f":
        return array.astype(np.float32).tolist(), f"a vector of {len(array)}" if array.ndim else "a float"
    if not UNLABELLED <= int(array) < MOST_CLASSES:
        raise ValueError(
            f"its label is {int(array)}, and whole numbers are class indices, from 0 to "
            f"{MOST_CLASSES - 1:,}. Give a string for a class's name, or a float for a target"
        )
    return int(array), CLASS


def _plain_boxes(label: Mapping[str, Any]) -> dict[str, Any]:
    boxes = label.get("boxes")
    if hasattr(boxes, "format") and isinstance(boxes, torch.Tensor):
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        boxes = convert_bounding_box_format(boxes, new_format="XYXY")
    corners, classes = _numbers(boxes), _numbers(label.get("labels"))
    if corners is None or classes is None or (corners.size and corners.shape[1:] != (4,)):
        raise ValueError('a label that is a dict needs "boxes" of shape (n, 4), and "labels" of shape (n,)')
    if classes.shape != (len(corners),):
        raise ValueError(f"its label has {len(corners)} boxes, and labels of shape {classes.shape}")
    if not np.isfinite(corners).all():
        raise ValueError("one of its boxes has a corner that is not a finite number")
    if not ((classes >= 1) & (classes < MOST_CLASSES) & (classes % 1 == 0)).all():
        raise ValueError("the labels of boxes are whole numbers from 1, since 0 is the background")
    return {"boxes": corners.astype(np.float32).tolist(), "labels": classes.astype(np.int64).tolist()}


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(as_numpy(value) if isinstance(value, torch.Tensor) else value)
    except ValueError:  # lists of several lengths
        return None
    return array if array.dtype.kind in "biuf" else None


@dataclass
class Agreement:
    """The fields that every output must have: the kind of each, and the output that first showed it."""

    kinds: dict[str, str | None] = field(default_factory=dict)  # None while all its values were None
    keys: dict[str, str] = field(default_factory=dict)

    def admit(self, kinds: Mapping[str, str | None], keys: Mapping[str, str]) -> None:
        if not self.kinds:
            self.kinds, self.keys = dict(kinds), dict(keys)
        if not kinds or kinds == self.kinds:
            return
        for name in sorted(kinds.keys() ^ self.kinds.keys()):
            having, lacking = (keys, self.keys) if name in kinds else (self.keys, keys)
            raise TransformError(
                f"The outputs' fields disagree: {having[name]!r} has {name!r}, and {lacking['label']!r} does "
                "not. Give every output the same fields, with None where a value is missing."
            )
        for name, kind in kinds.items():
            if kind and self.kinds[name] is None:
                self.kinds[name], self.keys[name] = kind, keys[name]
            elif kind and kind != self.kinds[name]:
                raise TransformError(
                    f"The outputs' fields disagree: {name!r} is {self.kinds[name]} in {self.keys[name]!r}, "
                    f"and {kind} in {keys[name]!r}. Give it the same kind of value in every output."
                )
