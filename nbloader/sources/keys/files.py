"""Sorts the files of a listing into images and others, and finds the folder of each.

A million keys must take a fraction of a second, so the work is on the packed bytes, or once a folder.
"""

import fnmatch
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import composed, counted
from nbloader.options.spec import SPLITS, LoaderSpec
from nbloader.sources.keys.split_names import NO_SPLIT, TRAIN, split_of_folder
from nbloader.sources.model.notes import Note, left_out
from nbloader.storage.listing import Listing, PackedStrings
from nbloader.storage.store import Store

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif", ".npy"),
)
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".bz2", ".xz")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
#: Training tools write pictures of their own there, often inside the data set's folder.
_OF_A_RUN = re.compile(
    r"(^|/)(runs/\w+/(exp|train|val|predict)\d*|wandb/(offline-)?run-[^/]+|lightning_logs)/"
)
_WILDCARD = re.compile(r"[*?\[\]]")
WORD = 8


class OpenedSource(NamedTuple):
    """A source's store and all that it lists."""

    store: Store
    listing: Listing
    notes: tuple[Note, ...] = ()
    shards: np.ndarray | None = None  # the rows that are WebDataset shards or Parquet files
    is_written: bool = False  # whether transform_dataset wrote it

    @property
    def holds_shards(self) -> bool:
        return self.is_written or self.shards is not None


@dataclass(frozen=True, eq=False)
class Files:
    """All the files that a source holds. A row is a position in the listing."""

    store: Store
    listing: Listing
    folders: list[str]  # each ends in a slash, except the root, which is ""
    folder_of: np.ndarray  # for each row, a position in `folders`
    images: np.ndarray  # rows
    others: np.ndarray  # the rows that are neither images nor hidden

    @classmethod
    def of(cls, store: Store, listing: Listing) -> "Files":
        keys = listing.keys
        text, words = bytes_and_words(keys.text)
        name_starts, stops = starts_of_names(text, keys.offsets), keys.offsets[1:]

        folders, folder_of = _folders(keys, words, name_starts)
        hidden_folders = np.array([is_hidden(folder) for folder in folders], bool)
        visible = ~hidden_folders[folder_of] & (text[name_starts] != ord(".")) & (name_starts < stops)
        is_image = suffix_lengths(words, name_starts, stops, IMAGE_SUFFIXES) > 0
        images, others = np.flatnonzero(visible & is_image), np.flatnonzero(visible & ~is_image)
        return cls(store, listing, folders, folder_of, images, others)

    @classmethod
    def of_samples(cls, store: Store, listing: Listing) -> "Files":
        """Takes every row for an image, whatever its name."""
        return replace(cls.of(store, listing), images=np.arange(len(listing)), others=np.zeros(0, np.int64))

    def keys(self, rows: np.ndarray) -> PackedStrings:
        return self.listing.keys.take(rows)

    def folder_numbers(self, rows: np.ndarray) -> list[int]:
        return np.flatnonzero(np.bincount(self.folder_of[rows])).tolist()

    def folders_holding(self, rows: np.ndarray) -> list[str]:
        """Returns the folders in which these rows lie directly."""
        return [self.folders[each] for each in self.folder_numbers(rows)]

    def by_folder(self, rows: np.ndarray, number_of: Callable[[str], int]) -> np.ndarray:
        """Returns a number for each row, worked out once for each folder."""
        numbers = np.zeros(len(self.folders), np.int64)
        held = self.folder_numbers(rows)
        numbers[held] = [number_of(self.folders[each]) for each in held]
        return numbers[self.folder_of[rows]]

    def images_below(self, names: Collection[str]) -> np.ndarray:
        """Returns the rows of the images that lie below a folder with one of these names, at any depth."""
        return self.rows_below(self.images, names)

    def rows_below(self, rows: np.ndarray, names: Collection[str]) -> np.ndarray:
        """Returns those of the rows that lie below a folder with one of these names, at any depth."""
        wanted = set(names)
        is_below = self.by_folder(rows, lambda folder: not wanted.isdisjoint(folder.split("/")))
        return np.asarray(rows[is_below == 1])

    def lie_in(self, rows: np.ndarray, paths: str | tuple[str, ...]) -> np.ndarray:
        """Tells for each row whether it lies in one of these folders, each given by its whole path."""
        return np.asarray(self.by_folder(rows, lambda folder: folder.startswith(paths)) == 1)

    def without_folders(self, paths: str | tuple[str, ...]) -> "Files":
        """Returns the files that lie in none of these folders, each given by its whole path."""
        images, others = (rows[~self.lie_in(rows, paths)] for rows in (self.images, self.others))
        return replace(self, images=images, others=others)

    def wanted(self, rows: np.ndarray, spec: LoaderSpec) -> np.ndarray:
        """Returns the rows that `include` and `split` do not rule out. Only their loss is worth a warning."""
        if spec.split in SPLITS:
            # Validation may be held out of the training folder.
            asked = (NO_SPLIT, SPLITS.index(spec.split), TRAIN if spec.split == "val" else NO_SPLIT)
            rows = rows[np.isin(self.by_folder(rows, split_of_folder), asked)]
        if spec.include:
            rows = rows[np.fromiter(map(glob_matcher(spec.include), self.keys(rows)), bool, len(rows))]
        return rows

    def left_out(self, noun: str, why: str, rows: np.ndarray, spec: LoaderSpec, code: str = "") -> list[Note]:
        """Returns a note on these rows, which is a warning if the options ask for any of them."""
        if not len(rows):
            return []
        return left_out(noun, why, self.keys(rows), len(self.wanted(rows, spec)) > 0, code)

    def require_images(self) -> None:
        if len(self.images):
            return
        if not len(self.others):
            raise SourceError(f"{self.store.root} holds only hidden files. Name a folder that holds images.")
        suffixes = Counter(PurePosixPath(key).suffix.lower() for key in self.keys(self.others))
        if any(suffix in _ARCHIVE_SUFFIXES for suffix in suffixes):
            fix = (
                "Unpack it, and name the folder that it makes. Only .zip, .tar, .tar.gz and .tgz "
                "archives are read in place."
            )
        elif ".arrow" in suffixes:
            fix = "If the datasets library saved these, write them with its to_parquet, and name that file."
        else:
            fix = (
                f"Name a folder with files that end in {', '.join(IMAGE_SUFFIXES)}, or give decoder= "
                "and include=."
            )
        raise SourceError(f"{self.store.root} holds no images, only {_kinds(suffixes.most_common(4))}. {fix}")


