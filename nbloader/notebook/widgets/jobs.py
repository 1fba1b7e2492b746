"""Slow work off the kernel's main thread. One job counts at a time, and a stale one shows nothing."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from nbloader.notebook.widgets.status import Status
from nbloader.notebook.widgets.turns import Turns
from nbloader.progress import reporting_to

_QUIET_SECONDS = 0.4  # quicker work shows no progress, which would only flicker
_REPORT_SECONDS = 0.1


class Cancelled(BaseException):
    """Ends a job that is no longer wanted. It passes every `except Exception` on its way."""


@dataclass(eq=False)
class Job:
    doing: str
    work: Callable[["Job"], Any]  # on the thread; it touches no widget
    show: Callable[[Any], object]  # gets the result, unless the job has become stale
    turns: Turns
    done: int = 0
    total: int | None = None
    is_cancelled: bool = False

    def report(self, doing: str, done: int = 0, total: int | None = None) -> None:
        """Also where a cancelled job stops."""
        if self.is_cancelled:
            raise Cancelled
        self.doing, self.done, self.total = doing, done, total

    @contextmanager
    def between_cells(self) -> Iterator[None]:
        """For work that borrows the global generators."""
        before = self.doing, self.done, self.total
        with self.turns.between_cells(lambda: self.report("Waiting for the running cell to end")):
            self.report(*before)
            yield


class Runner:
    """Has a thread only while it has work. `lock` is held while a result or a failure is shown."""

    def __init__(self, status: Status, turns: Turns, lock: AbstractContextManager[Any]) -> None:
        self.on_failure: Callable[[], object] = lambda: None  # also after Cancel
        self._status, self._turns, self._lock = status, turns, lock
        self._running: Job | None = None
        self._next: Job | None = None
        self._idle = threading.Event()
        self._idle.set()
        status.cancel.on_click(lambda _: self.cancel())

    def start(self, doing: str, work: Callable[[Job], Any], show: Callable[[Any], object]) -> None:
        """Gives up the job in hand, which may be stuck, and starts this one at once."""
        with self._lock:
            self.abandon()
            self.follow(doing, work, show)

    def follow(self, doing: str, work: Callable[[Job], Any], show: Callable[[Any], object]) -> None:
        """Lets the job in hand end first, so that a slider in motion keeps giving pictures."""
        job = Job(doing, work, show, self._turns)
        with self._lock:
            if self._running:
                self._next = job
                return
            self._running = job
            self._idle.clear()
            threading.Thread(target=self._watch, args=(job,), name="nbloader-widget", daemon=True).start()

    def cancel(self) -> None:
        with self._lock:
            if self._running:
                self.abandon()
                self._status.say("Cancelled.")
                self.on_failure()

    def abandon(self) -> None:
        with self._lock:
            if self._running:
                self._running.is_cancelled = True
                self._status.clear()
            self._running = self._next = None
            self._idle.set()

    def wait(self) -> None:
        while not self._idle.wait(_REPORT_SECONDS):  # in short spells, so that it can be interrupted
            pass

    def _watch(self, job: Job) -> None:
        """Starts the work and shows its progress, also while it is blocked."""
        thread = threading.Thread(target=self._work, args=(job,), name="nbloader-job", daemon=True)
        thread.start()
        watched, since = job, time.monotonic()
        while thread.is_alive() and not watched.is_cancelled:
            thread.join(_REPORT_SECONDS)
            with self._lock:
                if self._running is not watched:
                    watched, since = self._running or watched, time.monotonic()
                elif time.monotonic() - since > _QUIET_SECONDS:
                    self._status.busy(watched.doing, watched.done, watched.total)

    def _work(self, first: Job) -> None:
        job: Job | None = first
        with suppress(Cancelled):
            while job:
                result, failure = None, None
                try:
                    with reporting_to(job.report):
                        result = job.work(job)
                except (Exception, SystemExit) as error:
                    failure = error
                job = self._settle(job, result, failure)

    def _settle(self, job: Job, result: Any, failure: BaseException | None) -> Job | None:
        with self._lock:
            if job.is_cancelled:
                return None
            self._running, self._next = self._next, None
            following = self._running
            if failure is None:
                self._status.clear()
                with self._status.showing_errors():
                    job.show(result)
            elif following is None:
                self._status.fail(failure)
                self.on_failure()
            if self._running is None:
                self._idle.set()
            return following
