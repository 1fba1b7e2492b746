"""The DataLoader that users hold."""

import hashlib
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset

from nbloader.delivery.devices import check_device
from nbloader.delivery.prefetch import Couriered, Parcel, Prefetcher, Route
from nbloader.errors import OptionError, StateError
from nbloader.loader import state
from nbloader.loader.batching import Batch, collated, stock_batches
from nbloader.loader.clock import Clock, Lap, Place
from nbloader.loader.collation import Collate, names_in
from nbloader.loader.dataset import ImageDataset, ours
from nbloader.loader.engine import Engine
from nbloader.loader.measuring import Measures, measure
from nbloader.loader.memory import budget
from nbloader.loader.plans import Plan, foreign_plans, own_plans
from nbloader.loader.recipe import Recipe
from nbloader.loader.sampler import EpochSampler, ShardedSampler, sampler_for
from nbloader.loader.spares import Spares
from nbloader.loader.trays import Shelf
from nbloader.loader.workers import WorkerPool
from nbloader.options import serialize
from nbloader.options.spec import FIELDS, LoaderSpec

_HOST = Route(None, False)


class Loader(Couriered, DataLoader[Any]):
    """A DataLoader that fetches ahead, decodes on threads and resumes exactly. `nbloader.load` builds one.

    The constructor is DataLoader's. Every other option comes from the ImageDataset, so that it survives
    when a framework builds the loader anew. Any other data set is read by torch's own workers.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        base = _base_of(dataset)
        spec = base.spec if base else LoaderSpec(".")
        seed = generator.initial_seed() if generator else spec.seed
        if sampler is None and batch_sampler is None and not isinstance(dataset, IterableDataset):
            sampler = sampler_for(
                dataset, shuffle=bool(shuffle), seed=seed, distributed=spec.distributed, drop_last=drop_last
            )
            shuffle = None
        if base and batch_size is not None and not isinstance(collate_fn, Collate):
            collate_fn = replace(base.collation(), custom=collate_fn)
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory),
            *(drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        check_device(spec.device)
        self.prefetcher = _courier_for(base, collate_fn)
        self.recipe: Recipe | None = None
        self.padding: list[str] = []  # the keys delivered in this pass only to keep the ranks level
        self.last_padding = 0  # how many samples at the end of the latest batch are such
        self._base = base
        self._own_sampler = _own_sampler(self.batch_sampler)
        self._clock = (
            self._own_sampler.clock if self._own_sampler is not None else Clock(seed, ranks_agree=False)
        )
        self._pool = WorkerPool()
        self._spares = Spares()
        self._engines: list[weakref.ref[Engine]] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_engines": [], "_iterator": None}

    def check_worker_number_rationality(self) -> None:
        """torch's warning about too many processes does not hold for threads."""

    def __repr__(self) -> str:
        return f"<nbloader.Loader in batches of {self.batch_size} over {self.dataset!r:.200}>"

    @property
    def spec(self) -> LoaderSpec:
        if self._base is None:
            raise AttributeError("Only a loader over an ImageDataset has a spec.")
        return self.recipe.current(self._base) if self.recipe else self._base.spec

    @property
    def skipped(self) -> list[str]:
        """The keys of the files that on_error="skip" has left out so far."""
        return list(self._base.skipped) if self._base else []

    def close(self) -> None:
        """Ends the workers. A later pass starts new ones."""
        for reference in self._engines:
            if engine := reference():
                engine.stop()
        self._pool.close()
        self._spares = Spares()

    # Passes

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.prefetcher.deliver(self, self._parcels)

    def _parcels(self, route: Route) -> Generator[Parcel, None, None]:
        if self.batch_sampler is None or isinstance(self.dataset, IterableDataset):
            yield from map(Parcel, self._get_iterator())
            return
        lap = self._clock.begin(patient=isinstance(self._own_sampler, ShardedSampler))
        self.padding, self.last_padding = [], 0
        may_end_early = self._base is not None and self._base.spec.on_error == "skip"
        batches = self._batches(self._plans(lap.start), lap.start, route, self.num_workers)
        try:
            for batch in batches:
                last = None if may_end_early and not batch.plan.last else batch.plan.last
                noted = partial(self._note_delivery, lap, batch._replace(value=None))
                yield Parcel(batch.value, batch.keys, last, batch.plan.seed, batch.finish, noted)
                del batch
            lap.exhausted()
        finally:
            batches.close()
            lap.close()

    def _note_delivery(self, lap: Lap, batch: Batch) -> None:
        lap.delivered(batch.plan.position, last=self.end_of_dataloader)
        self.last_padding = batch.padding
        if batch.padding and batch.keys:
            self.padding += batch.keys[-batch.padding :]

    def _plans(self, start: Place) -> Iterator[Plan]:
        batcher: Any = self.batch_sampler
        if self._own_sampler is not None:
            return own_plans(self._own_sampler, start, batcher.batch_size, batcher.drop_last)
        return foreign_plans(batcher, start, len(self.dataset))  # type: ignore[arg-type]

    def _batches(
        self, plans: Iterator[Plan], start: Place, route: Route, threads: int
    ) -> Generator[Batch, None, None]:
        collate, found = self.collate_fn, ours(self.dataset)
        if not (found and isinstance(collate, Collate)):
            yield from stock_batches(self, plans, start, getattr(collate, "assemble", collate))
            return
        shelf = Shelf(self._spares, collate.channels_last, _gpu_of(route)) if collate.stacks_images else None
        # Toward a GPU the images travel as uint8, a quarter of the bytes, and are normalised there.
        engine = Engine(*found, shelf, keep_uint8=_may_finish_on_device(route, found[0]))
        self._engines = [*(each for each in self._engines if each()), weakref.ref(engine)]
        try:
            engine.start(threads, self._pool)
            for order in engine.orders(plans, start, self.prefetch_factor or 1):
                began = time.perf_counter()
                batch = collated(order, engine, collate)
                engine.seconds_collating += time.perf_counter() - began
                if batch:
                    yield batch
                del order, batch
        finally:
            engine.stop()

    def sample_batch(self, count: int) -> Any:
        """The first `count` samples as a batch on the host, made on this thread. Moves no epoch."""
        start = self._clock.upcoming._replace(position=0)
        length = len(self.dataset)  # type: ignore[arg-type]
        for first in range(0, length, count):
            indices = list(range(first, min(first + count, length)))
            plan = Plan(indices, [0] * len(indices), start.seed, 0)
            for batch in self._batches(iter([plan]), start, _HOST, threads=0):
                return batch.value
        return None

    def measure(self, seconds: float) -> Measures:
        """A trial of the next pass, for about this long. Moves no epoch."""
        start = self._clock.upcoming._replace(position=0)
        batches = partial(self._batches, self._plans(start), start, threads=self.num_workers)
        return measure(batches, self.prefetcher, lambda: self._engines[-1](), self.dataset, seconds)

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        return state.saved(self._clock.place, self._identity())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._clock.restore(state.restored(state_dict, self._identity()))

    def _identity(self) -> state.Identity:
        if self.batch_sampler is None or isinstance(self.dataset, IterableDataset):
            raise StateError(
                "Only a loader with a batch_size over an indexed data set can save its position."
            )
        data, dataset = self._base.index.fingerprint if self._base else "", self.dataset
        while isinstance(dataset, Subset):
            indices = ",".join(str(int(index)) for index in dataset.indices)
            data, dataset = hashlib.sha256(f"{data},{indices}".encode()).hexdigest()[:16], dataset.dataset
        sampler = self._own_sampler
        order = "sampler" if sampler is None else "shuffled" if sampler.shuffle else "fixed"
        return state.Identity(data, len(self.dataset), order)  # type: ignore[arg-type]

    # Describing

    def to_magic(self) -> str:
        """The magic line that builds this loader again."""
        return serialize.to_magic(self._recipe().current(self.dataset))  # type: ignore[arg-type]

    def to_code(self) -> str:
        """The Python call that builds this loader again, with the fields and device last used."""
        recipe = self._recipe()
        spec = recipe.current(self.dataset)  # type: ignore[arg-type]
        used = {
            "fields": self.prefetcher.used_fields or spec.fields,
            "device": self.prefetcher.used_device or spec.device,
        }
        return serialize.to_code(spec.replace(**used), recipe.split_of_many)

    def _recipe(self) -> Recipe:
        if self.recipe is None:
            raise OptionError("Only a loader from a magic, nbloader.load or load_splits can be written down.")
        return self.recipe

    def describe_caches(self) -> list[str]:
        if self._base is None:
            return []
        memory, disk = self._base.memory, self._base.index.store.describe_cache()
        lines = [disk] if disk else []
        if memory.enabled:
            held = f"{memory.nbytes / 1e9:.1f} GB now, " if memory.nbytes >= 1e8 else ""
            lines.append(f"decoded pixels in memory, {held}up to {budget.limit / 1e9:.1f} GB")
        return lines


