"""Turns the cells of a label column into classes, tags, targets or captions, by the first rule that fits."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nbloader.errors import Keywords, Note, SourceError
from nbloader.formatting import composed, counted
from nbloader.options.spec import FIELDS
from nbloader.sources.model.columns import MISSING_WORDS, parse_numbers
from nbloader.sources.model.labels import Classes, Labels, NoLabels, Tags, Targets, Texts
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.reading import ReadOptions, unreadable_labels
from nbloader.sources.readers.cells import MOST_CLASSES, NESTED, Cell, tags_of
from nbloader.sources.readers.table import meaning_of
from nbloader.sources.readers.wording import (
    CAPTION_NAMES,
    LABEL_NAMES,
    LIKE_A_LABEL_NAME,
    are_long,
    are_sentences,
    tag_separator,
    written_list,
)

MOST_TAGS = 50_000
_MOST_TAGS_TIMES_ROWS = 2**31
_MOST_CLASSES_IN_A_CHOICE = 100
_TRUTHS = {"true": "1", "false": "0"}
_DRESSED_NUMBER = re.compile(r"[-+(]?[$€£¥]?\s?[-+]?[0-9][0-9.,'\u2019\s]*[%$€£¥)]?")
_INDEX = re.compile("0|[1-9][0-9]{0,5}")
_LIKE_A_LABEL = re.compile(r"label|class|categ|cls|id$|^y$|^\d+$")
_LIKE_A_QUANTITY = re.compile(
    r"(bone|real|apparent)?age|.*(count|price|score|angle|weight|years?|months?|days)|num(ber)?(of)?.+"
)


@dataclass(frozen=True, eq=False)
class LabelColumn:
    """The cells that are to become labels, and what is known about them.

    Attributes:
        cells: One for each row. Empty text is a missing label.
        place: Says where a row stands.
        name: The column's name, or None where the cells come from no column.
        is_guessed: Whether a rule chose the column, and not the user.
        decimal_comma: Whether 0,5 can be a number.
        are_floats: Whether the numbers are targets, even where all are whole.
        ordered_classes: The classes that the column's type declares, in their order.
        other_classes: Classes that no row needs to have.
        index_names: The class name that each whole number stands for.
    """

    cells: Sequence[Cell]
    place: Callable[[int], str]
    name: str | None = None
    is_guessed: bool = False
    decimal_comma: bool = False
    are_floats: bool = False
    ordered_classes: tuple[str, ...] = ()
    other_classes: tuple[str, ...] = ()
    index_names: Mapping[int, str] = field(default_factory=dict)


class ReadLabels(NamedTuple):
    """Some labels, with what was decided on the way to them."""

    labels: Labels
    notes: Sequence[Note] = ()
    separator: str | None = None  # where a rule found one


def labels_of(column: LabelColumn, options: ReadOptions) -> ReadLabels:
    """Returns a label for each cell. Each different cell is read once."""
    values = _Values(column, options)
    if not values.cells:
        return ReadLabels(NoLabels.of(len(column.cells)))
    if NESTED in values.cells:
        raise unreadable_labels(f"{values.place_of(NESTED)} has a nested value as its label.")
    read = next(filter(None, (rule(values) for rule in _RULES)))
    with_blank = read.labels.followed_by([read.labels.blank(1)])
    return read._replace(labels=with_blank.take(values.codes))


def holds_captions(name: str | None, texts: Sequence[str], count: int) -> bool:
    """Tells whether a column is one of captions. `texts` are the different ones among `count`."""
    if name is not None and CAPTION_NAMES.fullmatch(meaning_of(name)):
        return True
    return (2 * len(texts) > count or are_long(texts)) and are_sentences(texts)


class _Values:
    """The different cells of a column. `codes` gives each row's position among them, or -1 for none."""

    def __init__(self, column: LabelColumn, options: ReadOptions) -> None:
        self.column, self.options = column, options
        written = [cell for cell in dict.fromkeys([*column.cells, *column.other_classes]) if cell != ""]
        missing = self._words_for_missing(written)
        written = [cell for cell in written if cell not in missing]
        positions = defaultdict(lambda: -1, zip(written, range(len(written)), strict=True))
        self.codes = np.fromiter(map(positions.__getitem__, column.cells), np.int64, len(column.cells))
        self.cells = written
        if options.label_separator is not False:
            lists = list(map(written_list, written))
            if all(isinstance(cell, tuple) for cell in lists):
                self.cells = lists
        self.texts = [cell for cell in self.cells if isinstance(cell, str)]

    def _words_for_missing(self, cells: list[Cell]) -> set[Cell]:
        """Returns words such as NA where every other cell is a number. Among names they are names."""
        words = {cell for cell in cells if isinstance(cell, str) and cell.lower() in MISSING_WORDS}
        words -= {*(self.options.classes or ()), *self.column.ordered_classes}
        others = [str(cell) for cell in cells if cell not in words] if words else []
        if others and not np.isnan(parse_numbers(others, self.column.decimal_comma)).any():
            return set(words)
        return set()

    @cached_property
    def numbers(self) -> np.ndarray:
        """Holds each text as a number, or NaN where it is none."""
        return parse_numbers(self.texts, self.column.decimal_comma)

    @cached_property
    def counts(self) -> np.ndarray:
        """Holds the number of rows that have each cell."""
        return np.bincount(self.codes + 1, minlength=len(self.cells) + 1)[1:]

    @property
    def may_be_tags(self) -> bool:
        """Tells whether no option has said what a whole cell is."""
        are_named = set(self.options.classes or ()).issuperset(self.texts)
        return self.options.label_separator is None and not are_named

    def place_of(self, cell: Cell) -> str:
        return self.column.place(int(np.argmax(self.codes == self.cells.index(cell))))

    def refusal(self, cell: Cell, why: str, code: str, choices: Iterable[Keywords] = ()) -> SourceError:
        return SourceError(
            f"{self.place_of(cell)} has the label {cell!r:.80}, {why}", code=code, choices=choices
        )

    def as_classes(self, texts: Sequence[str]) -> list[Keywords]:
        """Returns the choice that makes classes of these texts, where they are few enough to show."""
        if not texts or len(texts) > _MOST_CLASSES_IN_A_CHOICE:
            return []
        numbers = np.nan_to_num(parse_numbers(texts, decimal_comma=False), nan=np.inf)
        return [{"classes": [text for _, text in sorted(zip(numbers.tolist(), texts, strict=True))]}]

    def as_targets(self) -> list[Keywords]:
        return [{"label_column": [self.column.name]}] if self.column.name else []


