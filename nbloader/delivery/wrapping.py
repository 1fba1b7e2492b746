"""`wrap`: our delivery for anyone's loader."""

import copy
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, Dataset

from nbloader.delivery.batch_transforms import apply_batch_transform
from nbloader.delivery.devices import check_device
from nbloader.delivery.foreign import arguments_of, rebuildable_type, warn_if_repeating
from nbloader.delivery.prefetch import BatchIterator, Couriered, Parcel, Prefetcher, Route
from nbloader.delivery.roles import keys_in
from nbloader.delivery.selection import Fields, FieldsOrPositions, Selection
from nbloader.errors import OptionError
from nbloader.options.spec import OPTIONS

_SAMPLERS = ("sampler", "batch_sampler")
_WORKER_SETTINGS = ("num_workers", "prefetch_factor", "worker_init_fn", "pin_memory", "generator", "timeout")


def wrap(
    loader: Iterable[Any],
    *,
    fields: Fields | None = None,
    device: Any = "auto",
    batch_transform: Callable[..., Any] | None = None,
) -> "WrappedLoader":
    """A `DataLoader` that gives another loader's batches, unwrapped and copied ahead to a device.

    `fields` picks their parts by role ("image", "label", "key"), position or dict key: one gives that part
    bare, a tuple gives a tuple and a mapping a dict. Keys stay at hand as `last_keys`. `device` and
    `batch_transform` are as in `load`.

    It fetches one batch ahead. With `num_workers=0` the loader's random draws then come earlier among the
    loop's own, so a seeded run stays repeatable but differs from the run without `wrap`.
    """
    is_map_dataset = isinstance(loader, Dataset) and not isinstance(loader, Iterable)
    if is_map_dataset or isinstance(loader, str) or not isinstance(loader, Iterable):
        fix = "DataLoader(dataset, batch_size=32)" if is_map_dataset else "a DataLoader"
        raise OptionError(f"wrap takes a loader, not a {type(loader).__name__}. Give it {fix}.")
    if fields is not None:
        fields = FieldsOrPositions().checked("fields", fields)
    if batch_transform is not None:
        OPTIONS["batch_transform"].kind.checked("batch_transform", batch_transform)
    device = OPTIONS["device"].kind.checked("device", device)
    check_device(device)
    warn_if_repeating(loader)

    arguments = arguments_of(loader)
    unwrapping = Unwrapping(arguments["collate_fn"], fields, batch_transform, rebuildable_type(loader))
    wrapped = object.__new__(StatefulWrappedLoader if hasattr(loader, "state_dict") else WrappedLoader)
    arguments["collate_fn"] = unwrapping
    DataLoader.__init__(wrapped, **arguments)
    wrapped._attach(loader, unwrapping, device)
    return wrapped


@dataclass(frozen=True)
class Unwrapping:
    """A wrapped loader's `collate_fn`, which takes its options into a loader that a framework rebuilds."""

    collate: Callable[[Any], Any]
    fields: Fields | None = None
    batch_transform: Callable[..., Any] | None = None
    loader_type: type = DataLoader

    def __call__(self, samples: Any) -> Any:
        batch = self.select(self.collate(samples))
        return apply_batch_transform(self.batch_transform, batch) if self.batch_transform else batch

    def select(self, batch: Any) -> Any:
        return batch if self.fields is None else Selection.of(self.fields, batch)(batch)


class WrappedLoader(Couriered, DataLoader):
    """Made by `wrap`. The constructor is `DataLoader`'s, for frameworks that rebuild a loader."""

    _inner: Any
    _unwrapping: Unwrapping

    def __init__(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(dataset, *args, **kwargs)
        collate = self.collate_fn
        unwrapping = collate if isinstance(collate, Unwrapping) else Unwrapping(collate)
        inner = unwrapping.loader_type(**arguments_of(self) | {"collate_fn": unwrapping.collate})
        self._attach(inner, unwrapping, "cpu")

    def _attach(self, inner: Any, unwrapping: Unwrapping, device: str) -> None:
        adapt = unwrapping.fields is None
        courier = Prefetcher(device=device, batch_transform=unwrapping.batch_transform, adapt=adapt)
        # Past __setattr__, where Lightning records assignments to repeat them on the loader that it rebuilds.
        vars(self).update(_inner=inner, _unwrapping=unwrapping, prefetcher=courier)
        vars(self).update({name: getattr(inner, name) for name in _SAMPLERS if hasattr(inner, name)})

    def __iter__(self) -> Any:
        return self.prefetcher.deliver(self, functools.partial(self._parcels, iter(self._inner)))

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_inner" in vars(self) and name in _WORKER_SETTINGS:
            setattr(self._inner, name, value)

    def _parcels(self, batches: Iterator[Any], route: Route) -> Generator[Parcel, None, None]:
        source = batches.handed_on() if type(batches) is BatchIterator else self._parcels_of_foreign(batches)
        with closing(source):
            for parcel in source:
                yield replace(parcel, batch=self._unwrapping.select(parcel.batch))

    def _parcels_of_foreign(self, batches: Iterator[Any]) -> Generator[Parcel, None, None]:
        for batch in batches:
            yield Parcel(batch, keys_in(batch))


class StatefulWrappedLoader(WrappedLoader):
    """Wraps a loader that can be resumed. Its state counts no batch that was only fetched ahead."""

    def state_dict(self) -> dict[str, Any]:
        state = vars(self).get("_delivered_state")
        # After the last batch nothing is ahead, and the loader's own state resumes at the next epoch.
        return self._inner.state_dict() if state is None or self.end_of_dataloader else copy.deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)
        self._remember(None)

    def __iter__(self) -> Any:
        self._remember(None)
        return super().__iter__()

    def _parcels_of_foreign(self, batches: Iterator[Any]) -> Generator[Parcel, None, None]:
        for parcel in super()._parcels_of_foreign(batches):
            # A state may share its lists with the data set, which goes on changing them.
            state = copy.deepcopy(self._inner.state_dict())
            yield replace(parcel, on_delivery=functools.partial(self._remember, state))

    def _remember(self, state: dict[str, Any] | None) -> None:
        vars(self)["_delivered_state"] = state
