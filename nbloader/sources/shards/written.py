"""Finds the samples of a data set that transform_dataset wrote, from its manifest and with no scan."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nbloader.decode.image import EncodedImage
from nbloader.errors import OptionError, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.resources import result_of
from nbloader.sources.boxes import Boxes
from nbloader.sources.index import UNLABELLED, Index, Note, Splits
from nbloader.sources.notes import some_of
from nbloader.sources.shards.index import Spans
from nbloader.sources.shards.manifest import (
    MANIFEST,
    UNREADABLE,
    Manifest,
    ManifestEntry,
    SampleTable,
    arrays_in,
    damaged,
    listed,
)
from nbloader.sources.shards.records import split_record
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.store import Store

OUTLINES = "label/masks"


@dataclass(frozen=True, eq=False)
class WrittenIndex(Index):
    """The samples of a written data set. Each one's span holds its tar members, headers and all."""

    def unpack(self, row: int, data: bytes) -> tuple[bytes, Any]:
        return split_record(data)


@dataclass(frozen=True, eq=False)
class StoredOutlines(Boxes):
    """Boxes whose masks lie in their sample's fields. `outlines` numbers them within each, from 1."""

    def target(self, row: int, image: EncodedImage) -> dict[str, Any]:
        assert self.outlines is not None
        target = Boxes.target(replace(self, outlines=None), row, image)
        # Boxes outside the image are dropped. With positions for labels, the same call tells which are left.
        positions = Boxes.target(replace(self, outlines=None, labels=self.outlines), row, image)["labels"]
        return target | {"masks": image.fields[OUTLINES][positions - 1].to(torch.uint8)}


def written_samples(store: Store, listing: Listing, spec: LoaderSpec) -> Splits:
    """Returns every split of a written data set."""
    ref = listed(listing, MANIFEST)
    if ref is None:
        raise SourceError(
            f"{store.root} is unfinished: the job that writes it has stopped, or still runs. Run the same "
            "transform_dataset again, and it does only what is missing."
        )
    is_own = isinstance(spec.labels, str) and spec.labels in ("auto", "none")
    if not is_own or spec.key_column or spec.label_column or spec.label_separator:
        raise OptionError(
            f"{store.root} is a written data set, which holds its labels. Leave out labels, key_column, "
            "label_column and label_separator. To label it anew, run transform_dataset on it."
        )
    manifest = Manifest.read(store, ref)
    if not manifest.index:
        raise SourceError(f"{store.root} holds no samples: the function that wrote it dropped them all.")

    refs = _refs(store, listing, [*manifest.shards, *manifest.index])
    shard_files = Listing.of(refs[: len(manifest.shards)])
    reads = [store.fetch(each) for each in refs[len(manifest.shards) :]]
    by_split: dict[str | None, list[SampleTable]] = {}
    for part in manifest.index:
        try:
            table = SampleTable.of(arrays_in(result_of(reads.pop(0))))
            _require_sound(table, part, shard_files, manifest)
        except UNREADABLE as error:
            raise damaged(store, f"{part.name} cannot be understood ({error})") from None
        by_split.setdefault(part.split, []).append(table)

    indexes = {
        split: _index(store, manifest, shard_files, SampleTable.join(by_split.pop(split)), split)
        for split in list(by_split)
    }
    if spec.labels == "none":
        return {
            split: replace(index, labels=np.full(len(index), UNLABELLED), classes=())
            for split, index in indexes.items()
        }
    return {split: _with_outlines(index, spec) for split, index in indexes.items()} if spec.masks else indexes


def _refs(store: Store, listing: Listing, parts: list[ManifestEntry]) -> list[ObjectRef]:
    rows = {key: row for row, key in enumerate(listing.keys)}
    for part in parts:
        if part.name not in rows:
            raise damaged(store, f"{part.name} is missing")
        if (size := listing.sizes[rows[part.name]]) != part.bytes:
            raise damaged(store, f"{part.name} has {size:,} bytes in place of {part.bytes:,}")
    return [listing.ref(rows[part.name]) for part in parts]


def _require_sound(table: SampleTable, part: ManifestEntry, shard_files: Listing, manifest: Manifest) -> None:
    if len(table) != part.samples:
        raise ValueError(f"it has {len(table):,} samples in place of {part.samples:,}")
    if not 0 <= table.shards.min() <= table.shards.max() < len(shard_files):
        raise ValueError("it names a shard that the manifest does not")
    ends = table.starts + table.sizes
    if ((table.starts < 0) | (table.sizes <= 0) | (ends > shard_files.sizes[table.shards])).any():
        raise ValueError("it places a sample outside its shard")
    labels = table.labels.labels if isinstance(table.labels, Boxes) else table.labels
    if labels.dtype.kind == "i" and labels.max(initial=UNLABELLED) >= len(manifest.classes):
        raise ValueError("it has a class that the manifest does not")


def _index(
    store: Store, manifest: Manifest, shard_files: Listing, table: SampleTable, split: str | None
) -> Index:
    labels = table.labels
    extra_fields = tuple(name for name in manifest.fields if name != "label")
    text = f"Written by transform_dataset, in {counted(len(manifest.shards), 'shard')}."
    text += f" fields= can also name {some_of(extra_fields)}." * bool(extra_fields)
    text += " masks=True gives each box its mask." * (OUTLINES in extra_fields)
    return WrittenIndex(
        store,
        Spans.within(shard_files, table.keys, table.shards, table.starts, table.sizes),
        replace(labels, file_ids=tuple(manifest.file_ids)) if isinstance(labels, Boxes) else labels,
        tuple(manifest.classes),
        split,
        (Note(text),),
        extra_fields,
    )


def _with_outlines(index: Index, spec: LoaderSpec) -> Index:
    boxes = index.labels
    if spec.masks is not True or OUTLINES not in index.extra_fields or not isinstance(boxes, Boxes):
        raise OptionError(
            f"masks= does not combine with {index.store.root}, a written data set with no outlines. A stored "
            "mask follows its image where fields names it, as in fields=('image', 'mask')."
        )
    positions = np.arange(len(boxes.labels)) - boxes.offsets[boxes.owners()] + 1
    return replace(index, labels=StoredOutlines(**vars(boxes) | {"outlines": positions}))
