"""Reads a source as `detect` found it. Where names leave a doubt, it compares the rivals by their samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from nbloader.errors import Keywords, Note, SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.agreement import fullest, groups_alike, shares_many_keys
from nbloader.sources.choosing import MOST_NAMED, Detection, SeveralReadings, holding, one_of
from nbloader.sources.detect import detect
from nbloader.sources.keys.false_classes import only_count
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource
from nbloader.sources.model.labels import Classes
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.reading import Holds, Reading
from nbloader.sources.model.samples import Samples
from nbloader.sources.one_reading import SourceContents, read_detected

_NEARLY_ALL = 0.9
_MOST_REFUSALS_IN_TURN = 2


def read_files(files: Files, spec: LoaderSpec) -> SourceContents:
    """Returns the samples of plain files by their one right reading, or refuses with the choices."""
    whole = ListedSource(files, spec)
    try:
        detection = detect(whole)
        contents = read_detected(whole, detection)
        if _label_the_one_full_folder(whole, contents.samples, detection.passed_over):
            return read_detected(whole, one_of(whole, detection.passed_over))
    except SeveralReadings as error:
        if (agreed := _read_if_agreed(whole, error.rivals)) is None:
            raise
        return agreed
    if detection.are_folders_doubtful:
        _require_no_other_labels(whole, contents.samples, detection.passed_over)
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


def _require_no_other_labels(source: ListedSource, by_folder: Samples, readings: Sequence[Reading]) -> None:
    """Refuses top folders as classes where files label the same images, and none as the folders do."""
    choices = []
    for options, samples in _each_reading(source, holding(readings, Holds.LABELS)):
        if not shares_many_keys(by_folder, samples):
            continue
        if not groups_alike(by_folder, samples):
            choices.append(options)
        # A table often has a column that repeats the folder of each patient or video, beside the label.
        elif "label_column" not in options or not only_count(by_folder.labels.classes):
            return
    if choices:
        typed = choices[0]["labels"]
        choices += [each.options for each in holding(readings, Holds.BOXES)]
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
        yield options, read_detected(source, Detection(options)).samples
    except SourceError as error:
        for choice in error.choices:
            if refusals_left and "labels" not in choice:
                yield from _read_by_each_choice(source, {**options, **choice}, refusals_left - 1)


def _read_if_agreed(source: ListedSource, rivals: Sequence[Keywords]) -> SourceContents | None:
    """Reads the source in each way. Where one says all that the others do, there is nothing to choose."""
    try:
        readings = [read_detected(source, Detection(options)) for options in rivals]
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
