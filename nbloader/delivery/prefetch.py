"""Takes a pass's batches from any loader to the loop: looks ahead, copies, transforms and adapts."""

import itertools
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch

from nbloader.delivery import needs
from nbloader.delivery.adapting import uses_missing_labels
from nbloader.delivery.batch_transforms import apply_batch_transform
from nbloader.delivery.fitting import Fitting
from nbloader.delivery.roles import keys_in
from nbloader.delivery.selection import Selection
from nbloader.delivery.transfer import Collect, CudaTransfer, Destination, Transfer
from nbloader.errors import warn
from nbloader.randomness import mix, seeded_globals

_NEXT_COURIER = 2  # so that a wrapper's batch_transform does not repeat this one's draws


@dataclass
class Parcel:
    batch: Any
    keys: list[str] | None = None  # becomes last_keys when delivered; None: those that the batch holds
    last: bool | None = None  # known to be (not) the last; None: look ahead to find out
    seed: int | None = None  # for batch_transform
    finish: Callable[[Any], Any] | None = None  # applied to the batch once it is on the device
    on_delivery: Callable[[], None] = lambda: None  # called just before the loop gets the batch


@dataclass(frozen=True)
class Route:
    """Decided for a pass at its first `next()`."""

    device: torch.device | None  # where the image tensors will be copied; None: they may stay on the host
    pin: bool  # whether host batches should be pinned


Parcels = Callable[[Route], Generator[Parcel, None, None]]


class Prefetcher:
    """One for a loader's lifetime. It holds no reference to the loader, so dropping that ends its workers.

    `adapt` lets a notebook's loop choose the fields. `layout` names those of a tuple batch, where they are
    known beforehand. `look_ahead` is "always", "to_copy" (only for the sake of a device) or "never".
    """

    def __init__(
        self,
        *,
        device: str = "auto",
        batch_transform: Callable[..., Any] | None = None,
        adapt: bool = True,
        layout: tuple[str, ...] | None = None,
        unlabelled: bool = False,
        look_ahead: str = "always",
    ) -> None:
        self.device = device
        self.batch_transform = batch_transform
        self.adapt = adapt
        self.layout = layout
        self.unlabelled = unlabelled
        self.look_ahead = look_ahead
        self.end_of_dataloader = False
        self.last_keys: list[str] | None = None
        self.used_fields: Any = None  # what the latest notebook loop got, where that was not the default
        self.used_device: str | None = None
        self.seconds_copying = 0.0
        self.seconds_in_batch_transform = 0.0
        self._warned_of_labels = False

    def deliver(self, loader: Any, parcels: Parcels) -> "BatchIterator":
        return BatchIterator(loader, self, parcels)

    def carry(self, parcels: Parcels, fitting: Fitting) -> Generator[Parcel, None, None]:
        """Each parcel with its batch as the loop is to get it. None counts until its `on_delivery`."""
        self.end_of_dataloader = False
        forecast = fitting.forecast(self.layout)
        with closing(parcels(Route(forecast.device, forecast.pins))) as source:
            head = list(itertools.islice(source, 1))
            if not head:
                return
            destination = fitting.destination(head[0].batch)
            self._check_labels(fitting, head[0].batch)
            ahead = self.look_ahead == "always" or (self.look_ahead == "to_copy" and bool(destination.device))
            transfer = (CudaTransfer if destination.pins and ahead else Transfer)(destination)
            arrivals = _arrivals(itertools.chain(iter(head), source), transfer, ahead)
            del head
            with closing(transfer):
                for count, (parcel, collect, last) in enumerate(arrivals):
                    batch = self._transformed(collect(), parcel.seed)
                    if count == 0:
                        selection = self._settle(fitting, batch, destination)
                        del fitting  # it holds the user's frames, which may hold this pass
                    self.seconds_copying += transfer.seconds
                    transfer.seconds = 0.0
                    keys = keys_in(batch) if parcel.keys is None else parcel.keys
                    noted = partial(self._note_delivery, keys, last, parcel.on_delivery)
                    seed = None if parcel.seed is None else mix(parcel.seed, _NEXT_COURIER)
                    yield Parcel(selection(batch) if selection else batch, keys, last, seed, None, noted)

    def _note_delivery(self, keys: list[str] | None, last: bool, tell_source: Callable[[], None]) -> None:
        self.last_keys, self.end_of_dataloader = keys, last
        tell_source()

    def fitting(self, loop: needs.Loop | None) -> Fitting:
        watcher = needs.watcher
        device = watcher.device if watcher and self.device == "auto" else self.device
        # A batch_transform was written for host tensors, and with no look-ahead a copy gains nothing.
        if device == "auto" and (self.batch_transform or self.look_ahead == "never"):
            device = "cpu"
        return Fitting(loop, watcher.fields if watcher and self.adapt else None, self.adapt, device)

    def _settle(self, fitting: Fitting, batch: Any, destination: Destination) -> Selection | None:
        selection = fitting.selection(batch)
        fitting.announce(batch, selection, destination)
        if fitting.loop or selection:  # a peek says nothing of what the training loop uses
            layout = None if self.batch_transform else self.layout
            self.used_fields = selection and (selection.named(layout) if layout else selection.fields)
            self.used_device = (
                str(destination.device) if destination.device and self.device == "auto" else None
            )
        return selection

    def _check_labels(self, fitting: Fitting, batch: Any) -> None:
        if self.unlabelled and not self._warned_of_labels and fitting.loop:
            self._warned_of_labels = uses_missing_labels(fitting.loop.need, batch)
            if self._warned_of_labels:
                warn(
                    "This loop uses labels, but these images have none: every label is -1. "
                    "Put the images in class folders, or name a label file with --labels."
                )

    def _transformed(self, batch: Any, seed: int | None) -> Any:
        if self.batch_transform is None:
            return batch
        began = time.perf_counter()
        with nullcontext() if seed is None else seeded_globals(seed):
            batch = apply_batch_transform(self.batch_transform, batch)
        self.seconds_in_batch_transform += time.perf_counter() - began
        return batch


