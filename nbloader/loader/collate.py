"""Joins samples into a batch. `Collate` is a `collate_fn`, so it also works in a loader that was rebuilt."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from nbloader.decode.forms import as_float
from nbloader.delivery.batches import Batch, Change, Path, apply_batch_transform, parts_of
from nbloader.errors import BatchError
from nbloader.loader.pipeline import Pipeline
from nbloader.loader.threads import PendingBatch
from nbloader.machine import in_process_group
from nbloader.options.spec import FIELDS
from nbloader.randomness import mix, seeded_globals
from nbloader.sample import BatchBuffer, Sample
from nbloader.timing import COLLATING, TARGET_TRANSFORM, StageTimer

if TYPE_CHECKING:
    from nbloader.loader.dataset import ImageDataset

Fields = str | tuple[str, ...] | Mapping[str, str]


def names_in(fields: Fields) -> tuple[str, ...]:
    return (fields,) if isinstance(fields, str) else tuple(parts_of(fields).values())


def arranged(fields: Fields, value_of: Callable[[str], Any], sequence: type = tuple) -> Any:
    """Returns the fields' values in the shape that `fields` has: bare, in a sequence or in a dict."""
    if isinstance(fields, str):
        return value_of(fields)
    if isinstance(fields, Mapping):
        return {key: value_of(name) for key, name in fields.items()}
    return sequence(map(value_of, fields))


def _paths_to(name: str, fields: Fields) -> Iterator[Path]:
    """Yields where a field lies in a batch."""
    if fields == name:
        yield ()
    yield from ((step,) for step, field in parts_of(fields).items() if field == name)


class Items(list[Any]):
    """What `dataset[i]` gives for each sample of a batch, with their keys for messages."""

    keys: Sequence[str] = ()


@dataclass(frozen=True)
class Collate:
    fields: Fields
    boxes: bool = False  # the labels are detection targets
    stacks_images: bool = True
    channels_last: bool = False
    listed: tuple[str, ...] = ()  # the table's columns that are no numbers
    custom: Callable[[list[Any]], Any] | None = None
    batch_transform: Callable[..., Any] | None = None

    def __call__(self, items: list[Any]) -> Any:
        batch = self.assemble(items)
        return apply_batch_transform(self.batch_transform, batch) if self.batch_transform else batch

    def assemble(self, items: list[Any]) -> Any:
        """Returns the batch before `batch_transform`."""
        if self.custom:
            return self.custom(list(items))
        keys = getattr(items, "keys", ())
        if isinstance(self.fields, str):
            return self.column(self.fields, items, keys)
        if not self._fits(items[0]):  # a subclass's __getitem__ gives items of its own
            return default_collate(items)
        steps = {name: step for step, name in parts_of(self.fields).items()}
        return arranged(
            self.fields, lambda name: self.column(name, [item[steps[name]] for item in items], keys), list
        )

    def column(self, name: str, values: Sequence[Any], keys: Sequence[str]) -> Any:
        """Joins one field's values."""
        if name == "image":
            return self._images(values, keys)
        if name == "key" and isinstance(self.fields, tuple):
            return tuple(values)  # as torch's own collation has it
        if (
            name in self.listed
            or (self.boxes and name == "label")
            or (name == "mask" and not self.stacks_images)
        ):
            return list(values)
        if name not in FIELDS:
            return _stacked_if_alike(values)
        shapes = {getattr(value, "shape", None) for value in values}
        return list(values) if len(shapes) > 1 else default_collate(list(values))

    def _fits(self, item: Any) -> bool:
        kind = Mapping if isinstance(self.fields, Mapping) else tuple | list
        return isinstance(item, kind) and len(item) == len(self.fields)  # type: ignore[arg-type]

    def _images(self, values: Sequence[Any], keys: Sequence[str]) -> Any:
        images = [as_float(value) if isinstance(value, Image.Image) else value for value in values]
        if not self.stacks_images:
            return images
        if all(type(image) is list and len(image) == len(images[0]) for image in images):
            return [self._images(view, keys) for view in zip(*images, strict=True)]
        _require_one_size(images, keys)
        batch = default_collate(images)
        if self.channels_last and isinstance(batch, torch.Tensor) and batch.ndim == 4:
            return batch.contiguous(memory_format=torch.channels_last)
        return batch


def collated(
    dataset: "ImageDataset", pipeline: Pipeline, collate: Collate, timer: StageTimer, made: PendingBatch
) -> Batch | None:
    """Returns a pass's batch, or its error. None where skipping has emptied it and no rank waits for one."""
    plan = made.plan
    batch = Batch(None, last=plan.last, seed=plan.seed, position=plan.position, error=made.error)
    if made.error:
        return batch
    timer.restart()
    try:
        for sample in made.samples:
            if sample.error:
                dataset.skip(sample.row, sample.error)
        samples = [sample for sample in made.samples if not sample.error]
        if not samples and not in_process_group():
            return None
        batch.keys = [sample.key for sample in samples]
        batch.padding = sum(not sample.error for sample in made.samples[len(made.samples) - plan.padding :])
        runs_users_code = collate.custom or dataset.target_transform or not samples
        with seeded_globals(mix(plan.seed, 1)) if runs_users_code else nullcontext():
            if samples:
                stacked = _stacked_fields(made.buffer, samples)
                batch.pending = _convert_or_defer(pipeline, collate.fields, samples, stacked)
                batch.value = _joined(dataset, collate, samples, stacked, timer)
            else:
                items = dataset.stand_in()
                batch.value, batch.keys, batch.padding = collate.assemble(items), list(items.keys), 1
    except Exception as error:
        batch.error = error
    timer.record(COLLATING)
    return batch


