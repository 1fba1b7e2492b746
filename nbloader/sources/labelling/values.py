"""Turns the cells of a label column into class indices, multi-label vectors or float targets."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources.columns import parse_numbers
from nbloader.sources.files import composed
from nbloader.sources.index import similar_classes_warning
from nbloader.sources.labelling.entries import Cell, Entries
from nbloader.sources.notes import Note, some_of

MOST_CLASSES = 1_000_000
TRUTHS = {"true": "1", "false": "0"}
_MOST_IN_VECTOR = 50_000
_MOST_IN_ALL_VECTORS = 2**31
_DRESSED_NUMBER = re.compile(r"[-+(]?[$€£¥]?\s?[-+]?[0-9][0-9.,'\u2019\s]*[%$€£¥)-]?")
_AS_NAMES = "If the labels are class names, list them in classes=."
_AS_TARGETS = "For float targets, give label_column a list, as in label_column=['label']."


class LabelValues(NamedTuple):
    """The labels of some entries, with the names of their classes if they have any."""

    labels: np.ndarray
    classes: tuple[str, ...] = ()
    notes: Sequence[Note] = ()


def class_id(value: object) -> int:
    """Reads a class index from 3, 3.0 or "3". Raises ValueError or TypeError for anything else."""
    number = float(value)  # type: ignore[arg-type]
    if not (0 <= number < MOST_CLASSES and number.is_integer()):
        raise ValueError
    return int(number)


def holds_names(cells: Sequence[Cell]) -> bool:
    """Tells whether the lists among these cells hold class names, and not the numbers of a vector."""
    texts = list({text for cell in cells if isinstance(cell, tuple) for text in cell if text})
    numbers = parse_numbers([TRUTHS.get(text.lower(), text) for text in texts], decimal_comma=False)
    return bool(np.isnan(numbers).sum() > len(texts) / 2)


def values_of(entries: Entries, chosen: np.ndarray, spec: LoaderSpec) -> LabelValues:
    """Returns the labels of the chosen entries. Each different cell is read once."""
    assert isinstance(entries.labels, list)
    cells = (
        entries.labels
        if len(chosen) == len(entries.labels)
        else [entries.labels[at] for at in chosen.tolist()]
    )
    codes_of = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
    codes = np.fromiter(map(codes_of.__getitem__, cells), np.int64, len(cells))

    def refusal(cell: Cell, why: str) -> SourceError:
        entry = int(chosen[np.argmax(codes == codes_of[cell])])
        return SourceError(f"{entries.place(entry)} has the label {cell!r:.80}, {why}")

    texts = [cell for cell in codes_of if isinstance(cell, str)]
    if spec.label_separator or entries.are_tags:
        values = _tag_vectors(list(codes_of), len(codes), entries, spec.label_separator, refusal)
    elif len(texts) < len(codes_of):
        values = _vectors(list(codes_of), entries, refusal)
    else:
        values = _single_values(texts, entries, spec.classes, refusal)
        if values.classes and spec.classes is None:
            doubts = _captions_warning(texts, len(codes)) or _tags_warning(texts)
            values = values._replace(notes=[*values.notes, *doubts])
    return values._replace(labels=values.labels[codes])


Refusal = Callable[[Cell, str], SourceError]


def _single_values(
    texts: list[str], entries: Entries, given: tuple[str, ...] | None, refusal: Refusal
) -> LabelValues:
    numbers = parse_numbers(texts, entries.decimal_comma)
    is_number = ~np.isnan(numbers)
    is_whole = numbers == np.floor(numbers)
    is_index = is_whole & (numbers >= 0) & (numbers < MOST_CLASSES)
    if set(entries.class_order).issuperset(texts):
        return LabelValues(np.array(list(map(entries.class_order.index, texts))), entries.class_order)
    if is_index.all() and not entries.are_floats:
        return _indices(numbers.astype(np.int64), entries.names, warn=given is None)
    if given and not set(given).isdisjoint(texts):
        return _names(texts, refusal)
    if is_number.all() and (entries.are_floats or not is_whole.all()):
        return LabelValues(_float32(numbers, texts, refusal), notes=[Note("The labels are float targets.")])
    if is_number.all():
        raise refusal(
            texts[int(np.argmin(is_index))],
            f"but whole numbers are class indices, from 0 to {MOST_CLASSES - 1:,}. {_AS_NAMES} {_AS_TARGETS}",
        )

    odd = [text for text, fits in zip(texts, is_number.tolist(), strict=True) if not fits]
    if all(_DRESSED_NUMBER.fullmatch(text) and not re.fullmatch(r"[0-9]+-", text) for text in odd):
        separator = next((each for each in " ," if each in odd[0]), None)
        tags = f" If they are tags, give label_separator={separator!r}." * bool(separator)
        raise refusal(
            odd[0], f"which can be read in several ways. Write numbers as in 1234.5. {_AS_NAMES}{tags}"
        )
    if len(odd) > len(texts) / 2:
        return _names(texts, refusal)
    if not is_whole[is_number].all():
        raise refusal(odd[0], f"among numbers. Leave it empty if it is missing. {_AS_NAMES}")
    text = f"Most labels are numbers, but not {some_of(odd)}. So all are class names, sorted as text."
    return _names(texts, refusal)._replace(notes=[Note(text, odd, warning=True)])


def _float32(numbers: np.ndarray, cells: Sequence[Cell], refusal: Refusal) -> np.ndarray:
    fits = (np.abs(numbers) <= np.finfo(np.float32).max).reshape(len(cells), -1).all(axis=1)
    if not fits.all():
        raise refusal(cells[int(np.argmin(fits))], "but float targets must be finite numbers, as in 1234.5.")
    return numbers.astype(np.float32)


def _indices(labels: np.ndarray, names: dict[int, str], warn: bool) -> LabelValues:
    classes = tuple(
        composed(names.get(number, str(number))) for number in range(max([labels.max(), *names]) + 1)
    )
    return LabelValues(labels, classes, gaps_warning(labels, classes, may_be_targets=not names) * warn)


def gaps_warning(labels: np.ndarray, classes: Sequence[str], may_be_targets: bool = False) -> list[Note]:
    """Warns where numbers are taken as class indices, and some of the indices have no image."""
    gaps = [classes[number] for number in np.setdiff1d(np.arange(len(classes)), labels).tolist()]
    text = (
        f"The labels are used as they are, from 0 to {len(classes) - 1}, which leaves "
        f"{counted(len(gaps), 'class')} with no image: {some_of(gaps)}."
    )
    if may_be_targets and len(gaps) > 1:
        text += f" {_AS_TARGETS}"
    return [Note(text, gaps, warning=True)] if gaps else []


def _names(texts: list[str], refusal: Refusal) -> LabelValues:
    for text in texts:
        if "\n" in text or "\r" in text:
            raise refusal(
                text, "which runs over several lines. Look for a quotation mark that is not closed."
            )
    classes = tuple(sorted(set(map(composed, texts))))
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[composed(text)] for text in texts], np.int64)
    return LabelValues(labels, classes, similar_classes_warning(classes))


def _captions_warning(texts: list[str], count: int) -> list[Note]:
    """Warns where nearly every image is a class of its own, as with captions or ids."""
    are_sentences = sum(len(text.split()) for text in texts[:100]) > 3 * len(texts[:100])
    least = 3 if are_sentences else 50 if all(map(str.isdecimal, texts)) else 10
    if count < least or len(texts) < 0.8 * count:
        return []
    text = (
        f"The labels are nearly all different, {len(texts):,} among {counted(count, 'row')}, so each is a "
        "class of its own. Check label_column. To get captions or ids in a batch, name their column in "
        "fields=."
    )
    return [Note(text, texts, warning=True)]


def _tags_warning(texts: list[str]) -> list[Note]:
    """Warns where classes such as "big red" are made of the same few words, which are then likely tags."""
    alone = set(texts)
    for separator in "|;, ":
        lists = {text: tags_of(text, separator) for text in texts if separator in text}
        joined = {text: tags for text, tags in lists.items() if len(tags) > 1}
        uses = Counter(tag for tags in joined.values() for tag in set(tags))
        are_tags = (
            any(alone.issuperset(tags) for tags in joined.values())
            or len({frozenset(tags) for tags in joined.values()})
            < len({tuple(tags) for tags in joined.values()})
            or (len(uses) < len(joined) and len(set(map(len, joined.values()))) > 1)
            # Names do hold spaces and commas, but hardly a bar or a semicolon.
            or (separator in "|;" and any(tag in alone or count > 1 for tag, count in uses.items()))
            or any(text.startswith("[") and text.endswith("]") for text in joined)
        )
        if are_tags:
            text = (
                f"Labels such as {next(iter(joined))!r:.80} look like several tags, but each combination is "
                f"one class. For a vector with a 0 or 1 for each tag, give label_separator={separator!r}."
            )
            return [Note(text, list(joined), warning=True)]
    return []


def tags_of(cell: Cell, separator: str | None) -> list[str]:
    """Splits a cell into its tags. pandas saves a list as ['big', 'red']."""
    if isinstance(cell, tuple):
        tags = list(cell)
    elif separator and cell.startswith("[") and cell.endswith("]"):
        tags = [tag.strip(" '\",") for tag in cell[1:-1].split(separator)]
    else:
        tags = cell.split(separator) if separator else [cell]
    return [composed(tag.strip()) for tag in tags if tag.strip()]


def _tag_vectors(
    cells: list[Cell], count: int, entries: Entries, separator: str | None, refusal: Refusal
) -> LabelValues:
    """Makes a vector of 0 and 1 from each cell's tags. `count` is the number of entries."""
    lists = [tags_of(cell, separator) for cell in cells]
    names = {tag for tags in lists for tag in tags}
    if not names:
        raise refusal(cells[0], "and no other has a tag either. Check label_column.")
    notes: Sequence[Note] = []
    if names <= set(entries.class_order):
        classes = entries.class_order
    elif all(re.fullmatch("0|[1-9][0-9]{0,5}", name) for name in names):
        _, classes, notes = _indices(np.array(list(map(int, names))), entries.names, warn=False)
        lists = [[classes[int(tag)] for tag in tags] for tags in lists]
    else:
        _, classes, notes = _names(
            sorted(names), lambda _, why: refusal(cells[0], f"or another has a tag {why}")
        )
    numbers = {name: number for number, name in enumerate(classes)}
    if entries.is_one_hot and all(len(tags) == 1 for tags in lists):
        return LabelValues(np.array([numbers[tags[0]] for tags in lists], np.int64), classes)
    if len(classes) > _MOST_IN_VECTOR or len(classes) * count > _MOST_IN_ALL_VECTORS:
        raise refusal(
            cells[0],
            f"one of {count:,} with {len(classes):,} different tags in all. The limits are "
            f"{_MOST_IN_VECTOR:,} tags, and 2 billion for tags times rows. Check label_column and "
            "label_separator.",
        )
    labels = np.zeros((len(cells), len(classes)), np.float32)
    for row, tags in enumerate(lists):
        labels[row, [numbers[tag] for tag in tags]] = 1
    text = f"Each label is a vector with a 0 or 1 for each of {counted(len(classes), 'class')}."
    if separator and max(map(len, lists)) == 1:
        note = Note(f"{text} No label holds {separator!r}: check label_separator.", classes, warning=True)
    elif entries.is_one_hot and max(map(len, lists)) == 1:
        note = Note(f"{text} They would be class indices, but some rows have no 1.", classes, warning=True)
    else:
        note = Note(text, classes)
    return LabelValues(labels, classes, [*notes, note])


