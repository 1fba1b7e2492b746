"""Walking a batch of any nesting."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def is_image(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim >= 3


def map_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The batch with each tensor changed, in containers of the same types. Anything else passes through."""
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, list | tuple):
        items = [map_tensors(item, change) for item in batch]
        if all(new is old for new, old in zip(items, batch, strict=True)):
            return batch
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for name, item in batch.items():
            changed[name] = map_tensors(item, change)
        return changed
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_tensors(getattr(batch, field.name), change))
        return record
    return batch


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(batch, note)
    return found
