"""One pass: fetch far ahead, decode a few batches ahead on threads, and hand the batches out in order."""

import atexit
import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue
from typing import Any

import numpy as np

from nbloader.decode.image import EncodedImage
from nbloader.errors import BatchError, DecodeError, warn
from nbloader.loader.clock import Place
from nbloader.loader.dataset import ImageDataset
from nbloader.loader.plans import Plan
from nbloader.loader.read_ahead import READS_AHEAD, ReadAhead, Ticket
from nbloader.loader.trays import Shelf, Tray
from nbloader.loader.workers import Shift, WorkerPool
from nbloader.machine import return_freed_memory
from nbloader.randomness import mix
from nbloader.resources import POLL_SECONDS, one_torch_thread, start_threads
from nbloader.timing import FETCHING, TO_TENSOR, StageTimer
from nbloader.transforms.compiler import Handover, Made

_READS_A_THREAD = 64
_GRACE_SECONDS = 0.3  # for threads to end the samples in hand
#: A worker gets several samples at once, as long as they are quick together.
_MOST_AT_ONCE, _QUICK_SECONDS = 6, 0.04


@dataclass(eq=False, slots=True)
class Job:
    """One sample."""

    row: int
    seed: int
    picture: EncodedImage | None  # from the memory cache
    ticket: Ticket | None
    made: Made | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    error: DecodeError | None = None


@dataclass(eq=False)
class Order:
    """One batch."""

    plan: Plan
    jobs: list[Job]
    tray: Tray | None
    untaken: Iterator[int]  # places among the jobs
    error: BaseException | None = None
    finished: list[Job] = field(default_factory=list)
    is_queued: bool = False
    done: threading.Event = field(default_factory=threading.Event)


