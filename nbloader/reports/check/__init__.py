"""The health check: one pass over the files, and a report on what would harm training."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbloader.errors import OptionError
from nbloader.loader.dataset import ImageDataset, ours
from nbloader.reports.check.findings import findings_of
from nbloader.reports.check.report import Report
from nbloader.reports.check.scanning import Part, scan

__all__ = ["Report", "check"]


def check(loader_or_splits: Any) -> Report:
    """Reads every image once, and reports broken files, duplicates, leaks between splits and imbalance.

    It takes a loader or dataset of ours, a Subset of one, or a dict or list of those, as `load_splits`
    gives. It changes no file and moves no epoch.
    """
    scanned = scan(_parts(loader_or_splits))
    return Report(scanned, findings_of(scanned))


def _parts(given: Any) -> list[Part]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [(None, each) for each in (given if isinstance(given, list | tuple) else [given])]
    parts: list[Part] = []
    for name, each in pairs:
        dataset, rows = _dataset_and_rows(each)
        name = str(name or dataset.index.split or "")
        if len(pairs) > 1 and (not name or name in (part.split for part in parts)):
            name = f"{name or 'part'} {len(parts) + 1}"
        parts.append(Part(name, dataset, np.unique(rows)))
    if not any(len(part.rows) for part in parts):
        raise OptionError(
            "There are no images to check. Give a loader, or the dict that load_splits returns."
        )
    return parts


def _dataset_and_rows(source: Any) -> tuple[ImageDataset, np.ndarray]:
    if found := ours(source):
        return found
    for dataset in (source, getattr(source, "dataset", None)):
        if isinstance(dataset, ImageDataset):  # a subclass: its files are what is checked
            return dataset, np.arange(len(dataset))
    raise OptionError(
        f"check reads the files behind a loader of ours, and cannot take a {type(source).__name__}. "
        "Use nbloader.check(nbloader.load_splits(source)), with the folder or prefix as the source."
    )
