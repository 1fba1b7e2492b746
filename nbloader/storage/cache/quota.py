"""How much the cache may hold, counted across all the processes that use it.

Each source has a folder with a ledger of the bytes it has booked. A source in use loses nothing to make room:
under shuffling, a fixed part gives its share of hits, and evicting the oldest gives almost none.
Sources that nobody is reading go whole, the longest idle first.
"""

import os
import shutil
import threading
import time
import uuid
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from nbloader.resources import io_pool
from nbloader.storage.cache.folder import KEEP_FREE, SCRATCH, free_bytes, make_inside

IDLE_SECONDS = 15 * 60.0
LEDGER = "booked"

_DISK_BLOCK = 4096
_MOST_UNSPENT = 32_000_000
_ASK_AGAIN_SECONDS = 5.0
_TOUCH_SECONDS = 60.0
_LOCK_SECONDS = 5.0


def on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


class Quota:
    """Keeps one process's account for one source. Its methods may raise OSError."""

    def __init__(self, root: Path, folder: Path, limit: int | None) -> None:
        self._root = root
        self._folder = folder
        self._limit = limit
        self._lock = threading.Lock()
        self._unspent = self._spent = 0  # booked and not yet used; used
        self._refused_size, self._refused_until = 0, 0.0
        self._next_touch = 0.0

    def take(self, size: int) -> bool:
        size = on_disk(size)
        with self._lock:
            if size > self._unspent:
                if size >= self._refused_size and time.monotonic() < self._refused_until:
                    return False
                self._unspent += self._book(size - self._unspent)
                if size > self._unspent:
                    self._refused_size, self._refused_until = size, time.monotonic() + _ASK_AGAIN_SECONDS
                    return False
            self._unspent -= size
            self._spent += size
            return True

    def give_back(self, size: int) -> None:
        with self._lock:
            self._unspent += on_disk(size)

    def note_use(self) -> None:
        if time.monotonic() > self._next_touch:
            self._next_touch = time.monotonic() + _TOUCH_SECONDS
            with suppress(OSError):
                os.utime(self._folder / LEDGER)

    def usage(self) -> tuple[int, int]:
        """Returns the bytes of all sources, and their limit."""
        used = sum(map(_booked, self._sources()))
        return used - self._unspent, self._limit_given(used)

    def room(self) -> int:
        """Returns what this source could still add, with the room of idle ones."""
        used, limit = self.usage()
        return limit - used + sum(map(_booked, self._idle_sources()))

    def release(self, size: int) -> None:
        """Takes deleted entries off the ledger, for any process to use."""
        with self._lock, self._ledger_lock():
            _set_booked(self._folder, max(_booked(self._folder) - size, 0))
            self._refused_until = 0.0

    def _book(self, needed: int) -> int:
        make_inside(self._root, self._folder)
        try:
            with self._ledger_lock():
                used = sum(map(_booked, self._sources()))
                room = self._limit_given(used) - used
                idle = self._idle_sources() if room < needed else []
                if room + sum(map(_booked, idle)) < needed:
                    return 0
                while room < needed and idle:
                    room += _booked(idle[0])
                    idle.pop(0).rename(self._root / f"evicted-{uuid.uuid4().hex}")
                if not self._spent or self._limit_given(used) - used < needed:
                    io_pool().run(self._sweep)
                # A booking takes dozens of system calls while every writer waits, so it books ahead.
                # That part is bounded, since what is left of it at exit stays booked.
                granted = min(needed + min(self._spent // 2, room // 16, _MOST_UNSPENT), room)
                _set_booked(self._folder, _booked(self._folder) + granted)
                return granted
        except TimeoutError:  # Another process was stopped while it held the lock.
            return 0

    def _ledger_lock(self) -> AbstractContextManager[object]:
        from filelock import FileLock

        return FileLock(self._root / "objects.lock", timeout=_LOCK_SECONDS)

    def _limit_given(self, used: int) -> int:
        within_reach = used + free_bytes(self._root)
        share = 0.8 if self._root.is_relative_to(SCRATCH) else 0.5
        return max(min(self._limit or int(within_reach * share), within_reach - KEEP_FREE), 0)

    def _sources(self) -> list[Path]:
        return list(self._folder.parent.glob("*"))

    def _idle_sources(self) -> list[Path]:
        last_uses = sorted((_last_use(each), each) for each in self._sources() if each != self._folder)
        return [folder for last_use, folder in last_uses if time.time() - last_use > IDLE_SECONDS]

    def _sweep(self) -> None:
        """Deletes what was evicted, also by a process that ended before it had done so."""
        for folder in self._root.glob("evicted-*"):
            shutil.rmtree(folder, ignore_errors=True)


def _booked(folder: Path) -> int:
    try:
        return int((folder / LEDGER).read_text())
    except (OSError, ValueError):
        return _size_of(folder)


def _set_booked(folder: Path, size: int) -> None:
    """Overwrites the ledger in place. ext4 sends a file that was truncated to the disk when it is closed."""
    with open(os.open(folder / LEDGER, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as ledger:
        ledger.write(b"%20d" % size)


def _last_use(folder: Path) -> float:
    try:
        return (folder / LEDGER).stat().st_mtime
    except OSError:
        return 0.0


def _size_of(folder: Path) -> int:
    size = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                size += on_disk(entry.stat().st_size) if entry.name != LEDGER else 0
    return size
