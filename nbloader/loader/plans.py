"""The batches of a pass as lists of indices, from our sampler or from anyone's."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, pairwise
from typing import NamedTuple

import numpy as np
import torch.distributed

from nbloader.loader.clock import Place, in_process_group
from nbloader.loader.sampler import EpochSampler
from nbloader.randomness import mix, seeded_globals

_BATCH, _SAMPLER = -1, -2  # in the place of a row, so that these seeds are no sample's


class Plan(NamedTuple):
    indices: list[int]
    repeats: list[int]  # how often each index came earlier in the pass
    seed: int  # for what runs on the whole batch
    position: int  # once the batch is delivered
    last: bool = True
    padding: int = 0  # how many samples at its end another rank has too


def _batch_seed(start: Place, number: int) -> int:
    return mix(
        start.seed, start.epoch, _BATCH, number, torch.distributed.get_rank() if in_process_group() else 0
    )


def own_plans(sampler: EpochSampler, start: Place, batch_size: int, drop_last: bool) -> Iterator[Plan]:
    share, padding = sampler.share(start)
    usable = len(share) - len(share) % batch_size if drop_last else len(share)
    ranks = sampler.num_replicas
    for number, first in enumerate(range(0, usable, batch_size), start.position // (batch_size * ranks)):
        indices = share[first : first + batch_size].tolist()
        stop = first + len(indices)
        padded = padding if stop == len(share) else 0
        repeats = [0] * (len(indices) - padded) + [1] * padded
        yield Plan(
            indices,
            repeats,
            _batch_seed(start, number),
            start.position + stop * ranks,
            stop == usable,
            padded,
        )


def foreign_plans(batch_sampler: Iterable[Iterable[int]], start: Place, length: int) -> Iterator[Plan]:
    for plan, following in pairwise(chain(_sampled(batch_sampler, start, length), [None])):
        yield plan._replace(last=following is None)  # type: ignore[union-attr]


def _sampled(batch_sampler: Iterable[Iterable[int]], start: Place, length: int) -> Iterator[Plan]:
    """A sampler that draws from the global generators finds them seeded, so that its order can be resumed."""
    batches: Iterator[Iterable[int]] | None = None
    seen = np.zeros(length, np.int32)
    position = 0
    for number in count():
        with seeded_globals(mix(start.seed, start.epoch, _SAMPLER, number)):
            batches = batches or iter(batch_sampler)
            batch = next(batches, None)
        if batch is None:
            return
        indices, repeats = list(map(int, batch)), []
        for index in indices:
            repeats.append(int(seen[index]))
            seen[index] += 1
        position += len(indices)
        if position > start.position:
            yield Plan(indices, repeats, _batch_seed(start, number), position)
