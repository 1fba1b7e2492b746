"""Takes samples to show from a loader, a dataset or a batch, without moving an epoch or a position."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

from nbloader.errors import BatchError, DecodeError, OptionError
from nbloader.loader.dataset import ours
from nbloader.randomness import Rng, mix, permutation, seeded_globals
from nbloader.reports.datasets import classes_in, normalization_in, watching
from nbloader.reports.entries import Entry, entries_in
from nbloader.reports.scaling import Normalization
from nbloader.reports.shapes import shapes
from nbloader.transforms.steps import normalization_of

#: Where a batch_transform can be tried without starting a GPU.
HOST_DEVICES = ("auto", "cpu")
_CANDIDATES = 2048
_ORIGINAL_SIDE = 256
_MOST_VIEWS = 16


@dataclass
class Gathered:
    groups: list[list[Entry]]  # the tiles that belong side by side
    classes: Sequence[str] = ()
    normalization: Normalization | None = None
    remarks: list[str] = field(default_factory=list)


def gather(obj: Any, count: int, variants: int) -> Gathered:
    with seeded_globals(0):
        if own := ours(obj):
            return _from_our_dataset(obj, *own, count, variants)
        if isinstance(obj, Iterator):
            raise OptionError("An iterator would lose what a preview takes. Preview its loader, or next(it).")
        if isinstance(obj, DataLoader):
            collate = (
                None if obj.collate_fn is default_collate or obj.batch_sampler is None else obj.collate_fn
            )
            return _from_dataset(obj.dataset, collate, count, variants)
        if not _is_data(obj):
            return _from_dataset(obj, None, count, variants)
        if variants > 1:
            raise OptionError("variants needs a loader or a dataset: a batch is augmented already.")
        return Gathered([[entry] for entry in _entries(obj, count)])


def spread_rows(length: int, count: int) -> list[int]:
    """A row from each of `count` equal stretches, so that data sorted by class show every class."""
    if length <= count:
        return list(range(length))
    draws, edges = Rng(length), [at * length // count for at in range(count + 1)]
    return [0, *(edges[at] + draws.below(edges[at + 1] - edges[at]) for at in range(1, count))]


def _of_every_class(dataset: Any, rows: np.ndarray, count: int) -> list[int]:
    """Some of the rows, in their order, taken from each class in turn."""
    labels = dataset.index.labels
    if dataset.has_boxes or not dataset.classes or labels.ndim > 1:
        return rows[spread_rows(len(rows), count)].tolist()
    near = rows[spread_rows(len(rows), _CANDIDATES)]
    seen: Counter[int] = Counter()
    turns = {}
    for at in permutation(len(near), 0):
        turns[at] = seen[labels[near[at]]]
        seen[labels[near[at]]] += 1
    return near[sorted(sorted(turns, key=turns.__getitem__)[:count])].tolist()


def _from_our_dataset(obj: Any, dataset: Any, rows: Any, count: int, variants: int) -> Gathered:
    gathered = Gathered([], dataset.classes, normalization_of(dataset.transform))
    rows = _of_every_class(dataset, rows, count)
    spec = dataset.spec
    if isinstance(obj, DataLoader) and spec.batch_transform:
        if variants == 1 and spec.device in HOST_DEVICES:
            mixed = [rows[at] for at in permutation(len(rows), 0)]  # MixUp blends neighbours
            gathered.groups = [
                [entry] for entry in _entries(obj.collate_fn(dataset.__getitems__(mixed)), count)
            ]
            gathered.normalization = normalization_of([dataset.transform, spec.batch_transform])
            return gathered
        gathered.remarks.append("Shown before batch_transform.")

    pipeline = dataset.pipeline
    for fetched in pipeline.fetched(rows, private=variants > 1):
        try:
            gathered.groups.append(_our_variants(dataset, pipeline, fetched, variants))
        except DecodeError:
            if spec.on_error != "skip":
                raise
            gathered.remarks.append(f"Skipped {fetched.key}, which does not decode.")
    return gathered


def _our_variants(dataset: Any, pipeline: Any, fetched: Any, variants: int) -> list[Entry]:
    key, row, group = fetched.key, fetched.row, []
    label = None if dataset.has_boxes else dataset.index.labels[row]
    if variants > 1:
        fields = replace(pipeline, transform=None).make_one(fetched).fields
        original = fields["image"].thumbnail(_ORIGINAL_SIDE)
        zoom = original.width / fields["image"].size[0]
        group.append(Entry(original, fields.get("label", label), key, True, zoom=zoom))
    for variant in range(variants):
        fields = pipeline.make_one(fetched, mix(dataset.spec.seed or 0, row, variant)).fields
        entries = _entries(fields["image"], _MOST_VIEWS)
        group += [entry._replace(label=fields.get("label", label), key=key) for entry in entries]
    return group


def _from_dataset(dataset: Any, collate: Callable[[Any], Any] | None, count: int, variants: int) -> Gathered:
    gathered = Gathered([], classes_in(dataset), normalization_in(dataset))

    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        if variants > 1:
            raise OptionError(
                "variants needs a dataset that can be indexed, to draw a sample more than once."
            )
        samples: Iterable[Any] = islice(copy.copy(dataset), count)  # a copy, in case it keeps its position
    elif variants == 1:
        length = len(dataset) if hasattr(dataset, "__len__") else count
        samples = (dataset[row] for row in spread_rows(length, count))
    else:
        gathered.groups = [
            _variants(dataset, row, collate, variants) for row in spread_rows(len(dataset), count)
        ]
        if gathered.groups and not gathered.groups[0][0].is_original:
            gathered.remarks.append("No originals: the dataset has no transform attribute to look behind.")
        return gathered
    if collate:
        samples = [collate(batch) for batch in [list(samples)] if batch]
    gathered.groups = [[entry] for sample in samples for entry in _entries(sample, count)]
    return gathered


def _variants(dataset: Any, row: int, collate: Callable[[Any], Any] | None, variants: int) -> list[Entry]:
    originals: list[Any] = []
    watched = watching(dataset, originals)
    samples = [watched[row] for _ in range(variants)]
    drawn = [
        entry for each in samples for entry in _entries(collate([each]) if collate else each, _MOST_VIEWS)
    ]
    first = [entry.lightened() for entry in entries_in(originals[:1], 1)[:1]]
    label = None if isinstance(drawn[0].label, Mapping) else drawn[0].label
    return [drawn[0]._replace(image=entry.image, label=label, is_original=True) for entry in first] + drawn


def _is_data(obj: Any) -> bool:
    """As against something that gives data when indexed or iterated."""
    is_plain = isinstance(obj, list | tuple | Mapping | str | bytes) or hasattr(obj, "__array__")
    return is_plain or not (hasattr(obj, "__getitem__") or isinstance(obj, Iterable))


def _entries(value: Any, most: int) -> list[Entry]:
    if found := entries_in(value, most):
        return [entry.lightened() for entry in found]
    raise BatchError(
        f"There is no image in {shapes(value):.200}. "
        "A preview takes a loader, a dataset, a batch, a PIL image, or a tensor or array of pixels."
    )
