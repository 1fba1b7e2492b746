"""Pinning batches and copying them to a device, beside the user's loop."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from nbloader.delivery.batches import Path, map_tensors, tensors_in

Finish = Callable[[Any], Any] | None
#: Called on the consuming thread. Gives the batch, ready for use on that thread's current stream.
Collect = Callable[[], Any]


@dataclass(frozen=True)
class Destination:
    device: torch.device | None  # None: the batch stays on the host
    paths: tuple[Path, ...] = ((),)  # the parts that go there

    @property
    def pins(self) -> bool:
        return self.device.type == "cuda" if self.device else torch.cuda.is_initialized()


HOST = Destination(None)


class Transfer:
    """One pass's copies. `start` sets a batch on its way and returns at once.

    This class makes plain, blocking copies: all that the host and devices without streams need.
    """

    def __init__(self, destination: Destination) -> None:
        self.device = destination.device
        self.has_work = self.device is not None  # so that it pays to start a batch early
        self._paths = destination.paths
        self.seconds = 0.0

    def start(self, batch: Any, finish: Finish) -> Collect:
        return lambda: self._timed(self._copy, batch, finish)

    def close(self) -> None:
        pass

    def _copy(self, batch: Any, finish: Finish) -> Any:
        batch = self._placed(batch)
        return finish(batch) if finish else batch

    def _placed(self, batch: Any) -> Any:
        return (
            map_tensors(batch, lambda tensor: tensor.to(self.device), self._paths) if self.device else batch
        )

    def _timed(self, work: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = work(*arguments)
        self.seconds += time.perf_counter() - began
        return result


class CudaTransfer(Transfer):
    """Pins on a thread of its own and, given a device, copies there on a side stream."""

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        self.has_work = True
        self._stream = _side_stream(self.device) if self.device else None
        # A new thread starts on GPU 0, where pinning would make a context for every rank.
        gpu = self.device or torch.cuda.current_device()
        self._thread = ThreadPoolExecutor(1, "nbloader-pin", torch.cuda.set_device, (gpu,))

    def start(self, batch: Any, finish: Finish) -> Collect:
        if self.device is None:
            return self._thread.submit(self._timed, self._pin, batch, finish).result
        sent = self._thread.submit(self._timed, self._send, batch, finish)
        return lambda: self._receive(*sent.result())

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _pin(self, batch: Any, finish: Finish) -> Any:
        return map_tensors(self._copy(batch, finish), _pinned)

    def _send(self, batch: Any, finish: Finish) -> tuple[Any, Any]:
        # torch's pinned allocator hands no block out again before the copies from it are done.
        with torch.cuda.stream(self._stream):
            batch = map_tensors(map_tensors(batch, _pinned), self._sent, self._paths)
            batch = finish(batch) if finish else batch
            copied = torch.cuda.Event()
            copied.record(self._stream)
        return batch, copied

    def _sent(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=True) if tensor.is_cpu else tensor

    def _receive(self, batch: Any, copied: Any) -> Any:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(copied)
        for tensor in tensors_in(batch):
            if tensor.device == self.device and tensor.layout == torch.strided:
                tensor.record_stream(consumer)
        # What was on another GPU is copied here, on the stream that made it.
        return self._placed(batch)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for good: memory reserved on a stream serves no other, so a new one each epoch would leak it."""
    return torch.cuda.Stream(device)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_pinned():
        return tensor
    # An expanded tensor's elements share memory, and such a layout cannot be copied into.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
