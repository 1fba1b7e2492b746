"""What every way of labelling gives."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nbloader.sources.boxes import Boxes
from nbloader.sources.index import Note

BACKGROUND = "__background__"
NO_SPLIT = -1

_SPLIT_NUMBERS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2, "testing": 2}
_FILLER_WORDS = ("image", "images", "img", "imgs", "jpg", "jpeg", "png", "set", "data", "files", "v")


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


def split_of_folder(path: str) -> int:
    """The first split among a path's folders, as in images/val/, train2017/ or test_images/."""
    for folder in path.split("/"):
        words = [word for word in _words(folder) if word not in _FILLER_WORDS]
        if len(words) == 1 and words[0] in _SPLIT_NUMBERS:
            return _SPLIT_NUMBERS[words[0]]
    return NO_SPLIT


def split_of_file(key: str) -> int:
    """The one split that a label file's name has as a word, as in instances_val2017.json; or its folder's."""
    folder, _, name = key.rpartition("/")
    numbers = set(map(split_number, _words(name))) - {NO_SPLIT}
    return numbers.pop() if len(numbers) == 1 else split_of_folder(folder)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def composed(text: str) -> str:
    """One spelling of accents: macOS writes them apart from their letters."""
    return unicodedata.normalize("NFC", text)
