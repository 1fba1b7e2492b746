"""The options from which a loader can be built again, as they stand now."""

from dataclasses import dataclass
from typing import Any

from nbloader.loader.dataset import ImageDataset
from nbloader.loader.splits import HELD_OUT
from nbloader.options.spec import LoaderSpec


@dataclass(frozen=True)
class Recipe:
    spec: LoaderSpec
    transform: Any  # what the data set was first given
    split_of_many: str | None = None  # where `load_splits` made it

    def current(self, dataset: ImageDataset) -> LoaderSpec:
        if dataset.assigned_transform is self.transform:
            return self.spec
        option = "eval_transform" if self.split_of_many in HELD_OUT else "transform"
        return self.spec.replace(**{option: dataset.assigned_transform})
