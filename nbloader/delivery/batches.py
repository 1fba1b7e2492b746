"""Walking a batch of any nesting."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import torch

#: The positions and dict keys that lead from a batch to one of its parts. The empty path is the batch itself.
Path = tuple[Any, ...]
Change = Callable[[torch.Tensor], torch.Tensor]


def is_image(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim >= 3


def parts_of(batch: Any) -> dict[Any, Any]:
    """What a list, tuple or dict holds, by position or key. Anything else has no parts."""
    if isinstance(batch, list | tuple):
        return dict(enumerate(batch))
    return dict(batch) if isinstance(batch, Mapping) else {}


def part_at(batch: Any, path: Path) -> Any:
    for step in path:
        batch = batch[step]
    return batch


def map_tensors(batch: Any, change: Change, only: Collection[Path] = ((),)) -> Any:
    """The batch with each tensor changed, in containers of the same types. Anything else passes through.

    `only` names the parts to change, with all that they hold.
    """

    def changed(step: Any, part: Any) -> Any:
        below = only if () in only else [path[1:] for path in only if path[0] == step]
        return map_tensors(part, change, below) if below else part

    if isinstance(batch, torch.Tensor):
        return change(batch) if () in only else batch
    if isinstance(batch, list | tuple):
        items = [changed(position, item) for position, item in enumerate(batch)]
        if all(new is old for new, old in zip(items, batch, strict=True)):
            return batch
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for name, item in batch.items():
            mapping[name] = changed(name, item)
        return mapping
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, changed(field.name, getattr(batch, field.name)))
        return record
    return batch


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(batch, note)
    return found


def structure(batch: Any) -> str:
    """A batch's shape in words, such as `(4 × str, float32[4, 3, 8, 8])`."""
    if isinstance(batch, torch.Tensor):
        return f"{str(batch.dtype).removeprefix('torch.')}{list(batch.shape)}"
    if isinstance(batch, Mapping):
        return "{" + ", ".join(f"{name!r}: {structure(part)}" for name, part in batch.items()) + "}"
    if not isinstance(batch, list | tuple):
        return type(batch).__name__
    parts = [structure(part) for part in batch]
    if len(parts) > 8 or (len(parts) > 1 and set(parts) == {"str"}):
        return f"{len(parts)} × {parts[0]}"
    return f"({', '.join(parts)})"
