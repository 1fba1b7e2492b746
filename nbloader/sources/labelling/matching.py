"""From the ids in a label file to the images that they name."""

from array import array
from collections.abc import Callable
from functools import cached_property
from itertools import compress
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.sources.files import IMAGE_SUFFIXES, Files, glob_matcher
from nbloader.sources.index import Note
from nbloader.sources.labelled import NO_SPLIT, composed, split_of_file, split_of_folder
from nbloader.sources.labelling.entries import NO_FILE, Entries
from nbloader.sources.labelling.folder_fits import Fit, FolderFits, is_url
from nbloader.sources.labelling.label_file import LabelFile

_EXTENSIONS = frozenset(suffix[1:] for suffix in IMAGE_SUFFIXES)


class _Names(NamedTuple):
    of_row: list[str]
    first: dict[int, int]  # by loose stem
    shared: dict[int, dict[int, list[int]]]  # by loose stem and then by folder, where there are several


class Matcher:
    def __init__(self, files: Files, include: str | None) -> None:
        self.files = files
        self._is_included: Callable[[str], object] = glob_matcher(include or "*")
        self._folder_of = array("q", files.folder_of.astype(np.int64).tobytes())

    @cached_property
    def _fits(self) -> FolderFits:
        return FolderFits(self.files)

    @cached_property
    def _names(self) -> _Names:
        is_image = np.zeros(len(self.files.listing), bool)
        is_image[self.files.images] = True
        of_row, first, shared = names = _Names([""] * len(is_image), {}, {})
        for row, key in compress(enumerate(self.files.listing.keys), is_image.tolist()):
            of_row[row] = name = composed(key.rpartition("/")[2])
            stem = _loose(name.rpartition(".")[0])
            if (other := first.setdefault(stem, row)) != row:
                group = shared.get(stem) or shared.setdefault(stem, {self._folder_of[other]: [other]})
                group.setdefault(self._folder_of[row], []).append(row)
        return names

    def knows(self, cell: str) -> bool:
        """Whether some image has this name, in whatever folder."""
        return bool(cell) and _loose(_stem(_folder_and_name(cell)[1])) in self._names.first

    def match(self, entries: Entries, file: LabelFile) -> np.ndarray:
        """The listing's row for each entry, or NO_FILE. What was less than plain is added to its notes."""
        of_row, first, shared = self._names
        folder_of, fits, file_split = self._folder_of, dict[str, Fit](), split_of_file(file.name)
        rows, ranks, loose, settled = array("q"), array("q"), list[int](), list[int]()
        for entry, id in enumerate(entries.ids):
            folder, name = _folder_and_name(id)
            fit = fits.get(folder) or fits.setdefault(folder, self._fits.fit(folder, file.folder))
            stem = _loose(bare := _stem(name))
            row = first.get(stem, NO_FILE) if name else NO_FILE
            if row != NO_FILE and not (
                stem not in shared
                and folder_of[row] in fit.tiers[-1]
                and (of_row[row] == name or (bare is name and _stem(of_row[row]) == name))
            ):
                found, is_loose = self._best(name, fit, shared.get(stem) or {folder_of[row]: [row]})
                if len(found) > 1:
                    split = file_split if entries.splits is None else int(entries.splits[entry])
                    found = self._narrowed(found, split, entries.describe(entry))
                    settled.append(entry)
                row = found[0] if found else NO_FILE
                if is_loose:
                    loose.append(entry)
            rows.append(row)
            ranks.append(fit.rank)
        matched = _without_outranked(np.array(rows), np.array(ranks), np.array(loose, int), entries)
        loose = [entry for entry in loose if matched[entry] != NO_FILE]
        for some, how in ((loose, "in another letter case or without leading zeros"), (settled, _SETTLED)):
            if some:
                items = [f"{entries.describe(each)} is {self._key(matched[each])}" for each in some]
                entries.notes.append(Note(f"Matched {counted(len(some), 'id')} {how}.", items))
        return matched

    def _key(self, row: int) -> str:
        return self.files.listing.keys[row]

    def _best(self, name: str, fit: Fit, group: dict[int, list[int]]) -> tuple[list[int], bool]:
        """The rows that fit a name best, and whether they fit it only loosely."""
        names = self._names.of_row
        for is_like in (_is_spelt, _is_loosely):
            for tier in fit.tiers:
                rows = [row for folder in group.keys() & tier for row in group[folder]]
                if found := [row for row in rows if is_like(name, names[row])]:
                    return sorted(found), is_like is _is_loosely
        return [], False

    def _narrowed(self, rows: list[int], split: int, entry: str) -> list[int]:
        """Of several files that an id fits, the one that include= or the entry's split points to."""
        keys = {row: self._key(row) for row in rows}
        kept = [row for row in rows if self._is_included(keys[row])]
        if len(kept) > 1 and split != NO_SPLIT:
            kept = [row for row in kept if split_of_folder(keys[row].rpartition("/")[0]) == split] or kept
        if len(kept) > 1:
            raise SourceError(
                f"{entry} fits both {keys[kept[0]]} and {keys[kept[1]]}. Write more of its path and its "
                "extension in the label file, or choose with include=."
            )
        return kept


_SETTLED = "with several files by the split or by include="


def has_image_suffix(cell: str) -> bool:
    return _stem(cell) is not cell


def _folder_and_name(id: str) -> tuple[str, str]:
    folder, slash, name = composed(id).replace("\\", "/").rpartition("/")
    if ":" in folder and is_url(folder):
        name = composed(unquote(name.partition("?")[0]))
    return folder + slash, name


def _stem(name: str) -> str:
    """The name itself where it has no image's extension."""
    stem, dot, extension = name.rpartition(".")
    return stem if dot and extension.lower() in _EXTENSIONS else name


def _loose(stem: str) -> int:
    """The same for stems that may be one. A hash takes half the memory of text; names are compared later."""
    return hash(stem.casefold().lstrip("0"))


def _is_spelt(id: str, name: str) -> bool:
    return id in (name, _stem(name))


def _is_loosely(id: str, name: str) -> bool:
    """Windows ignores letter case, and a spreadsheet takes the leading zeros off a number."""
    id, name = id.casefold(), name.casefold()
    return _is_spelt(id, name) or (id.isdecimal() and _stem(name) == id.zfill(len(_stem(name))))


def _without_outranked(
    rows: np.ndarray, ranks: np.ndarray, loose: np.ndarray, entries: Entries
) -> np.ndarray:
    """Where ids compete for a file, the longest ending wins. A folder that loses is some other folder."""
    is_loose = np.zeros(len(rows), bool)
    is_loose[loose] = True
    rows[loose[np.isin(rows[loose], rows[~is_loose])]] = NO_FILE
    best = np.zeros(rows.max(initial=0) + 2, np.int64)
    np.maximum.at(best, rows, ranks)
    losers = np.flatnonzero((rows != NO_FILE) & (ranks < best[rows])).tolist()
    if lost := {_folder_and_name(entries.ids[entry])[0] for entry in losers}:
        rows[[_folder_and_name(id)[0] in lost for id in entries.ids]] = NO_FILE
    return rows
