"""From a source and its options to the samples of each split."""

import time
from dataclasses import replace

import numpy as np

from nbloader.errors import OptionError
from nbloader.formatting import counted
from nbloader.options.spec import OPTIONS, SPLITS, LoaderSpec
from nbloader.sources.files import Files
from nbloader.sources.folders import label_by_folders, without_labels
from nbloader.sources.index import Index, Note, labels_at
from nbloader.sources.labelled import Labelled
from nbloader.sources.labelling.by_file import label_by_file, unused_label_files
from nbloader.sources.labelling.by_function import label_by_function
from nbloader.sources.selecting import Splits, select
from nbloader.sources.shards.reading import written_samples
from nbloader.storage.opening import open_store


def find_samples(spec: LoaderSpec, *, all_splits: bool = False) -> Splits:
    """Every split of the source, in the order of SPLITS; `{None: index}` where it has none."""
    store = open_store(spec.source, spec)
    listing = store.list()
    if (found := written_samples(store, listing, spec)) is None:
        files = Files.of(store, listing)
        files.require_images()
        found = _indexes(files, _label(files, spec))
    if list(found) == ["train"] and not spec.split:  # there is nothing to choose among
        found = {None: replace(found["train"], split=None)}
    return select(found, spec)


def _label(files: Files, spec: LoaderSpec) -> Labelled:
    if isinstance(spec.labels, str) and spec.labels not in OPTIONS["labels"].kind.words:
        return label_by_file(files, spec.labels, spec)
    if spec.key_column or spec.label_column:
        raise OptionError(
            "key_column and label_column are columns of a label file. Name the file in labels=."
        )
    if callable(spec.labels):
        return label_by_function(files, spec.labels, spec)
    if spec.labels == "none":
        return without_labels(files, spec)
    labelled = label_by_folders(files, spec)
    return replace(labelled, notes=[*labelled.notes, *unused_label_files(files, bool(labelled.classes))])


def _indexes(files: Files, labelled: Labelled) -> Splits:
    notes = (*labelled.notes, *_listing_notes(files, labelled))

    def index_of(split: str | None, chosen: np.ndarray) -> Index:
        rows = labelled.rows[chosen]
        is_whole = len(rows) == len(files.listing) and (np.diff(rows) > 0).all()
        objects = files.listing if is_whole else files.listing.take(rows)
        labels = labels_at(labelled.labels, chosen)
        return Index(files.store, objects, labels, labelled.classes, split, notes)

    if labelled.splits is None:
        return {None: index_of(None, np.arange(len(labelled.rows)))}
    members = {split: np.flatnonzero(labelled.splits == number) for number, split in enumerate(SPLITS)}
    return {split: index_of(split, chosen) for split, chosen in members.items() if len(chosen)}


def _listing_notes(files: Files, labelled: Labelled) -> list[Note]:
    notes = []
    ignored = np.ones(len(files.listing), bool)
    ignored[files.images] = ignored[labelled.read] = False
    if ignored.any():
        keys = files.keys(np.flatnonzero(ignored))
        notes.append(Note(f"Ignored {counted(len(keys), 'hidden or non-image file')}.", keys))
    if files.listing.saved_at is not None:
        minutes = max(int(time.time() - files.listing.saved_at) // 60, 0)
        age = counted(minutes, "minute") if minutes < 120 else counted(minutes // 60, "hour")
        notes.append(Note(f"Used the listing saved {age} ago. refresh=True lists again."))
    return notes
