"""Which folders of the source the folder in an id can mean."""

import posixpath
import re
from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

from nbloader.errors import SourceError
from nbloader.sources.files import Files
from nbloader.sources.labelled import composed
from nbloader.storage.locations import normalize_source

WHOLE = 2**20  # the rank of a folder of which every part fits
_ABSOLUTE = re.compile(r"[a-z][a-z0-9+.-]*:(/|$)|/|~/", re.IGNORECASE)


class Fit(NamedTuple):
    tiers: list[set[int]]  # positions in `Files.folders`, the likeliest first
    rank: int = WHOLE  # how many of its last parts fit


class FolderFits:
    def __init__(self, files: Files) -> None:
        self._root = composed(files.store.root).replace("\\", "/")
        self._exact: dict[str, set[int]] = defaultdict(set)
        self._spelt: dict[tuple[str, ...], set[int]] = defaultdict(set)
        self._ending_in: dict[tuple[str, ...], set[int]] = defaultdict(set)
        for number in files.folder_numbers(files.images):
            folder = composed(files.folders[number])
            self._exact[folder].add(number)
            parts = _parts(folder)
            self._spelt[parts].add(number)
            for start in range(len(parts) + 1):
                self._ending_in[parts[start:]].add(number)

    def fit(self, folder: str, base: str) -> Fit:
        """`folder` has forward slashes and ends in one, or is empty. `base` is the label file's folder."""
        is_absolute = bool(_ABSOLUTE.match(folder))
        if is_absolute and (inside := self._below_root(folder)) is not None:
            return Fit([self._exact.get(inside, set())])
        if base and not is_absolute and (beside := self._exact.get(_tidy(composed(base) + folder))):
            return Fit([beside])

        parts = _parts(_tidy(unquote(folder) if is_url(folder) else folder))
        ending: tuple[str, ...] = ()
        while ending != parts and (longer := parts[-len(ending) - 1 :]) in self._ending_in:
            ending = longer
        if ending == parts:
            return Fit([self._exact.get(_tidy(folder), set()), self._ending_in[ending]])
        # The id goes on where the source does not: the data was copied, or the id starts higher up.
        whole = self._spelt.get(ending, set())
        pairs = zip(reversed(parts), reversed((*_parts(self._root), *ending)), strict=False)
        rank = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return Fit([whole, self._ending_in[ending]] if is_absolute else [whole], rank)

    def _below_root(self, folder: str) -> str | None:
        try:
            location = normalize_source(folder) + "/"
        except (SourceError, ValueError):
            return None
        return location[len(self._root) + 1 :] if location.startswith(self._root + "/") else None


def is_url(path: str) -> bool:
    """Whether its special characters are written with per cent signs."""
    return path[:6].lower().startswith(("http:", "https:", "file:"))


def _tidy(folder: str) -> str:
    """Without `./`, `../` and doubled slashes."""
    return "".join(
        f"{part}/" for part in posixpath.normpath(folder).split("/") if part not in ("", ".", "..")
    )


def _parts(folder: str) -> tuple[str, ...]:
    # Windows and macOS take a folder in any letter case.
    return tuple(filter(None, folder.casefold().split("/")))
