"""Reads CSV, TSV, aligned text and plain lists of files, as spreadsheets and people write them."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from nbloader.errors import SourceError
from nbloader.sources.keys.label_file import LabelFile
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.keys.match import has_image_suffix
from nbloader.sources.model.columns import object_array
from nbloader.sources.model.reading import (
    Annotations,
    Fit,
    Holds,
    ReadOptions,
    Recognition,
    unreadable_labels,
)
from nbloader.sources.readers.aligned_text import is_spaced, spaced_rows
from nbloader.sources.readers.csv_rows import Row, delimiter_of, of_width, open_rows
from nbloader.sources.readers.headers import Header, find_header
from nbloader.sources.readers.table import SAMPLE_ROWS, Table
from nbloader.sources.readers.table_glance import recognise_table
from nbloader.sources.readers.tabular import read_tables

NAME = "CSV, TSV, aligned text or a list of files"
SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list")

_FENCED_JSON = re.compile(r"^(```|~~~).*\s+[{\[]", re.MULTILINE)
_ONLY_NUMBERS = re.compile(r"[-+.\d\s]+")
_FOLDERS_OR_SUFFIX = re.compile(r".*[/\\]|\.[^\W\d]\w*$")  # A suffix does not start with a digit.
_PARSED_AT_ONCE = 2**21
_MOST_SEARCHED_BYTES = 64 * 2**20


def recognise(file: LabelFile, source: ListedSource) -> Recognition | None:
    if file.suffix not in (".csv", ".tsv") and file.head.startswith(("{", "[", "<")):
        return None  # It is JSON or XML.
    if file.suffix in (".yaml", ".yml"):
        return None
    try:
        table = first_rows_of(file, source)
    except SourceError as error:
        if not _mentions_images(file.head, source):
            return Recognition(Fit.COULD_BE, Holds.NOTHING)
        if error.code == "unreadable-labels":
            return Recognition(Fit.COULD_BE, Holds.UNREADABLE)
        return Recognition(Fit.COULD_BE, Holds.LABELS)
    found = recognise_table(table, source, Fit.COULD_BE)
    if found.holds is Holds.NOTHING and not file.is_whole and _names_images_further_on(table, file, source):
        if len(table.columns) > 1:
            return replace(found, holds=Holds.LABELS)
        return replace(found, holds=Holds.IDS)
    return found


def read(named: NamedFiles, source: ListedSource, options: ReadOptions) -> list[Annotations]:
    return read_tables(tables_of(named, source, options), source, options)


def first_rows_of(start: LabelFile, source: ListedSource) -> Table:
    """Parses the start of a file."""
    return _table(start.whole_lines(), source, ReadOptions(), is_glance=True)


def tables_of(named: NamedFiles, source: ListedSource, options: ReadOptions) -> list[Table]:
    """Parses the files. Their text is freed on return, before the ids are matched."""
    files = list(named.texts())
    if len(files) > 1:  # A glob also fits files that name no image, such as classes.txt.
        with_images = [file for file in files if _mentions_images(file.head, source) or _lists_files(file)]
        if with_images:
            files = with_images
    return [_table(file, source, options) for file in files]


def _mentions_images(text: str, source: ListedSource) -> bool:
    """Tells whether the text names one of the source's images. It need not be a well-formed table."""
    lines = [line.strip()[:2000] for line in text.splitlines()[:1000] if line.strip()]
    for line in lines:
        # The delimiter is unknown, so all the usual ones are tried, and so is the first word.
        cells = re.split(r'[,;\t|"]', line)[:50]
        for cell in [*cells, line.split()[0]]:
            # Files of captions write a name as cat.jpg#0, and some lists put a colon after it.
            name = cell.strip().partition("#")[0].removesuffix(":")
            if source.matcher.knows(name):
                return True
    return False


def _lists_files(file: LabelFile) -> bool:
    return any(map(has_image_suffix, re.split(r"[\s,;|\"]+", file.head)))


