"""What to know about someone else's loader."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nbloader.errors import warn

_PARAMETERS = [name for name in inspect.signature(DataLoader).parameters if name != "shuffle"]


def arguments_of(loader: Any) -> dict[str, Any]:
    """The arguments that build a stock `DataLoader` like this one."""
    if not isinstance(loader, DataLoader):
        return {"dataset": _Batches(loader), "batch_size": None, "collate_fn": _as_it_is}
    if isinstance(loader.dataset, IterableDataset):
        implied = {"sampler", "batch_sampler"}
    elif loader.batch_size is None and loader.batch_sampler is not None:
        implied = {"sampler", "batch_size", "drop_last"}
    else:
        implied = {"batch_sampler"}
    return {name: getattr(loader, name) for name in _PARAMETERS if name not in implied}


def rebuildable_type(loader: Any) -> type:
    """The loader's nearest class that is known to take `DataLoader`'s arguments."""
    homes = ("torch", "torchdata", "nbloader")
    known = (each for each in type(loader).__mro__ if each.__module__.partition(".")[0] in homes)
    return next((each for each in known if issubclass(each, DataLoader)), DataLoader)


def warn_if_repeating(loader: Any) -> None:
    dataset, workers = getattr(loader, "dataset", None), getattr(loader, "num_workers", 0)
    is_s3_stream = any(each.__name__ == "S3IterableDataset" for each in type(dataset).__mro__)
    if is_s3_stream and workers > 1 and not getattr(dataset, "_enable_sharding", True):
        warn(
            f"Each of this loader's {workers} workers reads the whole S3IterableDataset, so every sample "
            f"comes {workers} times in an epoch. Build the data set with enable_sharding=True."
        )


class _Batches(IterableDataset):
    """Batches that something other than a `DataLoader` makes."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


def _as_it_is(batch: Any) -> Any:
    return batch
