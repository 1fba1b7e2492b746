"""A trial pass of a loader of ours, with its time put down to stages."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from nbloader.delivery.prefetch import Parcel, Prefetcher, Route
from nbloader.errors import OptionError
from nbloader.loader.batching import Batch
from nbloader.loader.dataset import ours
from nbloader.loader.engine import Engine


@dataclass(frozen=True)
class Measures:
    samples: int  # that were decoded, a few of them beyond the last batch
    batches: int
    seconds: float  # of the whole trial, without the start of workers
    threads: int  # that decoded at once; 0 for the consumer alone
    #: Summed over threads. The keys are the names in `timing` and those of `CompiledTransform.stages`.
    #: "fetching" is the time that decoding stood still for bytes.
    stage_seconds: dict[str, float]
    collating_seconds: float  # this and the next two are on the consuming thread
    copying_seconds: float
    batch_transform_seconds: float
    memory_hits: int
    disk_hits: int
    reads: int  # from the store, its disk cache included, also those that were only fetched ahead
    read_seconds: float  # summed over those reads, which overlap
    requests: int


def measure(
    batches: Callable[[Route], Generator[Batch, None, None]],
    courier: Prefetcher,
    latest_engine: Callable[[], Engine | None],
    source: Any,
    seconds: float,
) -> Measures:
    if not (found := ours(source)):
        raise OptionError("Stages are measured only where an ImageDataset makes the samples.")
    memory, stats = found[0].memory, found[0].index.store.stats
    stats_before, hits_before = replace(stats), memory.hits
    engines: list[Engine] = []
    sizes: list[int] = []

    def parcels(route: Route) -> Generator[Parcel, None, None]:
        with closing(batches(route)) as made:
            for batch in made:
                engines[:] = filter(None, [latest_engine()])
                sizes.append(len(batch.plan.indices))
                is_last = batch.plan.last or time.perf_counter() - engines[0].started_at > seconds
                yield Parcel(batch.value, batch.keys, is_last, batch.plan.seed, batch.finish)
                if is_last:
                    return

    trial = Prefetcher(
        device=courier.used_device or courier.device, batch_transform=courier.batch_transform, adapt=False
    )
    for _ in trial.deliver(source, parcels):
        pass
    if not engines:
        raise OptionError("This loader has no batch to measure. Lower batch_size, or leave drop_last out.")
    engine = engines[0]
    return Measures(
        samples=engine.samples_made,
        batches=len(sizes),
        seconds=time.perf_counter() - engine.started_at,
        threads=len(engine.threads),
        stage_seconds=engine.seconds,
        collating_seconds=engine.seconds_collating,
        copying_seconds=trial.seconds_copying,
        batch_transform_seconds=trial.seconds_in_batch_transform,
        memory_hits=memory.hits - hits_before,
        disk_hits=stats.cache_hits - stats_before.cache_hits,
        reads=stats.reads - stats_before.reads,
        read_seconds=stats.seconds - stats_before.seconds,
        requests=stats.requests - stats_before.requests,
    )
