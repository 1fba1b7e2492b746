"""What the whole process shares: thread pools, the memory budget, and one hook each for exit and fork."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

import torch

from nbloader.machine import available_memory, local_ranks, return_freed_memory

T = TypeVar("T")

#: Every wait wakes this often, to notice an interrupt or the end of its pass.
POLL_SECONDS = 0.1

# Exit and fork

_exit_handlers: list[Callable[[], object]] = []
_fork_handlers: list[dict[str, Callable[[], object]]] = []
_pid = os.getpid()


def at_exit(handler: Callable[[], object]) -> None:
    """Has the handler called while the interpreter is still whole. Later ones are called first."""
    _exit_handlers.append(handler)


def around_fork(**handlers: Callable[[], object]) -> None:
    """Takes the keywords of `os.register_at_fork`, and keeps its order."""
    _fork_handlers.append(handlers)


def _exit() -> None:
    while _exit_handlers:
        _exit_handlers.pop()()


def _fork(moment: str) -> None:
    global _pid
    _pid = os.getpid()
    for handlers in _fork_handlers[:: -1 if moment == "before" else 1]:
        if moment in handlers:
            handlers[moment]()


atexit.register(_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _fork("before"),
        after_in_parent=lambda: _fork("after_in_parent"),
        after_in_child=lambda: _fork("after_in_child"),
    )


class PerProcess(Generic[T]):
    """A value made on first use in each process: threads, locks and sockets survive no fork or pickle."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A parent's value stays here untouched, since its finalizers may wait for threads that are gone.
        self._values: dict[int, T] = {}

    def get(self) -> T:
        try:
            return self._values[_pid]
        except KeyError:
            return self._values.setdefault(_pid, self._make())

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)


# Threads

_IDLE_SECONDS = 2.0


class ThreadPool:
    """Runs jobs in order on up to `width` daemon threads, which end when they have been idle a while.

    The threads keep all the books. A caller takes no lock, so Ctrl-C can leave nothing half done.
    """

    def __init__(self, name: str, width: int) -> None:
        self._name = f"nbloader-{name}"
        self._width = width
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._idle = 0

    def run(self, job: Callable[[], object]) -> None:
        """The job must not raise."""
        self._jobs.put(job)
        self._keep_one_idle()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(error)

        self.run(job)
        return future

    def resize(self, width: int) -> None:
        self._width = width
        if not self._jobs.empty():
            self._keep_one_idle()

    def _keep_one_idle(self) -> None:
        if self._idle or self._threads >= self._width:
            return
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        except RuntimeError:  # the system has no more threads, or the interpreter is ending
            if not self._threads:
                raise

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._threads >= self._width:
                    return
                self._threads += 1
            while self._threads <= self._width and self._run_next():
                pass
            with self._lock:
                self._threads -= 1
            if self._jobs.empty():
                return

    def _run_next(self) -> bool:
        job = None
        with self._lock:
            self._idle += 1
        with suppress(Empty):
            job = self._jobs.get(timeout=_IDLE_SECONDS)
        with self._lock:
            self._idle -= 1
        if job is None:
            return False
        if not self._jobs.empty():
            self._keep_one_idle()
        job()
        return True


def result_of(future: Future[T]) -> T:
    """Waits for a future, and cancels it if the wait is interrupted."""
    try:
        return future.result()
    finally:
        future.cancel()


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keeps torch to one thread: an image is too small to share, and sums over threads round differently."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


# `set_num_threads` sets the calling thread's count, and also the count with which new threads start.
_changing_default = threading.RLock()


def start_threads(work: Callable[[], None], count: int, started: list[threading.Thread]) -> None:
    """Starts threads on which torch uses one core, and leaves the user's own setting as it was.

    Each is added to `started` at once, so that an interrupt loses none.
    """
    ready = threading.Semaphore(0)

    def run() -> None:
        torch.get_num_threads()  # takes the default now, or it would be taken later, over ours
        torch.set_num_threads(1)
        ready.release()
        work()

    with _changing_default, one_torch_thread():
        for _ in range(count):
            started.append(threading.Thread(target=run, name="nbloader-decode", daemon=True))
            started[-1].start()
        for _ in range(count):
            ready.acquire()


# Memory

SHARE_OF_MEMORY = 1 / 3
_MOST_RESERVE = 4 * 2**30
_WATCH_SECONDS = 0.2


class Cache(Protocol):
    nbytes: int
    last_used: float

    def shrink(self, nbytes: int) -> None:
        """Drops at least this many bytes, or all that it has."""


class MemoryBudget:
    """Keeps the memory caches of all ranks on a machine to a third of what was free, together."""

    def __init__(self) -> None:
        self._caches: list[weakref.ref[Cache]] = []
        self._limit = self._reserve = 0
        self._watching = PerProcess(threading.Lock)

    @property
    def caches(self) -> list[Cache]:
        return [cache for reference in self._caches if (cache := reference()) is not None]

    @property
    def used(self) -> int:
        return sum(cache.nbytes for cache in self.caches)

    @property
    def limit(self) -> int:
        if not self.used:
            self._limit = int(available_memory() * SHARE_OF_MEMORY)
            self._reserve = min(self._limit // 2, _MOST_RESERVE)
        return self._limit // local_ranks()  # a launcher may make this process a rank only later

    def add(self, cache: Cache) -> None:
        self._caches = [weakref.ref(each) for each in [*self.caches, cache]]

    def room(self, wanted: int, idle_before: float) -> int:
        """Returns the bytes that are left, after taking up to `wanted` from caches unused since a time."""
        for cache in sorted(self.caches, key=lambda cache: cache.last_used):
            if cache.last_used < idle_before and (lacking := wanted + self.used - self.limit) > 0:
                cache.shrink(lacking)
        if self._watching.get().acquire(blocking=False):
            threading.Thread(target=self._watch, name="nbloader-memory", daemon=True).start()
        return self.limit - self.used

    def give_back(self) -> None:
        """Shrinks the caches where little memory is left, and lowers the limit so that they stay small."""
        lacking = 2 * self._reserve - available_memory()
        if lacking <= self._reserve:
            return
        goal = max(self.used - lacking, 0)
        self._limit = goal * local_ranks()
        for cache in sorted(self.caches, key=lambda cache: cache.last_used):
            if self.used > goal:
                cache.shrink(self.used - goal)
        return_freed_memory()

    def _watch(self) -> None:
        """The model may also grow between passes, where no code of ours runs."""
        try:
            time.sleep(_WATCH_SECONDS)
            while self.used:
                self.give_back()
                time.sleep(_WATCH_SECONDS)
        finally:
            self._watching.get().release()


memory_budget = MemoryBudget()