class GlobSet:
    """Tests keys against globs. Calling it tells whether a key matches any of them.

    `*` crosses slashes, as in the AWS CLI's --include. `**/` also stands for no folder at all. A key is only
    tried against the globs that start or end as it does, so a list of thousands costs little more than one.
    """

    def __init__(self, globs: str | Sequence[str]) -> None:
        self._globs = [globs] if isinstance(globs, str) else list(globs)
        self._keys: dict[str, str] = {}
        self._by_start: dict[int, dict[str, list[tuple[str, Any]]]] = {}
        self._by_end: dict[int, dict[str, list[tuple[str, Any]]]] = {}
        for glob in self._globs:
            tidy = composed(glob).removeprefix("./")
            self._keys[tidy] = glob
            for form in {tidy, tidy.replace("**/", "")}:
                start, *rest = _WILDCARD.split(form)
                if not rest:
                    self._keys[form] = glob
                    continue
                by_length, text = (self._by_start, start) if start else (self._by_end, rest[-1])
                match = re.compile(fnmatch.translate(form)).match
                by_length.setdefault(len(text), {}).setdefault(text, []).append((glob, match))

    def __call__(self, key: str) -> bool:
        return bool(self.fitting(key))

    def fitting(self, key: str) -> list[str]:
        """Returns the globs that a key matches."""
        key = composed(key)
        found = [self._keys[key]] if key in self._keys else []
        for length, by_text in self._by_start.items():
            for glob, match in by_text.get(key[:length], ()):
                if match(key):
                    found.append(glob)
        for length, by_text in self._by_end.items():
            for glob, match in by_text.get(key[len(key) - length :], ()):
                if match(key):
                    found.append(glob)
        return found

    def unused(self, keys: Iterable[str]) -> list[str]:
        """Returns the globs that none of the keys matches."""
        left = dict.fromkeys(self._globs)
        for key in keys:
            for glob in self.fitting(key):
                left.pop(glob, None)
            if not left:
                break
        return list(left)


