"""What every way of labelling gives."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nbloader.index.boxes import Boxes
from nbloader.index.samples import Note

BACKGROUND = "__background__"
NO_SPLIT = -1

_SPLIT_NUMBERS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2, "testing": 2}


@dataclass(frozen=True, eq=False)
class Labelled:
    rows: np.ndarray  # of the source's listing, each at most once
    labels: np.ndarray | Boxes
    classes: tuple[str, ...] = ()
    splits: np.ndarray | None = None  # for each row, a position in SPLITS; None where nothing says
    notes: Sequence[Note] = ()
    read: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # the rows that held the labels


def split_number(name: str) -> int:
    """The position in SPLITS that a folder's name or a cell stands for, or NO_SPLIT."""
    return _SPLIT_NUMBERS.get(name.lower(), NO_SPLIT)


def split_in(path: str) -> int:
    """The first split that is a word of a path, as in images/val/, train2017/ or instances_val.json."""
    numbers = map(split_number, re.findall(r"[^\W\d_]+", path))
    return next((number for number in numbers if number != NO_SPLIT), NO_SPLIT)


def composed(text: str) -> str:
    """One spelling of accents: macOS writes them apart from their letters."""
    return unicodedata.normalize("NFC", text)
