"""Threads that cost nothing while idle, never hold up the interpreter's exit, and start anew after a fork."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 5.0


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


_pid = os.getpid()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_pid)


class Pool:
    """Runs jobs in order on up to `width` daemon threads, which end when they have been idle a while."""

    def __init__(self, name: str, width: int) -> None:
        self._name = f"nbloader-{name}"
        self._room = width
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._sleepers: list[threading.Lock] = []  # the last is woken first, so that spare threads end

    def run(self, job: Callable[[], object]) -> None:
        """The job must not raise."""
        with self._lock:
            self._jobs.append(job)
            if self._sleepers:
                self._sleepers.pop().release()
            elif self._room:
                self._room -= 1
                threading.Thread(target=self._work, name=self._name, daemon=True).start()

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

    def _work(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while job := self._next_job(alarm):
            job()
            del job  # an idle thread holds no result

    def _next_job(self, alarm: threading.Lock) -> Callable[[], object] | None:
        while True:
            with self._lock:
                if self._jobs:
                    return self._jobs.popleft()
                self._sleepers.append(alarm)
            if not alarm.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if alarm in self._sleepers:
                        self._sleepers.remove(alarm)
                        self._room += 1
                        return None
                alarm.acquire()