def _vectors(cells: list[Cell], entries: Entries, refusal: Refusal) -> LabelValues:
    if entries.names:
        return _multi_hot(cells, entries.names, refusal)
    vectors = [cell if isinstance(cell, tuple) else (cell,) for cell in cells]
    width = len(vectors[0])
    for cell, vector in zip(cells, vectors, strict=True):
        if len(vector) != width:
            raise refusal(
                cell,
                f"but the first has {counted(width, 'number')}. Give all the same length. If they are "
                "tags, give label_separator=' '.",
            )
    codes_of = dict[str, int]()
    codes = [codes_of.setdefault(text, len(codes_of)) for vector in vectors for text in vector]
    numbers = parse_numbers([TRUTHS.get(text.lower(), text) for text in codes_of], entries.decimal_comma)
    note = Note(f"Each label is a vector of {counted(width, 'float')}.")
    return LabelValues(_float32(numbers[codes].reshape(-1, width), cells, refusal), notes=[note])


def _multi_hot(cells: list[Cell], names: dict[int, str], refusal: Refusal) -> LabelValues:
    """Makes vectors from cells that list the ids of an image's classes."""
    width, known = max(names) + 1, set(map(str, names))
    if width > _MOST_IN_VECTOR:
        raise refusal(cells[0], f"of {width:,} classes. The limit for a vector is {_MOST_IN_VECTOR:,}.")
    labels = np.zeros((len(cells), width), np.float32)
    for row, cell in enumerate(cells):
        if isinstance(cell, str) or not known.issuperset(cell):
            raise refusal(cell, "which is not a list of ids that the class-map names. Mend that line.")
        labels[row, list(map(int, cell))] = 1
    meanings = [f"{number}: {names.get(number, number)}" for number in range(width)]
    return LabelValues(
        labels, notes=[Note(f"Each label is a vector with a 0 or 1 for each of {width} classes.", meanings)]
    )
