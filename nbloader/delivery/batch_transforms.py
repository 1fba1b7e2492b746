"""Calling the user's `batch_transform`."""

from collections.abc import Callable
from typing import Any

from nbloader.errors import BatchError


def apply_batch_transform(fn: Callable[..., Any], batch: Any) -> Any:
    """`fn(*batch)` for a tuple or list, else `fn(batch)`."""
    result = fn(*batch) if isinstance(batch, list | tuple) else fn(batch)
    if result is None:
        raise BatchError(
            "batch_transform returned None. End it with a return, as in `return images, labels`."
        )
    return result