# The rules. Each returns the labels of the different cells, or None where it does not fit.


def _given_separator(values: _Values) -> ReadLabels | None:
    separator = values.options.label_separator
    if not isinstance(separator, str):
        return None
    read = _tags(values, separator)
    if any(len(tags_of(cell, separator)) > 1 for cell in values.cells):
        return read
    text = f"No label holds {separator!r}, so no image has several tags."
    return read._replace(notes=[Note(text, warning=True, code="separator-unused"), *read.notes])


def _lists(values: _Values) -> ReadLabels | None:
    """Lists of names or of class indices are tags, and other lists of numbers are vectors."""
    if len(values.texts) == len(values.cells):
        return None
    lists = [cell if isinstance(cell, tuple) else (cell,) for cell in values.cells]
    items = list({item for each in lists for item in each if item})
    numbers = parse_numbers([_TRUTHS.get(item.lower(), item) for item in items], values.column.decimal_comma)
    number_of = dict(zip(items, numbers.tolist(), strict=True))
    if _are_tags(values.column, lists, number_of):
        return _tags(values, None)
    return _vectors(values, lists, number_of)


def _are_tags(column: LabelColumn, lists: Sequence[tuple[str, ...]], number_of: Mapping[str, float]) -> bool:
    """`number_of` has every item of the lists, with NaN for one that is no number."""
    if column.are_floats:
        return False
    are_names = 2 * np.isnan(list(number_of.values())).sum() > len(number_of)
    if not number_of or are_names or column.index_names:
        return True
    # Class indices do not repeat within a list, and their lists differ in length, which vectors do not.
    if not all(map(_INDEX.fullmatch, number_of)) or any(len(set(each)) < len(each) for each in lists):
        return False
    return len(set(map(len, lists)) - {0}) > 1


