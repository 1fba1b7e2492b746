"""From what the user named to the dataset whose transform the studio changes."""

from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from nbloader.errors import OptionError
from nbloader.loader.dataset import ours
from nbloader.notebook.widgets.studio.foreign import ForeignSubject
from nbloader.notebook.widgets.studio.own import OwnSubject
from nbloader.notebook.widgets.studio.subject import Subject


def subject_of(loader: Any, name: str) -> Subject:
    dataset, subsets = loader, []
    while isinstance(dataset, DataLoader) or type(dataset) is Subset:
        subsets += [dataset] if isinstance(dataset, Subset) else []
        dataset, name = dataset.dataset, f"{name}.dataset"
    about = f"{name}, a {type(dataset).__name__},"
    if not hasattr(dataset, "transform"):
        raise OptionError(f"{about} has no transform attribute. Name a loader or a dataset that has one.")
    declared = getattr(type(dataset), "transform", None)
    if (isinstance(declared, property) and declared.fset is None) or hasattr(dataset.transform, "__self__"):
        raise OptionError(f"The transform of {about} cannot be assigned. Make it a plain attribute.")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise OptionError(f"{about} cannot be indexed, so no image can be drawn twice. Name one that can.")
    rows = np.arange(len(dataset))
    for subset in reversed(subsets):
        rows = rows[np.asarray(subset.indices, np.int64)]
    if not len(rows):
        raise OptionError(f"{about} has no samples to show.")
    return (OwnSubject if ours(dataset) else ForeignSubject)(loader, dataset, rows, f"{name}.transform")
