"""Runs requests on threads, and watches them.

Neither library can break off a request. So one that stalls is left behind while another is tried beside it,
and whoever asked waits only on a future, which Ctrl-C can leave.
"""

import atexit
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from nbloader.resources import PerProcess, ThreadPool
from nbloader.storage.s3 import connector
from nbloader.storage.s3.pace import Pace

if TYPE_CHECKING:
    from nbloader.storage.s3.request import Request

T = TypeVar("T")

_TICK_SECONDS = 0.05
_LONGEST_TICK = 0.5
_IDLE_SECONDS = 3.0
_MOST_HEDGES = 3

_unsettled: PerProcess[set[Future[Any]]] = PerProcess(set)


@atexit.register
def _before_exit() -> None:
    """Waiting requests would take the CPU from those in native code, which must be back before the end."""
    for future in _unsettled.get().copy():
        future.cancel()
    connector.before_exit()


class Dispatcher:
    def __init__(self, read_timeout: float, on_idle: Callable[[], object]) -> None:
        self.pace = Pace()
        #: Seconds that the watchdog has seen pass. A laptop's sleep or a debugger's pause times nothing out.
        self.clock = 0.0
        self._read_timeout = read_timeout
        self._on_idle = on_idle
        self._leaders = ThreadPool("s3", int(self.pace.limit))
        self._hedgers = ThreadPool("s3-hedge", 16)
        self._watched: set[Request[Any]] = set()
        self._hedging: dict[int, Request[Any]] = {}  # by thread
        self._watching = threading.Lock()
        self._last_busy = 0.0

    def start(self, request: "Request[T]") -> Future[T]:
        _unsettled.get().add(request.future)
        request.future.add_done_callback(_unsettled.get().discard)
        self._leaders.run(partial(self._lead, request))
        return request.future

    def _lead(self, request: "Request[Any]") -> None:
        if not request.begin():
            return
        self._watched.add(request)
        self._last_busy = self.clock
        if self._watching.acquire(blocking=False):
            threading.Thread(target=self._watch, name="nbloader-s3-watchdog", daemon=True).start()
        request.persist()
        self._watched.discard(request)

    def _hedge(self, request: "Request[Any]") -> None:
        self._hedging[threading.get_ident()] = request
        request.persist()
        del self._hedging[threading.get_ident()]

    def _watch(self) -> None:
        while True:
            while self._watched or self.clock - self._last_busy < _IDLE_SECONDS:
                before = time.monotonic()
                time.sleep(_TICK_SECONDS)
                self.clock += min(time.monotonic() - before, _LONGEST_TICK)
                self._inspect()
            self._on_idle()
            self._watching.release()
            if not self._watched or not self._watching.acquire(blocking=False):
                return

    def _inspect(self) -> None:
        left_behind = 0
        patience = self.pace.patience
        for request in self._watched.copy():
            if request.is_over:
                left_behind += 1
            elif not request.may_be_hedged:
                continue
            elif self.clock - request.progressed > self._read_timeout:
                self.pace.note_outage()
                request.time_out()
            elif request.hedges < _MOST_HEDGES:
                allowed = min(max(patience, request.least_patience), self._read_timeout / 3)
                if self.clock - request.heard > allowed * 2**request.hedges:
                    request.hedges += 1
                    request.heard = self.clock
                    self._hedgers.run(partial(self._hedge, request))
        self._leaders.resize(int(self.pace.limit) + left_behind)
        hedges_left_behind = sum(request.is_over for request in self._hedging.copy().values())
        self._hedgers.resize(int(self.pace.limit) // 4 + 4 + hedges_left_behind)
