"""Finds the columns of a table that hold the image, the label and the split, and reads them as entries."""

import numbers
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbloader.errors import SourceError, did_you_mean
from nbloader.options.spec import FIELDS, LoaderSpec
from nbloader.sources import box_tables
from nbloader.sources.boxes import Boxes
from nbloader.sources.columns import Cells, TableColumns, field_names
from nbloader.sources.columns import plain as plain
from nbloader.sources.files import composed
from nbloader.sources.index import UNLABELLED
from nbloader.sources.labelling.entries import Cell, Entries
from nbloader.sources.labelling.matching import Matcher, has_image_suffix
from nbloader.sources.labelling.values import holds_names
from nbloader.sources.notes import Note, some_of
from nbloader.sources.split_names import NO_SPLIT, loose_splits, split_number, splits_of_siblings
from nbloader.storage.listing import PackedStrings

SAMPLE_ROWS = 200
MOST_COLUMNS = 50_000
KEY_NAMES = re.compile(
    r"(image|img|photo|picture|file)s?(file)?(id|name|path|url|uri)?|fname|path|key|ur[il]"
)
_WEAK_KEY_NAMES = ("id", "name")
_LABEL_NAMES = ("label", "class", "category", "target")
_ROW_NUMBERS = ("", "id", "index", "unnamed:0")
_HELD_OUT_FLAGS = re.compile(r"is(train|training|val|valid|validation|test)")
# NumPy's savetxt writes 1.000000000000000000e+00.
_ONE = re.compile(r"1([.,]0*)?(e[-+]?0+)?|true", re.IGNORECASE)
_ZERO = re.compile(r"0([.,]0*)?(e[-+]?0+)?|false|", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]+,([0-9]{1,2}|[0-9]{4,})")
_THOUSANDS_POINT = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_LIKE_LABEL = re.compile("label|class|categ|target")
_NESTED = ("(nested)",)


@dataclass(frozen=True, eq=False)
class Table:
    """The named columns of a CSV, JSON or Parquet file, or of a DataFrame."""

    name: str  # for messages
    names: list[str]
    columns: list[Cells]
    place: Callable[[int], str]  # where a row stands, such as "labels.csv line 7"
    decimal_comma: bool = False
    early: int = MOST_COLUMNS  # how many of the columns the first rows have. Later ones are used only by name
    row_numbers: int | None = None  # a DataFrame's unnamed index of numbers, which seldom holds the ids
    categories: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # in their declared order

    def cells(self, column: int, count: int | None = None) -> list[Cell]:
        """Returns a column as labels and ids are written, or only its first `count` cells."""
        values = self.columns[column] if count is None else self.columns[column][:count]
        if isinstance(values, np.ndarray) and values.dtype.kind == "i":
            return list(map(str, values.tolist()))
        values = values.tolist() if isinstance(values, np.ndarray) else values
        with suppress(TypeError):  # Most columns hold nothing but text.
            return list(map(str.strip, values))
        return [value.strip() if isinstance(value, str) else cell_of(value) for value in values]


class ColumnRoles(NamedTuple):
    """The positions of the columns that have a meaning to us."""

    key: int
    labels: list[int]
    split: int | None
    is_one_hot: bool = False
    class_names: int | None = None  # the column that names the class of each index in the label column


def is_column_name(cell: str, spec: LoaderSpec) -> bool:
    given = [spec.key_column or "id", *_given_labels(spec)]
    known = (*_WEAK_KEY_NAMES, *_LABEL_NAMES, "split", *map(plain, given))
    return plain(cell) in known or bool(KEY_NAMES.fullmatch(plain(cell)))


