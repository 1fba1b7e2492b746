"""The memory cache of decoded files. Once full it stays as it is: under shuffling, evicting gives no hits."""

import os
import threading
import time
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from nbloader import resources
from nbloader.machine import local_ranks, return_freed_memory

_BLOCK_BYTES = 64 * 2**20
_ENTRY_BYTES = 1000  # the Python objects around a sample's pixels
_ASK_AGAIN_SECONDS = 0.5

Files = dict[str, Any]

_shared: "weakref.WeakValueDictionary[Hashable, MemoryCache]" = weakref.WeakValueDictionary()


class _Arena:
    """Cuts images' memory from large blocks, which get huge pages: small pages cost as much as decoding."""

    def __init__(self) -> None:
        self._left = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def __call__(self, size: int) -> np.ndarray:
        if size > _BLOCK_BYTES // 8:
            return np.empty(size, np.uint8)
        with self._lock:
            if size > len(self._left):
                self._left = np.empty(_BLOCK_BYTES, np.uint8)
            piece, self._left = self._left[:size], self._left[size:]
        return piece


class MemoryCache:
    """Holds samples' files with what they have decoded, within the process's memory budget."""

    def __init__(self, enabled: bool, is_shared: bool = False, owner: int | None = None) -> None:
        self.enabled = enabled
        self.is_shared = is_shared  # by indexes whose rows differ, so a row is no key
        self.nbytes = 0
        self.hits = 0
        self.last_used = self._pass_began = self._idle_before = time.monotonic()
        self._owner = owner or os.getpid()
        self._entries: dict[Hashable, Files] = {}
        self._sizes: dict[Hashable, int] = {}
        self._arena = _Arena()
        # A loader may be collected on a thread that holds the lock.
        self._lock = resources.PerProcess(threading.RLock)
        self._room = 0  # the bytes that it may take before it asks the budget again
        self._refused_at = -_ASK_AGAIN_SECONDS
        self._loaders: list[weakref.ref[Any]] = []
        resources.memory_budget.add(self)

    @classmethod
    def shared(cls, identity: Hashable) -> "MemoryCache":
        """Returns the one cache of all datasets that decode the same files in the same way."""
        return _shared.setdefault(identity, cls(enabled=True, is_shared=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryCache, (self.enabled, self.is_shared, self._owner)

    def __len__(self) -> int:
        return len(self._entries)

    def look_up(self, keys: Iterable[Hashable]) -> list[Files | None]:
        self.last_used = time.monotonic()
        return list(map(self._entries.get, keys))

    def prepare(self, files: Files) -> None:
        """Tells a sample's files, before they are used, whether to keep what they decode."""
        if files["image"].keep and self._room > 0:  # an entry, which may add another scale
            return
        keep = (self._room > 0 and self._may_fill()) or self._ask_for_room()
        for file in files.values():
            file.keep = keep
        files["image"].space = self._arena

    def update(self, key: Hashable, files: Files) -> None:
        """Counts what a sample's files hold after their use."""
        counted = self._sizes.get(key)
        self.hits += counted is not None
        if not files["image"].keep:
            return
        size = _ENTRY_BYTES
        for file in files.values():
            size += file.nbytes
        if size != counted:
            with self._lock.get():
                growth = size - self._sizes.get(key, 0)
                self._entries[key], self._sizes[key] = files, size
                self.nbytes += growth
                self._room -= growth

    def shrink(self, nbytes: int) -> None:
        """Drops the newest entries, which frees whole blocks of the arena."""
        with self._lock.get():
            goal = self.nbytes - nbytes
            while self._entries and self.nbytes > goal:
                self.nbytes -= self._sizes.pop(self._entries.popitem()[0])
            self._arena, self._room = _Arena(), 0

    def begin_pass(self) -> None:
        """Lets this pass take room from caches that were not used since the previous one began.

        So an abandoned loader yields, and training and validation do not evict each other.
        """
        self._idle_before, self._pass_began = self._pass_began, time.monotonic()
        self._refused_at = -_ASK_AGAIN_SECONDS

    def open_for(self, loader: object) -> None:
        self._loaders = [*self._other_loaders(loader), weakref.ref(loader)]

    def close_for(self, loader: object) -> None:
        """Frees everything if this was the last open loader."""
        self._loaders = self._other_loaders(loader)
        if not self._loaders and self.nbytes:
            self.shrink(self.nbytes)
            return_freed_memory()

    def _other_loaders(self, loader: object) -> list[weakref.ref[Any]]:
        return [each for each in self._loaders if each() is not None and each() is not loader]

    def _may_fill(self) -> bool:
        """Another process fills its copy only if it is a rank: a DataLoader's workers would multiply it."""
        return os.getpid() == self._owner or (get_worker_info() is None and local_ranks() > 1)

    def _ask_for_room(self) -> bool:
        now = time.monotonic()
        if now < self._refused_at + _ASK_AGAIN_SECONDS:
            return False
        self.last_used = now
        room = resources.memory_budget.room(_BLOCK_BYTES, self._idle_before) if self._may_fill() else 0
        self._room = min(room, _BLOCK_BYTES)
        if room <= 0:
            self._refused_at = now
        return room > 0
