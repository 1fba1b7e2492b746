"""The Ray Data engine. Its rows are orders and replies: workers read and write the images themselves."""

import inspect
import logging
import pickle
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from nbloader.errors import NbloaderError, OptionError, TransformError
from nbloader.export.engines import GO_ON, Engine, sendable, unsendable
from nbloader.export.tasks import Order, Work
from nbloader.loader.worker_process import packed

#: Ray Data's own default is no limit, under which a function that always crashes would run for ever.
_RETRIES = 3

_loaded: dict[str, Work] = {}  # in a worker: the last job's, since a function may hold a large model


def require_ray() -> Any:
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise OptionError(
            f'engine="ray" needs Ray Data, which cannot be imported ({error}). '
            'Install it with `pip install "ray[data,train]"`, which is what nbloader\'s extra [ray] holds.'
        ) from None
    return ray


class OnRay(Engine):
    def __init__(self, work: Work, workers: int | None) -> None:
        self._ray = ray = require_ray()
        data = sendable(work)
        self._most = workers
        self._name = uuid.uuid4().hex
        self._connected = not ray.is_initialized()
        if self._connected:
            ray.init(include_dashboard=False, logging_level=logging.WARNING)
        self._work = ray.put(data)
        self.workers = workers or max(int(ray.cluster_resources().get("CPU", 1)), 1)

    def run(self, orders: Iterable[Order]) -> Iterator[Any]:
        ray = self._ray
        rows = [{"order": bytes(packed(order))} for order in orders]
        if not rows:
            return
        with _quiet(ray.data.DataContext.get_current()):
            replies = self._mapped(ray.data.from_items(rows, override_num_blocks=len(rows)))
            del rows
            try:
                # Fetching ahead would hold replies back, and with them an error and the progress.
                for batch in replies.iter_batches(
                    batch_size=None, prefetch_batches=0, batch_format="pyarrow"
                ):
                    for data in batch["reply"].to_pylist():
                        if isinstance(reply := pickle.loads(data), NbloaderError):
                            raise reply
                        yield reply
            except ray.exceptions.RayError as error:
                raise TransformError(
                    f"Ray could not finish a task. Each machine needs nbloader, and all that the function "
                    f"imports. {GO_ON}\n{type(error).__name__}: {str(error)[-1500:]}"
                ) from None

    def _mapped(self, orders: Any) -> Any:
        serve = partial(_serve, self._name, self._work)
        # Ray has announced that it will drop this setting, and has nothing in its place.
        takes_retries = "ray_remote_args" in inspect.signature(orders.map).parameters
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*ray_remote_args")
            retries = {"max_retries": _RETRIES} if takes_retries else {}
            return orders.map(serve, num_cpus=1, concurrency=self._most, **retries)

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()


@contextmanager
def _quiet(context: Any) -> Iterator[None]:
    """Ray's bars and logs would count tasks, beside our bar that counts samples."""
    log = logging.getLogger("ray.data")
    before = context.enable_progress_bars, context.print_on_execution_start, log.level
    context.enable_progress_bars = context.print_on_execution_start = False
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        context.enable_progress_bars, context.print_on_execution_start, level = before
        log.setLevel(level)


def _serve(job: str, work: Any, row: dict[str, Any]) -> dict[str, Any]:
    """Our errors go back as replies, so that they arrive as they are and are not tried again."""
    try:
        if job not in _loaded:
            _loaded.clear()
            _loaded[job] = _unpacked(require_ray().get(work))
        torch.set_num_threads(1)
        reply = _loaded[job](pickle.loads(row["order"]))
    except NbloaderError as error:
        reply = error
    return {"reply": bytes(packed(reply))}


def _unpacked(data: bytes) -> Work:
    try:
        return pickle.loads(data)  # type: ignore[no-any-return]
    except Exception as error:
        raise unsendable(f"{type(error).__name__}: {error}") from None
