"""Reads the plain files of a source in one given way: its labels, its lists of splits and its masks."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nbloader.errors import Keywords, Note, OptionError, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources.annotating import needs_table, read_annotations
from nbloader.sources.choosing import Detection
from nbloader.sources.companions.attaching import SetApart, set_apart
from nbloader.sources.folders_or_files import globs_of
from nbloader.sources.join import Images, by_folders, join
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource, names_no_file
from nbloader.sources.keys.split_names import TEST, TRAIN, split_of_folder
from nbloader.sources.keys.splits import (
    split_folders_of,
    splits_of_label_files,
    with_splits_of_names,
)
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.reading import Annotations, ReadOptions
from nbloader.sources.model.samples import Samples
from nbloader.sources.split_lists import lists_of_splits

#: Pictures in formats that only a `decoder` can read, as against the documents that lie in any data set.
_UNREAD_SUFFIXES = (".dcm", ".jp2", ".jxl", ".exr", ".tga", ".dng", ".cr2", ".nef", ".arw", ".nii", ".fits")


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


def read_detected(whole: ListedSource, detection: Detection) -> SourceContents:
    """Returns what the source holds under the options that were found, as if the user had given them."""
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
        samples = join(Images(files), parts, spec, lists)
        return contents_of(samples, files.listing.keys, parts), [*parts, *lists]
    found = {}
    if lists and spec.labels_text == "auto" and all(each.splits is None for each in lists):
        names = [each.name for each in lists]
        if TRAIN in splits_of_label_files(names) and all(map(_has_only_ids, lists)):
            found["labels"] = names  # Lists with no labels give the same samples when they are named.
    return SourceContents(by_folders(files, spec, lists), files.listing.keys, found), lists


def _has_only_ids(listed: Annotations) -> bool:
    return listed.columns is not None and len(listed.columns) < 2


def contents_of(samples: Samples, keys: Sequence[str], parts: Sequence[Annotations]) -> SourceContents:
    """Returns the samples with the names of their label files, and with what the readers chose."""
    found = {name: value for part in parts for name, value in part.found.items()}
    return SourceContents(samples, keys, found, [part.name for part in parts if part.name])


def _with_way_out(error: SourceError, detection: Detection) -> SourceError:
    """Nobody asked for the labels that were found, so an error in them must not stand in the way."""
    error.choices += [dict(each.options) for each in detection.passed_over[:4]]
    is_about_splits = {"split": "all"} in error.choices  # The splits are read under any labels.
    has_way_out = is_about_splits or any("labels" in choice for choice in error.choices)
    if "labels" in detection.options and not has_way_out:
        error.choices += [dict(each) for each in detection.ways_out() if each != {"labels": "none"}]
        error.choices.append({"labels": "none"})
    return error


def _require_most_labelled(source: ListedSource, samples: Samples, detection: Detection) -> None:
    """Refuses a file that names only a few of the images, as a list of damaged ones does."""
    files = source.files
    rows = files.wanted(files.images, source.spec.replace(split=None))
    splits = files.by_folder(rows, split_folders_of(files).number_of)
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
