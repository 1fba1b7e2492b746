"""Finds which image each row of a table is about, and which split it is in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nbloader.errors import SourceError
from nbloader.sources.keys.listing import ListedSource
from nbloader.sources.keys.match import has_image_suffix
from nbloader.sources.keys.namesakes import stem_of
from nbloader.sources.keys.split_names import (
    are_split_numbers,
    is_named_as_division,
    is_numbered_column,
    is_split_column,
    splits_of_column,
)
from nbloader.sources.model.labels import NoLabels
from nbloader.sources.model.reading import Annotations, ReadOptions
from nbloader.sources.readers.cells import Cell
from nbloader.sources.readers.column_roles import (
    Knows,
    LabelColumns,
    given_labels,
    is_row_numbers,
    key_column,
)
from nbloader.sources.readers.table import Table, meaning_of
from nbloader.sources.readers.wording import LABEL_NAMES, LIKE_A_LABEL_NAME

_has_digit = re.compile(r"\d").search
_SUMS = re.compile(
    r"((grand|sub) ?)?(totals?|sum|summe|gesamt|count|mean|average|合计|合計)\W*", re.IGNORECASE
)
_CAPTION_NUMBER = re.compile(r"#\d+$")  # Flickr8k names an image's captions a.jpg#0, a.jpg#1 and so on.


@dataclass(frozen=True, eq=False)
class TableRows:
    """A table with an entry for each row, so far without labels."""

    table: Table
    annotations: Annotations
    key: str
    strays: Sequence[int] = ()  # the rows that are about no image, such as a total or a repeated header
    label_columns: LabelColumns = field(default_factory=LabelColumns)


def is_numbers_of_division(table: Table, name: str) -> bool:
    """Tells whether a file such as partition.txt has a few numbers in the one column beside its images."""
    if len(table.columns) != 2 or not is_named_as_division(stem_of(table.name)):
        return False
    meaning = meaning_of(name)
    if meaning in LABEL_NAMES or LIKE_A_LABEL_NAME.fullmatch(meaning) or "fold" in meaning:
        return False
    return are_split_numbers(table.sample[name])


def rows_of(table: Table, source: ListedSource, options: ReadOptions) -> TableRows:
    """Returns an entry for each row, with its id and its split."""
    if not len(table):
        raise SourceError(f"{table.title} names no images. Check that it is the label file.", code="no-rows")
    knows = source.matcher.knows
    key = key_column(table, knows, options)
    ids = ids_in(table, key)
    if not options.key_column and is_row_numbers(table, key):
        _require_true_ids(table, key, ids, source)
    strays = stray_rows(ids, key, knows)
    annotations = Annotations(ids, NoLabels.of(len(ids)), table.place, table.name, notes=table.notes)
    if (name := split_column_of(table, key, options)) and options.needs_splits:
        cells = list(map(str, emptied(strays, table.cells(name))))
        try:
            splits = splits_of_column(name, cells, table.place, table.name)
        except SourceError as error:
            if name.isdecimal():  # Only the file's name speaks against classes.
                error.choices.append({"labels": source.unmistakable(table.name), "label_column": name})
            raise
        if splits is not None:
            is_final = is_numbered_column(name, cells)
            annotations = replace(annotations, splits=splits, split_column=None if is_final else name)
    return TableRows(table, annotations, key, strays)


def ids_in(table: Table, key: str) -> list[str]:
    """Returns the cells of the key column as the names of images."""
    cells = table.cells(key)
    if tuple in set(map(type, cells)):
        row = next(row for row, cell in enumerate(cells) if isinstance(cell, tuple))
        raise SourceError(
            f"{table.place(row)} has a list for {key!r}. Name one image in each row.", code="list-of-images"
        )
    ids: list[str] = cells  # type: ignore[assignment]
    if ids[0] != (first := _CAPTION_NUMBER.sub("", ids[0])) and has_image_suffix(first):
        return [_CAPTION_NUMBER.sub("", id) for id in ids]
    return ids


def _require_true_ids(table: Table, key: str, ids: list[str], source: ListedSource) -> None:
    """Refuses an unnamed index that fits the files only as any row numbers would."""
    counts_from_zero = set(ids) == set(map(str, range(len(ids))))
    if not counts_from_zero and len(set(ids)) == len(source.files.images):
        return
    if any(map(source.matcher.knows, ids[:1000])):
        raise SourceError(
            f"No column of {table.name or 'the DataFrame'} names images. Its index fits their names, but it "
            "may only number the rows.",
            code="row-numbers",
            choices=[{"key_column": key}],
        )


def stray_rows(ids: list[str], key: str, knows: Knows) -> list[int]:
    """Returns the rows that are about no image at all, unlike those whose image is merely not here."""
    known = [id for id in ids[:200] if knows(id)]
    if known and all("." in id for id in known):
        unlike = [row for row, id in enumerate(ids) if "." not in id]
    elif known and all(map(_has_digit, known)):
        unlike = [row for row, id in enumerate(ids) if not _has_digit(id)]
    else:
        unlike = [row for row, id in enumerate(ids) if id in ("", key) or _SUMS.fullmatch(id)]
    return [row for row in unlike if not knows(ids[row])]


def emptied(rows: Sequence[int], cells: list[Cell]) -> list[Cell]:
    """Empties the cells of these rows, in place."""
    for row in rows:
        cells[row] = ""
    return cells


def split_column_of(table: Table, key: str, options: ReadOptions) -> str | None:
    """Returns the column of splits. One that is named split comes before one such as is_valid."""
    labels = {table.find(name) for name in given_labels(options)}
    names = [name for name in table.columns if name != key and name not in labels]
    found = [
        name
        for name in names
        if is_split_column(name, _split_cells(table, name, key)) or is_numbers_of_division(table, name)
    ]
    return min(found, key=lambda name: meaning_of(name) != "split", default=None)


def _split_cells(table: Table, name: str, key: str) -> list[Cell]:
    """Returns the cells that show whether a column holds splits, which a header that comes again does not."""
    cells = [cell for cell, id in zip(table.sample[name], table.sample[key], strict=True) if id != key]
    if meaning_of(name) in ("label", "class", "category") and len(set(cells)) < 2:
        return []  # They are photos of trains.
    return cells
