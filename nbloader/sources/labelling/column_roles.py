"""Chooses the columns of a table that hold the image, the label and the split."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nbloader.errors import SourceError, did_you_mean
from nbloader.options.spec import FIELDS, LoaderSpec
from nbloader.sources import box_tables
from nbloader.sources.columns import field_names, plain
from nbloader.sources.index import UNLABELLED
from nbloader.sources.labelling.entries import Cell
from nbloader.sources.labelling.matching import Matcher, has_image_suffix
from nbloader.sources.notes import some_of

if TYPE_CHECKING:
    from nbloader.sources.labelling.tables import Table

SAMPLE_ROWS = 200
KEY_NAMES = re.compile(
    r"(image|img|photo|picture|file)s?(file)?(id|name|path|url|uri)?|fname|path|key|ur[il]"
)
_WEAK_KEY_NAMES = ("id", "name")
_LABEL_NAMES = ("label", "class", "category", "target")
_ROW_NUMBERS = ("", "id", "index", "unnamed:0")
# NumPy's savetxt writes 1.000000000000000000e+00.
ONE = re.compile(r"1([.,]0*)?(e[-+]?0+)?|true", re.IGNORECASE)
_ZERO = re.compile(r"0([.,]0*)?(e[-+]?0+)?|false|", re.IGNORECASE)
_LIKE_LABEL = re.compile("label|class|categ|target")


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


def choose_columns(
    table: "Table", samples: list[list[Cell]], matcher: Matcher, spec: LoaderSpec, has_boxes: bool
) -> ColumnRoles:
    """Takes the columns that options name, and finds the others. `samples` has each one's first cells."""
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
    taken = set(map(plain, columns_in_use(spec)))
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


def _several_labels(table: "Table", likely: list[int], binary: list[int]) -> SourceError:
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


def _names_the_indices(table: "Table", indices: int, names: int) -> bool:
    """Tells whether one column holds class indices, and the other one name for each and no name twice."""
    pairs = set(zip(table.cells(indices), table.cells(names), strict=True)) - {(str(UNLABELLED), "")}
    if not all(isinstance(name, str) and name and re.fullmatch("[0-9]{1,6}", str(at)) for at, name in pairs):
        return False
    return len(pairs) == len({at for at, _ in pairs}) == len({name for _, name in pairs})


def _named(table: "Table", option: str, name: str) -> int:
    found = [at for at, each in enumerate(table.names) if each == name]
    found = found or [at for at, each in enumerate(table.names) if plain(each) == plain(name)]
    if len(found) > 1:
        raise SourceError(f"{table.name} has {len(found)} columns named {name!r}. Rename all but one.")
    if not found:
        hint = did_you_mean(name, table.names) or f" It has {some_of(filter(None, table.names), 20)}."
        raise SourceError(f"{table.name} has no column {name!r}, which {option} names.{hint}")
    return found[0]


def _key_column(table: "Table", texts: list[set[str]], columns: list[int], matcher: Matcher) -> int:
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


def _are_keys_of(table: "Table", keys: int, paths: int) -> bool:
    """Tells whether two columns name the same files, as the key and the path of to_pandas() do."""
    pairs = zip(table.cells(keys, SAMPLE_ROWS), table.cells(paths, SAMPLE_ROWS), strict=True)
    return all(
        str(path).endswith(str(key).partition("/")[2] or str(key)) and "." in key for key, path in pairs
    )


def _is_binary(table: "Table", column: int, key: int, matcher: Matcher) -> bool:
    """Tells whether a column holds only 0 and 1, in the rows that name an image."""
    for count in (SAMPLE_ROWS, None):
        cells = table.cells(column, count)
        others = {cell for cell in set(cells) if not (ONE.fullmatch(str(cell)) or _ZERO.fullmatch(str(cell)))}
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


def columns_in_use(spec: LoaderSpec) -> list[str]:
    """Returns the columns that options name for other purposes, and that are therefore not the label."""
    names = [name for name in field_names(spec) if name not in FIELDS]
    names += [spec.group_column] if isinstance(spec.group_column, str) else []
    return names + ([] if spec.sampling in ("uniform", "balanced") else [spec.sampling])
