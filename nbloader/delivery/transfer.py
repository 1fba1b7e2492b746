"""Pinning batches and copying them to a device, beside the user's loop."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from nbloader.delivery.batches import map_tensors, tensors_in

Finish = Callable[[Any], Any] | None
Wanted = Callable[[torch.Tensor], bool]
#: Called on the consuming thread. Gives the batch, ready for use on that thread's current stream.
Collect = Callable[[], Any]


class Transfer:
    """One pass's copies. `start` sets a batch on its way and returns at once.

    This class makes plain, blocking copies: all that the host and devices without streams need.
    """

    def __init__(self, device: torch.device | None, wanted: Wanted) -> None:
        self.device = device
        self._wanted = wanted
        self.seconds = 0.0

    def start(self, batch: Any, finish: Finish) -> Collect:
        return lambda: self._timed(self._copy, batch, finish)

    def close(self) -> None:
        pass

    def _copy(self, batch: Any, finish: Finish) -> Any:
        if self.device is not None:
            batch = map_tensors(batch, self._placed)
        return finish(batch) if finish else batch

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device) if self._wanted(tensor) else tensor

    def _timed(self, work: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = work(*arguments)
        self.seconds += time.perf_counter() - began
        return result


class CudaTransfer(Transfer):
    """Pins on a thread of its own and, given a device, copies there on a side stream."""

    def __init__(self, device: torch.device | None, wanted: Wanted, streams: dict[torch.device, Any]) -> None:
        super().__init__(device, wanted)
        if device is not None and device not in streams:
            streams[device] = torch.cuda.Stream(device)
        self._stream = None if device is None else streams[device]
        # A new thread starts on GPU 0, where pinning would make a context for every rank.
        gpu = torch.cuda.current_device() if device is None else device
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
            batch = map_tensors(batch, self._sent)
            batch = finish(batch) if finish else batch
            copied = torch.cuda.Event()
            copied.record(self._stream)
        return batch, copied

    def _sent(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = _pinned(tensor)
        return tensor.to(self.device, non_blocking=True) if tensor.is_cpu and self._wanted(tensor) else tensor

    def _receive(self, batch: Any, copied: Any) -> Any:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(copied)
        for tensor in tensors_in(batch):
            if tensor.device == self.device and tensor.layout == torch.strided:
                tensor.record_stream(consumer)
        # What was on another GPU is copied here, on the stream that made it.
        return map_tensors(batch, self._placed)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_pinned():
        return tensor
    # An expanded tensor's elements share memory, and such a layout cannot be copied into.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
