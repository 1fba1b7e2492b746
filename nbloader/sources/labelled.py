"""Every way of labelling gives a `Labelled`: the chosen rows of a listing, with their labels and splits."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nbloader.sources.boxes import Boxes
from nbloader.sources.index import UNLABELLED, columns_at, labels_at
from nbloader.sources.notes import Note
from nbloader.sources.split_names import NO_SPLIT

BACKGROUND = "__background__"


@dataclass(frozen=True, eq=False)
class Labelled:
    """The samples of a source in their order, before they are divided into an Index for each split."""

    rows: np.ndarray  # of the source's listing. Only a DataFrame can repeat one
    labels: np.ndarray | Boxes
    classes: tuple[str, ...] = ()
    splits: np.ndarray | None = None  # for each row, a position in SPLITS; None where nothing says
    notes: Sequence[Note] = ()
    read: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # the rows that held the labels
    columns: Mapping[str, np.ndarray] = field(
        default_factory=dict
    )  # the label table's, with a value for each row
    file_split: int = NO_SPLIT  # the split that the one label file is named for
    is_corrected: bool = False  # as in Index

    def take(self, positions: np.ndarray) -> "Labelled":
        return replace(
            self,
            rows=self.rows[positions],
            labels=labels_at(self.labels, positions),
            splits=None if self.splits is None else self.splits[positions],
            columns=columns_at(self.columns, positions),
        )

    def with_notes(self, notes: Sequence[Note]) -> "Labelled":
        return replace(self, notes=[*self.notes, *notes])


def composed(text: str) -> str:
    """Gives accents one spelling: macOS writes them apart from their letters."""
    return unicodedata.normalize("NFC", text)


def are_positions(classes: Sequence[str]) -> bool:
    """Tells whether the classes are the bare numbers from 0, to which other sources can give names."""
    return all(name == str(number) for number, name in enumerate(n for n in classes if n != BACKGROUND))


def join_classes(lists: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """Joins class lists by name. A list that has every name keeps its order, and else they are sorted."""
    names = {name for classes in lists for name in classes}
    whole = next((classes for classes in lists if len(classes) == len(names)), None)
    return whole or tuple(sorted(names, key=lambda name: (name != BACKGROUND, name)))


def with_classes(labels: np.ndarray, old: Sequence[str], new: Sequence[str]) -> np.ndarray:
    """Moves class indices, or the entries of multi-label vectors, to another class list.

    An index whose class the new list lacks becomes UNLABELLED.
    """
    positions = {name: number for number, name in enumerate(new)}
    numbers = np.array([*(positions.get(name, UNLABELLED) for name in old), UNLABELLED], np.int64)
    if labels.ndim == 1:
        return numbers[labels]
    kept = np.flatnonzero(numbers != UNLABELLED)
    vectors = np.zeros((len(labels), len(new)), np.float32)
    vectors[:, numbers[kept]] = labels[:, kept]
    vectors[labels[:, 0] == UNLABELLED] = UNLABELLED
    return vectors