def read_table(table: Table, matcher: Matcher, spec: LoaderSpec) -> Entries:
    """Returns an entry for each row, or for each image where the rows are boxes."""
    samples = [table.cells(column, SAMPLE_ROWS) for column in range(len(table.names))]
    has_boxes = box_tables.wanted(table.names, spec, dict(zip(table.names, samples, strict=True)))
    roles = _choose(table, samples, matcher, spec, has_boxes)
    ids = _ids(table, roles.key)
    entries = Entries(ids, table.place, None, decimal_comma=table.decimal_comma)
    if roles.split is not None:
        entries.splits = _splits(table, roles.split, ids, matcher)
    else:
        entries.notes += _split_column_warning(table, samples, roles, spec)
    if roles.key == table.row_numbers:
        text = f"No column of {table.name} names images, so its index is taken as their ids."
        entries.notes.append(Note(text, warning=ids[:2] == ["0", "1"]))
    entries.notes += _thousands_warnings(table, samples, roles, spec)
    named = {name: column for name, column in zip(table.names, table.columns, strict=True) if name}
    columns = entries.columns = TableColumns(named, np.arange(len(ids)), table.decimal_comma)
    if has_boxes:
        raw = {name: list(column) for name, column in named.items()}
        entries = box_tables.with_boxes(entries, raw, spec)
        first_rows = dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))
        entries.columns = columns.take(np.array([first_rows[id] for id in entries.ids], np.int64))
    elif roles.labels:
        _read_labels(table, roles, entries, spec)
    if not isinstance(entries.labels, Boxes) and (hint := box_tables.hint(table.names)):
        entries.label_hint = hint
        entries.notes.append(
            Note(f"{table.name} is read without boxes.{hint}", warning=spec.label_column is None)
        )
    return entries


def cell_of(value: Any) -> Cell:
    """Writes a value of JSON, pandas or Arrow as a CSV file would hold it."""
    if isinstance(value, float):
        return (
            "" if value != value else str(int(value) if value.is_integer() and abs(value) < 1e18 else value)
        )
    if isinstance(value, np.ndarray | np.generic):
        return cell_of(value.tolist())
    if isinstance(value, list | tuple | set | frozenset):
        if not all(isinstance(each, str | numbers.Real | np.bool_) for each in value):
            return _NESTED
        return tuple(str(cell_of(each)) for each in value)
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    return _NESTED if isinstance(value, dict) else "" if value is None else str(value).strip()


def _ids(table: Table, column: int) -> list[str]:
    ids: list[Any] = table.cells(column)
    if tuple in set(map(type, ids)):
        row = next(row for row, id in enumerate(ids) if isinstance(id, tuple))
        raise SourceError(
            f"{table.place(row)} has a list for {table.names[column]!r}. Name one image in each row."
        )
    return ids


def _read_labels(table: Table, roles: ColumnRoles, entries: Entries, spec: LoaderSpec) -> None:
    columns = [table.cells(column) for column in roles.labels]
    for cells, column in zip(columns, roles.labels, strict=True):
        if isinstance(table.columns[column], PackedStrings):  # One string for each class saves memory.
            cells[:] = map(sys.intern, cells)  # type: ignore[arg-type]
    names = [composed(table.names[column]) for column in roles.labels]
    for cells in columns:
        if _NESTED in cells:
            raise SourceError(
                f"{table.place(cells.index(_NESTED))} has a nested value as its label. Name a field with "
                "text or numbers in label_column."
                + (box_tables.hint(table.names) or " For boxes, use COCO, YOLO or Ground Truth.")
            )
    if roles.is_one_hot:
        entries.labels = [_ticked(names, cells) for cells in zip(*columns, strict=True)]
        entries.are_tags = entries.is_one_hot = True
        entries.class_order = tuple(names)
        entries.notes.append(Note(f"Took the columns {some_of(names)} as the classes.", names))
    elif roles.class_names is not None:
        pairs = list(zip(columns[0], table.cells(roles.class_names), strict=True))
        entries.labels = [index if name else "" for index, name in pairs]
        entries.names = {int(str(index)): str(name) for index, name in set(pairs) if name}
    elif isinstance(spec.label_column, tuple):
        entries.labels = list(map(_vector, zip(*columns, strict=True)))
    else:
        set_labels(entries, columns[0], spec)
        entries.class_order = table.categories.get(roles.labels[0], ())
        if spec.label_column is None and names[0] != "label" and sum(map(bool, table.names)) > 2:
            entries.notes.append(Note(f"Took {names[0]!r:.80} as the label column."))


