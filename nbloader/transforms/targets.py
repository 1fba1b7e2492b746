"""The mask and the detection target that follow a sample's image through a transform."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from nbloader.sample import FieldKind, Sample
from nbloader.transforms.geometry import Move

Target = dict[str, Any]  # "boxes" as XYXY in pixels, "labels", and perhaps more of `PER_BOX`
PER_BOX = ("boxes", "labels", "masks", "area", "iscrowd")


def tracked(corners: Any, size: tuple[int, int]) -> tv_tensors.BoundingBoxes:
    """Returns boxes that torchvision's v2 steps will move with an image of this width and height."""
    plain = torch.as_tensor(corners, dtype=torch.float32).as_subclass(torch.Tensor).reshape(-1, 4)
    return tv_tensors.BoundingBoxes(plain, format="XYXY", canvas_size=(size[1], size[0]))


def mask_size(mask: Any) -> tuple[int, int]:
    return mask.shape[-1], mask.shape[-2]


class Followers:
    """Reads and writes the fields that follow a sample's image. Between steps they are plain tensors.

    An `optional` mask is one that a written data set stores. A step may leave it behind, and then it stays.
    """

    def __init__(self, sample: Sample, size: tuple[int, int] | None, optional: bool) -> None:
        self.optional = optional
        self._fields = sample.fields
        self._mask_name = next(iter(sample.names(FieldKind.MASK)), None)
        self._target_name = next(iter(sample.names(FieldKind.BOXES)), None)
        if optional and self._mask_name and mask_size(self._fields[self._mask_name]) != size:
            self._mask_name = None

    def __bool__(self) -> bool:
        return bool(self._mask_name or self._target_name)

    @property
    def mask(self) -> Any:
        return self._mask_name and torch.as_tensor(self._fields[self._mask_name])

    @mask.setter
    def mask(self, moved: Any) -> None:
        """Gives the mask its old dtype and number of dimensions back, whatever a step has made of them."""
        assert self._mask_name
        old = self.mask
        mask = _plain(moved)
        self._fields[self._mask_name] = mask.reshape(*old.shape[:-2], *mask.shape[-2:]).to(old.dtype)

    @property
    def target(self) -> Any:
        return self._target_name and self._fields[self._target_name]

    def update_target(self, changes: Target, rows: Any = None) -> None:
        """Takes the entries that have changed, and the rows that are left of the others, if some are gone."""
        assert self._target_name
        old = self.target
        if rows is not None:
            old = _rows(old, rows)
        target = (
            old | changes | {name: _plain(changes[name]) for name in ("boxes", "masks") if name in changes}
        )
        if "area" in old and target["area"] is old["area"] and len(target["boxes"]) == len(old["boxes"]):
            target["area"] = old["area"] * _growth(old, target)
        self._fields[self._target_name] = target

    def replace_target(self, target: Target) -> None:
        """Takes the target that the user's own function returned."""
        assert self._target_name
        count = len(target["boxes"])
        for name in PER_BOX[2:]:
            if name in self.target and name in target and len(target[name]) != count:
                raise ValueError(
                    f"It returned {count} boxes, but {len(target[name])} of {name}. Keep them alike."
                )
        self._fields[self._target_name] = {name: self.target[name] for name in self.target if name in target}
        self.update_target(target)

    def follow(self, moves: Sequence[Move]) -> None:
        if not moves:
            return
        if self._mask_name:
            self._fields[self._mask_name] = _moved(self.mask, moves)
        if target := self.target:
            boxes = target["boxes"].numpy()
            for move in moves:
                boxes = move.boxes(boxes)
            masks = {"masks": _moved(target["masks"], moves)} if "masks" in target else {}
            self.update_target({"boxes": torch.from_numpy(boxes)} | masks)

    def settle(self, size: tuple[int, int] | None) -> None:
        """Cuts the boxes to the image, and drops the empty ones, which detection models refuse."""
        if self._target_name:
            boxes = self.target["boxes"].numpy()
            boxes = np.minimum(np.maximum(boxes, 0), np.array(2 * size, np.float32)) if size else boxes
            target = self.target | {"boxes": torch.from_numpy(boxes)}
            kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
            self._fields[self._target_name] = target if kept.all() else _rows(target, torch.from_numpy(kept))


def _rows(target: Target, rows: Any) -> Target:
    count = len(target["boxes"])
    names = [name for name in PER_BOX if name in target and len(target[name]) == count]
    return target | {name: target[name][rows] for name in names}


def _plain(values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.as_subclass(torch.Tensor)
    return torch.from_numpy(np.array(values, order="C"))


def _moved(mask: torch.Tensor, moves: Sequence[Move]) -> torch.Tensor:
    array = mask.numpy()
    for move in moves:
        array = move.mask(array)
    return torch.from_numpy(np.array(array, order="C"))


def _growth(old: Target, new: Target) -> torch.Tensor:
    """Returns how many times larger each object has become: by its mask if it has one, or else by its box."""
    before, after = ((each["boxes"][:, 2:] - each["boxes"][:, :2]).prod(1) for each in (old, new))
    if "masks" in old and "masks" in new:
        were, are = (
            torch.tensor([np.count_nonzero(m) for m in each["masks"].numpy()]) for each in (old, new)
        )
        before, after = torch.where(were > 0, were, before), torch.where(were > 0, are, after)
    return torch.where(before > 0, after / before, 0)