def _names_images_further_on(start: Table, file: LabelFile, source: ListedSource) -> bool:
    """Searches the whole file for a few of the source's images, if its first cells look like their names.

    Where only some of a data set's images are here, a long table may name none of them at its start.
    """
    step = max(len(source.files.images) // 8, 1)  # It picks about eight images, evenly spread.
    images = source.files.keys(source.files.images[::step])
    stems = [key.rpartition("/")[2].rpartition(".")[0] for key in images]
    patterns = {_name_pattern(stem) for stem in stems}
    cells = [str(cell) for column in start.sample.values() for cell in column[:20]]
    if not any(_name_pattern(_FOLDERS_OR_SUFFIX.sub("", cell)) in patterns for cell in cells):
        return False
    store, ref = source.open_file(file.url)
    if ref.size > _MOST_SEARCHED_BYTES:
        return False
    if min(map(len, stems)) < 6:  # A short name would be found by chance.
        return False
    text = LabelFile.read(store, ref, file.key).text
    return any(stem in text for stem in stems)


def _name_pattern(name: str) -> str:
    """Makes names alike that differ only in their numbers or hashes."""
    return re.sub(r"[0-9a-f]+", "0", name)


def _table(file: LabelFile, source: ListedSource, options: ReadOptions, is_glance: bool = False) -> Table:
    """Parses a file. A glance, for recognising it, does without pandas, which takes a while to import."""
    if _FENCED_JSON.search(file.head):
        raise SourceError(
            f"{file.url} holds JSON inside a Markdown code fence. Delete the lines that start with ``` and "
            "any text around them.",
            code="code-fence",
        )
    delimiter = delimiter_of(file)
    if is_spaced(file, delimiter, source):
        return _table_of_rows(file, spaced_rows(file), " ", source, options)
    with open_rows(file, delimiter) as rows:
        top = list(islice(rows, SAMPLE_ROWS))
        _refuse_blocks(file, top, source)
        if len(top) == SAMPLE_ROWS and not is_glance:
            header = find_header(file.name, [cells for _, cells in top], source.matcher.knows, options)
            if table := _long_table(file, delimiter, header, top):
                return table
        return _table_of_rows(file, iter([*top, *rows]), delimiter, source, options)


def _table_of_rows(
    file: LabelFile, rows: Iterator[Row], delimiter: str, source: ListedSource, options: ReadOptions
) -> Table:
    top = list(islice(rows, SAMPLE_ROWS))
    if not top:
        return Table(file.name, {}, file.line)
    header = find_header(file.name, [cells for _, cells in top], source.matcher.knows, options)
    line_numbers: list[int] = []
    columns: list[list[str]] = [[] for _ in header.names]
    for part in (top[header.first_row :], rows):
        for line_number, cells in of_width(part, len(columns), file):
            line_numbers.append(line_number)
            for column, cell in zip(columns, cells, strict=True):
                column.append(cell)
    return _text_table(file, header, list(map(object_array, columns)), np.array(line_numbers), delimiter)


def _long_table(file: LabelFile, delimiter: str, header: Header, top: list[Row]) -> Table | None:
    """Parses the rows with pandas, several times as fast as `csv`.

    It returns None where some row is irregular: too long, over several lines, or with an open quotation
    mark. Reading row by row then gives the exact line numbers, for the samples or for the error.
    """
    if header.first_row == len(top) or max(len(cells) for _, cells in top) > len(header.names):
        return None
    first_line = top[header.first_row][0]
    header_length = sum(map(len, islice(file.lines(), first_line - 1)))
    parts = []
    for piece in file.pieces(header_length, _PARSED_AT_ONCE):  # pandas takes many times the text's memory.
        if (cells := _regular_cells(piece, delimiter, len(header.names))) is None:
            return None
        parts.append(cells)
    columns = list(np.concatenate(parts).T)
    # Blank lines were kept so that the rows could be numbered. The first column rules out most rows cheaply.
    maybe_blank = [row for row, cell in enumerate(columns[0]) if not cell.strip()]
    blank = [row for row in maybe_blank if not any(column[row].strip() for column in columns)]
    rows = np.delete(np.arange(len(columns[0])), blank)
    return _text_table(file, header, [column[rows] for column in columns], rows + first_line, delimiter)


def _regular_cells(text: str, delimiter: str, width: int) -> np.ndarray | None:
    """Returns a row of cells for each line, or None where some row is irregular."""
    import pandas

    # pandas cuts a first row that is too long, where it refuses a later one. So a spare row comes first.
    spare_row = delimiter.join("-" * width) + "\n"
    try:
        frame = pandas.read_csv(
            io.BytesIO((spare_row + text).encode(errors="surrogateescape")),
            sep=delimiter,
            header=None,
            names=range(width),
            index_col=False,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,  # In pieces of its own, it misses a row that is too long at the start of one.
        )
    except (pandas.errors.ParserError, UnicodeError):
        return None
    cells = frame.to_numpy()[1:]
    line_count = text.count("\n")
    if not text.endswith("\n"):
        line_count += 1
    if len(cells) != line_count:  # Rows and lines do not match, so the line numbers would be wrong.
        return None
    return cells  # type: ignore[no-any-return]


def _text_table(
    file: LabelFile, header: Header, columns: Sequence[np.ndarray], lines: np.ndarray, delimiter: str
) -> Table:
    return Table(
        file.name,
        dict(zip(header.names, columns, strict=True)),
        file.places(lines),
        is_text=True,
        decimal_comma=delimiter != ",",
        notes=header.notes,
    )


def _refuse_blocks(file: LabelFile, top: list[Row], source: ListedSource) -> None:
    """Refuses a list in which lines of numbers follow each image, as WIDER FACE and FDDB have their boxes."""
    lines = [" ".join(cells) for _, cells in top]
    box_lines = [line for line in lines if _ONLY_NUMBERS.fullmatch(line) and len(line.split()) >= 4]
    names = [line for line in lines if not _ONLY_NUMBERS.fullmatch(line)]
    if names and len(box_lines) >= len(names) and all(map(source.matcher.knows, names[:3])):
        raise unreadable_labels(f"{file.name} has lines of numbers below each image.")