def set_labels(entries: Entries, cells: list[Cell], spec: LoaderSpec) -> None:
    """Gives the entries one column of labels. An empty list means no tags, but a missing vector."""
    has_lists = tuple in set(map(type, cells))
    entries.are_tags = has_lists and (bool(spec.label_separator) or holds_names(cells))
    entries.labels = [cell or "" for cell in cells] if has_lists and not entries.are_tags else cells


def _ticked(names: list[str], cells: Sequence[Any]) -> Cell:
    if not any(cells):
        return ""
    return tuple(
        name for name, cell in zip(names, cells, strict=True) if cell != "0" and _ONE.fullmatch(str(cell))
    )


def _vector(cells: Sequence[Cell]) -> Cell:
    parts = tuple(each for cell in cells for each in (cell if isinstance(cell, tuple) and cell else [cell]))
    return parts if all(parts) else ""  # type: ignore[return-value]


def _splits(table: Table, column: int, ids: list[str], matcher: Matcher) -> np.ndarray:
    names = list(map(str, table.cells(column)))
    known = {name: split_number(name) for name in set(names)}
    if any(name and number == NO_SPLIT for name, number in known.items()):
        # Rows such as a total or a repeated header name no image, and their split does not matter.
        odd = [
            row
            for row, name in enumerate(names)
            if name and known[name] == NO_SPLIT and matcher.knows(ids[row])
        ]
        siblings = {name for name in known if known[name] != NO_SPLIT} | {names[row] for row in odd}
        known |= (odd and splits_of_siblings(siblings)) or {}
        if odd and known[names[odd[0]]] == NO_SPLIT:
            raise SourceError(
                f"{table.place(odd[0])} has the split {names[odd[0]]!r:.80}. Write train, val or test "
                "there, or give the column another name."
            )
    return np.array([known[name] for name in names], np.int8)


def _split_column_warning(
    table: Table, samples: list[list[Cell]], roles: ColumnRoles, spec: LoaderSpec
) -> list[Note]:
    """Warns of a column that divides the rows into splits under another name, such as subset or is_valid."""
    for column, name in enumerate(table.names):
        if column == roles.key or (column in roles.labels and spec.label_column):
            continue
        is_flag = _HELD_OUT_FLAGS.fullmatch(plain(name))
        if is_flag or all(loose_splits(str(cell)) for cell in set(samples[column]) if cell):
            values = (
                sorted({str(cell) for cell in table.cells(column) if cell}) if any(samples[column]) else []
            )
            if (is_flag and len(values) == 2) or (len(values) < 10 and splits_of_siblings(values)):
                text = (
                    f"The column {name!r:.80} holds {some_of(values)}, but is not read as the splits. For "
                    "that, give the table a column named split, with train, val or test."
                )
                return [Note(text, warning=True)]
    return []


def _thousands_warnings(
    table: Table, samples: list[list[Cell]], roles: ColumnRoles, spec: LoaderSpec
) -> list[Note]:
    """Warns of 1.200 in a column that is used, where the file writes its fractions with a comma."""
    if not table.decimal_comma or not any(
        _DECIMAL_COMMA.fullmatch(str(c)) for cells in samples for c in cells
    ):
        return []
    used, notes = set(map(plain, _columns_in_use(spec))), []
    for column, name in enumerate(table.names):
        cells = table.cells(column) if column in roles.labels or plain(name) in used else ()
        pointed = [str(cell) for cell in cells if "." in cell]
        if pointed and all(map(_THOUSANDS_POINT.fullmatch, pointed)):
            text = (
                f"The column {name!r:.80} has {pointed[0]}, which is read as a fraction, though {table.name} "
                "writes other fractions with a comma. If the point marks thousands, delete it."
            )
            notes.append(Note(text, warning=True))
    return notes


