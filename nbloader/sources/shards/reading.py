"""The samples of a data set that transform_dataset wrote."""

from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from nbloader.errors import OptionError, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.resources import result_of
from nbloader.sources.boxes import Boxes
from nbloader.sources.index import UNLABELLED, Index, Note
from nbloader.sources.notes import some_of
from nbloader.sources.shards.manifest import JOB, MANIFEST, Manifest, Part, damaged, listed
from nbloader.sources.shards.places import UNREADABLE, Places, arrays_in
from nbloader.sources.shards.records import split_record
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.store import Store


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardIndex(Index):
    """`objects` has each sample's own key and size, and the version of its shard."""

    shard_files: Listing
    shards: np.ndarray = field(repr=False)  # for each sample, a row of shard_files
    starts: np.ndarray = field(repr=False)

    def ref(self, row: int) -> ObjectRef:
        start = int(self.starts[row])
        shard = self.shard_files.ref(int(self.shards[row]))
        return shard._replace(span=(start, start + int(self.objects.sizes[row])))

    def unpack(self, row: int, data: bytes) -> tuple[bytes, Any]:
        return split_record(data)

    def take(self, rows: np.ndarray) -> Index:
        used, shards = np.unique(self.shards[rows], return_inverse=True)
        return replace(
            cast(ShardIndex, super().take(rows)),
            shard_files=self.shard_files.take(used),
            shards=shards.astype(np.int32),
            starts=self.starts[rows],
        )


def written_samples(store: Store, listing: Listing, spec: LoaderSpec) -> dict[str | None, Index] | None:
    """Every split of a written data set. None where the source is not one."""
    ref = listed(listing, MANIFEST)
    if ref is None and listed(listing, JOB):
        raise SourceError(
            f"{store.root} is unfinished: the job that writes it has stopped, or still runs. Run the same "
            "transform_dataset again, and it does only what is missing."
        )
    if ref is None:
        return None
    if spec.labels not in ("auto", "none") or spec.key_column or spec.label_column:
        raise OptionError(
            f"{store.root} is a written data set, which holds its labels. Leave out labels, key_column and "
            "label_column. To label it anew, run transform_dataset on it."
        )
    manifest = Manifest.read(store, ref)
    if not manifest.index:
        raise SourceError(f"{store.root} holds no samples: the function that wrote it dropped them all.")

    refs = _refs(store, listing, [*manifest.shards, *manifest.index])
    shard_files = Listing.of(refs[: len(manifest.shards)])
    reads = [store.fetch(each) for each in refs[len(manifest.shards) :]]
    by_split: dict[str | None, list[Places]] = {}
    for part in manifest.index:
        try:
            places = Places.of(arrays_in(result_of(reads.pop(0))))
            _require_sound(places, part, shard_files, manifest)
        except UNREADABLE as error:
            raise damaged(store, f"{part.name} cannot be understood ({error})") from None
        by_split.setdefault(part.split, []).append(places)

    indexes = {
        split: _index(store, manifest, shard_files, Places.join(by_split.pop(split)), split)
        for split in list(by_split)
    }
    if spec.labels == "none":
        return {
            split: replace(index, labels=np.full(len(index), UNLABELLED), classes=())
            for split, index in indexes.items()
        }
    return indexes


def _refs(store: Store, listing: Listing, parts: list[Part]) -> list[ObjectRef]:
    rows = {key: row for row, key in enumerate(listing.keys)}
    for part in parts:
        if part.name not in rows:
            raise damaged(store, f"{part.name} is missing")
        if (size := listing.sizes[rows[part.name]]) != part.bytes:
            raise damaged(store, f"{part.name} has {size:,} bytes in place of {part.bytes:,}")
    return [listing.ref(rows[part.name]) for part in parts]


def _require_sound(places: Places, part: Part, shard_files: Listing, manifest: Manifest) -> None:
    if len(places) != part.samples:
        raise ValueError(f"it has {len(places):,} samples in place of {part.samples:,}")
    if not 0 <= places.shards.min() <= places.shards.max() < len(shard_files):
        raise ValueError("it names a shard that the manifest does not")
    ends = places.starts + places.sizes
    if ((places.starts < 0) | (places.sizes <= 0) | (ends > shard_files.sizes[places.shards])).any():
        raise ValueError("it places a sample outside its shard")
    labels = places.labels.labels if isinstance(places.labels, Boxes) else places.labels
    if labels.dtype.kind == "i" and labels.max(initial=UNLABELLED) >= len(manifest.classes):
        raise ValueError("it has a class that the manifest does not")


def _index(
    store: Store, manifest: Manifest, shard_files: Listing, places: Places, split: str | None
) -> Index:
    labels = places.labels
    extra_fields = tuple(name for name in manifest.fields if name != "label")
    text = f"Written by transform_dataset, in {counted(len(manifest.shards), 'shard')}."
    return ShardIndex(
        store,
        Listing(places.keys, places.sizes, shard_files.versions[places.shards]),
        replace(labels, file_ids=tuple(manifest.file_ids)) if isinstance(labels, Boxes) else labels,
        tuple(manifest.classes),
        split,
        (Note(text + f" fields= can also name {some_of(extra_fields)}." * bool(extra_fields)),),
        extra_fields,
        shard_files=shard_files,
        shards=places.shards,
        starts=places.starts,
    )