def glob_matcher(globs: str | Sequence[str]) -> Callable[[str], bool]:
    """Returns a test for keys that match a glob, or any of several. One glob is tested the quickest way."""
    if not isinstance(globs, str):
        return GlobSet(globs)
    tidy = composed(globs).removeprefix("./")
    forms = [re.escape(tidy) + r"\Z", *map(fnmatch.translate, {tidy, tidy.replace("**/", "")})]
    match = re.compile("|".join(forms)).match
    return lambda key: bool(match(composed(key)))


def all_below(folder: str) -> str:
    """Returns the glob for every key below a folder, which ends in a slash."""
    return re.sub(r"([*?[])", r"[\1]", folder) + "*"


def glob_for(names: Sequence[str]) -> str:
    """Returns the one name, or a glob such as *_labels for the names of several splits."""
    if len(names) == 1:
        return names[0]
    ending = posixpath.commonprefix([name[::-1] for name in names])[::-1]
    return f"{posixpath.commonprefix(list(names))}*{ending}"


def bytes_and_words(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the text as bytes, and as the 64-bit word that starts at each of them."""
    padded = np.frombuffer(text + bytes(WORD), np.uint8)
    return padded, np.ndarray((len(text) + 1,), "<u8", padded, strides=(1,))


def starts_of_names(text: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns where the last part of each packed path starts."""
    after_slashes = np.concatenate([[0], np.flatnonzero(text == ord("/")) + 1])
    return np.maximum(after_slashes[np.searchsorted(after_slashes, offsets[1:], "right") - 1], offsets[:-1])


def suffix_lengths(
    words: np.ndarray, name_starts: np.ndarray, stops: np.ndarray, suffixes: Collection[str]
) -> np.ndarray:
    """Returns the length of the suffix that each name ends in, in any letter case, or 0."""
    found = np.zeros(len(stops), np.int64)
    for length in {len(suffix) for suffix in suffixes}:
        wanted = [int.from_bytes(each.encode(), "little") for each in suffixes if len(each) == length]
        rows = np.flatnonzero((found == 0) & (stops - name_starts > length))
        endings = words[stops[rows] - length] & np.uint64(256**length - 1)
        found[rows] = length * np.isin(
            np.frombuffer(endings.tobytes().lower(), "<u8"), np.array(wanted, np.uint64)
        )
    return found


def _kinds(suffixes: Iterable[tuple[str, int]]) -> str:
    return ", ".join(
        counted(count, f"{suffix} file") if suffix else f"{counted(count, 'file')} with no extension"
        for suffix, count in suffixes
    )


def is_hidden(folder: str) -> bool:
    if _OF_A_RUN.search(folder):
        return True
    names = set(folder.split("/")) - {".", ".."}  # which a key may hold like any other name
    return any(name.startswith(".") or name in _SYSTEM_FOLDERS for name in names)


def _folders(keys: PackedStrings, words: np.ndarray, name_starts: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Numbers the folders. Neighbouring keys mostly share one, so only the first of each run is decoded."""
    starts = keys.offsets[:-1]
    lengths = name_starts - starts
    as_before = np.diff(lengths, prepend=-1) == 0
    for done in range(0, int(lengths.max(initial=0)), WORD):
        rows = np.flatnonzero(as_before & (lengths > done))
        beyond_folder = (8 * np.maximum(done + WORD - lengths[rows], 0)).astype(np.uint64)
        as_before[rows] = (words[starts[rows] + done] ^ words[starts[rows - 1] + done]) << beyond_folder == 0

    firsts = np.flatnonzero(~as_before)
    numbers: dict[bytes, int] = {}
    spans = zip(starts[firsts].tolist(), name_starts[firsts].tolist(), strict=True)
    runs = np.array([numbers.setdefault(keys.text[start:stop], len(numbers)) for start, stop in spans], int)
    return [folder.decode(errors="surrogateescape") for folder in numbers], runs[np.cumsum(~as_before) - 1]
