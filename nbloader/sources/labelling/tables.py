"""Reads the rows of a table as entries, whichever kind of file or DataFrame it came from."""

import numbers
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbloader.errors import SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources import box_tables
from nbloader.sources.boxes import Boxes
from nbloader.sources.columns import Cells, TableColumns, plain
from nbloader.sources.files import composed
from nbloader.sources.labelling.column_roles import (
    ONE,
    SAMPLE_ROWS,
    ColumnRoles,
    choose_columns,
    columns_in_use,
)
from nbloader.sources.labelling.entries import Cell, Entries
from nbloader.sources.labelling.matching import Matcher
from nbloader.sources.labelling.values import holds_names
from nbloader.sources.notes import Note, some_of
from nbloader.sources.split_names import NO_SPLIT, loose_splits, split_number, splits_of_siblings
from nbloader.storage.listing import PackedStrings

MOST_COLUMNS = 50_000
_HELD_OUT_FLAGS = re.compile(r"is(train|training|val|valid|validation|test)")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]+,([0-9]{1,2}|[0-9]{4,})")
_THOUSANDS_POINT = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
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


def read_table(table: Table, matcher: Matcher, spec: LoaderSpec) -> Entries:
    """Returns an entry for each row, or for each image where the rows are boxes."""
    samples = [table.cells(column, SAMPLE_ROWS) for column in range(len(table.names))]
    has_boxes = box_tables.wanted(table.names, spec, dict(zip(table.names, samples, strict=True)))
    roles = choose_columns(table, samples, matcher, spec, has_boxes)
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
        ones = {cell for cells in columns for cell in set(cells) if ONE.fullmatch(str(cell))}
        entries.labels = [_ticked(names, cells, ones) for cells in zip(*columns, strict=True)]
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


def _ticked(names: list[str], cells: Sequence[Cell], ones: set[Cell]) -> Cell:
    """Returns the names of the columns in which a row has a 1."""
    if not any(cells):
        return ""
    return tuple(name for name, cell in zip(names, cells, strict=True) if cell in ones)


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
    with_comma = (str(cell) for cells in samples for cell in cells if "," in cell)
    if not table.decimal_comma or not any(map(_DECIMAL_COMMA.fullmatch, with_comma)):
        return []
    used, notes = set(map(plain, columns_in_use(spec))), []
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