def _base_of(dataset: Any) -> ImageDataset | None:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset if isinstance(dataset, ImageDataset) else None


def _own_sampler(batch_sampler: Any) -> EpochSampler | None:
    is_ours = type(batch_sampler) is BatchSampler and isinstance(batch_sampler.sampler, EpochSampler)
    return batch_sampler.sampler if is_ours else None


def _courier_for(base: ImageDataset | None, collate: Any) -> Prefetcher:
    if base is None or not isinstance(collate, Collate):
        return Prefetcher(device=base.spec.device if base else "auto")
    is_tuple = isinstance(base.fields, tuple) and collate.custom is None and base.is_plain
    return Prefetcher(
        device=base.spec.device,
        batch_transform=collate.batch_transform,
        adapt=base.spec.fields is None and collate.custom is None,
        layout=names_in(base.fields) if is_tuple else None,
        unlabelled=base.is_unlabelled,
    )


def _gpu_of(route: Route) -> int | None:
    """The GPU for which batches are pinned."""
    if not route.pin:
        return None
    return route.device.index if route.device else torch.cuda.current_device()


def _may_finish_on_device(route: Route, dataset: ImageDataset) -> bool:
    # The images are found again as the batch's uint8 tensors, so nothing else may be able to be one.
    is_predictable = set(names_in(dataset.fields)) <= set(FIELDS) and dataset.target_transform is None
    return route.device is not None and is_predictable
