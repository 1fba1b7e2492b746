"""Takes one of the readings that `detect` has made of a source, or refuses it with each as a choice."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nbloader.errors import Keywords, Note, SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.reading import Fit, Holds, Reading, unreadable_labels
from nbloader.sources.survey import is_log, is_named_like_labels

#: Files that count as labels only where no others do: a model's output, a log, VOC's lists of a class.
_SECONDARY = re.compile(r"(?i)(?<![a-z])(dets|detections|results?|logs?|imagesets|sample\.csv)(?![a-z])")
MOST_NAMED = 12
_MOST_FILES_COMPARED = 40_000


@dataclass(frozen=True)
class Detection:
    """What was found in a source.

    Attributes:
        options: The options to read it by, beyond the given ones. They are empty for class folders.
        set_apart: The rows of masks that lie beside class folders, and are no samples.
        notes: What else the source seems to hold.
        passed_over: The readings that class folders were preferred to.
        are_folders_doubtful: Whether their names or their lack of photos leave a table as likely.
        ways_out: Gives the choices for folders that gave way to label files, in case those are refused. It
            may read pictures, so it is called only then.
    """

    options: Keywords = field(default_factory=dict)
    set_apart: Sequence[int] | np.ndarray = ()
    notes: Sequence[Note] = ()
    passed_over: Sequence[Reading] = ()
    are_folders_doubtful: bool = False
    ways_out: Callable[[], Sequence[Keywords]] = tuple


class SeveralReadings(SourceError):
    """A source can be read in several ways.

    Attributes:
        rivals: The options of each, where all give labels of one kind and are few enough to be compared.
    """

    rivals: Sequence[Keywords] = ()


def asks_for_files(spec: LoaderSpec) -> bool:
    """Tells whether an option is given that means nothing without a label file."""
    named = (spec.key_column, spec.label_column, spec.label_separator, spec.keypoints, spec.coco_targets)
    return any(named) or spec.masks is True or spec.box_format != "auto"


def mentions(source: ListedSource, reading: Reading, words: Sequence[str]) -> bool:
    """Tells whether the start of a reading's first file has one of the words. One that is no text may."""
    start = NamedFiles(source.files, reading.rows).start(0)
    return not start.text or any(word.lower() in start.text.lower() for word in words)


def one_of(source: ListedSource, readings: Sequence[Reading]) -> Detection:
    """Returns the one main reading. Several are refused, and so are labels that no reader takes."""
    readable = [each for each in readings if each.holds > Holds.IDS]
    best = _preferred(source, readable)
    if len(best) == 1 and _may_be_a_log(source, best[0]):
        raise SourceError(
            f"{source.files.store.root} holds {_described(source, best[0])}, unless that is only a log.",
            code="several-readings",
            choices=[best[0].options, {"labels": "none"}],
        )
    unreadable = holding(readings, Holds.UNREADABLE)
    if len(best) == 1 and _is_outweighed(source, best[0], unreadable):
        raise _unreadable(source, unreadable, best[0].options)
    if len(best) == 1:
        return Detection(
            best[0].options, notes=offer(source, [each for each in readable if each is not best[0]])
        )
    if best:
        raise _several_readings(source, best)
    if unreadable:
        raise _unreadable(source, unreadable, *_without_arrays(source.files))
    return Detection()


def _unreadable(source: ListedSource, readings: Sequence[Reading], *choices: Keywords) -> SourceError:
    keys = [key for each in readings for key in source.files.keys(each.rows[:3])]
    cause = f"{source.files.store.root} holds files that look like labels: {some_of(keys, 4)}."
    return unreadable_labels(cause, *choices)


def _is_outweighed(source: ListedSource, reading: Reading, unreadable: Sequence[Reading]) -> bool:
    """Tells whether a table may be a tool's own record, beside labels in a format that is surely known."""
    is_any_table = reading.holds == Holds.LABELS and reading.fit == Fit.COULD_BE
    if not is_any_table or is_named_like_labels(source.files.listing.keys[int(reading.rows[0])]):
        return False
    return any(each.fit >= Fit.BY_CONTENT for each in unreadable)


def _may_be_a_log(source: ListedSource, reading: Reading) -> bool:
    return reading.fit < Fit.BY_HEADER and is_log(source.files.listing.keys[int(reading.rows[0])])


def _without_arrays(files: Files) -> list[Keywords]:
    """Offers the photos alone where arrays lie among them, since those may be more of the labels."""
    are_arrays = [key.endswith(".npy") for key in files.keys(files.images)]
    return [{"labels": "none", "exclude": "*.npy"}] if any(are_arrays) and not all(are_arrays) else []


def _several_readings(source: ListedSource, readings: list[Reading]) -> SeveralReadings:
    error = SeveralReadings(
        f"{source.files.store.root} can be read in several ways: it holds "
        f"{' and '.join(_described(source, each) for each in readings[:6])}.",
        code="several-readings",
        choices=[*(each.options for each in readings[:MOST_NAMED]), {"labels": "none"}],
    )
    are_few = len(readings) <= MOST_NAMED and sum(len(each.rows) for each in readings) <= _MOST_FILES_COMPARED
    kinds = {each.holds for each in readings}
    if are_few and len(kinds) == 1 and Holds.KEYPOINTS not in kinds:
        error.rivals = [each.options for each in readings]
    return error


def _preferred(source: ListedSource, readings: list[Reading]) -> list[Reading]:
    """Keeps the readings that the given options point to, and of those the main ones."""
    if source.spec.keypoints is True and (with_keypoints := holding(readings, Holds.KEYPOINTS)):
        return with_keypoints
    if asks_for_files(source.spec):
        readings = _not_holding(readings, Holds.MASKS)
    readings = _with_label_column(source, readings) or readings
    readings = _not_secondary(source, readings) or readings
    # COCO's boxes come before its keypoints, and those before its captions.
    if holding(readings, Holds.BOXES):
        return _not_holding(readings, Holds.KEYPOINTS, Holds.CAPTIONS)
    if holding(readings, Holds.KEYPOINTS):
        return _not_holding(readings, Holds.CAPTIONS)
    return readings


def holding(readings: Sequence[Reading], kind: Holds) -> list[Reading]:
    return [each for each in readings if each.holds == kind]


def _not_holding(readings: Sequence[Reading], *kinds: Holds) -> list[Reading]:
    return [each for each in readings if each.holds not in kinds]


def _with_label_column(source: ListedSource, readings: list[Reading]) -> list[Reading]:
    given = source.spec.label_column
    if not given or len(readings) < 2:
        return readings
    columns = [given] if isinstance(given, str) else given
    return [each for each in readings if mentions(source, each, columns)]


def _not_secondary(source: ListedSource, readings: list[Reading]) -> list[Reading]:
    keys = source.files.listing.keys
    return [each for each in readings if not _SECONDARY.search(keys[int(each.rows[0])])]


def _described(source: ListedSource, reading: Reading) -> str:
    where = source.files.listing.keys[int(reading.rows[0])]
    what = "masks" if "masks" in reading.options else reading.holds.name.lower()
    return f"{what} in {where}{' and others' if len(reading.rows) > 1 else ''}"


def offer(source: ListedSource, readings: Sequence[Reading]) -> list[Note]:
    """Returns a note that offers the readings which were not taken."""
    if not readings:
        return []
    text = f"Not used: {', '.join(_described(source, each) for each in readings[:4])}."
    return [Note(text, code="other-readings", choices=[each.options for each in readings[:4]])]