class Engine:
    def __init__(
        self, dataset: ImageDataset, rows: np.ndarray, shelf: Shelf | None, keep_uint8: bool
    ) -> None:
        self.dataset = dataset
        self.pipeline = dataset.pipeline
        self.threads: list[threading.Thread] = []
        self.started_at = 0.0
        self.samples_made = 0
        self.seconds_collating = 0.0
        self._rows = rows
        self._shelf = shelf
        self._keep_uint8 = keep_uint8
        self._shift: Shift | None = None
        self._queue: SimpleQueue[Order | None] = SimpleQueue()  # each once for each of its jobs
        self._watches = [StageTimer()]  # the first is the consumer's
        self._ahead = ReadAhead(dataset.index.store)
        self._is_stopped = False
        self._owner = os.getpid()
        _engines.add(self)

    @property
    def seconds(self) -> dict[str, float]:
        """By stage, summed over threads."""
        total: Counter[str] = Counter()
        for watch in self._watches:
            total.update(dict(watch.seconds))
        return dict(total)

    def start(self, count: int, pool: WorkerPool) -> None:
        if count and self.pipeline.has_middle and not self._hire(count, pool):
            count = 0
        self._ahead.most_reads = max(READS_AHEAD, _READS_A_THREAD * count)
        self.started_at = time.perf_counter()
        if count:
            start_threads(self._work, count, self.threads)

    def _hire(self, count: int, pool: WorkerPool) -> bool:
        if os.name != "posix":
            return False
        try:
            self._shift = Shift(pool, self.pipeline)
            self._shift.start(count)
        except Exception as error:
            warn(
                f"The transform cannot be sent to worker processes ({error}), so it runs in this one, "
                "which is slower. Make what it holds picklable, or pass num_workers=0 to accept that."
            )
            return False
        return True

    def stop(self) -> None:
        if self._is_stopped or os.getpid() != self._owner:
            return
        self._is_stopped = True
        self._ahead.close()
        for _ in self.threads:
            self._queue.put(None)
        self._join()
        if self._shift:
            self._shift.end()
            self._join()

    def _join(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self.threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def orders(self, plans: Iterator[Plan], start: Place, batches_ahead: int) -> Iterator[Order]:
        planned: deque[Order] = deque()
        self._look_ahead(planned, plans, start, batches_ahead)
        while planned:
            self._await(planned[0])
            order = planned.popleft()
            self._look_ahead(planned, plans, start, batches_ahead)
            yield order
            del order  # so that its tray can be used again while we wait
        if self._ahead.reads > READS_AHEAD:
            return_freed_memory()

    def _look_ahead(
        self, planned: deque[Order], plans: Iterator[Plan], start: Place, batches_ahead: int
    ) -> None:
        """Decoding runs `batches_ahead` ahead, or further where small batches would leave threads idle."""
        to_decode = 4 * len(self.threads)
        to_fetch = self._ahead.most_reads if self.dataset.index.store.is_slow else 0
        number = samples = 0
        while (is_near := number < batches_ahead or samples < to_decode) or samples < to_fetch:
            if number == len(planned):
                if (plan := next(plans, None)) is None:
                    return
                planned.append(self._order(plan, start, fetch=bool(to_fetch)))
            order = planned[number]
            if is_near and self.threads and not order.is_queued:
                order.is_queued = True
                for _ in order.jobs:
                    self._queue.put(order)
            number, samples = number + 1, samples + len(order.jobs)

    def _order(self, plan: Plan, start: Place, fetch: bool) -> Order:
        jobs = []
        for row, repeat in zip(self._rows[plan.indices].tolist(), plan.repeats, strict=True):
            picture = self.dataset.memory.get(row)
            ticket = self._ahead.want(self.dataset.index.ref(row)) if fetch and picture is None else None
            jobs.append(Job(row, mix(start.seed, start.epoch, row, repeat), picture, ticket))
        tray = Tray(len(jobs), self._shelf, self.pipeline, self._keep_uint8) if self._shelf else None
        return Order(plan, jobs, tray, iter(range(len(jobs))))

    def _await(self, order: Order) -> None:
        if not self.threads and not self._is_stopped:
            with one_torch_thread():
                for slot in order.untaken:
                    self._make(order, [slot], self._watches[0])
        while order.jobs and not self._is_stopped and not order.done.wait(POLL_SECONDS):
            pass
        if self._is_stopped:
            raise BatchError("The loader was closed during this pass. Start a new one.")
        if order.error:
            raise order.error

    def _work(self) -> None:
        self._watches.append(watch := StageTimer())
        at_once = 1
        while (order := self._queue.get()) and not self._is_stopped:
            try:
                if order.error is None and (slots := list(islice(order.untaken, at_once))):
                    began = time.perf_counter()
                    self._make(order, slots, watch)
                    if self._shift:
                        each = (time.perf_counter() - began) / len(slots)
                        at_once = max(min(int(_QUICK_SECONDS / each), _MOST_AT_ONCE), 1)
            except BaseException as error:
                order.error = order.error or error
                order.done.set()
            del order

    def _make(self, order: Order, slots: list[int], watch: StageTimer) -> None:
        watch.restart()
        handovers: dict[int, Handover] = {}
        for slot in slots:
            try:
                begun = self._begin(order.jobs[slot], watch)
                if isinstance(begun, Handover):
                    if self.threads:
                        handovers[slot] = begun
                        continue
                    begun = self.pipeline.middle_here(begun, watch)
            except DecodeError as error:
                self._finish(order, slot, error, watch)
            else:
                self._finish(order, slot, begun, watch)
        if handovers and self._shift:
            outcomes = self._shift.middles(list(handovers.values()), watch)
            for slot, outcome in zip(handovers, outcomes, strict=True):
                self._finish(order, slot, outcome, watch)

    def _begin(self, job: Job, watch: StageTimer) -> Made | Handover:
        dataset = self.dataset
        picture = job.picture or dataset.picture(job.row, self._read(job))
        watch.record(FETCHING)
        dataset.memory.prepare(picture)
        begun = self.pipeline.begin(picture, job.seed, dataset.target(job.row, picture), watch)
        dataset.memory.settle(job.row, picture)
        job.fields = picture.fields
        return begun

    def _finish(self, order: Order, slot: int, outcome: Made | DecodeError, watch: StageTimer) -> None:
        job = order.jobs[slot]
        if isinstance(outcome, DecodeError):
            if self.dataset.spec.on_error != "skip":
                raise outcome
            job.error = outcome.with_traceback(None)
        elif order.tray:
            job.made = order.tray.put(slot, outcome)
        else:
            job.made = Made(self.pipeline.finish(outcome), outcome.target, False)
        watch.record(TO_TENSOR)
        self.samples_made += 1
        order.finished.append(job)
        if len(order.finished) == len(order.jobs):
            order.done.set()

    def _read(self, job: Job) -> bytes:
        index = self.dataset.index
        return self._ahead.redeem(job.ticket) if job.ticket else index.store.read(index.ref(job.row))


_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside torch when the interpreter ends would abort the process."""
    for engine in list(_engines):
        engine.stop()
