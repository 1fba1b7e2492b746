"""Takes one source from its listing to its samples: list, detect, read and join."""

import posixpath
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from nbloader.errors import Keywords, Note, OptionError, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources.agreement import fullest, groups_alike, shares_many_keys
from nbloader.sources.annotating import needs_table, read_annotations
from nbloader.sources.choosing import MOST_NAMED, Detection, SeveralReadings, holding, one_of
from nbloader.sources.companions.attaching import SetApart, set_apart
from nbloader.sources.detect import detect, globs_of
from nbloader.sources.follow_ups import complete_choices
from nbloader.sources.join import Images, by_folders, join
from nbloader.sources.keys.false_classes import only_count
from nbloader.sources.keys.files import Files, OpenedSource, glob_matcher
from nbloader.sources.keys.listing import ListedSource, names_no_file
from nbloader.sources.keys.nested_copy import without_nested_copy
from nbloader.sources.keys.probing import spread
from nbloader.sources.keys.split_names import TEST, TRAIN, split_of_folder
from nbloader.sources.keys.splits import (
    split_folders,
    splits_of_label_files,
    with_shard_splits,
    with_splits_of_names,
)
from nbloader.sources.model.labels import Classes, NoLabels
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.reading import Annotations, Holds, Reading, ReadOptions
from nbloader.sources.model.samples import Samples
from nbloader.sources.readers.box_corners import with_settled_box_format
from nbloader.sources.shard_source import ShardSource
from nbloader.sources.shards.beside import ArchiveAndNeighbours
from nbloader.sources.shards.opening import PACKED_MARKS, open_listed, open_named, shard_contents
from nbloader.sources.shards.written import written_samples
from nbloader.sources.split_lists import lists_of_splits
from nbloader.sources.survey import label_readings, without_arrays_of_labels
from nbloader.storage.listing import Listing
from nbloader.storage.opening import normalize_source, open_folder

