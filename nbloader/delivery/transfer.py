"""Pins batches and copies them to a device, beside the user's loop."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nbloader.delivery.batches import Batch, Path, map_tensors, tensors_in
from nbloader.errors import OptionError
from nbloader.resources import ThreadPool

#: Is called on the consuming thread, and gives the value, ready for use on that thread's current stream.
Collect = Callable[[], Any]

#: Where `device="auto"` follows a loop to: the devices that can be copied to beside the loop's own work.
FOLLOWED_TYPES = ("cuda",)


def check_device(name: str) -> None:
    """Raises if a named device is not there. Counting devices does not initialise CUDA."""
    if name == "auto":
        return
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return
    backend = getattr(torch, device.type, None)
    count = backend.device_count() if hasattr(backend, "device_count") else 0  # type: ignore[union-attr]
    if (device.index or 0) >= count:
        there = ", ".join(f"{device.type}:{index}" for index in range(count)) or f"no {device.type} device"
        raise OptionError(
            f"There is no device {name!r}: PyTorch sees {there} here. "
            "Name one that is there, or leave device out to keep batches on the host."
        )


def with_index(device: torch.device) -> torch.device:
    """Returns the device with its index, since a bare "cuda" means another GPU on another thread."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def followed(name: str) -> torch.device | None:
    """Returns the device that a loop names, if copying ahead to it pays. A wrong name is left to the loop."""
    try:
        check_device(name)
    except (OptionError, RuntimeError):
        return None
    device = torch.device(name)
    return with_index(device) if device.type in FOLLOWED_TYPES else None


@dataclass(frozen=True)
class Placement:
    """Where the batches of a pass go. The `LoopAdapter` decides it."""

    device: torch.device | None = None  # None: they stay on the host
    paths: tuple[Path, ...] = ((),)  # the parts that go there
    pin: bool = False

    @classmethod
    def on(cls, device: torch.device, paths: tuple[Path, ...] = ((),)) -> "Placement":
        return cls(device, paths, pin=device.type == "cuda")

    @property
    def gpu_to_pin_for(self) -> int | None:
        if not self.pin:
            return None
        return self.device.index if self.device else torch.cuda.current_device()


HOST = Placement()


class Transfer:
    """Makes one pass's copies. `start` sets a batch on its way and returns at once.

    This class makes plain, blocking copies, which is all that the host and devices without streams need.
    """

    def __init__(self, placement: Placement, is_timed: bool = False) -> None:
        self.device = placement.device
        self.has_work = self.device is not None  # so that it pays to start a batch early
        self.seconds = 0.0
        self._paths = placement.paths
        self._is_timed = is_timed

    def start(self, batch: Batch) -> Collect:
        return lambda: self._timed(self._copy, batch)

    def _copy(self, batch: Batch) -> Any:
        return _finished(self._placed(batch.value), batch)

    def _placed(self, value: Any) -> Any:
        return map_tensors(value, self._moved, self._paths) if self.device else value

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        lacks_doubles = self.device is not None and self.device.type == "mps"
        return (tensor.float() if lacks_doubles and tensor.dtype == torch.float64 else tensor).to(self.device)

    def _timed(self, work: Callable[[Batch], Any], batch: Batch) -> Any:
        began = time.perf_counter()
        result = work(batch)
        self.seconds += time.perf_counter() - began
        return result


class CudaTransfer(Transfer):
    """Pins on a thread of its own and, given a device, copies there on a side stream."""

    def __init__(self, placement: Placement, is_timed: bool = False) -> None:
        super().__init__(placement, is_timed)
        self.has_work = True
        self._stream = _side_stream(self.device) if self.device else None
        self._gpu = self.device or torch.cuda.current_device()
        self._thread = ThreadPool("pin", 1)

    def start(self, batch: Batch) -> Collect:
        if self.device is None:
            return self._thread.submit(self._timed, self._pin, batch).result
        sent = self._thread.submit(self._timed, self._send, batch)
        return lambda: self._receive(*sent.result())

    def _pin(self, batch: Batch) -> Any:
        # A new thread starts on GPU 0, where pinning would make a context for every rank.
        torch.cuda.set_device(self._gpu)
        return map_tensors(self._copy(batch), _pinned)

    def _send(self, batch: Batch) -> tuple[Any, Any]:
        torch.cuda.set_device(self._gpu)
        # torch's pinned allocator hands no block out again before the copies from it are done.
        with torch.cuda.stream(self._stream):
            value = _finished(map_tensors(map_tensors(batch.value, _pinned), self._sent, self._paths), batch)
            copied = torch.cuda.Event()
            copied.record(self._stream)
        if self._is_timed:
            copied.synchronize()
        return value, copied

    def _sent(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=True) if tensor.is_cpu else tensor

    def _receive(self, value: Any, copied: Any) -> Any:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(copied)
        for tensor in tensors_in(value):
            if tensor.device == self.device and tensor.layout == torch.strided:
                tensor.record_stream(consumer)
        # What was on another GPU is copied here, on the stream that made it.
        return self._placed(value)


def _finished(value: Any, batch: Batch) -> Any:
    for path, change in batch.pending.items():
        value = map_tensors(value, change, [path])
    return value


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Returns the same stream for good, since memory that is reserved on one stream serves no other."""
    return torch.cuda.Stream(device)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_pinned():
        return tensor
    # An expanded tensor's elements share memory, and such a layout cannot be copied into.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
