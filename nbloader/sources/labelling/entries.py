"""A format's reader gives `Entries`: one entry for each image that its file names."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np

from nbloader.errors import SourceError
from nbloader.sources.boxes import Boxes
from nbloader.sources.columns import TableColumns
from nbloader.sources.notes import Note

#: A label as it is written, or the numbers of a vector, or tags. Empty text is a missing label.
Cell = str | tuple[str, ...]

NO_FILE = -1


@dataclass(eq=False)
class Entries:
    """The rows of a label file or table, before they are checked and made into samples."""

    ids: Sequence[str]  # the images, as the file names them
    place: Callable[[int], str]  # where an entry stands, such as "labels.csv line 7"
    labels: list[Cell] | Boxes | None  # boxes carry the file's own ids. None: the file only lists images
    names: dict[int, str] = field(default_factory=dict)  # the class names of the file's ids
    splits: np.ndarray | None = None  # positions in SPLITS, or NO_SPLIT
    rows: np.ndarray | None = None  # of the listing, or NO_FILE. Left as None, they are found from `ids`
    notes: list[Note] = field(default_factory=list)
    read: list[int] = field(default_factory=list)  # the listing's rows that were read for labels
    excused: list[int] = field(default_factory=list)  # entries that are left out, and have their note
    ids_are_positions: bool = True  # so that a class that no box has keeps its place
    are_floats: bool = False  # even where every number is whole
    decimal_comma: bool = False  # whether 0,5 can be a number
    are_tags: bool = False  # whether a tuple holds class names
    is_one_hot: bool = False  # so that one tag in every entry gives class indices
    class_order: tuple[str, ...] = ()  # the classes that the table itself declares
    columns: TableColumns | None = None
    keeps_rows: bool = False  # whether the samples follow the entries' order and repeats, as for a DataFrame
    file_lengths: dict[str, int] = field(default_factory=dict)  # the number of entries, by label file
    is_corrected: bool = False  # as in Index
    label_hint: str = ""  # a sentence, with a leading space, for the error on rows that disagree

    def describe(self, entry: int) -> str:
        return f"{self.place(entry)}: {self.ids[entry]!r:.200}"

    def learn(self, number: int, name: str, place: str) -> None:
        """Records a class's name."""
        if self.names.setdefault(number, name) != name:
            raise SourceError(
                f"{place} calls class {number} {name!r:.80}, but it was {self.names[number]!r:.80} before. "
                "These labels come from different class lists: give them one."
            )


def joined(parts: Sequence[Entries]) -> Entries:
    """Makes one Entries of those of several files. Each must have its rows."""
    first = parts[0]
    if len(parts) == 1:
        return first
    starts = [0, *accumulate(len(part.ids) for part in parts)]

    def place(entry: int) -> str:
        at = bisect_right(starts, entry) - 1
        return parts[at].place(entry - starts[at])

    whole = Entries(list(chain.from_iterable(part.ids for part in parts)), place, _joined_labels(parts))
    whole.rows = np.concatenate([np.asarray(part.rows) for part in parts])
    if all(part.splits is not None for part in parts):
        whole.splits = np.concatenate([np.asarray(part.splits) for part in parts])
    elif any(part.splits is not None for part in parts):
        text = "Only some of the label files have a split column, so it is not used. Give each file one."
        whole.notes.append(Note(text, warning=True))
    if any(part.columns is not None for part in parts):
        whole.columns = TableColumns.join([part.columns or {} for part in parts], np.diff(starts).tolist())
    whole.class_order = tuple(dict.fromkeys(name for part in parts for name in part.class_order))
    whole.is_one_hot = all(part.is_one_hot for part in parts if part.labels is not None)
    whole.ids_are_positions = first.ids_are_positions
    for part, start in zip(parts, starts, strict=False):
        whole.excused += [start + entry for entry in part.excused]
        whole.notes += part.notes
        whole.read += part.read
        whole.file_lengths |= part.file_lengths
        whole.label_hint = whole.label_hint or part.label_hint
        whole.is_corrected |= part.is_corrected
        whole.are_tags |= part.are_tags
        whole.are_floats |= part.are_floats
        whole.decimal_comma |= part.decimal_comma
        for number, name in part.names.items():
            whole.learn(number, name, part.place(0))
    return whole


def _joined_labels(parts: Sequence[Entries]) -> list[Cell] | Boxes | None:
    if all(part.labels is None for part in parts):
        return None
    boxes = [part.labels for part in parts if isinstance(part.labels, Boxes)]
    if not boxes:
        cells = (part.labels if isinstance(part.labels, list) else [""] * len(part.ids) for part in parts)
        return list(chain.from_iterable(cells))
    if len(boxes) < len(parts) or len({(each.relative, each.upright) for each in boxes}) > 1:
        raise SourceError("labels fits files of different formats. Name files of one format.")
    return Boxes.join(boxes)
