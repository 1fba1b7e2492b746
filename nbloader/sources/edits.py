"""The CSV files that hold edits to a data set: the check and %browse write them, and loaders read them."""

import re
from typing import Any, NamedTuple

from nbloader.errors import SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.formats.delimited import delimiter_of, open_rows
from nbloader.sources.labelling.columns import plain
from nbloader.sources.labelling.label_file import LabelFile
from nbloader.storage.opening import open_file

# Apostrophes in front count too, so that text which has its own comes back with them.
_FORMULA = re.compile(r"'* *[=+\-@\t\r\n]")
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_TRUE = ("true", "t", "1", "1.0", "yes", "y", "x", "drop")
_FALSE = ("false", "f", "0", "0.0", "no", "n", "", "keep")


class Edit(NamedTuple):
    """One row of an edit file."""

    key: str
    drop: bool | None  # None where the file has no such column
    new_label: str | None  # None where the file has no such column, and "" where the cell is empty
    place: str  # such as "edits.csv line 7"


def guard_cell(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def unguard_cell(text: str) -> str:
    """Undoes `guard_cell`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def read_edits(location: str, spec: LoaderSpec | None = None) -> list[Edit]:
    """Reads the rows that have a key, from a path or URI. `spec` says how S3 is reached."""
    file = LabelFile.read(*open_file(location, spec or LoaderSpec(location)), None)
    with open_rows(file, delimiter_of(file)) as found:
        rows = list(found)
    start = next((at for at, (_, cells) in enumerate(rows) if "key" in map(plain, cells)), None)
    if start is None:
        raise SourceError(f"{file.url} has no column named key. Start it with the line: key,drop,new_label")
    names = list(map(plain, rows[start][1]))
    edits = []
    for line, cells in rows[start + 1 :]:
        place = file.line(line)
        if "".join(cells[len(names) :]).strip():
            raise SourceError(
                f"{place} has {len(cells)} cells, but the table has {len(names)}. "
                "Put quotation marks around a value that holds the separator."
            )
        row = dict.fromkeys(names, "") | dict(zip(names, map(_text, cells), strict=False))
        if row["key"]:
            drop = _truth(row["drop"], place) if "drop" in row else None
            edits.append(Edit(row["key"], drop, row.get("newlabel"), place))
    return edits


def _text(cell: str) -> str:
    # The bytes of a file name that are no Unicode were written as escapes.
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), unguard_cell(cell.strip()))


def _truth(cell: str, place: str) -> bool:
    if cell.lower() not in (*_TRUE, *_FALSE):
        raise SourceError(f"{place} has {cell!r:.80} under drop. Write true or false there.")
    return cell.lower() in _TRUE
