"""Compares what a loop needs with what a batch holds."""

from collections.abc import Iterator
from typing import Any

import torch

from nbloader.delivery.batches import Path, is_image, parts_of
from nbloader.delivery.needs import LoopUsage
from nbloader.delivery.roles import ROLES, paths_of, roles_in
from nbloader.delivery.selection import Fields, Selection


def mending(need: LoopUsage, batch: Any) -> Selection | None:
    """How to rearrange a batch on which the loop is certain to fail, where there is one right way."""
    if not parts_of(batch) or not _fails(need, batch):
        return None
    fields = _wanted_fields(need, batch)
    if fields is None:
        return None
    selection = Selection.of(fields, batch)
    return None if _fails(need, selection(batch)) else selection


def _fails(need: LoopUsage, batch: Any) -> bool:
    if not need.unpacks:
        return not all(hasattr(batch, attribute) for attribute in need.attributes)
    if not parts_of(batch):
        return False
    items = list(batch)
    return len(items) != len(need.parts) or any(map(_fails, need.parts.values(), items))


def _wanted_fields(need: LoopUsage, batch: Any) -> Fields | None:
    roles = roles_in(batch)
    images, labels, keys = (len(paths_of(role, roles)) for role in ROLES)
    if images != 1:
        return None
    if not need.unpacks:
        return "image"
    if len(need.parts) != 2:
        return None
    first, second = need.parts.values()
    # `for name, x in loader` fails on (key, image, label) too, but it does not want the image first.
    if not first.attributes and next(iter(roles.values())) != "image":
        return None
    if labels == 1:
        return ("image", "label")
    if labels == 0 and keys == 1 and second.used is False:
        return ("image", "key")
    return None


def moved_images(need: LoopUsage, batch: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """The image tensors that the loop sends to a device before all else, each with that device."""
    if need.device and is_image(batch):
        yield path, need.device
    for step, part_need, part in _paired(need, batch):
        yield from moved_images(part_need, part, (*path, step))


def uses_missing_labels(need: LoopUsage, batch: Any) -> bool:
    return any(
        part_need.used and isinstance(part, torch.Tensor) and part.ndim == 1 and bool((part == -1).all())
        for _, part_need, part in _paired(need, batch)
    )


def _paired(need: LoopUsage, batch: Any) -> Iterator[tuple[Any, LoopUsage, Any]]:
    for step, part in parts_of(batch).items():
        if step in need.parts:
            yield step, need.parts[step], part
