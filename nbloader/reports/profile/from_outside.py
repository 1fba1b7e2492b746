"""Times anyone's loader by how long a loop waits for it, and says what to change."""

import os
import shlex
import statistics
import time
from contextlib import ExitStack
from typing import Any

from torch.utils.data import IterableDataset
from torchvision.datasets import ImageFolder

from nbloader.delivery.batches import part_at, paths_of, roles_in
from nbloader.errors import OptionError
from nbloader.formatting import counted
from nbloader.loader.loader import Loader
from nbloader.machine import cores_of_rank
from nbloader.randomness import seeded_globals
from nbloader.readahead.s3_datasets import obstacle_for, s3_datasets_in
from nbloader.readahead.watching import Activity, ReadWatch, torch_loaders_in
from nbloader.reports.profile.result import Profile
from nbloader.transforms.compiler import CompiledTransform

_STARTING_IS_SLOW = 0.3  # as a share of the trial
_READING_IS_SLOW = 0.4  # as a share of the time that making samples takes


def profile_from_outside(loader: Any, seconds: float) -> Profile:
    """Takes batches for about this long after the first, and describes the waits for them."""
    # A loader that runs our own pipeline has no workers of torch's to watch.
    watched = [each for each in torch_loaders_in(loader) if not is_timed_by_stage(each)]
    watch = ReadWatch(watched)
    with watch.watching(), ExitStack() as stack:
        for each in torch_loaders_in(loader):
            if isinstance(each, Loader):
                stack.enter_context(each.position_kept())
        waits, counts = _timed_batches(loader, seconds)
    reading_share, way = watch.waiting()
    if not waits:
        raise OptionError("This loader gives no batch, so there is nothing to measure.")
    # The first batch waits for the workers to start, which is no part of the rate.
    later_waits, later_counts = waits[1:] or waits, counts[1:] or counts
    rate, mean_wait = sum(later_counts) / sum(later_waits), statistics.fmean(later_waits)
    workers = getattr(loader, "num_workers", None)
    trial = f"{counted(len(waits), 'batch')} in {sum(waits):.1f} s"
    if workers is not None:
        trial += f", on {counted(workers, 'worker')}"
    facts = {"longest later wait": f"{1000 * max(later_waits):,.1f} ms", "trial": trial}
    in_ms = {"first batch": 1000 * waits[0], "later batches, mean": 1000 * mean_wait}
    if reading_share > _READING_IS_SLOW:
        facts["waiting for reads"] = f"{reading_share:.0%} of the data set's time"
        advice = f"Waiting for reads is the limit: {_for_foreign_reads(watched[-1].dataset, way)}."
        if line := _fusing_line(loader):
            advice += f" Or cache its pixels. With your loader's name in it, run {line}"
    else:
        advice = _for_foreign(loader, start_share=(waits[0] - mean_wait) / sum(waits))
    return Profile(f"{rate:,.0f} images a second", in_ms, "ms waited", advice, facts, rate, is_whole=False)


def is_timed_by_stage(loader: Any) -> bool:
    """Tells whether a loader runs our own pipeline, which times its stages."""
    return getattr(loader, "is_measurable", False)


def _for_foreign_reads(dataset: Any, way: Activity) -> str:
    if way is Activity.READING_AHEAD:
        return "nbloader serves them already, and its disk cache ends that after one epoch if it has room"
    if isinstance(dataset, IterableDataset):
        return "a stream cannot be read ahead, so give its source and transform to nbloader.load"
    connectors = s3_datasets_in(dataset)
    if connectors and (obstacle := obstacle_for(connectors[0])):
        return f"give its prefix and transform to nbloader.load. It cannot be read ahead, since {obstacle}"
    if connectors or way is Activity.READING_BY_US:
        return "run %autowrap on, or use nbloader.Loader in place of DataLoader, so that they overlap"
    opening = "open each file with nbloader.open(uri), and run %autowrap on, so that they overlap"
    if way is Activity.OPENING_A_FILE:
        return f"put the files on a faster disk. If they lie in a bucket, {opening}"
    return opening


def _fusing_line(loader: Any) -> str | None:
    """Returns the magic that gives an ImageFolder's batches, if it would fuse all of the transform."""
    dataset: Any = getattr(loader, "dataset", None)
    if type(dataset) is not ImageFolder or dataset.transform is None or dataset.target_transform:
        return None
    if not loader.batch_size or CompiledTransform(dataset.transform).unfused:
        return None
    root = shlex.quote(os.fspath(dataset.root))
    options = f"--transform loader.dataset.transform --batch-size {loader.batch_size}"
    return f"%load_dataset {root} --labels folders {options} --name fast"


def _for_foreign(loader: Any, start_share: float) -> str:
    workers = getattr(loader, "num_workers", None)
    if line := _fusing_line(loader):
        return f"Its transform can be fused, and its pixels cached. With your loader's name in it, run {line}"
    if workers is not None and workers < cores_of_rank():
        return f"It has {workers} workers on {cores_of_rank()} cores: pass num_workers={cores_of_rank()}."
    if workers and start_share > _STARTING_IS_SLOW and not getattr(loader, "persistent_workers", True):
        return "Starting its workers takes much of each epoch: pass persistent_workers=True."
    return "To see its stages, and to fuse and cache them, give its source and transform to nbloader.load."


def _timed_batches(loader: Any, seconds: float) -> tuple[list[float], list[int]]:
    """Returns the wait for each batch, and its number of samples. Every generator ends as it began."""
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
                if since - began - waits[0] > seconds:
                    break
    finally:
        if generator:
            generator.set_state(state)
    return waits, counts


def _sample_count(batch: Any, loader: Any) -> int:
    for path in paths_of("image", roles_in(batch)):
        images = part_at(batch, path)
        if isinstance(images, list | tuple):
            are_views = images[0].ndim >= 4  # Each is a stack, for the whole batch.
            return len(images[0] if are_views else images)
        if images.ndim >= 4:
            return len(images)
    return getattr(loader, "batch_size", None) or 1
