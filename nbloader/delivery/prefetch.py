"""Takes a pass's batches from any loader to the loop: it looks ahead, copies, transforms and adapts."""

import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from nbloader.delivery import adapting
from nbloader.delivery.adapting import LoopAdapter
from nbloader.delivery.batches import Batch, apply_batch_transform, keys_in
from nbloader.delivery.selection import Selection
from nbloader.delivery.transfer import Collect, CudaTransfer, Placement, Transfer
from nbloader.errors import warn
from nbloader.randomness import mix, seeded_globals

_NEXT_PREFETCHER = 2  # so that a wrapper's batch_transform does not repeat this one's draws

#: Starts a pass, given where its batches will go.
BatchSource = Callable[[Placement], Generator[Batch, None, None]]


@dataclass(eq=False)
class _Progress:
    """How far one pass has come."""

    is_open: bool = True
    delivered: int = 0
    latest: Batch | None = None  # without its value


class Prefetcher:
    """Delivers the passes of one loader. It holds no reference to the loader, so dropping that ends them.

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
        is_timed: bool = False,
    ) -> None:
        self.device = device
        self.batch_transform = batch_transform
        self.adapt = adapt
        self.layout = layout
        self.unlabelled = unlabelled
        self.look_ahead = look_ahead
        self.is_timed = is_timed  # whether to wait for each copy, so that its time is known
        self.latest = Batch(None)  # the batch that the loop has, without its value
        self.is_adapted = False  # whether the latest pass's fields were rearranged
        self.used_fields: Any = None  # what the latest training loop got, where that was not the default
        self.used_device: str | None = None
        self.seconds_copying = 0.0
        self.seconds_in_batch_transform = 0.0
        self._open: list[_Progress] = []  # in the order of their latest deliveries
        self._warned_of_labels = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": Batch(None, self.latest.keys, self.latest.last), "_open": []}

    @property
    def is_at_end(self) -> bool:
        return bool(self.latest.last)

    def iterate(self, loader: Any, source: BatchSource) -> "BatchIterator":
        return BatchIterator(loader, self, source)

    def adapter(self, loop: adapting.Loop | None, pin_memory: bool) -> LoopAdapter:
        watcher = adapting.watcher
        return LoopAdapter(
            loop,
            watcher.fields if watcher and self.adapt else None,
            self.adapt,
            watcher.device if watcher and self.device == "auto" else self.device,
            # A batch_transform was written for host tensors, and with no look-ahead a copy gains nothing.
            follows_loop=not self.batch_transform and self.look_ahead != "never",
            pin_memory=pin_memory,
        )

    def run(self, source: BatchSource, adapter: LoopAdapter) -> Generator[Batch, None, None]:
        """Yields ready batches. The position moves only when the loop receives one, by its `on_delivery`."""
        placement = adapter.placement_ahead(self.layout)
        with closing(self._tracked(source(placement), partial(self._ready, [adapter], placement))) as batches:
            del adapter  # it holds the user's frames, which may hold this pass
            yield from batches

    def handed_on(self, source: BatchSource, placement: Placement) -> Generator[Batch, None, None]:
        """Yields a pass's batches for a wrapper, which adapts them and says when each is delivered."""
        if self.device == "auto" and not self.batch_transform:  # the wrapper's placement is the only one
            return self._tracked(source(placement), self._each_with_its_end)
        return self.run(source, LoopAdapter(None, device=self.device))

    def forget_passes(self) -> None:
        """Keeps passes that are still open from taking the loader's position back."""
        self._open = []

    def _ready(
        self, adapters: list[LoopAdapter], placement: Placement, batches: Iterator[Batch]
    ) -> Iterator[Batch]:
        while (first := next(batches, None)) and first.error:
            yield first
        if first is None:
            return
        adapter = adapters.pop()
        if placement.device is None:  # only a real batch shows what the loop does with an unknown layout
            placement = adapter.placement(first.value)
        self._check_labels(adapter, first.value)
        ahead = self.look_ahead == "always" or (self.look_ahead == "to_copy" and bool(placement.device))
        transfer = (CudaTransfer if placement.pin and ahead else Transfer)(placement, self.is_timed)
        arrivals = _arrivals(chain(iter([first]), batches), transfer, ahead)
        del first
        selection, count, remember = None, 0, _nothing
        for batch, collect in arrivals:
            try:
                value = None if batch.error else self._transformed(collect(), batch.seed)
            except Exception as error:
                batch = replace(batch, error=error)
            if batch.error:
                yield replace(batch, value=None)
                continue
            if (count := count + 1) == 1:
                selection, remember = self._adapt(adapter, value, placement)
                del adapter
            elif count == 2:  # a peek says nothing of what the training loop uses
                remember()
            self.seconds_copying, transfer.seconds = self.seconds_copying + transfer.seconds, 0.0
            yield replace(
                batch,
                value=selection(value) if selection else value,
                keys=keys_in(value) if batch.keys is None else batch.keys,
                seed=None if batch.seed is None else mix(batch.seed, _NEXT_PREFETCHER),
                pending={},
            )
        remember()

    def _each_with_its_end(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch, _ in _arrivals(batches, Transfer(Placement()), ahead=True):
            yield replace(batch, keys=keys_in(batch.value) if batch.keys is None else batch.keys)

    def _adapt(
        self, adapter: LoopAdapter, value: Any, placement: Placement
    ) -> tuple[Selection | None, Callable[[], None]]:
        """Returns the fields that the loop gets, and a function that notes them for `to_code`."""
        selection = adapter.selection(value)
        adapter.announce(value, selection, placement)
        self.is_adapted = selection is not None
        layout = None if self.batch_transform else self.layout
        fields = selection and (selection.named(layout) if layout else selection.fields)
        device = str(placement.device) if placement.device and self.device == "auto" else None

        def remember() -> None:
            self.used_fields, self.used_device = fields, device

        if selection and adapter.fields is not None:  # they were asked for, so even a peek shows them
            self.used_fields = fields
        return selection, remember if adapter.loop else _nothing

    def _check_labels(self, adapter: LoopAdapter, value: Any) -> None:
        if self.unlabelled and not self._warned_of_labels and adapter.uses_missing_labels(value):
            self._warned_of_labels = True
            warn(
                "This loop uses labels, but these images have none: every label is -1. "
                "Put the images in class folders, or name a label file with --labels."
            )

    def _transformed(self, value: Any, seed: int | None) -> Any:
        if self.batch_transform is None:
            return value
        began = time.perf_counter()
        with nullcontext() if seed is None else seeded_globals(seed):
            value = apply_batch_transform(self.batch_transform, value)
        self.seconds_in_batch_transform += time.perf_counter() - began
        return value

    # Passes overlap when a loop peeks or evaluates. The one that delivered last counts.

    def _tracked(
        self, source: Generator[Batch, None, None], prepare: Callable[[Iterator[Batch]], Iterator[Batch]]
    ) -> Generator[Batch, None, None]:
        progress = _Progress()
        self.latest = Batch(None, self.latest.keys)
        self._open.append(progress)
        try:
            with closing(source):
                for batch in prepare(source):
                    noted = replace(batch, value=None, pending={})
                    yield replace(batch, on_delivery=partial(self._note_delivery, progress, noted))
        finally:
            self._end(progress)

    def _note_delivery(self, progress: _Progress, batch: Batch) -> None:
        progress.delivered += progress.latest is not batch
        self.latest = progress.latest = batch
        if progress.is_open:
            self._open = [*(each for each in self._open if each is not progress), progress]
        batch.on_delivery()

    def _end(self, progress: _Progress) -> None:
        progress.is_open = False
        counted = progress in self._open[-1:]
        self._open = [each for each in self._open if each is not progress]
        older = next((each for each in reversed(self._open) if each.delivered > 1), None)
        if counted and older and older.latest:
            self._note_delivery(older, older.latest)


def _nothing() -> None:
    pass


def _arrivals(source: Iterator[Batch], transfer: Transfer, ahead: bool) -> Iterator[tuple[Batch, Collect]]:
    """Yields each batch on its way, knowing whether it is the last. At most one more is fetched ahead."""
    started = ((batch, _nothing if batch.error else transfer.start(batch)) for batch in source)
    following = next(started, None)
    while following:
        batch, collect = following
        if not ahead or batch.error or batch.last or (batch.last is False and not transfer.has_work):
            yield replace(batch, last=bool(batch.last)), collect
            following = next(started, None)
            continue
        try:
            following = next(started, None)
        except Exception:
            yield replace(batch, last=False), collect  # an error comes after the good batches before it
            raise
        yield replace(batch, last=following is None), collect


class PrefetchingLoader:
    """The members that every loader with a `Prefetcher` has."""

    prefetcher: Prefetcher

    @property
    def end_of_dataloader(self) -> bool:
        """True during the last batch of a pass."""
        if self.prefetcher.is_at_end:
            self.prefetcher.latest.on_end_seen()
        return self.prefetcher.is_at_end

    @property
    def last_keys(self) -> list[str] | None:
        """The keys of the latest batch, also where `fields` left them out."""
        return self.prefetcher.latest.keys


class BatchIterator:
    """The iterator of one pass. Dropping it closes the pass, and an error in one batch does not."""

    def __init__(self, loader: Any, prefetcher: Prefetcher, source: BatchSource) -> None:
        self._loader = loader
        self._prefetcher = prefetcher
        self._source = source
        self._batches: Generator[Batch, None, None] | None = None
        self._closed = False

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        if self._batches is None:
            self._batches = self._start(sys._getframe().f_back)
        batch = next(self._batches)
        if batch.error:
            del self  # a traceback that held this pass would keep its threads and workers
            raise batch.error
        batch.on_delivery()
        return batch.value

    def __len__(self) -> int:
        return len(self._loader)

    def handed_on(self, placement: Placement) -> Generator[Batch, None, None]:
        return self._prefetcher.handed_on(self._source, placement)

    def close(self) -> None:
        self._closed = True
        if self._batches:
            self._batches.close()

    def _start(self, caller: Any) -> Generator[Batch, None, None]:
        watcher, loader = adapting.watcher, self._loader
        loop = watcher.loop_at(caller, loader, self) if watcher and caller else None
        adapter = self._prefetcher.adapter(loop, getattr(loader, "pin_memory", False))
        return self._prefetcher.run(self._source, adapter)
