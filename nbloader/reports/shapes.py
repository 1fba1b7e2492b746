"""What a batch holds, in one line."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_MOST_PARTS = 6


def shapes(batch: Any, stretch: tuple[int, int] = (0, 0)) -> str:
    """Types and shapes. `stretch` is (samples in this batch, samples in the one to describe)."""

    def length(count: int) -> int:
        return stretch[1] if count == stretch[0] else count

    def describe(value: Any, is_batched: bool) -> str:
        if isinstance(value, torch.Tensor | np.ndarray):
            sizes = [length(size) if is_batched and not at else size for at, size in enumerate(value.shape)]
            return f"{str(value.dtype).removeprefix('torch.')}{sizes}"
        if isinstance(value, Mapping):
            return (
                "{" + ", ".join(f"{key}: {describe(item, is_batched)}" for key, item in value.items()) + "}"
            )
        if not isinstance(value, list | tuple):
            return type(value).__name__
        if is_batched and _is_column(value, stretch[0]):
            return f"{length(len(value))} × {describe(value[0], False)}"
        parts = [describe(item, is_batched) for item in value[:_MOST_PARTS]]
        return "(" + ", ".join(parts + ["..."] * (len(value) > _MOST_PARTS)) + ")"

    return describe(batch, True)


def _is_column(values: list[Any] | tuple[Any, ...], samples: int) -> bool:
    """Whether this has an item for each sample, as lists of keys and of boxes do."""
    if not values or len(values) != samples:
        return False
    first = values[0]
    if isinstance(first, torch.Tensor):
        return all(isinstance(value, torch.Tensor) and value.ndim == 3 for value in values)
    return not isinstance(first, list | tuple) and all(type(value) is type(first) for value in values)
