"""A pass's batches, from our engine or, for data sets that are not ours, from torch's own workers."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from nbloader.delivery.batches import map_tensors
from nbloader.loader.clock import Place, in_process_group
from nbloader.loader.collation import Collate, Samples
from nbloader.loader.engine import Engine, Order
from nbloader.loader.plans import Plan
from nbloader.randomness import mix, seeded_globals
from nbloader.transforms.compiler import CompiledTransform


class Batch(NamedTuple):
    value: Any
    plan: Plan
    keys: list[str] | None = None
    padding: int = 0  # how many samples at its end are padding
    finish: Callable[[Any], Any] | None = None  # what is left to do on the device


def collated(order: Order, engine: Engine, collate: Collate) -> Batch | None:
    """None where skipping has emptied the batch, unless other ranks are waiting for one."""
    dataset, plan, tray = engine.dataset, order.plan, order.tray
    for job in order.jobs:
        if job.error:
            dataset.skip(job.row, job.error)
    good = [(job, job.made) for job in order.jobs if job.made]
    if not good and not in_process_group():
        return None

    runs_users_code = collate.custom or dataset.target_transform or not good
    with seeded_globals(mix(plan.seed, 1)) if runs_users_code else nullcontext():
        if not good:
            samples = dataset.stand_in()
            return Batch(collate.assemble(samples), plan, list(samples.keys), padding=1)
        samples, finish = Samples(), None
        if tray and tray.is_complete and len(good) == len(order.jobs):
            samples.stacked = tray.images
            finish = partial(_finished, engine.pipeline) if tray.pending else None
        for job, made in good:
            image = made.image if finish else engine.pipeline.finish(made)
            samples.append(dataset.sample(job.row, image, made.target, job.fields))
        samples.keys = keys = [dataset.index.key(job.row) for job, _ in good]
        return Batch(
            collate.assemble(samples), plan, keys, plan.padding if order.jobs[-1].made else 0, finish
        )


def _finished(pipeline: CompiledTransform, batch: Any) -> Any:
    def finish(tensor: torch.Tensor) -> torch.Tensor:
        return pipeline.tail.apply(tensor, pipeline.dtype) if tensor.dtype == torch.uint8 else tensor

    return map_tensors(batch, finish)


def stock_batches(
    loader: DataLoader[Any], plans: Iterator[Plan], start: Place, collate: Any
) -> Iterator[Batch]:
    sent: deque[Plan] = deque()

    def indices() -> Iterator[list[int]]:
        for plan in plans:
            sent.append(plan)
            yield plan.indices

    settings = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    inner = DataLoader(
        loader.dataset,
        batch_sampler=indices(),
        collate_fn=collate,
        generator=torch.Generator().manual_seed(mix(start.seed, start.epoch)),
        **{name: getattr(loader, name) for name in settings},
    )
    for value in inner._get_iterator():  # past %autowrap, which would adapt it a second time
        plan = sent.popleft()
        yield Batch(value, plan, padding=plan.padding)
