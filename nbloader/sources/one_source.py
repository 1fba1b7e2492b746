"""Takes one source from its listing to its samples: list, detect, read and join."""

import posixpath
import re
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from nbloader.errors import Note, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources.annotating import read_annotations
from nbloader.sources.choosing import one_of
from nbloader.sources.follow_ups import complete_choices
from nbloader.sources.join import Images, join
from nbloader.sources.keys.copies import without_copies
from nbloader.sources.keys.divisions import with_one_division
from nbloader.sources.keys.files import Files, OpenedSource, glob_matcher
from nbloader.sources.keys.listing import ListedSource, names_no_file
from nbloader.sources.keys.probing import spread
from nbloader.sources.keys.splits import (
    with_shard_splits,
)
from nbloader.sources.model.labels import NoLabels
from nbloader.sources.model.reading import ReadOptions
from nbloader.sources.model.samples import Samples
from nbloader.sources.one_reading import SourceContents, contents_of
from nbloader.sources.readers.box_corners import with_settled_box_format
from nbloader.sources.rivals import read_files
from nbloader.sources.shard_source import ShardSource
from nbloader.sources.shards.beside import ArchiveAndNeighbours
from nbloader.sources.shards.opening import PACKED_MARKS, open_listed, open_named, shard_contents
from nbloader.sources.shards.written import written_samples
from nbloader.sources.survey import label_readings, without_arrays_of_labels
from nbloader.storage.listing import Listing
from nbloader.storage.opening import normalize_source, open_folder

_NEEDS_DECODER = re.compile(r"\.(dcm|dicom|nii|nii\.gz|mha|nrrd|fits|exr|jp2|h5|npz|dng)$", re.IGNORECASE)
_LABEL_FILE = re.compile(r"\.(csv|tsv|lst|manifest|jsonl?|ya?ml|parquet)$", re.IGNORECASE)


def open_source(source: str, spec: LoaderSpec) -> OpenedSource:
    """Opens and lists a source. Only where a name shows an archive or shards is there more to find out."""
    location = normalize_source(source)
    if any(suffix in location.lower() for suffix in PACKED_MARKS):
        return open_named(location, spec)
    store = open_folder(location, spec)
    listing = store.list()
    keys = listing.keys.text.lower()
    if any(mark.encode() in keys for mark in PACKED_MARKS):
        return open_listed(store, listing, spec)
    return OpenedSource(store, listing)


def read_source(opened: OpenedSource, spec: LoaderSpec) -> SourceContents:
    """Returns the samples of one source, with the splits that lie within it."""
    try:
        return _read_opened(opened, spec)
    except SourceError as error:
        complete_choices(error, opened, spec, partial(_read_opened, opened))
        raise


def _read_opened(opened: OpenedSource, spec: LoaderSpec) -> SourceContents:
    if opened.is_written:
        samples = written_samples(opened.store, opened.listing, spec)
        contents = SourceContents(samples, samples.keys)
    elif opened.shards is not None:
        contents = _read_shards(opened, spec)
    else:
        files, about_copy = _files_of(opened, spec), list[Note]()
        if not (spec.asks_for_folders or spec.include):
            files, about_copy = without_copies(files, spec)
        files, about_division = with_one_division(files, spec)
        contents = read_files(files, spec).with_notes([*about_copy, *about_division])
        if isinstance(opened.store, ArchiveAndNeighbours):
            contents = replace(contents, samples=replace(contents.samples, store=opened.store.archive))
    contents = replace(contents, samples=with_settled_box_format(contents.samples))
    return contents.with_notes([*opened.notes, *_saved_listing_note(opened.listing)])


def label_packed(samples: Samples, beside: Listing, spec: LoaderSpec) -> SourceContents:
    """Joins `labels` to samples that are no plain files of one source. `beside` lists the other files."""
    files = _packed_files(samples, beside)
    parts = read_annotations(ListedSource(files, spec), spec.labels, ReadOptions.of(spec))
    return contents_of(join(Images(files, samples), parts, spec), samples.keys, parts)


def _packed_files(samples: Samples, beside: Listing) -> Files:
    files = Files.of(samples.store, Listing.join([samples.objects, beside]))
    return replace(files, images=np.arange(len(samples)), others=files.others[files.others >= len(samples)])


def _read_shards(opened: OpenedSource, spec: LoaderSpec) -> SourceContents:
    """Labels the samples by a table where one is named, or by their own labels, or by a table beside them."""
    assert opened.shards is not None
    beside = opened.listing.take(np.setdiff1d(np.arange(len(opened.listing)), opened.shards))
    source = ShardSource(shard_contents(opened.store, opened.listing.take(opened.shards), spec), spec)
    samples = with_shard_splits(source.unlabelled())
    own_labels = spec.replace(labels="auto", key_column=None, label_column=None, label_separator=None)
    if names_no_file(spec.labels):
        contents = SourceContents(source.with_own_labels(samples, spec), samples.keys)
        has_no_target = isinstance(contents.samples.labels, NoLabels) and not (samples.masks or samples.pairs)
        if spec.labels_text == "auto" and has_no_target and len(beside) and not len(samples.columns):
            listed = ListedSource(_packed_files(samples, beside), spec)
            if found := one_of(listed, label_readings(listed)).options:
                contents = label_packed(samples, beside, spec.replace(**found))
                contents = replace(contents, found={**found, **contents.found})
    else:
        contents = label_packed(samples, beside, spec)
        if isinstance(contents.samples.labels, NoLabels):  # The table only chooses samples.
            contents = label_packed(source.with_own_labels(samples, own_labels), beside, spec)
    samples = source.with_companions(contents.samples)
    return replace(contents, samples=samples, found={**source.found, **contents.found})


def _files_of(opened: OpenedSource, spec: LoaderSpec) -> Files:
    """Sorts the files. With a `decoder`, all those that `include` matches are images."""
    files = without_arrays_of_labels(Files.of(opened.store, opened.listing))
    if spec.decoder is not None and spec.include:
        is_included = glob_matcher(spec.include)
        # include="train/*" is not meant to make a sample of train/labels.csv.
        taken = np.array(
            [is_included(key) and not _LABEL_FILE.search(key) for key in files.keys(files.others)], bool
        )
        files = replace(
            files, images=np.union1d(files.images, files.others[taken]), others=files.others[~taken]
        )
    elif len(files.others) and not len(files.images):
        keys = files.keys(files.others[spread(len(files.others), 1000)])
        suffix = Counter(posixpath.splitext(key)[1] for key in keys).most_common(1)[0][0]
        text = f"{files.store.root} holds no images that nbloader knows, but {suffix or 'other'} files."
        if spec.decoder is not None:
            raise SourceError(
                f"{text} include says which the decoder gets.",
                code="no-images",
                choices=[{"include": f"*{suffix}"}],
            )
        if any(key.endswith(suffix) and _NEEDS_DECODER.search(key) for key in keys):
            raise SourceError(f'{text} For those, give decoder= and include="*{suffix}".', code="no-images")
    files.require_images()
    return files


def _saved_listing_note(listing: Listing) -> list[Note]:
    if listing.saved_at is None:
        return []
    minutes = max(int(time.time() - listing.saved_at) // 60, 0)
    age = counted(minutes, "minute") if minutes < 120 else counted(minutes // 60, "hour")
    text = f"Used the listing saved {age} ago, which lacks any file added since."
    return [Note(text, warning=True, code="saved-listing", choices=[{"refresh": True}])]
