"""A job from start to end: check, try, go on from an earlier run, write, finish."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from nbloader.export.destination import Destination, Job
from nbloader.export.engines import Engine, InProcess, Processes, local_workers
from nbloader.export.fingerprints import function_fingerprint, source_fingerprint
from nbloader.export.finishing import Done, finish
from nbloader.export.on_ray import OnRay, require_ray
from nbloader.export.options import Settings, checked_options
from nbloader.export.receipts import opened_receipt
from nbloader.export.results import DryRun, TransformResult, Written
from nbloader.export.tasks import Work, samples_a_task, task_count, tasks
from nbloader.export.trial import Trial
from nbloader.export.values import Agreement
from nbloader.loader.splits import one_split
from nbloader.options import kinds
from nbloader.options.spec import LoaderSpec
from nbloader.progress import progress
from nbloader.sources.finding import find_samples
from nbloader.sources.index import Index


def transform_dataset(
    source: str | os.PathLike[str],
    fn: Callable[[dict[str, Any]], Any],
    dest: str | os.PathLike[str],
    *,
    engine: str = "local",
    image_format: str = "jpeg",
    **options: Any,
) -> TransformResult:
    """Runs `fn` over every sample of `source`, and writes a data set that `nbloader.load(dest)` opens.

    `fn` gets a dict with "image" (PIL), "key" and "label". It returns a dict, a list of dicts, or None to
    drop the sample. After an interrupt, the same call does only what is missing. `dry_run=True` writes
    nothing. `%transform_dataset?` lists the options, and so does docs/transforming.md.
    """
    began = time.monotonic()
    kinds.Function().checked("fn", fn)
    spec, settings = checked_options(source, options | {"engine": engine, "image_format": image_format})
    if settings.engine == "ray":
        require_ray()  # before a long listing, not after it
    destination = Destination(dest, spec)
    splits = find_samples(spec)
    indexes = [one_split(splits, spec)] if spec.split else list(splits.values())
    total = sum(map(len, indexes))
    work = Work(fn, destination.store, settings, skips=spec.on_error == "skip")

    if settings.dry_run:
        with closing(_engine(work, spec, most=1)) as runner:
            (findings,) = runner.run([Trial.of(indexes)])
        workers = runner.workers if settings.engine == "ray" else _local_workers(spec, settings)
        return DryRun(destination.store.root, indexes, findings, min(workers, total))

    job = _job(indexes, work, spec, samples_a_task(total, _local_workers(spec, settings)))
    continued = None if settings.overwrite else destination.continued(job)
    if continued and (ended := destination.finished()):
        return Written(spec, destination.store.root, indexes, *ended, kept=total, seconds=0)
    job, done = continued or job, list(destination.receipts()) if continued else []
    kept, missing = (
        sum(receipt.read for receipt, _ in done),
        task_count(indexes, job.samples_a_task) - len(done),
    )

    with closing(_engine(work, spec, most=max(missing, 1))) as runner:
        (findings,) = runner.run([Trial.of(indexes)])
        destination.begin(job, anew=settings.overwrite)
        _write(runner, indexes, job, done, findings.agreement)
    ended = finish(destination, done, findings.agreement, indexes[0])
    return Written(spec, destination.store.root, indexes, *ended, kept=kept, seconds=time.monotonic() - began)


def _write(engine: Engine, indexes: list[Index], job: Job, done: Done, agreement: Agreement) -> None:
    """Runs the tasks that are missing, and adds them to `done`."""
    for receipt, _ in done:
        agreement.admit(receipt.agreement.kinds, receipt.agreement.keys)
    expected = Agreement(dict(agreement.kinds), dict(agreement.keys))  # other threads read it
    orders = tasks(indexes, job.samples_a_task, {receipt.task for receipt, _ in done}, expected)
    with progress("Transforming", sum(map(len, indexes)), "samples") as advance:
        advance(sum(receipt.read for receipt, _ in done))
        for receipt, places in map(opened_receipt, engine.run(orders)):
            agreement.admit(receipt.agreement.kinds, receipt.agreement.keys)
            done.append((receipt, places))
            advance(receipt.read)


def _job(indexes: list[Index], work: Work, spec: LoaderSpec, length: int) -> Job:
    options = {
        name: getattr(work.settings, name) for name in ("image_format", "quality", "shard_size", "seed")
    }
    options["on_error"] = spec.on_error
    return Job(source_fingerprint(indexes), function_fingerprint(work.function), options, length)


def _engine(work: Work, spec: LoaderSpec, most: int) -> Engine:
    if work.settings.engine == "ray":
        return OnRay(work, None if isinstance(spec.num_workers, str) else spec.num_workers)
    if spec.num_workers == 0:
        return InProcess(work)
    return Processes(work, min(_local_workers(spec, work.settings), most))


def _local_workers(spec: LoaderSpec, settings: Settings) -> int:
    return local_workers(settings.shard_size) if isinstance(spec.num_workers, str) else spec.num_workers or 1
