"""The order of an epoch, computed from the seed, and each rank's share of it."""

import operator
import os
from collections.abc import Iterator, Sized

import numpy as np
import torch.distributed
from torch.utils.data import DistributedSampler, Sampler, SequentialSampler

from nbloader.errors import OptionError
from nbloader.loader.clock import Clock, Place, in_process_group
from nbloader.randomness import mix, permutation


class EpochSampler(Sampler[int]):
    """Each pass takes the next epoch, so `set_epoch` is never required."""

    def __init__(self, data_source: Sized, shuffle: bool, seed: int | None, drop_last: bool = False) -> None:
        self.data_source = data_source
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.clock = Clock(seed)

    @property
    def rank(self) -> int:
        return 0

    @property
    def num_replicas(self) -> int:
        return 1

    @property
    def epoch(self) -> int:
        """The next pass's."""
        return self.clock.epoch

    def set_epoch(self, epoch: int) -> None:
        self.clock.set_epoch(operator.index(epoch))

    def share(self, start: Place) -> tuple[np.ndarray, int]:
        """This rank's indices from a position on, and how many at their end are padding."""
        count = len(self.data_source)
        order = permutation(count, mix(start.seed, start.epoch)) if self.shuffle else np.arange(count)
        remaining = order[start.position :]
        length = self._share_of(len(remaining))
        mine = remaining[self.rank :: self.num_replicas][:length]
        if len(mine) == length:
            return mine, 0
        return np.append(mine, order[self.rank % count]), 1

    def _share_of(self, count: int) -> int:
        return count // self.num_replicas if self.drop_last else -(-count // self.num_replicas)

    def __len__(self) -> int:
        return self._share_of(len(self.data_source))

    def __iter__(self) -> Iterator[int]:
        # Only other loaders come this way, and resuming them is their framework's job.
        lap = self.clock.begin()
        lap.spend()
        yield from map(int, self.share(lap.start._replace(position=0))[0])


class InOrderSampler(EpochSampler, SequentialSampler):
    """Frameworks that replace a sampler read from its type whether to shuffle."""


class ShardedSampler(EpochSampler, DistributedSampler[int]):  # type: ignore[override]
    """Frameworks read from its type that it needs no further sharding. With one process it has everything."""

    @property
    def rank(self) -> int:  # type: ignore[override]
        return torch.distributed.get_rank() if _is_one_of_many() else 0

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return torch.distributed.get_world_size() if _is_one_of_many() else 1


def _is_one_of_many() -> bool:
    if not in_process_group() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise OptionError(
            "distributed=True needs torch.distributed.init_process_group() before the loader is used."
        )
    return in_process_group()


def sampler_for(
    dataset: Sized, *, shuffle: bool, seed: int | None, distributed: bool, drop_last: bool
) -> EpochSampler:
    kind = ShardedSampler if distributed else EpochSampler if shuffle else InOrderSampler
    return kind(dataset, shuffle, seed, drop_last)
