"""The order of an epoch, computed from the seed, and its cutting into each rank's batches."""

import operator
import os
import random
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, count, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
from torch.utils.data import BatchSampler, DistributedSampler, Sampler, SequentialSampler

from nbloader.errors import OptionError, warn
from nbloader.loader.state import EpochRun, EpochTracker, Position
from nbloader.machine import in_process_group
from nbloader.randomness import mix, permutation, seeded_globals, weighted_draws

_BATCH, _SAMPLER = -1, -2  # in the place of a row, so that these seeds are no sample's
_FIRST_INDICES = 8
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class BatchPlan(NamedTuple):
    """The samples that make up one batch."""

    indices: list[int]
    repeats: list[int]  # how often each index came earlier in the epoch
    seed: int  # for what runs on the whole batch
    position: int  # once the batch is delivered
    last: bool = True
    padding: int = 0  # how many samples at its end another rank has too


class EpochSampler(Sampler[int]):
    """Gives a new order in each pass, so `set_epoch` is never required. With weights it draws by them."""

    is_sharded = False

    def __init__(
        self,
        data_source: Sized,
        shuffle: bool,
        seed: int | None,
        drop_last: bool = False,
        weights: np.ndarray | None = None,
    ) -> None:
        self.data_source = data_source
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.weights = weights
        self.tracker = EpochTracker(seed)

    @property
    def rank(self) -> int:
        return 0

    @property
    def num_replicas(self) -> int:
        return 1

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self.tracker.epoch

    def set_epoch(self, epoch: int) -> None:
        self.tracker.set_epoch(operator.index(epoch))

    def plans(self, start: Position, batch_size: int, drop_last: bool) -> Iterator[BatchPlan]:
        """Yields this rank's batches from a position on."""
        indices, repeats, padding = self._share(start)
        usable = len(indices) - len(indices) % batch_size if drop_last else len(indices)
        ranks = self.num_replicas
        for number, first in enumerate(range(0, usable, batch_size), start.position // (batch_size * ranks)):
            stop = min(first + batch_size, usable)
            yield BatchPlan(
                indices[first:stop].tolist(),
                repeats[first:stop].tolist(),
                _batch_seed(start, number),
                start.position + stop * ranks,
                stop == usable,
                padding if stop == len(indices) else 0,
            )

    def __len__(self) -> int:
        return self._share_of(len(self.data_source))

    def __iter__(self) -> Iterator[int]:
        # Only other loaders come this way, and resuming them is their framework's job.
        run = EpochRun(self.tracker)
        run.spend()
        yield from map(int, self._share(run.start._replace(position=0))[0])

    def _share(self, start: Position) -> tuple[np.ndarray, np.ndarray, int]:
        """Returns this rank's indices, how often each came before, and how many at their end are padding."""
        total, seed = len(self.data_source), mix(start.seed, start.epoch)
        if self.weights is not None:
            order = weighted_draws(self.weights, seed)
            repeats = _earlier_occurrences(order)
        else:
            order = permutation(total, seed) if self.shuffle else np.arange(total)
            repeats = np.zeros(total, np.int8)
        length = self._share_of(max(total - start.position, 0))
        mine = np.arange(start.position + self.rank, total, self.num_replicas)[:length]
        if len(mine) == length:
            return order[mine], repeats[mine], 0
        extra = order[self.rank % total]
        return np.append(order[mine], extra), np.append(repeats[mine], (order == extra).sum()), 1

    def _share_of(self, total: int) -> int:
        return total // self.num_replicas if self.drop_last else -(-total // self.num_replicas)


class InOrderSampler(EpochSampler, SequentialSampler):
    """An `EpochSampler` whose type tells a framework that replaces it not to shuffle."""


class ShardedSampler(EpochSampler, DistributedSampler[int]):  # type: ignore[override]
    """An `EpochSampler` that gives one rank's share. Its type tells a framework not to shard it again."""

    is_sharded = True

    @property
    def rank(self) -> int:  # type: ignore[override]
        return rank_and_world()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return rank_and_world()[1]


def rank_and_world() -> tuple[int, int]:
    if in_process_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise OptionError(
            "distributed=True needs torch.distributed.init_process_group() before the loader is used."
        )
    return 0, 1


def _earlier_occurrences(order: np.ndarray) -> np.ndarray:
    by_index = np.argsort(order, kind="stable")
    counts = np.bincount(order)
    earlier = np.empty(len(order), np.int64)
    earlier[by_index] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    return earlier


def _batch_seed(start: Position, number: int) -> int:
    rank = torch.distributed.get_rank() if in_process_group() else 0
    return mix(start.seed, start.epoch, _BATCH, number, rank)


class ForeignSampler:
    """Plans batches from anyone's batch sampler, and shares them out where `distributed` asks for that."""

    def __init__(self, batch_sampler: Any, dataset: Sized, distributed: bool) -> None:
        self._batch_sampler = batch_sampler
        self._dataset = dataset
        shards_itself = any(
            hasattr(sampler, name) for sampler in self._layers() for name in ("num_replicas", "num_processes")
        )
        self.is_sharded = distributed and not shards_itself
        self._shards_itself = shards_itself
        self._drops_last = getattr(batch_sampler, "drop_last", False)
        self._first: dict[int, list[int]] = {}  # the indices with which each epoch began
        self._resumed: Position | None = None

    def __len__(self) -> int:
        batches, world = len(self._batch_sampler), self._rank_and_world()[1]
        return batches // world if self._drops_last else -(-batches // world)

    def first_indices(self, position: Position) -> list[int]:
        """Returns how an epoch that is under way began, unless each rank may have an order of its own."""
        is_ranks_own = self._shards_itself or (in_process_group() and not self.is_sharded)
        return list(self._first.get(position.epoch, [])) if position.position and not is_ranks_own else []

    def resume(self, position: Position, first_indices: list[int]) -> None:
        """Warns if the saved run's order will not come again: now, or once the sampler has shown it."""
        self._first, self._resumed = {position.epoch: list(first_indices)}, position
        values = (value for sampler in self._layers() for value in getattr(sampler, "__dict__", {}).values())
        if any(isinstance(value, _GENERATORS) for value in values):
            self._resumed = None
            warn(
                "The sampler has a generator of its own, which the state does not hold, so its order differs "
                "from the saved run's unless you restore that too. Leave generator= out, or use sampling=."
            )

    def plans(self, start: Position) -> Iterator[BatchPlan]:
        for plan, following in pairwise(chain(self._shared_out(self._sampled(start)), [None])):
            yield plan._replace(last=following is None)  # type: ignore[union-attr]

    def _layers(self) -> Iterator[Any]:
        sampler = self._batch_sampler
        for _ in range(4):  # wrappers, such as a batch sampler around a sampler
            yield sampler
            sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))

    def _rank_and_world(self) -> tuple[int, int]:
        return rank_and_world() if self.is_sharded else (0, 1)

    def _sampled(self, start: Position) -> Iterator[BatchPlan]:
        """A sampler that draws from the global generators finds them seeded, so its order can be resumed."""
        batches: Iterator[Iterable[int]] | None = None
        seen = np.zeros(len(self._dataset), np.int32)
        position = 0
        for number in count():
            with seeded_globals(mix(start.seed, start.epoch, _SAMPLER, number)):
                batches = batches or iter(self._batch_sampler)
                batch = next(batches, None)
            if batch is None:
                return
            indices, repeats = list(map(int, batch)), []
            if number == 0:
                self._note_beginning(start, indices[:_FIRST_INDICES])
            for index in indices:
                repeats.append(int(seen[index]))
                seen[index] += 1
            position += len(indices)
            if position > start.position:
                yield BatchPlan(indices, repeats, _batch_seed(start, number), position)

    def _note_beginning(self, start: Position, indices: list[int]) -> None:
        saved, self._first[start.epoch] = self._first.get(start.epoch, []), indices
        if start == self._resumed and any(map(operator.ne, saved, indices)):
            warn(
                "The sampler gives another order than in the saved run, so this epoch repeats some samples "
                "and misses others. Restore the sampler's own state too, as with its set_epoch."
            )

    def _shared_out(self, plans: Iterator[BatchPlan]) -> Iterator[BatchPlan]:
        """Each step takes a batch for every rank. Only a custom batch sampler's batches are kept whole."""
        rank, world = self._rank_and_world()
        while (step := list(islice(plans, world))) and (len(step) == world or not self._drops_last):
            if type(self._batch_sampler) is not BatchSampler:
                mine = step[rank % len(step)]
                yield mine._replace(
                    position=step[-1].position, padding=len(mine.indices) * (rank >= len(step))
                )
                continue
            indices = [index for plan in step for index in plan.indices]
            repeats = [repeat for plan in step for repeat in plan.repeats]
            places = range(rank, -(-len(indices) // world) * world, world)
            yield step[-1]._replace(
                indices=[indices[place % len(indices)] for place in places],
                repeats=[repeats[place % len(indices)] for place in places],
                padding=int(places[-1] >= len(indices)),
            )
