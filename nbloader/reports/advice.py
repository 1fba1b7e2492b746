"""The one sentence of a profile: what to change."""

from typing import Any

from nbloader.loader.dataset import ImageDataset
from nbloader.loader.measuring import Measures
from nbloader.machine import cores_of_rank
from nbloader.resources import memory_budget
from nbloader.timing import DECODING, FETCHING, HANDING_OVER, TO_TENSOR

COLLATION, COPYING, BATCH_TRANSFORM = "collation", "copying", "batch_transform"

_FIXES = {
    COLLATION: (
        "Collation is the limit: it runs on the loop's thread, so move work from collate_fn to the transform."
    ),
    COPYING: 'Copying to the device is the limit: send fewer bytes, with a smaller size or dtype="float16".',
    BATCH_TRANSFORM: (
        "batch_transform is the limit: it runs on the loop's thread, so move work from it to the transform, "
        'or give it a GPU with device="cuda".'
    ),
    HANDING_OVER: (
        "Passing images to worker processes is the limit: crop or resize first, with torchvision's own "
        "steps, so that small images travel."
    ),
}
_SUBJECTS = {DECODING: "Decoding", TO_TENSOR: "Making float tensors"}
_STARTING_IS_SLOW = 0.3  # as a share of the trial


def for_stage(stage: str, measures: Measures, dataset: ImageDataset) -> str:
    """For a loader of ours whose slowest stage this is."""
    if stage in _FIXES:
        return _FIXES[stage]
    if stage == FETCHING:
        return _for_fetching(measures, dataset)
    pipeline = dataset.pipeline.transform
    is_step = stage in pipeline.stages
    name = pipeline.describe_step(pipeline.stages.index(stage)) if is_step else _SUBJECTS.get(stage, stage)
    if dataset.spec.exact:
        fix = "leave out exact=True, so that the steps we know are fused"
    elif is_step and stage.partition(" ")[2] in pipeline.unfused:
        fix = "make it cheaper, run it after the crop or resize, or do it once with %transform_dataset"
    elif measures.threads < cores_of_rank():
        fix = f"use every core, with num_workers={cores_of_rank()}"
    elif stage == DECODING:
        fix = _for_decoding(dataset)
    else:
        fix = "it is on the fast path already, so only more cores or a smaller size would help"
    return f"{name} is the limit: {fix}."


def for_foreign(loader: Any, start_share: float) -> str:
    workers = getattr(loader, "num_workers", None)
    if workers is not None and workers < cores_of_rank():
        return f"It has {workers} workers on {cores_of_rank()} cores: pass num_workers={cores_of_rank()}."
    if workers and start_share > _STARTING_IS_SLOW and not getattr(loader, "persistent_workers", True):
        return "Starting its workers takes much of each epoch: pass persistent_workers=True."
    return "To see its stages, and to fuse and cache them, give its source and transform to nbloader.load."


def is_in_s3(dataset: ImageDataset) -> bool:
    return dataset.root.startswith("s3://")


def _for_fetching(measures: Measures, dataset: ImageDataset) -> str:
    latency = f"at {1000 * measures.read_seconds / max(measures.reads, 1):,.1f} ms a read"
    if not measures.requests:
        return f"Reading from disk is the limit, {latency}: put the files, or cache_dir, on a faster one."
    store = dataset.index.store
    if not store.describe_cache():
        fix = 'pass cache="auto", so that later epochs need no request'
    elif store.cache_has_room(int(dataset.index.objects.sizes.mean() * (len(dataset) - measures.reads))):
        fix = "the disk cache ends that after one epoch, so change nothing, or run nearer to the bucket"
    else:
        fix = "the data outgrow the disk cache, so raise cache_size, or shrink them with %transform_dataset"
    return f"The S3 server is the limit, {latency}: {fix}."


def _for_decoding(dataset: ImageDataset) -> str:
    if not dataset.memory.enabled:
        return 'pass cache="auto", so that later epochs take decoded pixels from memory'
    if dataset.memory.nbytes / max(len(dataset.memory), 1) * len(dataset) < memory_budget.limit:
        return "the decoded pixels fit in memory, so later epochs are faster with no change"
    return "the decoded pixels outgrow memory, so shrink the images once with %transform_dataset"
