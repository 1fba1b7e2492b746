"""Which columns of a table hold the file, the label and the split."""

import re
import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbloader.errors import SourceError, did_you_mean
from nbloader.options.spec import LoaderSpec
from nbloader.sources.index import Note
from nbloader.sources.labelled import NO_SPLIT, composed, split_number
from nbloader.sources.labelling.entries import Cell, Entries
from nbloader.sources.labelling.label_file import LabelFile
from nbloader.sources.labelling.matching import Matcher, has_image_suffix
from nbloader.sources.notes import some_of

SAMPLE_ROWS = 200
KEY_NAMES = re.compile(
    r"(image|img|photo|picture|file)s?(file)?(id|name|path|url|uri)?|fname|path|key|ur[il]"
)
_WEAK_KEY_NAMES = ("id", "name")
_LABEL_NAMES = ("label", "class", "category", "target")
_ROW_NUMBERS = ("", "id", "index", "unnamed:0")

Row = tuple[int, list[Any]]  # a line's number and its cells


class Columns(NamedTuple):
    key: int
    labels: list[int]
    split: int | None


def plain(name: str) -> str:
    """One spelling of a column's name."""
    return re.sub(r"[\s_#-]+", "", composed(name).casefold())


def is_column_name(cell: str, spec: LoaderSpec) -> bool:
    given = [spec.key_column or "id", *_given_labels(spec)]
    known = (*_WEAK_KEY_NAMES, *_LABEL_NAMES, "split", *map(plain, given))
    return plain(cell) in known or bool(KEY_NAMES.fullmatch(plain(cell)))


def read_table(
    file: LabelFile, names: Sequence[str], sample: Sequence[Row], rest: Iterable[Row], matcher: Matcher,
    spec: LoaderSpec,
) -> Entries:  # fmt: skip
    """Each row has a cell for each name: text, with spaces around it or not, or a tuple of text."""
    cells_of = [[_tidy(cells[column]) for _, cells in sample] for column in range(len(names))]
    key, labels, split = _choose(file, names, cells_of, matcher, spec)
    is_vector = isinstance(spec.label_column, tuple)
    ids, found, lines, splits = list[str](), list[Cell](), array("q"), array("b")
    for rows in (sample, rest):
        for line, cells in rows:
            if not isinstance(id := cells[key], str):
                raise SourceError(
                    f"{file.line(line)} has a list for {names[key]!r}. Name one image in each row."
                )
            ids.append(id.strip())
            lines.append(line)
            if is_vector:
                found.append(_vector([_tidy(cells[column]) for column in labels]))
            elif labels:
                found.append(_tidy(cells[labels[0]]))
            if split is not None:
                splits.append(_split(cells[split], cells[key], file, line, matcher))
    entries = Entries(ids, file.places(lines), found if labels else None)
    entries.splits = None if split is None else np.array(splits)
    if labels and spec.label_column is None and len(names) > 2:
        entries.notes.append(Note(f"Took {names[labels[0]]!r:.80} as the label column."))
    return entries


def _tidy(cell: Any) -> Any:
    return sys.intern(cell.strip()) if isinstance(cell, str) else cell


def _vector(cells: list[Any]) -> Cell:
    numbers = tuple(each for cell in cells for each in (cell if isinstance(cell, tuple) else [cell]))
    return numbers if all(numbers) else ""


def _split(cell: Any, id: str, file: LabelFile, line: int, matcher: Matcher) -> int:
    name = str(cell).strip()
    number = split_number(name)
    if number == NO_SPLIT and name and matcher.knows(id.strip()):
        raise SourceError(
            f"{file.line(line)} has the split {name!r:.80}. Write train, val or test there, or give the "
            "column another name."
        )
    return number


def _choose(
    file: LabelFile, names: Sequence[str], cells_of: list[list[Any]], matcher: Matcher, spec: LoaderSpec
) -> Columns:
    plain_names = [plain(name) for name in names]

    def named(option: str, name: str) -> int:
        found = [at for at, each in enumerate(names) if each == name]
        found = found or [at for at, each in enumerate(plain_names) if each == plain(name)]
        if len(found) > 1:
            raise SourceError(f"{file.name} has {len(found)} columns named {name!r}. Rename all but one.")
        if not found:
            hint = did_you_mean(name, names) or f" It has {some_of(names, 20)}."
            raise SourceError(f"{file.name} has no column {name!r}, which {option} names.{hint}")
        return found[0]

    labels = [named("label_column", name) for name in _given_labels(spec)]
    split = named("", "split") if "split" in plain_names else None
    split = None if split in labels else split
    texts = [{cell for cell in cells if isinstance(cell, str)} for cells in cells_of]
    others = [at for at in range(len(names)) if at != split and at not in labels]
    if spec.key_column:
        key = named("key_column", spec.key_column)
    else:
        unlike_labels = [at for at in others if plain_names[at] not in _LABEL_NAMES]
        key = _key_column(file, names, texts, unlike_labels or others or [0], matcher)
    if labels:
        return Columns(key, labels, split)

    others = [at for at in others if at != key and (plain_names[at] or any(cells_of[at]))]
    likely = [at for at in others if plain_names[at] in _LABEL_NAMES] or [
        at
        for at in others
        if plain_names[at] not in _ROW_NUMBERS and not any(map(has_image_suffix, texts[at]))
    ]
    likely = likely or [at for at in others if not plain_names[at] and at > key]
    if len(likely) > 1:
        listed = some_of((names[at] for at in likely), 20)
        raise SourceError(
            f"{file.name} has several columns that could be the label: {listed}. "
            f"Choose one, as in label_column={names[likely[0]]!r:.80}, or give a list of them for a vector."
        )
    return Columns(key, likely, split)


def _key_column(
    file: LabelFile, names: Sequence[str], texts: list[set[str]], columns: list[int], matcher: Matcher
) -> int:
    def promise(column: int) -> tuple[int, ...]:
        name, cells = plain(names[column]), texts[column]
        known = sum(map(matcher.knows, cells))
        by_name = 2 if KEY_NAMES.fullmatch(name) else 1 if name in _WEAK_KEY_NAMES else 0 if name else -1
        has_folders = any("/" in cell or "\\" in cell for cell in cells)
        return known > 0, any(map(has_image_suffix, cells)), by_name, known, has_folders

    promises = {column: promise(column) for column in columns}
    best = max(promises.values())
    tied = [column for column in columns if promises[column] == best]
    if best[0] and len(tied) > 1:
        raise SourceError(
            f"{file.name} has several columns that name images: {some_of(names[at] for at in tied)}. "
            f"Choose one, as in key_column={names[tied[0]]!r:.80}."
        )
    return tied[0]


def _given_labels(spec: LoaderSpec) -> Sequence[str]:
    return [spec.label_column] if isinstance(spec.label_column, str) else spec.label_column or ()
