"""Threads that cost nothing while idle, never hold up the interpreter's exit, and start anew after a fork."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 2.0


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


def _note_pid() -> None:
    global _pid
    _pid = os.getpid()


def around_fork(**handlers: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


_pid = os.getpid()
around_fork(after_in_child=_note_pid)


class Pool:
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
