"""What runs a job's orders. The local engines are here."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from nbloader.errors import NbloaderError, TransformError
from nbloader.export.tasks import Order, Work
from nbloader.loader.worker_process import WorkerInit, packed
from nbloader.loader.workers import Worker
from nbloader.machine import available_memory, usable_cores
from nbloader.randomness import seeded_globals
from nbloader.resources import POLL_SECONDS, ThreadPool, one_torch_thread

GO_ON = "Run the job again, and it does only what is missing."
_WORKER_BYTES = 400 * 10**6  # an interpreter with torch


class Engine(ABC):
    workers: int  # how many orders it runs at once

    @abstractmethod
    def run(self, orders: Iterable[Order]) -> Iterator[Any]:
        """Each order's reply as it comes. The first error is raised."""

    def close(self) -> None:  # noqa: B027
        """Ends all that it started, also in the middle of an order."""


class InProcess(Engine):
    workers = 1

    def __init__(self, work: Work) -> None:
        self._work = work

    def run(self, orders: Iterable[Order]) -> Iterator[Any]:
        for order in orders:
            with seeded_globals(0), one_torch_thread():
                reply = self._work(order)
            yield reply


class Processes(Engine):
    def __init__(self, work: Work, workers: int) -> None:
        self.workers = workers
        self._briefing = packed(WorkerInit.of(sendable(work)))
        self._started = [Worker("nbloader.export.tasks") for _ in range(workers)]
        self._askers = ThreadPool("transform", workers)

    def run(self, orders: Iterable[Order]) -> Iterator[Any]:
        waiting, idle = iter(orders), self._started[::-1]
        busy: dict[Future[Any], Worker] = {}
        while True:
            while idle and (order := next(waiting, None)):
                worker = idle.pop()
                busy[self._askers.submit(self._ask, worker, order)] = worker
            if not busy:
                return
            for reply in wait(busy, POLL_SECONDS, FIRST_COMPLETED).done:
                idle.append(busy.pop(reply))
                yield reply.result()

    def _ask(self, worker: Worker, order: Order) -> Any:
        try:
            if worker.init is None:
                self._brief(worker)
            return worker.ask(packed(order))
        except (EOFError, OSError):
            how, position, traceback = worker.crash_report()
            where = "" if position is None else f" while it had {order.key_at(position)!r}"
            hint = " That often means too little memory: lower num_workers." * how.endswith("SIGKILL")
            raise TransformError(
                f"A worker process {how}{where}.{hint} {GO_ON}\n{traceback}".strip()
            ) from None

    def _brief(self, worker: Worker) -> None:
        try:
            worker.ask(self._briefing)
        except NbloaderError as error:
            raise unsendable(str(error)) from None
        worker.init = self._briefing

    def close(self) -> None:
        for worker in self._started:
            worker.end()


def local_workers(shard_size: int) -> int:
    """Every core, as far as memory goes: a worker holds a shard twice while it joins the records."""
    return max(min(usable_cores(), available_memory() // (_WORKER_BYTES + 2 * shard_size)), 1)


def sendable(work: Work) -> bytes:
    try:
        return bytes(packed(work))
    except Exception as error:
        raise unsendable(f"{type(error).__name__}: {error}") from None


def unsendable(cause: str) -> TransformError:
    return TransformError(
        f"The function cannot be sent to the workers ({cause:.300}). Make clients, locks and open files "
        "inside the function, or run it in this process with num_workers=0."
    )