def _vectors(values: _Values, lists: Sequence[tuple[str, ...]], number_of: Mapping[str, float]) -> ReadLabels:
    width = next((len(each) for each in lists if each), 1)
    vectors, is_whole = np.full((len(lists), width), np.nan), np.zeros(len(lists), bool)
    for row, items in enumerate(lists):
        if len(items) not in (0, width):
            why = f"but another has {counted(width, 'number')}. A vector must have one length."
            raise values.refusal(values.cells[row], why, "unlike-vectors")
        if items and all(items):
            vectors[row] = [number_of[item] for item in items]
            is_whole[row] = True
    _require_finite(values, vectors, is_whole)
    note = Note(f"Each label is a vector of {counted(width, 'float')}.", code="vectors")
    return ReadLabels(Targets(vectors.astype(np.float32)), [note])


def _ordered_classes(values: _Values) -> ReadLabels | None:
    positions = {name: position for position, name in enumerate(values.column.ordered_classes)}
    if not positions.keys() >= set(values.texts):
        return None
    indices = np.array([positions[text] for text in values.texts], np.int64)
    return ReadLabels(Classes(indices, values.column.ordered_classes))


def _class_indices(values: _Values) -> ReadLabels | None:
    numbers, column = values.numbers, values.column
    are_indices = (numbers == np.floor(numbers)) & (numbers >= 0) & (numbers < MOST_CLASSES)
    if column.are_floats or not are_indices.all():
        return None
    labels = Classes(numbers.astype(np.int64), numbered_classes(int(numbers.max()), column.index_names))
    if values.options.classes or column.index_names:
        return ReadLabels(labels)
    empty = [labels.classes[index] for index in np.flatnonzero(labels.counts() == 0).tolist()]
    if column.is_guessed and column.name and may_be_a_quantity(column.name, len(empty), len(labels.classes)):
        raise SourceError(
            f"The column {column.name!r:.80} holds whole numbers up to {len(labels.classes) - 1:,}, which "
            "may be float targets (a list in label_column) or class indices (its name alone).",
            code="targets-or-classes",
            choices=[*values.as_targets(), {"label_column": column.name}],
        )
    return ReadLabels(labels, empty_classes_note(labels, values.as_targets()))


def may_be_a_quantity(name: str, empty_classes: int, classes: int) -> bool:
    """Tells by its name and its gaps whether a column of whole numbers may measure something."""
    if _LIKE_A_LABEL.search(meaning_of(name)):
        return False
    return bool(_LIKE_A_QUANTITY.fullmatch(meaning_of(name))) or empty_classes > max(classes / 2, 10)


def empty_classes_note(labels: Classes, choices: Sequence[Keywords] = ()) -> list[Note]:
    """Tells where numbers are taken as class indices, and some of the indices have no image."""
    empty = [labels.classes[index] for index in np.flatnonzero(labels.counts() == 0).tolist()]
    if not empty:
        return []
    text = (
        f"The labels are used as they are, from 0 to {labels.classes[-1]}, "
        "which leaves {count} with no image."
    )
    if empty == ["0"]:  # They count from 1.
        return [Note(text, empty, False, "empty-classes", len(empty), "class")]
    return [Note(text, empty, True, "empty-classes", len(empty), "class", choices)]


def _given_classes(values: _Values) -> ReadLabels | None:
    """Where `classes` lists some of the cells as they are, the cells are names, unless they join those."""
    if set(values.options.classes or ()).isdisjoint(values.texts):
        return None
    if tags := _sure_tags(values):
        return tags
    _unsure_tags(values)
    return _names(values)


def _float_targets(values: _Values) -> ReadLabels | None:
    numbers = values.numbers
    if np.isnan(numbers).any():
        return None
    if (numbers == np.floor(numbers)).all() and not values.column.are_floats:
        odd = values.texts[int(np.argmax((numbers < 0) | (numbers >= MOST_CLASSES)))]
        why = f"but whole numbers are class indices, from 0 to {MOST_CLASSES - 1:,}."
        choices = [*values.as_classes(values.texts), *values.as_targets()]
        raise values.refusal(odd, why, "no-class-index", choices)
    _require_finite(values, numbers, np.ones(len(numbers), bool))
    note = Note("The labels are float targets.", code="targets")
    return ReadLabels(Targets(numbers.astype(np.float32)), [note])


