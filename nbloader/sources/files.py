"""Which files of a listing are images, and the folder of each.

A million keys must take a fraction of a second, so the work is on the packed bytes, or once a folder.
"""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.sources.labelled import composed
from nbloader.storage.listing import Listing
from nbloader.storage.packed import PackedStrings
from nbloader.storage.store import Store

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif", ".npy"),
)
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_WORD = 8


@dataclass(frozen=True, eq=False)
class Files:
    """All that a source holds. A row is a position in the listing."""

    store: Store
    listing: Listing
    folders: list[str]  # each ends in a slash, except the root, which is ""
    folder_of: np.ndarray  # for each row, a position in `folders`
    images: np.ndarray  # rows
    others: np.ndarray  # the rows that are neither images nor hidden

    @classmethod
    def of(cls, store: Store, listing: Listing) -> "Files":
        keys = listing.keys
        text = np.frombuffer(keys.text + bytes(_WORD), np.uint8)
        starts, stops = keys.offsets[:-1], keys.offsets[1:]
        after_slashes = np.concatenate([[0], np.flatnonzero(text == ord("/")) + 1])
        name_starts = np.maximum(after_slashes[np.searchsorted(after_slashes, stops, "right") - 1], starts)
        words = np.ndarray((len(text) - _WORD + 1,), "<u8", text, strides=(1,))  # one from every byte

        folders, folder_of = _folders(keys, words, name_starts)
        hidden_folders = np.array([_is_hidden(folder) for folder in folders], bool)
        visible = ~hidden_folders[folder_of] & (text[name_starts] != ord(".")) & (name_starts < stops)
        is_image = _has_image_suffix(words, name_starts, stops)
        images, others = np.flatnonzero(visible & is_image), np.flatnonzero(visible & ~is_image)
        return cls(store, listing, folders, folder_of, images, others)

    def keys(self, rows: np.ndarray) -> PackedStrings:
        return self.listing.keys.take(rows)

    def folder_numbers(self, rows: np.ndarray) -> list[int]:
        return np.flatnonzero(np.bincount(self.folder_of[rows])).tolist()

    def folders_holding(self, rows: np.ndarray) -> list[str]:
        """The folders in which these rows lie directly."""
        return [self.folders[each] for each in self.folder_numbers(rows)]

    def by_folder(self, rows: np.ndarray, number_of: Callable[[str], int]) -> np.ndarray:
        """A number for each row, worked out once for each folder."""
        numbers = np.zeros(len(self.folders), np.int64)
        held = self.folder_numbers(rows)
        numbers[held] = [number_of(self.folders[each]) for each in held]
        return numbers[self.folder_of[rows]]

    def order(self, rows: np.ndarray, base_length: Callable[[str], int]) -> np.ndarray:
        """The positions in ascending `rows`, as ImageFolder goes: by class folder, by folder, then by name.

        `base_length` says how much of a folder's path lies above the class folder.
        """

        def place(folder: str) -> Any:
            return folder[base_length(folder) :].partition("/")[0], folder[:-1]

        ranks = {folder: rank for rank, folder in enumerate(sorted(self.folders_holding(rows), key=place))}
        return np.argsort(self.by_folder(rows, ranks.__getitem__), kind="stable")

    def require_images(self) -> None:
        if len(self.images):
            return
        if not len(self.others):
            raise SourceError(f"{self.store.root} holds only hidden files. Name a folder that holds images.")
        suffixes = Counter(PurePosixPath(key).suffix.lower() for key in self.keys(self.others))
        if any(suffix in _ARCHIVE_SUFFIXES for suffix in suffixes):
            fix = "Unpack the archive, and name the folder that it makes."
        else:
            fix = f"Name a folder with files that end in {', '.join(IMAGE_SUFFIXES)}."
        raise SourceError(f"{self.store.root} holds no images, only {_kinds(suffixes.most_common(4))}. {fix}")


def glob_matcher(glob: str) -> Callable[[str], bool]:
    """`*` crosses slashes, as in the AWS CLI's --include. `**/` also stands for no folder at all."""
    glob = composed(glob).removeprefix("./")
    match = re.compile("|".join(map(fnmatch.translate, (glob, glob.replace("**/", ""))))).match
    return lambda key: bool(match(composed(key)))


def _kinds(suffixes: Iterable[tuple[str, int]]) -> str:
    return ", ".join(
        counted(count, f"{suffix} file") if suffix else f"{counted(count, 'file')} with no extension"
        for suffix, count in suffixes
    )


def _is_hidden(folder: str) -> bool:
    names = set(folder.split("/")) - {".", ".."}  # which a key may hold like any other name
    return any(name.startswith(".") or name in _SYSTEM_FOLDERS for name in names)


def _folders(keys: PackedStrings, words: np.ndarray, name_starts: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Neighbouring keys mostly share their folder, so only the first of each run is decoded."""
    starts = keys.offsets[:-1]
    lengths = name_starts - starts
    as_before = np.diff(lengths, prepend=-1) == 0
    for done in range(0, int(lengths.max(initial=0)), _WORD):
        rows = np.flatnonzero(as_before & (lengths > done))
        beyond_folder = (8 * np.maximum(done + _WORD - lengths[rows], 0)).astype(np.uint64)
        as_before[rows] = (words[starts[rows] + done] ^ words[starts[rows - 1] + done]) << beyond_folder == 0

    firsts = np.flatnonzero(~as_before)
    numbers: dict[bytes, int] = {}
    spans = zip(starts[firsts].tolist(), name_starts[firsts].tolist(), strict=True)
    runs = np.array([numbers.setdefault(keys.text[start:stop], len(numbers)) for start, stop in spans], int)
    return [folder.decode(errors="surrogateescape") for folder in numbers], runs[np.cumsum(~as_before) - 1]


def _has_image_suffix(words: np.ndarray, name_starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    found = np.zeros(len(stops), bool)
    for length in {len(suffix) for suffix in IMAGE_SUFFIXES}:
        wanted = [int.from_bytes(each.encode(), "little") for each in IMAGE_SUFFIXES if len(each) == length]
        rows = np.flatnonzero(~found & (stops - name_starts > length))
        endings = words[stops[rows] - length] & np.uint64(256**length - 1)
        found[rows] = np.isin(np.frombuffer(endings.tobytes().lower(), "<u8"), np.array(wanted, np.uint64))
    return found
