"""Listings on disk: slow ones for a day, and any for the other ranks of one launch."""

import os
import time
import zipfile
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbloader.machine import local_ranks
from nbloader.resources import is_first_time
from nbloader.storage.cache.folder import cache_folder, free_room, make_inside, name_for, require_private
from nbloader.storage.listing import Listing, ObjectRef, PackedStrings
from nbloader.storage.local import replacing
from nbloader.storage.store import Store, StoreWrapper

SLOW_SECONDS = 5.0
LIFE_SECONDS = 24 * 3600.0
_RANKS_APART_SECONDS = 120.0


class SavedListingStore(StoreWrapper):
    """Saves a store's listing, and uses it again. One that cannot be saved or read back is made anew."""

    def __init__(self, inner: Store, cache_dir: str | None, refresh: bool) -> None:
        super().__init__(inner)
        self._cache_dir = cache_dir
        self._refresh = refresh

    def list(self) -> Listing:
        asked_at = time.time()
        path = self._path()
        if path is None:
            return self.inner.list()
        with ExitStack() as stack:
            if launch := _launch():
                with suppress(OSError):
                    stack.enter_context(_lock_for(path))
            if (listing := self._load(path, launch, asked_at)) is not None:
                return listing
            began = time.monotonic()
            listing = self.inner.list()
            was_slow = time.monotonic() - began > SLOW_SECONDS
            with suppress(OSError):
                path.unlink(missing_ok=True)
                if was_slow or launch:
                    _save(path, listing, was_slow, launch)
            return listing

    def read(self, ref: ObjectRef) -> bytes:
        return self.inner.read(ref)  # A folder reads on the caller's thread, with no future.

    def write(self, key: str, data: bytes) -> None:
        self.inner.write(key, data)
        self._forget()

    def create(self, key: str, data: bytes) -> bool:
        if is_new := self.inner.create(key, data):
            self._forget()
        return is_new

    def delete(self, key: str) -> None:
        self.inner.delete(key)
        self._forget()

    def _forget(self) -> None:
        if path := self._path():
            with suppress(OSError):
                path.unlink()

    def _path(self) -> Path | None:
        try:
            return cache_folder(self._cache_dir) / "listings" / f"{name_for(self.identity)}.npz"
        except ImportError:  # A local loader runs with torch, torchvision, NumPy and Pillow alone.
            return None

    def _load(self, path: Path, launch: str, asked_at: float) -> Listing | None:
        # The archive's own checksums show damage.
        with suppress(OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            require_private(path.parents[1])
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
                made = float(saved["made"])
                age = time.time() - made
                # With refresh, another rank's listing counts only if it ended after this one asked.
                is_recent = made >= asked_at if self._refresh else age < _RANKS_APART_SECONDS
                is_peers = bool(launch) and saved["launch"] == launch and is_recent
                # A rank that asks for a listing a second time wants a newer one.
                is_fresh = is_first_time(("listing", made)) and is_peers
                if is_fresh or (saved["was_slow"] and not self._refresh and 0 <= age < LIFE_SECONDS):
                    keys = PackedStrings(saved["text"].tobytes(), saved["offsets"])
                    listing = Listing(keys, saved["sizes"], saved["versions"])
                    return listing if is_fresh else replace(listing, saved_at=made)
        return None


def _launch() -> str:
    """Returns a name that the ranks of one command on this machine share, or nothing outside a launch."""
    return f"{os.getppid()}:{os.environ.get('MASTER_PORT')}" if local_ranks() > 1 else ""


def _lock_for(path: Path) -> AbstractContextManager[object]:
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
    if free_room(path.parent) > sum(array.nbytes for array in arrays.values()):
        with replacing(path) as file:
            np.savez(file, made=made, was_slow=was_slow, launch=launch, **arrays)  # type: ignore[arg-type]
        is_first_time(("listing", made))
