"""Decoded pictures kept in memory. Once full it stays as it is: under shuffling, evicting gives no hits."""

import os
import threading
import weakref
from typing import Any

import numpy as np

from nbloader.decode.image import EncodedImage
from nbloader.machine import available_memory, local_ranks

SHARE_OF_MEMORY = 1 / 3
_BLOCK_BYTES = 64 * 2**20
_ENTRY_BYTES = 1000  # the Python objects around a picture's pixels


class _Budget:
    """What all the caches of this process hold together, and may hold."""

    def __init__(self) -> None:
        self.used = 0
        self.lock = threading.RLock()  # a cache may be collected on a thread that holds it
        self._limit = 0

    @property
    def limit(self) -> int:
        if not self.used:
            self._limit = int(available_memory() * SHARE_OF_MEMORY / local_ranks())
        return self._limit


budget = _Budget()


class _Arena:
    """Cuts pictures' memory from large blocks, which get huge pages: small pages cost as much as decoding."""

    def __init__(self) -> None:
        self._left = np.empty(0, np.uint8)

    def __call__(self, size: int) -> np.ndarray:
        if size > _BLOCK_BYTES // 8:
            return np.empty(size, np.uint8)
        with budget.lock:
            if size > len(self._left):
                self._left = np.empty(_BLOCK_BYTES, np.uint8)
            piece, self._left = self._left[:size], self._left[size:]
        return piece


def _release(entries: dict[int, tuple[EncodedImage, int]]) -> None:
    with budget.lock:
        budget.used -= sum(size for _, size in entries.values())


class PictureCache:
    def __init__(self, enabled: bool, owner: int | None = None) -> None:
        self.enabled = enabled
        self.nbytes = 0
        self.hits = 0
        self._arena = _Arena()
        self._entries: dict[int, tuple[EncodedImage, int]] = {}  # with the size at which each was counted
        # Only this process adds entries: a copy in each of a DataLoader's workers would multiply the memory.
        self._owner = owner or os.getpid()
        weakref.finalize(self, _release, self._entries).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureCache, (self.enabled, self._owner)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, row: int) -> EncodedImage | None:
        entry = self._entries.get(row)
        return entry[0] if entry else None

    def prepare(self, picture: EncodedImage) -> None:
        """Before a use: tells the picture whether to keep what it decodes."""
        picture.keep = self.enabled and os.getpid() == self._owner and budget.used < budget.limit
        picture.space = self._arena

    def settle(self, row: int, picture: EncodedImage) -> None:
        """After a use: counts what the picture now holds."""
        counted = self._counted(row)
        self.hits += bool(counted)
        if picture.keep and (size := picture.nbytes + _ENTRY_BYTES) != counted:
            with budget.lock:
                growth = size - self._counted(row)
                self._entries[row] = picture, size
                self.nbytes += growth
                budget.used += growth

    def _counted(self, row: int) -> int:
        return self._entries.get(row, (None, 0))[1]
