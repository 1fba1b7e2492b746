"""Reads the driving_log.csv of Udacity's simulator: three cameras, steering, throttle, brake and speed."""

import re
from dataclasses import replace

from nbloader.errors import SourceError
from nbloader.sources.keys.label_file import LabelFile
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.model.reading import Annotations, Fit, Holds, ReadOptions, Recognition
from nbloader.sources.readers.table import Table, meaning_of
from nbloader.sources.readers.tabular import read_tables
from nbloader.sources.readers.text_table import first_rows_of, tables_of

NAME = ""  # It is no format to convert labels to.
SUFFIXES = (".csv",)

_CENTRE_FRAME = re.compile(r"center_[\d_]+\.jpg")
#: The simulator writes no header. The published sample has one.
_UNNAMED_COLUMNS = list("1234567")


def recognise(file: LabelFile, source: ListedSource) -> Recognition | None:
    if file.suffix not in SUFFIXES or not any(map(source.matcher.knows, _CENTRE_FRAME.findall(file.head))):
        return None
    try:
        table = first_rows_of(file, source)
    except SourceError:
        return None
    return Recognition(Fit.BY_HEADER, Holds.LABELS) if _centre_and_steering(table) else None


def read(named: NamedFiles, source: ListedSource, options: ReadOptions) -> list[Annotations]:
    """Labels the centre camera's images with the steering angle, unless the options name other columns."""
    tables = tables_of(named, source, options)
    if columns := _centre_and_steering(tables[0]):
        centre, steering = columns
        key, label = options.key_column or centre, options.label_column or (steering,)
        options = replace(options, key_column=key, label_column=label)
    return read_tables(tables, source, options)


def _centre_and_steering(table: Table) -> tuple[str, str] | None:
    """Returns the names of those two columns, or None where the table is no such log."""
    filled = [name for name in table.columns if any(table.sample[name])]
    centre = [name for name in filled if _CENTRE_FRAME.search(str(table.sample[name][0]))]
    steering = [name for name in filled if meaning_of(name).startswith("steering")]
    if filled == _UNNAMED_COLUMNS and centre == ["1"]:
        steering = ["4"]
    if len(centre) != 1 or len(steering) != 1:
        return None
    return centre[0], steering[0]
