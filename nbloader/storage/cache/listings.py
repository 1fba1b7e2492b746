"""Listings on disk: slow ones for a day, and any for the other ranks of one launch."""

import os
import shutil
import time
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbloader.machine import local_ranks
from nbloader.storage.cache.folder import KEEP_FREE, cache_folder, make_inside, name_for, require_private
from nbloader.storage.files import replacing
from nbloader.storage.listing import Listing
from nbloader.storage.packed import PackedStrings

SLOW_SECONDS = 5.0
LIFE_SECONDS = 24 * 3600.0
_RANKS_APART_SECONDS = 120.0

#: When each listing that this rank has had was made. To ask again is to ask for a newer one.
_had: set[float] = set()


class SavedListing:
    """A listing that cannot be saved or read back is simply made again."""

    def __init__(self, source: str, cache_dir: str | None, refresh: bool) -> None:
        self._source = source
        self._cache_dir = cache_dir
        self._refresh = refresh

    def or_else(self, make: Callable[[], Listing]) -> Listing:
        path = self._path()
        if path is None:
            return make()
        with ExitStack() as stack:
            if launch := _launch():
                with suppress(OSError):
                    stack.enter_context(_turn_at(path))
            if (listing := self._load(path, launch)) is not None:
                return listing
            began = time.monotonic()
            listing = make()
            was_slow = time.monotonic() - began > SLOW_SECONDS
            with suppress(OSError):
                path.unlink(missing_ok=True)
                if was_slow or launch:
                    _save(path, listing, was_slow, launch)
            return listing

    def forget(self) -> None:
        if path := self._path():
            with suppress(OSError):
                path.unlink()

    def _path(self) -> Path | None:
        try:
            return cache_folder(self._cache_dir) / "listings" / f"{name_for(self._source)}.npz"
        except ImportError:  # a local loader runs with torch, torchvision, NumPy and Pillow alone
            return None

    def _load(self, path: Path, launch: str) -> Listing | None:
        # The archive's own checksums show damage.
        with suppress(OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            require_private(path.parents[1])
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
                made = float(saved["made"])
                age = time.time() - made
                is_peers = bool(launch) and saved["launch"] == launch and made not in _had
                is_fresh = is_peers and age < _RANKS_APART_SECONDS
                if is_fresh or (saved["was_slow"] and not self._refresh and 0 <= age < LIFE_SECONDS):
                    keys = PackedStrings(saved["text"].tobytes(), saved["offsets"])
                    listing = Listing(keys, saved["sizes"], saved["versions"])
                    _had.add(made)
                    return listing if is_fresh else replace(listing, saved_at=made)
        return None


def _launch() -> str:
    """The same for the ranks that one command started on this machine; empty outside such a launch."""
    return f"{os.getppid()}:{os.environ.get('MASTER_PORT')}" if local_ranks() > 1 else ""


def _turn_at(path: Path) -> AbstractContextManager[object]:
    from filelock import FileLock

    make_inside(path.parents[1], path.parent)
    return FileLock(path.with_suffix(".lock"))


def _save(path: Path, listing: Listing, was_slow: bool, launch: str) -> None:
    make_inside(path.parents[1], path.parent)
    made = time.time()
    for other in path.parent.iterdir():
        if other != path.with_suffix(".lock") and made - other.stat().st_mtime > LIFE_SECONDS:
            other.unlink()
    text, offsets = np.frombuffer(listing.keys.text, np.uint8), listing.keys.offsets
    arrays = {"text": text, "offsets": offsets, "sizes": listing.sizes, "versions": listing.versions}
    if shutil.disk_usage(path.parent).free > KEEP_FREE + sum(array.nbytes for array in arrays.values()):
        with replacing(path) as file:
            np.savez(file, made=made, was_slow=was_slow, launch=launch, **arrays)  # type: ignore[arg-type]
        _had.add(made)