def _unclear_numbers(values: _Values) -> None:
    """Refuses numbers that can be read in several ways, and a few words among numbers."""
    is_number = ~np.isnan(values.numbers)
    plain = [text for text, fits in zip(values.texts, is_number, strict=True) if fits]
    odd = [text for text, fits in zip(values.texts, is_number, strict=True) if not fits]
    choices = values.as_classes(values.texts)
    if all(map(_DRESSED_NUMBER.fullmatch, odd)):
        for separator in " ,":
            if separator in odd[0] and "." not in odd[0] and values.options.label_separator is None:
                choices.insert(0, {"label_separator": separator})
                break
        why = "which can be read in several ways. A number is written as in 1234.5."
        raise values.refusal(odd[0], why, "unclear-number", choices)
    if len(odd) <= len(plain):
        why = "among numbers. It may be a class, or may stand for no label, which an empty cell would say."
        if all(map(_INDEX.fullmatch, plain)):
            choices = [*values.as_classes(plain), *choices]
        raise values.refusal(odd[0], why, "word-among-numbers", choices)


def _captions(values: _Values) -> ReadLabels | None:
    if not holds_captions(values.column.name, values.texts, int(values.counts.sum())):
        return None
    note = Note("The labels are captions, which a batch holds as a list of strings.", code="captions")
    return ReadLabels(Texts(np.array(values.texts, object)), [note])


def _named_captions(values: _Values) -> ReadLabels | None:
    """A column that is named for captions holds them, even where they are digits."""
    if values.options.classes or not holds_captions(values.column.name, (), 0):
        return None
    return _captions(values)


def _sure_tags(values: _Values) -> ReadLabels | None:
    are_numbers = all(map(_DRESSED_NUMBER.fullmatch, values.texts))
    found = tag_separator(values.texts, "|;" if are_numbers else "|;,") if values.may_be_tags else None
    if found is None or not found.is_sure:
        return None
    return _tags(values, found.character)._replace(separator=found.character)


def _unsure_tags(values: _Values) -> None:
    found = tag_separator(values.texts, "|;, ") if values.may_be_tags else None
    if found is not None:
        choices: list[Keywords] = [{"label_separator": found.character}, {"label_separator": False}]
        why = "which may be several tags or the name of one class."
        raise values.refusal(found.example, why, "tags-or-classes", choices)


def _names(values: _Values) -> ReadLabels:
    for text in values.texts:
        if "\n" in text or "\r" in text:
            why = "which runs over several lines. Look for a quotation mark that is not closed."
            raise values.refusal(text, why, "open-quote")
    counts = dict(zip(values.texts, values.counts.tolist(), strict=True))
    class_of, notes = spellings(counts, values.options.classes or ())
    classes = tuple(sorted(set(class_of.values())))
    positions = {name: position for position, name in enumerate(classes)}
    labels = Classes(np.array([positions[class_of[text]] for text in values.texts], np.int64), classes)
    return ReadLabels(labels, [*notes, *_lone_classes_notes(values)])


_RULES: tuple[Callable[[_Values], ReadLabels | None], ...] = (
    _given_separator,
    _lists,
    _ordered_classes,
    _named_captions,
    _class_indices,
    _given_classes,
    _float_targets,
    _captions,
    _sure_tags,
    _unclear_numbers,
    _unsure_tags,
    _names,
)


# What several rules share


def numbered_classes(largest: int, names: Mapping[int, str]) -> tuple[str, ...]:
    """Returns the classes from 0 on. One that has no name is named by its number."""
    return tuple(composed(names.get(index, str(index))) for index in range(max([largest, *names]) + 1))