def _choose(
    table: Table, samples: list[list[Cell]], matcher: Matcher, spec: LoaderSpec, has_boxes: bool
) -> ColumnRoles:
    names, plain_names = table.names, [plain(name) for name in table.names]
    labels = [] if has_boxes else [_named(table, "label_column", name) for name in _given_labels(spec)]
    split = _named(table, "", "split") if "split" in plain_names[: table.early] else None
    split = None if split in labels else split
    texts = [{cell for cell in cells if isinstance(cell, str)} for cells in samples]
    others = [at for at in range(min(len(names), table.early)) if at != split and at not in labels]
    if spec.key_column:
        key = _named(table, "key_column", spec.key_column)
    else:
        unlike_labels = [at for at in others if plain_names[at] not in _LABEL_NAMES]
        key = _key_column(table, texts, unlike_labels or others or [0], matcher)
    if labels or has_boxes:
        return ColumnRoles(key, labels, split)

    others = [at for at in others if at != key and (plain_names[at] or any(samples[at]))]
    taken = set(map(plain, _columns_in_use(spec)))
    likely = [at for at in others if plain_names[at] in _LABEL_NAMES] or [
        at
        for at in others
        if plain_names[at] not in (*_ROW_NUMBERS, *taken) and not any(map(has_image_suffix, texts[at]))
    ]
    likely = likely or [at for at in others if not plain_names[at] and at > key]
    if likely and plain_names[likely[0]] not in _LABEL_NAMES and _wants_only_columns(spec):
        likely = []
    if [plain_names[at] for at in likely] == ["label", "class"]:  # as to_pandas() gives them
        if not any(table.cells(likely[1])):
            likely = likely[:1] if set(table.cells(likely[0])) != {str(UNLABELLED)} else []
        elif _names_the_indices(table, *likely):
            return ColumnRoles(key, likely[:1], split, class_names=likely[1])
    if len(likely) < 2:
        return ColumnRoles(key, likely, split)
    binary = [at for at in likely if _is_binary(table, at, key, matcher)]
    if binary == likely and len({names[at] for at in likely}) == len(likely):
        return ColumnRoles(key, likely, split, is_one_hot=True)
    if spec.fields and "label" not in field_names(spec):
        return ColumnRoles(key, [], split)
    raise _several_labels(table, likely, binary)


def _several_labels(table: Table, likely: list[int], binary: list[int]) -> SourceError:
    names = table.names
    example = names[min(likely, key=lambda at: (not _LIKE_LABEL.search(plain(names[at])), at in binary))]
    if len(binary) > 1:
        listed = some_of((names[at] for at in binary), 20)
        fix = (
            f"For a vector from those of 0 and 1, give label_column=[{listed}]. "
            f"For one alone, give its name, as in label_column={example!r:.80}."
        )
    else:
        fix = f"Choose one, as in label_column={example!r:.80}, or give a list of them for a vector."
    return SourceError(
        f"{table.name} has several columns that could be the label: "
        f"{some_of((names[at] for at in likely), 20)}. {fix}{box_tables.hint(names)}"
    )


def _names_the_indices(table: Table, indices: int, names: int) -> bool:
    """Tells whether one column holds class indices, and the other one name for each and no name twice."""
    pairs = set(zip(table.cells(indices), table.cells(names), strict=True)) - {(str(UNLABELLED), "")}
    if not all(isinstance(name, str) and name and re.fullmatch("[0-9]{1,6}", str(at)) for at, name in pairs):
        return False
    return len(pairs) == len({at for at, _ in pairs}) == len({name for _, name in pairs})