def _joined(
    dataset: "ImageDataset",
    collate: Collate,
    samples: list[Sample],
    stacked: dict[str, Any],
    timer: StageTimer,
) -> Any:
    if collate.custom:
        items = [dataset.item(sample) for sample in samples]
        timer.record(TARGET_TRANSFORM if dataset.target_transform else COLLATING)
        return collate.custom(items)
    rows, keys = [sample.row for sample in samples], [sample.key for sample in samples]

    def column(name: str) -> Any:
        if name in stacked:
            return stacked[name]
        if name not in samples[0].fields and (numbers := dataset.numbers(name, rows)) is not None:
            return numbers
        timer.record(COLLATING)
        values = [dataset.value(sample, name) for sample in samples]
        timer.record(TARGET_TRANSFORM if name == "label" and dataset.target_transform else COLLATING)
        return collate.column(name, values, keys)

    return arranged(collate.fields, column, list)


def _convert_or_defer(
    pipeline: Pipeline, fields: Fields, samples: list[Sample], stacked: dict[str, Any]
) -> dict[Path, Change]:
    """Returns what turns a batch's `uint8` images into floats on the device. A mixed batch is done here."""
    waiting = [sample for sample in samples if sample.pending]
    if not (waiting and pipeline.transform):
        return {}
    to_float = pipeline.transform.to_float
    if "image" in stacked and len(waiting) == len(samples):
        views = {(view,): view for view in parts_of(stacked["image"])} or {(): 0}
        paths = list(_paths_to("image", fields))
        return {path + rest: partial(to_float, view=view) for path in paths for rest, view in views.items()}
    stacked.pop("image", None)
    for sample in waiting:
        image = sample.fields["image"]
        floats = [to_float(pixels, view) for view, pixels in parts_of(image).items()]
        sample.fields["image"] = floats or to_float(image)
    return {}


def _stacked_fields(buffer: BatchBuffer | None, samples: list[Sample]) -> dict[str, Any]:
    found = {name: _stacked(buffer, name, samples) for name in samples[0].kinds} if buffer else {}
    return {name: value for name, value in found.items() if value is not None}


def _stacked(buffer: BatchBuffer, name: str, samples: list[Sample]) -> Any:
    """Returns a field's tensor, or one for each view, if every sample was written there. Otherwise None."""
    first = samples[0].fields.get(name)
    has_views = type(first) is list
    tensors = []
    for view in range(len(first) if type(first) is list else 1):
        column = buffer.columns.get((name, view))
        if column is None or len(column.rows) != len(samples):
            return None
        for sample, row in zip(samples, column.rows, strict=True):
            value = sample.fields[name]
            if row is not (value[view] if type(value) is list and len(value) > view else value):
                return None
        tensors.append(column.tensor)
    return (tensors or None) if has_views else tensors[0]


def _stacked_if_alike(values: Sequence[Any]) -> Any:
    """Returns a tensor for numbers or for arrays that are alike, and a list for anything else."""
    are_tensors = all(isinstance(value, torch.Tensor) for value in values)
    if are_tensors and len({(value.shape, value.dtype) for value in values}) == 1:
        return torch.stack(list(values))
    if all(isinstance(value, np.float32) for value in values):
        return torch.from_numpy(np.array(values))
    if all(isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63) for value in values):
        has_floats = any(isinstance(value, float) for value in values)
        return torch.tensor(values, dtype=torch.float64 if has_floats else None)
    return list(values)


def _require_one_size(images: list[Any], keys: Sequence[str]) -> None:
    shapes = [tuple(getattr(image, "shape", ())) for image in images]
    odd = next((place for place, shape in enumerate(shapes) if shape != shapes[0]), None)
    if odd is None:
        return
    are_images = len(shapes[0]) == len(shapes[odd]) == 3
    only_sizes_differ = are_images and shapes[0][0] == shapes[odd][0]
    first, second = (
        f"{keys[place] if keys else f'sample {place}'} is "
        + (f"{shapes[place][2]}×{shapes[place][1]}" if only_sizes_differ else f"of shape {shapes[place]}")
        for place in (0, odd)
    )
    if are_images and shapes[0][1:] == shapes[odd][1:]:
        raise BatchError(
            f"Images with different numbers of bands cannot share a batch: {first} and {second}. Pass "
            'mode="rgb" or mode="gray", or choose the same bands of each in the transform.'
        )
    raise BatchError(
        f"Images of different sizes cannot share a batch: {first} and {second}. Resize or crop them in the "
        'transform, as transform="eval" does, or pass a collate_fn that keeps them apart.'
    )
