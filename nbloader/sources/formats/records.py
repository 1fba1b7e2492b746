"""JSON objects with a field for the file, one a line or in a list, such as Hugging Face's metadata.jsonl."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from nbloader.errors import SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.formats import BY_SYNTAX, NO
from nbloader.sources.labelling.columns import SAMPLE_ROWS, Row, read_table
from nbloader.sources.labelling.entries import Cell, Entries
from nbloader.sources.labelling.label_file import LabelFile
from nbloader.sources.labelling.matching import Matcher

NAME = "JSON Lines, or a JSON list of objects"
# Numbers stay as they are written, like a table's cells.
_AS_TEXT: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda _: None}
_NESTED = "(nested)"


def fit(file: LabelFile) -> int:
    return BY_SYNTAX if re.match(r'\{\s*["}]|\[\s*[\[{\]]', file.head) else NO


def read(file: LabelFile, matcher: Matcher, spec: LoaderSpec) -> Entries:
    records = _records(file)
    top = list(islice(records, SAMPLE_ROWS))
    names = list(dict.fromkeys(name for _, record in top for name in record))
    if not names:
        return Entries([], str, None)

    def rows(some: Any) -> Iterator[Row]:
        return ((line, [_cell(record.get(name)) for name in names]) for line, record in some)

    entries = read_table(file, names, list(rows(top)), rows(records), matcher, spec)
    if file.head.startswith("["):
        entries.place = lambda entry, name=file.name: f"{name} item {entry + 1}"  # type: ignore[misc]
    if isinstance(entries.labels, list) and (_NESTED,) in entries.labels:
        raise SourceError(
            f"{entries.place(entries.labels.index((_NESTED,)))} has a nested value as its label. "
            "Name a field with text or numbers in label_column. For boxes, use COCO, YOLO or Ground Truth."
        )
    return entries


def _records(file: LabelFile) -> Iterator[tuple[int, dict[str, Any]]]:
    if not file.head.startswith("["):
        if file.suffix == ".json" and re.match(r"\{\s*[\r\n]", file.head):
            file.json()
            raise SourceError(
                f"{file.name} is one JSON object, but not COCO: it lacks images or annotations. Write an "
                'object for each image, as in {"file_name": "a.jpg", "label": "cat"}, each on its own line.'
            )
        return file.json_lines(**_AS_TEXT)
    records = file.json(**_AS_TEXT)
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise SourceError(f"{file.name} item {number} is not a JSON object. Write one for each image.")
    return enumerate(records, 1)


def _cell(value: Any) -> Cell:
    if isinstance(value, list) and all(isinstance(each, str | bool) for each in value):
        return tuple(map(str, value)) or ""
    if isinstance(value, list | dict):
        return (_NESTED,)
    return "" if value is None else str(value)
