"""Looks inside anyone's dataset, through Subsets and other wrappers, and changes nothing in it."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from nbloader.transforms.steps import Normalization, normalization_of

_TRANSFORM_NAMES = ("transform", "transforms")


def classes_in(dataset: Any) -> list[str]:
    found: Iterator[Any] = (getattr(layer, "classes", None) for layer in _layers(dataset))
    return next((list(classes) for classes in found if hasattr(classes, "__len__")), [])


def normalization_in(dataset: Any) -> Normalization | None:
    transforms = (getattr(layer, name, None) for layer in _layers(dataset) for name in _TRANSFORM_NAMES)
    return next(filter(None, map(normalization_of, transforms)), None)


def watching(dataset: Any, originals: list[Any]) -> Any:
    """A copy of the dataset that notes what its transform is given."""

    def noting(transform: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            originals.append(copy.deepcopy(args[0] if args else kwargs.get("image")))
            return transform(*args, **kwargs)

        return run

    dataset = copy.copy(dataset)
    for name, value in list(getattr(dataset, "__dict__", {}).items()):
        if name in _TRANSFORM_NAMES and callable(value):
            vars(dataset)[name] = noting(value)
        elif isinstance(dataset, Subset) and name == "dataset":
            dataset.dataset = watching(value, originals)
        elif isinstance(dataset, ConcatDataset) and name == "datasets":
            dataset.datasets = [watching(part, originals) for part in value]
    return dataset


def _layers(dataset: Any) -> Iterator[Any]:
    """The dataset and those that it wraps, from the outside in."""
    yield dataset
    inner = [getattr(dataset, name, None) for name in ("dataset", "subset")]
    for each in dataset.datasets[:1] if isinstance(dataset, ConcatDataset) else inner:
        if each is not None and each is not dataset:
            yield from _layers(each)