def _tags(values: _Values, separator: str | None) -> ReadLabels:
    lists = [tags_of(cell, separator) for cell in values.cells]
    counts = Counter[str]()
    for tags, rows in zip(lists, values.counts.tolist(), strict=True):
        counts.update(dict.fromkeys(tags, rows))
    notes: list[Note] = []
    if not counts:
        raise values.refusal(values.cells[0], "and no other has a tag either.", "no-labels")
    if counts.keys() <= set(values.column.ordered_classes):
        classes = values.column.ordered_classes
        class_of = {tag: tag for tag in counts}
    elif all(map(_INDEX.fullmatch, counts)):
        classes = numbered_classes(max(map(int, counts)), values.column.index_names)
        class_of = {tag: classes[int(tag)] for tag in counts}
    else:
        class_of, notes = spellings(counts, values.options.classes or ())
        classes = tuple(sorted(set(class_of.values())))
    require_few_tags(len(classes), len(values.codes))
    positions = {name: position for position, name in enumerate(classes)}
    vectors = np.zeros((len(lists), len(classes)), np.float32)
    for row, tags in enumerate(lists):
        vectors[row, [positions[class_of[tag]] for tag in tags]] = 1
    return ReadLabels(Tags(vectors, classes), [*notes, tags_note(classes)])


def tags_note(classes: Sequence[str]) -> Note:
    text = f"Each label is a vector with a 0 or 1 for each of {counted(len(classes), 'class')}."
    return Note(text, classes, code="tags")


def require_few_tags(tags: int, rows: int) -> None:
    if tags > MOST_TAGS or tags * rows > _MOST_TAGS_TIMES_ROWS:
        raise SourceError(
            f"The labels have {tags:,} different tags in {rows:,} rows. The limits are {MOST_TAGS:,} tags, "
            "and 2 billion for tags times rows.",
            code="limit",
        )


def spellings(counts: Mapping[str, int], given: Sequence[str]) -> tuple[dict[str, str], list[Note]]:
    """Returns the class of each name. Cat and "cat." are one, and so are hot_dog and "hot dog".

    The commonest spelling wins. Single letters stay apart, as a set of characters has both A and a. So do
    names that `classes` lists.
    """
    by_folded = defaultdict(list)
    for name in sorted(counts, key=lambda name: (name not in given, -counts[name], name)):
        words = re.split(r"\s+|(?<=[^\W_])_(?=[^\W_])", composed(name).casefold().rstrip(".").strip())
        folded = " ".join(words)
        by_folded[folded if len(folded) > 1 else composed(name)].append(name)
    class_of = {
        name: composed(name if name in given else names[0]) for names in by_folded.values() for name in names
    }
    respelt = [name for name in counts if class_of[name] != composed(name)]
    if not respelt:
        return class_of, []
    text = f"Took {some_of(respelt)} as {some_of(class_of[name] for name in respelt)}, spelt another way."
    return class_of, [Note(text, respelt, warning=True, code="respelt-classes")]


def _lone_classes_notes(values: _Values) -> list[Note]:
    """Deals with a column in which nearly every image is a class of its own, as with ids."""
    rows, column = int(values.counts.sum()), values.column
    if rows < 10 or np.count_nonzero(values.counts) < 0.8 * rows or values.options.classes:
        return []
    text = f"The labels are nearly all different: {len(values.texts):,} among {counted(rows, 'row')}."
    meaning = meaning_of(column.name or "")
    is_named_as_labels = meaning in LABEL_NAMES or LIKE_A_LABEL_NAME.fullmatch(meaning)
    # In a handful of rows, true classes differ that much by chance.
    if not (column.is_guessed and column.name) or is_named_as_labels or rows < 20:
        return [Note(f"{text} Each is a class of its own.", values.texts, True, "lone-classes")]
    choices: list[Keywords] = [{"label_column": column.name}]
    if column.name not in FIELDS and not values.options.options_use_labels:
        choices.insert(0, {"fields": ["image", column.name]})
    raise SourceError(
        f"{text} The column {column.name!r:.80} may hold text for each image, or classes that are that rare.",
        code="lone-classes",
        choices=choices,
    )


def _require_finite(values: _Values, numbers: np.ndarray, is_given: np.ndarray) -> None:
    fits = (np.abs(numbers) <= np.finfo(np.float32).max).reshape(len(numbers), -1).all(axis=1)
    if (is_given & ~fits).any():
        cell = values.cells[int(np.argmax(is_given & ~fits))]
        raise values.refusal(cell, "but float targets must be finite numbers, as in 1234.5.", "no-number")
