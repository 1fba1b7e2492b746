"""Which parts of anyone's batch are its images, its keys and its labels."""

import os
from typing import Any

from nbloader.delivery.batches import Path, is_image, part_at, parts_of

ROLES = ("image", "label", "key")


def roles_in(batch: Any) -> dict[Path, str]:
    """Images are the tensors of three or more dimensions, keys are strings, the label is what remains."""
    parts = parts_of(batch)
    if not parts:
        return {(): _role(batch)}
    roles: dict[Path, str] = {(step,): _role(part) for step, part in parts.items()}
    if "image" in roles.values():
        return roles
    opened: dict[Path, str] = {}  # the images may lie deeper, as in (key, (image, label))
    for path, role in roles.items():
        inner = roles_in(parts[path[0]]) if role == "label" else {}
        holds_images = "image" in inner.values()
        opened |= {path + rest: each for rest, each in inner.items()} if holds_images else {path: role}
    return opened


def paths_of(role: str, roles: dict[Path, str]) -> list[Path]:
    return [path for path, each in roles.items() if each == role]


def keys_in(batch: Any) -> list[str] | None:
    """The batch's keys, where it has one set of them."""
    paths = paths_of("key", roles_in(batch))
    if len(paths) != 1:
        return None
    keys = part_at(batch, paths[0])
    return list(keys) if isinstance(keys, list | tuple) else [keys]


def _role(part: Any) -> str:
    # Images of different sizes, and strings, are batched as lists.
    items = part if isinstance(part, list | tuple) and part else [part]
    if all(map(is_image, items)):
        return "image"
    return "key" if all(isinstance(item, str | os.PathLike) for item in items) else "label"