#: Pictures in formats that only a `decoder` can read, as against the documents that lie in any data set.
_UNREAD_SUFFIXES = (".dcm", ".jp2", ".jxl", ".exr", ".tga", ".dng", ".cr2", ".nef", ".arw", ".nii", ".fits")
_NEEDS_DECODER = re.compile(r"\.(dcm|dicom|nii|nii\.gz|mha|nrrd|fits|exr|jp2|h5|npz|dng)$", re.IGNORECASE)
_NEARLY_ALL = 0.9
_MOST_REFUSALS_IN_TURN = 2
_LABEL_FILE = re.compile(r"\.(csv|tsv|lst|manifest|jsonl?|ya?ml|parquet)$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class SourceContents:
    """All that a source holds, before any option chooses among its samples.

    Attributes:
        samples: The samples of every split.
        keys: Every key of the source, even of the files that the labels left out.
        found: The options that were chosen without being given.
        label_files: The names of the label files.
    """

    samples: Samples
    keys: Sequence[str]
    found: Keywords = field(default_factory=dict)
    label_files: Sequence[str] = ()

    def with_notes(self, notes: Sequence[Note]) -> "SourceContents":
        return replace(self, samples=self.samples.with_notes(notes))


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
            files, about_copy = without_nested_copy(files)
        contents = _read_files(files, spec).with_notes(about_copy)
        if isinstance(opened.store, ArchiveAndNeighbours):
            contents = replace(contents, samples=replace(contents.samples, store=opened.store.archive))
    contents = replace(contents, samples=with_settled_box_format(contents.samples))
    return contents.with_notes([*opened.notes, *_saved_listing_note(opened.listing)])


def label_packed(samples: Samples, beside: Listing, spec: LoaderSpec) -> SourceContents:
    """Joins `labels` to samples that are no plain files of one source. `beside` lists the other files."""
    files = _packed_files(samples, beside)
    parts = read_annotations(ListedSource(files, spec), spec.labels, ReadOptions.of(spec))
    return _contents(join(Images(files, samples), parts, spec), samples.keys, parts)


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


def _read_files(files: Files, spec: LoaderSpec) -> SourceContents:
    whole = ListedSource(files, spec)
    try:
        detection = detect(whole)
        contents = _read_detected(whole, detection)
        if _label_the_one_full_folder(whole, contents.samples, detection.passed_over):
            return _read_detected(whole, one_of(whole, detection.passed_over))
    except SeveralReadings as error:
        if (agreed := _read_if_agreed(whole, error.rivals)) is None:
            raise
        return agreed
    if detection.are_folders_doubtful:
        _require_no_other_labels(whole, contents.samples, holding(detection.passed_over, Holds.LABELS))
    return contents


def _label_the_one_full_folder(source: ListedSource, by_folder: Samples, readings: Sequence[Reading]) -> bool:
    """Tells whether one folder has nearly all the images, and a reading is about that folder alone.

    The other folders then hold a few pictures of some other kind, and are no classes beside it.
    """
    if not readings or not isinstance(by_folder.labels, Classes):
        return False
    counts = by_folder.labels.counts()
    if counts.max() < _NEARLY_ALL * counts.sum():
        return False
    is_in_others = by_folder.labels.values != counts.argmax()
    others = set(by_folder.keys.take(np.flatnonzero(is_in_others)))
    return any(
        shares_many_keys(by_folder, samples) and others.isdisjoint(samples.keys)
        for _, samples in _each_reading(source, readings)
    )


def _require_no_other_labels(source: ListedSource, by_folder: Samples, tables: Sequence[Reading]) -> None:
    """Refuses top folders as classes where files label the same images, and none as the folders do."""
    choices = []
    for options, samples in _each_reading(source, tables):
        if not shares_many_keys(by_folder, samples):
            continue
        if not groups_alike(by_folder, samples):
            choices.append(options)
        # A table often has a column that repeats the folder of each patient or video, beside the label.
        elif "label_column" not in options or not only_count(by_folder.labels.classes):
            return
    if choices:
        typed = choices[0]["labels"]
        raise SourceError(
            f"The folders {some_of(by_folder.labels.classes, 4)} in {source.files.store.root} may be "
            f"classes, but {typed if isinstance(typed, str) else typed[0]} labels their images otherwise.",
            code="folders-or-labels",
            choices=[*choices, {"labels": "folders"}],
        )


def _each_reading(source: ListedSource, readings: Sequence[Reading]) -> Iterator[tuple[Keywords, Samples]]:
    """Yields the samples of each label file. One that is refused is read by each choice, such as a column."""
    for reading in readings[:MOST_NAMED]:
        yield from _read_by_each_choice(source, reading.options, _MOST_REFUSALS_IN_TURN)


def _read_by_each_choice(
    source: ListedSource, options: Keywords, refusals_left: int
) -> Iterator[tuple[Keywords, Samples]]:
    try:
        yield options, _read_detected(source, Detection(options)).samples
    except SourceError as error:
        for choice in error.choices:
            if refusals_left and "labels" not in choice:
                yield from _read_by_each_choice(source, {**options, **choice}, refusals_left - 1)


def _read_if_agreed(source: ListedSource, rivals: Sequence[Keywords]) -> SourceContents | None:
    """Reads the source in each way. Where one says all that the others do, there is nothing to choose."""
    try:
        readings = [_read_detected(source, Detection(options)) for options in rivals]
    except SourceError:
        return None
    position = fullest([each.samples for each in readings])
    if position is None:
        return None
    others = [options for at, options in enumerate(rivals) if at != position]
    note = Note(
        "The source's other label files or masks say the same.", code="other-readings", choices=others
    )
    return readings[position].with_notes([note])


def _read_detected(whole: ListedSource, detection: Detection) -> SourceContents:
    files, spec = whole.files, whole.spec
    if len(detection.set_apart):
        files = replace(files, images=np.setdiff1d(files.images, detection.set_apart))
    found = spec.replace(**detection.options)
    companion_files = set_apart(whole.with_files(files, found))
    source = whole.with_files(companion_files.files, found)
    try:
        contents, parts = _labelled(source)
    except SourceError as error:
        raise _with_way_out(error, detection) from None
    if "labels" in detection.options:
        _require_most_labelled(source, contents.samples, detection)
    elif "masks" in detection.options:
        _require_most_masked(companion_files, detection)
    samples = companion_files.attach(contents.samples)
    if spec.split != "all":
        samples = with_splits_of_names(samples)
    read = [row for part in parts for row in part.read]
    samples = samples.with_notes([*detection.notes, *_ignored_files_notes(whole.files, read, spec)])
    return replace(contents, samples=samples, found={**detection.options, **contents.found})


def _labelled(source: ListedSource) -> tuple[SourceContents, list[Annotations]]:
    """Returns the samples, and the annotations that were read for them."""
    files, spec = source.files, source.spec
    parts = []
    if not names_no_file(spec.labels):
        parts = read_annotations(source, spec.labels, ReadOptions.of(spec))
    elif spec.key_column or spec.label_column:
        raise needs_table()
    elif spec.label_separator:
        raise OptionError("label_separator splits the labels of a table or function. Name that in labels=.")
    lists = lists_of_splits(source, parts)  # Whatever the labels are, held-out images must not train.
    if parts:
        return _contents(join(Images(files), parts, spec, lists), files.listing.keys, parts), [*parts, *lists]
    found = {}
    if lists and spec.labels_text == "auto" and all(each.splits is None for each in lists):
        names = [each.name for each in lists]
        if TRAIN in splits_of_label_files(names) and all(map(_has_only_ids, lists)):
            found["labels"] = names  # Lists with no labels give the same samples when they are named.
    return SourceContents(by_folders(files, spec, lists), files.listing.keys, found), lists


def _has_only_ids(listed: Annotations) -> bool:
    return listed.columns is not None and len(listed.columns) < 2


def _contents(samples: Samples, keys: Sequence[str], parts: Sequence[Annotations]) -> SourceContents:
    found = {name: value for part in parts for name, value in part.found.items()}
    return SourceContents(samples, keys, found, [part.name for part in parts if part.name])


def _with_way_out(error: SourceError, detection: Detection) -> SourceError:
    """Nobody asked for the labels that were found, so an error in them must not stand in the way."""
    error.choices += [dict(each.options) for each in detection.passed_over[:4]]
    is_about_splits = {"split": "all"} in error.choices  # The splits are read under any labels.
    has_way_out = is_about_splits or any("labels" in choice for choice in error.choices)
    if "labels" in detection.options and not has_way_out:
        error.choices.append({"labels": "none"})
    return error


def _require_most_labelled(source: ListedSource, samples: Samples, detection: Detection) -> None:
    """Refuses a file that names only a few of the images, as a list of damaged ones does."""
    files = source.files
    rows = files.wanted(files.images, source.spec.replace(split=None))
    splits = files.by_folder(rows, split_folders(files.folders_holding(files.images)).number_of)
    count = int(np.count_nonzero(splits != TEST))
    lacks_training = samples.splits is None or (TRAIN in splits and TRAIN not in samples.splits)
    if 4 * len(samples) < count and lacks_training:
        raise SourceError(
            f"{detection.options['labels']} looks like labels, but names only {len(samples):,} of "
            f"{counted(count, 'image')} in {files.store.root}.",
            code="few-labelled",
            choices=[detection.options, {"labels": "none"}],
        )


def _require_most_masked(found: SetApart, detection: Detection) -> None:
    """Refuses masks for only a few of the images, as the defects of a set for finding anomalies have."""
    lacking = [
        key for key in found.unpaired.get("masks", ()) if split_of_folder(key.rpartition("/")[0]) != TEST
    ]
    if len(lacking) > len(found.files.images):
        without_masks = {"labels": "folders", "exclude": globs_of([detection.options])}
        raise SourceError(
            f"{found.files.store.root} holds masks, but only for {len(found.files.images):,} images. "
            f"{len(lacking):,} have none, such as {lacking[0]}.",
            code="few-labelled",
            choices=[detection.options, without_masks, without_masks | {"labels": "none"}],
        )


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


def _ignored_files_notes(files: Files, read: Sequence[int], spec: LoaderSpec) -> list[Note]:
    is_ignored = np.ones(len(files.listing), bool)
    is_ignored[files.images] = is_ignored[np.array(read, np.int64)] = False
    keys = files.keys(np.flatnonzero(is_ignored))
    if not len(keys):
        return []
    notes = [Note("Ignored {count}.", keys, code="ignored", count=len(keys), noun="hidden or non-image file")]
    others = files.others[is_ignored[files.others]]
    unread = others[np.array([key.lower().endswith(_UNREAD_SUFFIXES) for key in files.keys(others)], bool)]
    if len(keys := files.keys(files.wanted(unread, spec))):
        suffixes = Counter(posixpath.splitext(key)[1].lower() for key in keys)
        text = (
            f"nbloader cannot decode {counted(len(keys), 'picture')} among them, ending in "
            f"{some_of(suffixes)}. To load those, give decoder= and include=."
        )
        notes.append(Note(text, keys, warning=True, code="needs-decoder"))
    return notes


def _saved_listing_note(listing: Listing) -> list[Note]:
    if listing.saved_at is None:
        return []
    minutes = max(int(time.time() - listing.saved_at) // 60, 0)
    age = counted(minutes, "minute") if minutes < 120 else counted(minutes // 60, "hour")
    text = f"Used the listing saved {age} ago, which lacks any file added since."
    return [Note(text, warning=True, code="saved-listing", choices=[{"refresh": True}])]
