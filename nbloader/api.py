"""From a source and its options to loaders."""

import os
from dataclasses import replace
from typing import Any

from nbloader.delivery.devices import check_device
from nbloader.loader.dataset import ImageDataset
from nbloader.loader.loader import Loader
from nbloader.loader.recipe import Recipe
from nbloader.loader.splits import HELD_OUT, one_split, transform_for
from nbloader.machine import cores_of_rank
from nbloader.options.spec import LoaderSpec
from nbloader.sources.finding import find_samples
from nbloader.sources.index import Index

#: With more decoding threads than this, one interpreter's lock is the limit.
MOST_AUTO_WORKERS = 16


def load(source: str | os.PathLike[str], **options: Any) -> Loader:
    """A loader over the images in a folder or under `s3://bucket/prefix`.

    `%load_dataset?` lists the options, and so does docs/magics.md.
    """
    spec = LoaderSpec.of(source, options)
    return _loader(one_split(_splits(spec), spec), spec, among_splits=False)


def load_splits(source: str | os.PathLike[str], **options: Any) -> dict[str, Loader]:
    """A loader for each of the source's splits, among "train", "val" and "test". With none, all is "train".

    It takes the options of `load`. `transform`, `shuffle`, `drop_last` and `batch_transform` go to the
    training loader only.
    """
    loaders = build_loaders(LoaderSpec.of(source, options))
    return {split or "train": loader for split, loader in loaders.items()}


def build_loaders(spec: LoaderSpec) -> dict[str | None, Loader]:
    """Every split, or only the one that the spec names; `{None: loader}` where there are none."""
    return loaders_over(_splits(spec), spec)


def loaders_over(splits: dict[str | None, Index], spec: LoaderSpec) -> dict[str | None, Loader]:
    if spec.split or None in splits:
        return {spec.split: _loader(one_split(splits, spec), spec, among_splits=False)}
    return {split: _loader(index, spec, among_splits=True) for split, index in splits.items()}


def _splits(spec: LoaderSpec) -> dict[str | None, Index]:
    check_device(spec.device)  # before a long listing, not after it
    return find_samples(spec)


def _loader(index: Index, spec: LoaderSpec, *, among_splits: bool) -> Loader:
    transform = transform_for(index.split, spec, among_splits=among_splits)
    is_held_out = index.split in HELD_OUT
    own = (
        spec.replace(shuffle=False, drop_last=False, batch_transform=None)
        if is_held_out and among_splits
        else spec
    )
    dataset = ImageDataset.of(index, own, transform)
    loader = Loader(
        dataset,
        batch_size=own.batch_size,
        shuffle=not is_held_out if own.shuffle is None else own.shuffle,
        num_workers=min(cores_of_rank(), MOST_AUTO_WORKERS)
        if isinstance(own.num_workers, str)
        else own.num_workers,
        collate_fn=replace(dataset.collation(), custom=own.collate_fn),
        drop_last=own.drop_last,
    )
    loader.recipe = Recipe(spec, dataset.assigned_transform, index.split if among_splits else None)
    return loader
