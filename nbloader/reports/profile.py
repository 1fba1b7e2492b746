"""Where a loader's time goes."""

import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nbloader.delivery.batches import tensors_in
from nbloader.errors import OptionError
from nbloader.formatting import counted
from nbloader.loader.dataset import ImageDataset, ours
from nbloader.loader.measuring import Measures
from nbloader.randomness import seeded_globals
from nbloader.reports import advice
from nbloader.reports.timings import Profile
from nbloader.timing import DECODING, FETCHING, TO_TENSOR

TRIAL_SECONDS = 4.0


def profile(loader: Any) -> Profile:
    """Reads batches for a few seconds, and says where the time goes and what to change.

    A loader of ours is timed stage by stage, and its epoch does not move. Anyone else's starts a pass, and
    gives its rate and waits.
    """
    is_loader = isinstance(loader, Iterable) and not isinstance(loader, Iterator | Mapping | str)
    if not is_loader or hasattr(loader, "__array__"):
        fix = "Name one of its values." if isinstance(loader, Mapping) else "Give it a DataLoader."
        raise OptionError(f"profile takes a loader, not this {type(loader).__name__}. {fix}")
    if hasattr(loader, "measure") and (found := ours(loader)):
        return _by_stage(loader.measure(TRIAL_SECONDS), found[0], len(loader.sampler))
    return _from_outside(loader)


def _by_stage(measures: Measures, dataset: ImageDataset, epoch_length: int) -> Profile:
    in_order = dict.fromkeys(
        [FETCHING, DECODING, *dataset.pipeline.transform.stages, *measures.stage_seconds]
    )
    workers = {stage: measures.stage_seconds[stage] for stage in in_order if stage in measures.stage_seconds}
    consumer = {advice.COLLATION: measures.collating_seconds, advice.COPYING: measures.copying_seconds}
    if measures.batch_transform_seconds:
        consumer[advice.BATCH_TRANSFORM] = measures.batch_transform_seconds
    # The workers share their stages, but the loop's thread does its own alone.
    delays = {stage: seconds / max(measures.threads, 1) for stage, seconds in workers.items()} | consumer
    slowest = max(delays, key=delays.__getitem__)

    merged = [stage.partition(" ")[2] for stage in dataset.pipeline.transform.stages if stage not in workers]
    names = {TO_TENSOR: " + ".join(merged) or TO_TENSOR}  # fused steps that run as one
    in_ms = {
        names.get(stage, stage): 1000 * max(seconds, 0) / measures.samples
        for stage, seconds in (workers | consumer).items()
    }
    rate = measures.samples / measures.seconds
    trial = f"{counted(measures.samples, 'image')} in {measures.seconds:.1f} s"
    return Profile(
        f"{rate:,.0f} images a second",
        in_ms,
        "ms an image",
        advice.for_stage(slowest, measures, dataset),
        {"trial": f"{trial}, on {counted(measures.threads, 'worker')}"}
        | _about_reads(measures, dataset, epoch_length),
        rate,
    )


def _about_reads(measures: Measures, dataset: ImageDataset, epoch_length: int) -> dict[str, str]:
    missed = max(1 - measures.memory_hits / measures.samples, 0)
    rates = [f"memory {1 - missed:.0%}"] if dataset.memory.enabled else []
    if dataset.index.store.describe_cache() and measures.reads:
        rates.append(f"disk {measures.disk_hits / measures.reads:.0%}")
    facts = {"cache hits": ", ".join(rates) or "no cache"}
    if advice.is_in_s3(dataset):
        requests = round(epoch_length * missed * measures.requests / max(measures.reads, 1))
        facts["S3 requests"] = f"{requests:,} an epoch, at these hit rates"
    return facts


def _from_outside(loader: Any) -> Profile:
    waits, counts = _timed_batches(loader)
    if not waits:
        raise OptionError("This loader gives no batch, so there is nothing to measure.")
    # The first batch waits for the workers to start, which is no part of the rate.
    later = slice(len(waits) > 1, None)
    rate = sum(counts[later]) / sum(waits[later])
    stages = {"first batch": waits[0], "later batches, mean": statistics.fmean(waits[later])}
    workers = getattr(loader, "num_workers", None)
    facts = {
        "longest later wait": f"{1000 * max(waits[later]):,.1f} ms",
        "trial": f"{counted(len(waits), 'batch')} in {sum(waits):.1f} s"
        + ("" if workers is None else f", on {counted(workers, 'worker')}"),
    }
    in_ms = {stage: 1000 * seconds for stage, seconds in stages.items()}
    verdict = advice.for_foreign(loader, start_share=(waits[0] - statistics.fmean(waits[later])) / sum(waits))
    return Profile(f"{rate:,.0f} images a second", in_ms, "ms waited", verdict, facts, rate, is_whole=False)


def _timed_batches(loader: Any) -> tuple[list[float], list[int]]:
    """The wait for each batch, and its number of samples. Every generator ends as it began."""
    waits: list[float] = []
    counts: list[int] = []
    generator = getattr(loader, "generator", None)
    state = generator and generator.get_state()
    try:
        with seeded_globals(0):
            began = since = time.perf_counter()
            for batch in loader:
                waits.append(time.perf_counter() - since)
                counts.append(_sample_count(batch, loader))
                since = time.perf_counter()
                if since - began - waits[0] > TRIAL_SECONDS:
                    break
    finally:
        if generator:
            generator.set_state(state)
    return waits, counts


def _sample_count(batch: Any, loader: Any) -> int:
    stacks = [tensor for tensor in tensors_in(batch) if tensor.ndim >= 4]
    return len(stacks[0]) if stacks else getattr(loader, "batch_size", None) or 1