class Couriered:
    """A loader that delivers through a courier."""

    prefetcher: Prefetcher

    @property
    def end_of_dataloader(self) -> bool:
        """True during the last batch of a pass."""
        return self.prefetcher.end_of_dataloader

    @property
    def last_keys(self) -> list[str] | None:
        """The keys of the latest batch, also where `fields` left them out."""
        return self.prefetcher.last_keys


def _arrivals(
    source: Iterator[Parcel], transfer: Transfer, ahead: bool
) -> Iterator[tuple[Parcel, Collect, bool]]:
    """Each parcel, on its way, and whether it is the last. At most one more is fetched ahead of it."""
    started = ((parcel, transfer.start(parcel.batch, parcel.finish)) for parcel in source)
    following = next(started, None)
    while following:
        parcel, collect = following
        if not ahead or parcel.last or (parcel.last is False and not transfer.has_work):
            yield parcel, collect, bool(parcel.last)
            following = next(started, None)
            continue
        try:
            following = next(started, None)
        except Exception:
            yield parcel, collect, False  # an error comes after the good batches before it
            raise
        yield parcel, collect, following is None


class BatchIterator:
    """The iterator of one pass. Dropping it closes the pass."""

    def __init__(self, loader: Any, courier: Prefetcher, parcels: Parcels) -> None:
        self._loader = loader
        self._courier = courier
        self._parcels = parcels
        self._carried: Generator[Parcel, None, None] | None = None
        self._closed = False

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        if self._carried is None:
            fitting = self._courier.fitting(self._loop_at(sys._getframe().f_back))
            self._carried = self._courier.carry(self._parcels, fitting)
        parcel = next(self._carried)
        parcel.on_delivery()
        return parcel.batch

    def handed_on(self) -> Generator[Parcel, None, None]:
        """For a wrapper's courier, which fits the pass to its loop and says when a batch is delivered."""
        return self._courier.carry(self._parcels, Fitting(None, None, False, self._courier.device))

    def __len__(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        self._closed = True
        if self._carried:
            self._carried.close()

    def _loop_at(self, caller: FrameType | None) -> needs.Loop | None:
        return needs.watcher.loop_at(caller, self._loader, self) if needs.watcher and caller else None
