"""CSV and TSV, as spreadsheets and people write them."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources.formats import COULD_BE, NO
from nbloader.sources.index import Note
from nbloader.sources.labelling.columns import KEY_NAMES, SAMPLE_ROWS, Row, is_column_name, plain, read_table
from nbloader.sources.labelling.entries import Entries
from nbloader.sources.labelling.label_file import MOST_LINE_LENGTH, LabelFile
from nbloader.sources.labelling.matching import Matcher, has_image_suffix

NAME = "CSV or TSV"
_DELIMITERS = ",;\t|"
_MOST_COLUMNS = 50_000


def fit(file: LabelFile) -> int:
    is_table = file.suffix in (".csv", ".tsv") or not file.head.startswith(("{", "[", "<"))
    return COULD_BE if is_table else NO


def read(file: LabelFile, matcher: Matcher, spec: LoaderSpec) -> Entries:
    delimiter = delimiter_of(file)
    with open_rows(file, delimiter) as rows:
        return _read(file, delimiter, rows, matcher, spec)


def _read(
    file: LabelFile, delimiter: str, rows: Iterator[Row], matcher: Matcher, spec: LoaderSpec
) -> Entries:
    top = list(islice(rows, SAMPLE_ROWS))
    if not top:
        return Entries([], str, None)
    if max(len(cells) for _, cells in top) > _MOST_COLUMNS:
        raise SourceError(f"{file.name} has over {_MOST_COLUMNS:,} columns. Put each image on its own line.")
    start, has_header = _start([[cell.strip() for cell in cells] for _, cells in top], matcher, spec)
    names = [cell.strip() for cell in top[start][1]]
    if not has_header:
        names = [str(number) for number in range(1, len(names) + 1)]
    sample = list(_of_width(top[start + has_header :], len(names), file))
    entries = read_table(file, names, sample, _of_width(rows, len(names), file), matcher, spec)
    entries.decimal_comma = delimiter != ","
    if titles := [delimiter.join(cells) for _, cells in top[:start]]:
        entries.notes.append(
            Note(f"Skipped {counted(len(titles), 'line')} above the table in {file.name}.", titles)
        )
    return entries


def delimiter_of(file: LabelFile) -> str:
    from clevercsv import Detector

    top = (line[:2000] for _, line in islice(file.filled_lines(), 50))
    sample = "\n".join(line for line in top if not set(line).isdisjoint(_DELIMITERS))  # titles mislead it
    dialect = Detector().detect(sample, delimiters=list(_DELIMITERS)) if sample else None
    return (dialect and dialect.delimiter) or ","


@contextmanager
def open_rows(file: LabelFile, delimiter: str) -> Iterator[Iterator[Row]]:
    """Yields the file's rows, with csv's limit on a cell raised meanwhile: a mask can fill a cell."""
    before = csv.field_size_limit(MOST_LINE_LENGTH)
    try:
        yield _rows(file, delimiter)
    finally:
        csv.field_size_limit(before)


def _rows(file: LabelFile, delimiter: str) -> Iterator[Row]:
    """The rows that are not blank."""
    reader = csv.reader(file.lines(), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise SourceError(
            f"{file.line(line)} is not valid CSV ({error}). Check its quotation marks."
        ) from None


def _of_width(rows: Iterable[Row], width: int, file: LabelFile) -> Iterator[Row]:
    for line, cells in rows:
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise SourceError(
                    f"{file.line(line)} has {len(cells)} cells, but the table has {width}. "
                    "Put quotation marks around a value that holds the separator."
                )
            cells += [""] * (width - len(cells))
        yield line, cells


def _start(rows: list[list[str]], matcher: Matcher, spec: LoaderSpec) -> tuple[int, bool]:
    """Where the table starts, below any title, and whether that row is a header."""

    def names_image(cells: list[str]) -> bool:
        if any(map(has_image_suffix, cells)):
            return True
        return any(map(matcher.knows, cells)) and not any(KEY_NAMES.fullmatch(plain(cell)) for cell in cells)

    first_image = next((at for at, cells in enumerate(rows) if names_image(cells)), None)
    above = rows[:first_image]
    if not above:
        return 0, False
    filled = [sum(map(bool, cells)) for cells in rows[: len(above) + 1]]
    promises = [
        (sum(is_column_name(cell, spec) for cell in cells), filled[at]) for at, cells in enumerate(above)
    ]
    header = promises.index(max(promises))
    is_title = not promises[header][0] and filled[header] == 1 < filled[-1]
    return (first_image, False) if is_title and first_image else (header, True)
