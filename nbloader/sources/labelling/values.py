"""From the cells of a label column to class indices or float targets."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.sources.index import Note
from nbloader.sources.labelled import composed
from nbloader.sources.labelling.entries import Cell, Entries
from nbloader.sources.notes import some_of

MOST_CLASSES = 1_000_000
_MOST_IN_VECTOR = 50_000
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(e[+-]?[0-9]+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_DRESSED_NUMBER = re.compile(r"[-+(]?[$€£¥]?\s?[-+]?[0-9][0-9.,'\u2019\s]*[%$€£¥)-]?")
_AS_NAMES = "If the labels are class names, list them in classes=."


class Values(NamedTuple):
    labels: np.ndarray
    classes: tuple[str, ...] = ()
    notes: Sequence[Note] = ()


def class_id(value: object) -> int:
    """A class index, from 3, 3.0 or "3". Raises ValueError or TypeError for anything else."""
    number = float(value)  # type: ignore[arg-type]
    if not (0 <= number < MOST_CLASSES and number.is_integer()):
        raise ValueError
    return int(number)


def values_of(entries: Entries, chosen: np.ndarray, given_classes: tuple[str, ...] | None) -> Values:
    """The labels of the chosen entries. Each different cell is read once."""
    assert isinstance(entries.labels, list)
    cells, codes_of = entries.labels, dict[Cell, int]()
    codes = np.array([codes_of.setdefault(cells[entry], len(codes_of)) for entry in chosen.tolist()], int)

    def refusal(cell: Cell, why: str) -> SourceError:
        entry = int(chosen[np.argmax(codes == codes_of[cell])])
        return SourceError(f"{entries.place(entry)} has the label {cell!r:.80}, {why}")

    texts = [cell for cell in codes_of if isinstance(cell, str)]
    if len(texts) < len(codes_of):
        values = _vectors(list(codes_of), entries, refusal)
    else:
        values = _single_values(texts, entries, given_classes, refusal)
    return values._replace(labels=values.labels[codes])


Refusal = Callable[[Cell, str], SourceError]


def _single_values(
    texts: list[str], entries: Entries, given: tuple[str, ...] | None, refusal: Refusal
) -> Values:
    numbers = _numbers(texts, entries.decimal_comma)
    is_number = ~np.isnan(numbers)
    is_whole = numbers == np.floor(numbers)
    is_index = is_whole & (numbers >= 0) & (numbers < MOST_CLASSES)
    if is_index.all() and not entries.are_floats:
        return _indices(numbers.astype(np.int64), entries.names, warn=given is None)
    if given and not set(given).isdisjoint(texts):
        return _names(texts, refusal)
    if is_number.all() and (entries.are_floats or not is_whole.all()):
        return Values(_float32(numbers, texts, refusal), notes=[Note("The labels are float targets.")])
    if is_number.all():
        raise refusal(
            texts[int(np.argmin(is_index))],
            f"but whole numbers are class indices, from 0 to {MOST_CLASSES - 1:,}. {_AS_NAMES} For float "
            "targets, give label_column a list, as in label_column=['label'].",
        )

    odd = [text for text, fits in zip(texts, is_number.tolist(), strict=True) if not fits]
    if all(_DRESSED_NUMBER.fullmatch(text) and not re.fullmatch(r"[0-9]+-", text) for text in odd):
        raise refusal(odd[0], f"which can be read in several ways. Write numbers as in 1234.5. {_AS_NAMES}")
    if len(odd) > len(texts) / 2:
        return _names(texts, refusal)
    if not is_whole[is_number].all():
        raise refusal(odd[0], f"among numbers. Leave it empty if it is missing. {_AS_NAMES}")
    text = f"Most labels are numbers, but not {some_of(odd)}. So all are class names, sorted as text."
    return _names(texts, refusal)._replace(notes=[Note(text, odd, warning=True)])


def _numbers(texts: Sequence[str], decimal_comma: bool) -> np.ndarray:
    """NaN for what is not plainly a number."""
    texts = [text.replace("\u2212", "-") for text in texts]
    with_comma = [text for text in texts if "," in text]
    # 1,234 is a fraction only where other cells show that the comma is the decimal sign.
    if decimal_comma and not all(map(_THOUSANDS.fullmatch, with_comma)) and not any("." in t for t in texts):
        texts = [text.replace(",", ".") if _WITH_COMMA.fullmatch(text) else text for text in texts]
    return np.array([float(text) if _NUMBER.fullmatch(text) else np.nan for text in texts])


def _float32(numbers: np.ndarray, cells: Sequence[Cell], refusal: Refusal) -> np.ndarray:
    fits = (np.abs(numbers) <= np.finfo(np.float32).max).reshape(len(cells), -1).all(axis=1)
    if not fits.all():
        raise refusal(cells[int(np.argmin(fits))], "but float targets must be finite numbers, as in 1234.5.")
    return numbers.astype(np.float32)


def _indices(labels: np.ndarray, names: dict[int, str], warn: bool) -> Values:
    classes = tuple(
        composed(names.get(number, str(number))) for number in range(max([labels.max(), *names]) + 1)
    )
    gaps = [classes[number] for number in np.flatnonzero(~np.isin(range(len(classes)), labels))]
    text = (
        f"The labels are used as they are, from 0 to {len(classes) - 1}, which leaves "
        f"{counted(len(gaps), 'class')} with no image: {some_of(gaps)}."
    )
    return Values(labels, classes, [Note(text, gaps, warning=True)] if gaps and warn else [])


def _names(texts: list[str], refusal: Refusal) -> Values:
    for text in texts:
        if "\n" in text or "\r" in text:
            raise refusal(
                text, "which runs over several lines. Look for a quotation mark that is not closed."
            )
    classes = tuple(sorted(set(map(composed, texts))))
    numbers = {name: number for number, name in enumerate(classes)}
    spellings = defaultdict(list)
    for name in classes:
        spellings[" ".join(name.casefold().split())].append(name)
    alike = [name for names in spellings.values() if len(names) > 1 for name in names]
    note = Note(f"Some classes differ only in letter case or spaces: {some_of(alike)}.", alike, warning=True)
    return Values(
        np.array([numbers[composed(text)] for text in texts], np.int64), classes, [note] * bool(alike)
    )


def _vectors(cells: list[Cell], entries: Entries, refusal: Refusal) -> Values:
    if entries.names:
        return _multi_hot(cells, entries.names, refusal)
    vectors = [cell if isinstance(cell, tuple) else (cell,) for cell in cells]
    width = len(vectors[0])
    for cell, vector in zip(cells, vectors, strict=True):
        if len(vector) != width:
            raise refusal(cell, f"but the first has {counted(width, 'number')}. Give all the same length.")
    codes_of = dict[str, int]()
    codes = [codes_of.setdefault(text, len(codes_of)) for vector in vectors for text in vector]
    truths = {"true": "1", "false": "0"}
    numbers = _numbers([truths.get(text.lower(), text) for text in codes_of], entries.decimal_comma)
    note = Note(f"Each label is a vector of {counted(width, 'float')}.")
    return Values(_float32(numbers[codes].reshape(-1, width), cells, refusal), notes=[note])


def _multi_hot(cells: list[Cell], names: dict[int, str], refusal: Refusal) -> Values:
    """Each cell lists the ids of an image's classes."""
    width, known = max(names) + 1, set(map(str, names))
    if width > _MOST_IN_VECTOR:
        raise refusal(cells[0], f"of {width:,} classes. The limit for a vector is {_MOST_IN_VECTOR:,}.")
    labels = np.zeros((len(cells), width), np.float32)
    for row, cell in enumerate(cells):
        if isinstance(cell, str) or not known.issuperset(cell):
            raise refusal(cell, "which is not a list of ids that the class-map names. Mend that line.")
        labels[row, list(map(int, cell))] = 1
    meanings = [f"{number}: {names.get(number, number)}" for number in range(width)]
    return Values(
        labels, notes=[Note(f"Each label is a vector with a 0 or 1 for each of {width} classes.", meanings)]
    )
