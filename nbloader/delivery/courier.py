"""Takes a pass's batches from any loader to the loop: looks ahead, copies, transforms and adapts."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from nbloader.delivery.batch_transforms import apply_batch_transform
from nbloader.delivery.devices import with_index
from nbloader.delivery.transfer import Collect, CudaTransfer, Transfer
from nbloader.randomness import seeded_globals


@dataclass
class Parcel:
    batch: Any
    keys: list[str] | None = None  # becomes last_keys when delivered
    last: bool | None = None  # known to be (not) the last; None: look ahead to find out
    seed: int | None = None  # for batch_transform
    finish: Callable[[Any], Any] | None = None  # applied to the batch once it is on the device
    on_delivery: Callable[[], None] | None = None  # called just before the loop gets the batch


@dataclass(frozen=True)
class Route:
    """Decided for a pass at its first `next()`."""

    device: torch.device | None  # where the image tensors will be copied; None: they stay on the host
    pin: bool  # whether host batches should be pinned


Parcels = Callable[[Route], Generator[Parcel, None, None]]


class Courier:
    """One for a loader's lifetime. It holds no reference to the loader, so dropping that ends its workers."""

    def __init__(
        self,
        *,
        device: str = "auto",
        batch_transform: Callable[..., Any] | None = None,
        adapt: bool = True,
        layout: tuple[str, ...] | None = None,
        unlabelled: bool = False,
    ) -> None:
        self.device = device
        self.batch_transform = batch_transform
        self.adapt = adapt
        self.layout = layout
        self.unlabelled = unlabelled
        self.end_of_dataloader = False
        self.last_keys: list[str] | None = None
        self.used_fields: str | tuple[str, ...] | None = None
        self.used_device: str | None = None
        self.seconds_copying = 0.0
        self.seconds_in_batch_transform = 0.0
        self._streams: dict[torch.device, Any] = {}  # a new stream each epoch would leak reserved memory

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_streams": {}}

    def deliver(self, loader: Any, parcels: Parcels) -> Iterator[Any]:
        return Delivery(loader, self._batches(parcels))

    def _batches(self, parcels: Parcels) -> Generator[Any, None, None]:
        self.end_of_dataloader = False
        device = None if self.device in ("auto", "cpu") else with_index(torch.device(self.device))
        route = Route(device, pin=device.type == "cuda" if device else torch.cuda.is_initialized())
        wanted = lambda tensor: True  # noqa: E731
        transfer = CudaTransfer(device, wanted, self._streams) if route.pin else Transfer(device, wanted)
        with closing(transfer), closing(parcels(route)) as source:
            for parcel, collect, last in _looking_ahead(source, transfer):
                batch = self._transformed(collect(), parcel.seed)
                self.seconds_copying += transfer.seconds
                transfer.seconds = 0.0
                self.end_of_dataloader, self.last_keys = last, parcel.keys
                if parcel.on_delivery:
                    parcel.on_delivery()
                yield batch

    def _transformed(self, batch: Any, seed: int | None) -> Any:
        if self.batch_transform is None:
            return batch
        began = time.perf_counter()
        with nullcontext() if seed is None else seeded_globals(seed):
            batch = apply_batch_transform(self.batch_transform, batch)
        self.seconds_in_batch_transform += time.perf_counter() - began
        return batch


def _looking_ahead(source: Iterator[Parcel], transfer: Transfer) -> Iterator[tuple[Parcel, Collect, bool]]:
    """Each parcel, on its way, and whether it is the last. At most one more is fetched ahead of it."""
    started = ((parcel, transfer.start(parcel.batch, parcel.finish)) for parcel in source)
    following = next(started, None)
    while following:
        parcel, collect = following
        if parcel.last or (parcel.last is False and transfer.device is None):
            yield parcel, collect, parcel.last
            following = next(started, None)
            continue
        try:
            following = next(started, None)
        except Exception:
            yield parcel, collect, False  # an error comes after the good batches before it
            raise
        yield parcel, collect, following is None


class Delivery:
    """The iterator of one pass. Dropping it closes the pass."""

    def __init__(self, loader: Any, batches: Generator[Any, None, None]) -> None:
        self._loader = loader
        self._batches = batches

    def __iter__(self) -> "Delivery":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        self._batches.close()