def _named(table: Table, option: str, name: str) -> int:
    found = [at for at, each in enumerate(table.names) if each == name]
    found = found or [at for at, each in enumerate(table.names) if plain(each) == plain(name)]
    if len(found) > 1:
        raise SourceError(f"{table.name} has {len(found)} columns named {name!r}. Rename all but one.")
    if not found:
        hint = did_you_mean(name, table.names) or f" It has {some_of(filter(None, table.names), 20)}."
        raise SourceError(f"{table.name} has no column {name!r}, which {option} names.{hint}")
    return found[0]


def _key_column(table: Table, texts: list[set[str]], columns: list[int], matcher: Matcher) -> int:
    def likeness(column: int) -> tuple[int, ...]:
        name, cells = plain(table.names[column]), texts[column]
        known = sum(map(matcher.knows, cells))
        rank = 2 if KEY_NAMES.fullmatch(name) else 1 if name in _WEAK_KEY_NAMES else 0 if name else -1
        has_folders = any("/" in cell or "\\" in cell for cell in cells)
        return known > 0, any(map(has_image_suffix, cells)), rank, known, has_folders

    by_name = {table.names[column]: column for column in columns}
    if {"key", "path"} <= by_name.keys() and _are_keys_of(table, by_name["key"], by_name["path"]):
        return by_name["key"]
    scores = {column: likeness(column) for column in columns}
    # Row numbers fit files named 0.jpg and 1.jpg by chance, so any column that looks like ids wins over them.
    if table.row_numbers in scores and any(max(score[1:3]) > 0 for score in scores.values()):
        del scores[table.row_numbers]
    best = max(scores.values())
    tied = [column for column in scores if scores[column] == best]
    if best[0] and len(tied) > 1:
        raise SourceError(
            f"{table.name} has several columns that name images: {some_of(table.names[at] for at in tied)}. "
            f"Choose one, as in key_column={table.names[tied[0]]!r:.80}."
        )
    return tied[0]


def _are_keys_of(table: Table, keys: int, paths: int) -> bool:
    """Tells whether two columns name the same files, as the key and the path of to_pandas() do."""
    pairs = zip(table.cells(keys, SAMPLE_ROWS), table.cells(paths, SAMPLE_ROWS), strict=True)
    return all(
        str(path).endswith(str(key).partition("/")[2] or str(key)) and "." in key for key, path in pairs
    )


def _is_binary(table: Table, column: int, key: int, matcher: Matcher) -> bool:
    """Tells whether a column holds only 0 and 1, in the rows that name an image."""
    for count in (SAMPLE_ROWS, None):
        cells = table.cells(column, count)
        others = {
            cell for cell in set(cells) if not (_ONE.fullmatch(str(cell)) or _ZERO.fullmatch(str(cell)))
        }
        pairs = zip(table.cells(key, count), cells, strict=True) if others else ()
        if not any(cells) or any(cell in others and matcher.knows(str(id)) for id, cell in pairs):
            return False
    return True


def _given_labels(spec: LoaderSpec) -> Sequence[str]:
    return [spec.label_column] if isinstance(spec.label_column, str) else spec.label_column or ()


def _wants_only_columns(spec: LoaderSpec) -> bool:
    """Tells whether `fields` names columns and nothing needs a label, as for a test set's table."""
    names = field_names(spec)
    uses = (spec.folds, spec.val_fraction, spec.classes, spec.relabel, spec.label_separator)
    return not (
        {*FIELDS, "mask"}.issuperset(names) or "label" in names or any(uses) or spec.sampling == "balanced"
    )


def _columns_in_use(spec: LoaderSpec) -> list[str]:
    """Returns the columns that options name for other purposes, and that are therefore not the label."""
    names = [name for name in field_names(spec) if name not in FIELDS]
    names += [spec.group_column] if isinstance(spec.group_column, str) else []
    return names + ([] if spec.sampling in ("uniform", "balanced") else [spec.sampling])
