"""Worker processes for steps that are not fused. They last between epochs.

They are fresh interpreters: the S3 connector does not survive a fork, and `multiprocessing`'s spawn would
import the user's script again.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from nbloader.errors import DecodeError, NbloaderError, TransformError
from nbloader.loader.scratch import new_scratch, read_arrays, read_last_words
from nbloader.loader.spares import Spares
from nbloader.loader.user_modules import UserModules
from nbloader.resources import POLL_SECONDS
from nbloader.timing import StageTimer

if TYPE_CHECKING:  # it imports torchvision, which transform_dataset does without
    from nbloader.transforms.compiler import CompiledTransform, Handover, Made

_START = (
    "import sys; numbers, sys.path[:] = sys.argv[1:4], sys.argv[4:]; "
    "from nbloader.loader.worker import main; main(*map(int, numbers))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Worker:
    def __init__(self) -> None:
        self.briefing: object = None
        self._scratch, self._spares = new_scratch(), Spares(8)
        weakref.finalize(self, os.close, self._scratch).atexit = False
        self._channel, theirs = multiprocessing.Pipe()
        with theirs:
            handles = theirs.fileno(), self._scratch
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, *map(str, (os.getpid(), *handles, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=handles,
                env=os.environ | _ONE_THREAD,
                start_new_session=True,  # out of reach of the kernel's interrupts
            )
        self.end = weakref.finalize(self, _end, self.process, os.getpid())

    def ask(self, message: bytes | memoryview) -> Any:
        self._channel.send_bytes(message)
        pickled, sizes = self._channel.recv()
        reply = pickle.loads(pickled, buffers=read_arrays(self._scratch, sizes, self._spares))
        if isinstance(reply, NbloaderError):
            raise reply
        return reply

    def last_words(self) -> tuple[str, int | None, str]:
        """How it ended, the place of the step that it was in, and the traceback of a crash."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.end()
        code = self.process.returncode
        how = f"exited with code {code}" if code >= 0 else f"died of {signal.Signals(-code).name}"
        return how, *read_last_words(self._scratch)


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a forked child holds copies of its parent's workers
        process.kill()
        process.wait()


class WorkerPool:
    """A loader's workers, started by the first pass that needs them."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.idle: SimpleQueue[Worker] = SimpleQueue()
        self._owner = os.getpid()
        self._modules: UserModules | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerPool, ()

    def fill(self, count: int, modules: UserModules) -> None:
        if self._modules and modules.reloaded_since(self._modules):
            self.workers = []  # each ends once no earlier pass holds it
        self._modules = modules
        alive = [worker for worker in self.workers if worker.process.poll() is None]
        if self._owner != os.getpid() or len(alive) != count:
            self.close()
            for _ in range(count):
                self.workers.append(Worker())
                self.idle.put(self.workers[-1])

    def close(self) -> None:
        for worker in self.workers:
            worker.end()
        self.workers, self.idle, self._owner = [], SimpleQueue(), os.getpid()


class _Parcel(NamedTuple):
    """Samples that travel together, since each trip costs two switches between processes."""

    handovers: list[Handover]

    @property
    def name(self) -> str:
        return " or ".join(each.name for each in self.handovers)


def _timed_middles(pipeline: CompiledTransform, parcel: _Parcel, entering: Callable[[int], None]) -> Any:
    """The places that it notes count on through the parcel: for each sample its decoding, then its steps."""
    watch = StageTimer()
    outcomes: list[Made | DecodeError] = []

    def entering_step(place: int) -> None:
        entering(len(outcomes) * (len(pipeline.steps) + 1) + place + 1)

    for handover in parcel.handovers:
        entering_step(-1)
        try:
            outcomes.append(pipeline.middle(handover, watch, entering_step))
        except DecodeError as error:
            outcomes.append(error)
    return outcomes, dict(watch.seconds)


class Shift:
    """One pass's use of the pool, from any thread."""

    def __init__(self, pool: WorkerPool, pipeline: CompiledTransform) -> None:
        from nbloader.loader import messages

        self._pool = pool
        self._pipeline = pipeline
        self._packed = messages.packed
        work = bytes(self._packed(partial(_timed_middles, pipeline)))
        self._modules = UserModules()
        self._briefing = self._packed(messages.Briefing(sys.path, os.getcwd(), work, self._modules.settings))
        self._busy: set[Worker] = set()
        self._over = False

    def start(self, count: int) -> None:
        """Raises if a worker cannot load the pipeline. Threads wait, so that this can be interrupted."""
        self._pool.fill(count, self._modules)
        self._idle = self._pool.idle
        failures: list[Exception] = []

        def brief_one() -> None:
            try:
                self._ask(None)
            except Exception as error:
                failures.append(error)

        threads = [
            threading.Thread(target=brief_one, name="nbloader-brief", daemon=True) for _ in range(count)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(POLL_SECONDS)
        if failures:
            raise failures.pop()

    def middles(self, handovers: list[Handover], watch: StageTimer) -> list[Made | DecodeError]:
        outcomes, seconds = self._ask(_Parcel(handovers))
        watch.record_elsewhere(seconds)
        return outcomes  # type: ignore[no-any-return]

    def end(self) -> None:
        """Workers that are still busy are stuck, or their work is no longer wanted."""
        self._over = True
        for worker in list(self._busy):
            worker.end()

    def _ask(self, parcel: _Parcel | None) -> Any:
        message = parcel and self._packed(parcel)
        worker = self._borrow()
        try:
            if worker.briefing is not self._briefing:
                worker.briefing = None
                worker.ask(self._briefing)
                worker.briefing = self._briefing
            return None if message is None else worker.ask(message)
        except (EOFError, OSError):
            raise self._death(worker, parcel) from None
        finally:
            self._busy.discard(worker)
            self._idle.put(worker)

    def _borrow(self) -> Worker:
        while not self._over:
            with suppress(Empty):
                worker = self._idle.get(timeout=POLL_SECONDS)
                self._busy.add(worker)
                return worker
        raise CancelledError

    def _death(self, worker: Worker, parcel: _Parcel | None) -> TransformError:
        how, place, traceback = worker.last_words()
        number, step = divmod(place or 0, len(self._pipeline.steps) + 1)
        name = parcel.handovers[number].name if parcel else "the transform"
        where = f" {self._pipeline.describe_step(step - 1)} was running." if step else ""
        cause = " That is often the system's answer to too little memory." if how.endswith("SIGKILL") else ""
        return TransformError(
            f"A worker process {how} while it had {name}.{where}{cause} The next pass starts new workers; "
            f"num_workers=0 runs the transform in this process.\n{traceback}".strip()
        )
