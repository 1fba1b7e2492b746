"""From samples to a batch. It is a `collate_fn`, so it also works in a loader that a framework rebuilt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch.utils.data import default_collate

from nbloader.decode.forms import as_float
from nbloader.delivery.batch_transforms import apply_batch_transform
from nbloader.errors import BatchError
from nbloader.options.spec import FIELDS

Fields = str | tuple[str, ...] | Mapping[str, str]


def names_in(fields: Fields) -> tuple[str, ...]:
    return (
        (fields,)
        if isinstance(fields, str)
        else tuple(fields.values() if isinstance(fields, Mapping) else fields)
    )


class Samples(list[Any]):
    """The samples of one batch, with what collation can use beside them."""

    keys: Sequence[str] = ()
    stacked: torch.Tensor | None = None  # their images, where those were written into one tensor


@dataclass(frozen=True)
class Collate:
    fields: Fields
    boxes: bool = False
    channels_last: bool = False
    custom: Callable[[list[Any]], Any] | None = None
    batch_transform: Callable[..., Any] | None = None

    def __call__(self, samples: list[Any]) -> Any:
        batch = self.assemble(samples)
        return apply_batch_transform(self.batch_transform, batch) if self.batch_transform else batch

    @property
    def stacks_images(self) -> bool:
        return not (self.custom or self.boxes)

    def assemble(self, samples: list[Any]) -> Any:
        if self.custom:
            return self.custom(list(samples))
        if isinstance(self.fields, str):
            return self._column(self.fields, list(samples), samples)
        if not self._fits(samples[0]):  # a subclass's __getitem__ gives samples of its own
            return default_collate(samples)
        if isinstance(self.fields, Mapping):
            fields = self.fields.items()
            return {key: self._column(name, [each[key] for each in samples], samples) for key, name in fields}
        columns = zip(self.fields, zip(*samples, strict=True), strict=True)
        return [self._column(name, values, samples) for name, values in columns]

    def _fits(self, sample: Any) -> bool:
        kind = Mapping if isinstance(self.fields, Mapping) else tuple | list
        return isinstance(sample, kind) and len(sample) == len(self.fields)  # type: ignore[arg-type]

    def _column(self, name: str, values: Any, samples: list[Any]) -> Any:
        if name == "image":
            stacked = getattr(samples, "stacked", None)
            return self._images(values, getattr(samples, "keys", ())) if stacked is None else stacked
        if name not in FIELDS:
            return _stored_column(values)
        shapes = {getattr(value, "shape", None) for value in values}
        return (
            list(values) if (name == "label" and self.boxes) or len(shapes) > 1 else default_collate(values)
        )

    def _images(self, values: Sequence[Any], keys: Sequence[str]) -> Any:
        images = [as_float(value) if isinstance(value, Image.Image) else value for value in values]
        if self.boxes:
            return images
        _require_one_size(images, keys)
        batch = default_collate(images)
        if self.channels_last and isinstance(batch, torch.Tensor) and batch.ndim == 4:
            return batch.contiguous(memory_format=torch.channels_last)
        return batch


def _stored_column(values: Sequence[Any]) -> Any:
    """A written data set's own field: a tensor of numbers or of arrays that are alike, else a list."""
    are_tensors = all(isinstance(value, torch.Tensor) for value in values)
    if are_tensors and len({(value.shape, value.dtype) for value in values}) == 1:
        return torch.stack(list(values))
    if all(isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63) for value in values):
        has_floats = any(isinstance(value, float) for value in values)
        return torch.tensor(values, dtype=torch.float64 if has_floats else None)
    return list(values)


def _require_one_size(images: list[Any], keys: Sequence[str]) -> None:
    shapes = [tuple(getattr(image, "shape", ())) for image in images]
    odd = next((place for place, shape in enumerate(shapes) if shape != shapes[0]), None)
    if odd is None:
        return
    only_sizes_differ = len(shapes[0]) == len(shapes[odd]) == 3 and shapes[0][0] == shapes[odd][0]
    first, second = (
        f"{keys[place] if keys else f'sample {place}'} is "
        + (f"{shapes[place][2]}×{shapes[place][1]}" if only_sizes_differ else f"of shape {shapes[place]}")
        for place in (0, odd)
    )
    raise BatchError(
        f"Images of different sizes cannot share a batch: {first} and {second}. Resize or crop them in the "
        'transform, as transform="eval" does, or pass a collate_fn that keeps them apart.'
    )
