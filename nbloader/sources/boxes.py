"""The boxes of many images, in packed arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nbloader.decode.image import EncodedImage

_FARTHEST = 1e9


@dataclass(frozen=True, eq=False)
class Boxes:
    offsets: np.ndarray  # int64 (n + 1,): an image's boxes are the rows offsets[i]:offsets[i + 1]
    corners: np.ndarray  # float32 (m, 4), XYXY
    labels: np.ndarray  # int64 (m,), from 1: class 0 is the background
    relative: bool = False  # corners are shares of the width and height, not pixels
    upright: bool = True  # False: they refer to the pixels as stored, before the EXIF orientation
    file_ids: tuple[int | None, ...] = ()  # the label file's own id for each class index
    sizes: np.ndarray | None = None  # (n, 2): the width and height that the label file states, or 0

    @classmethod
    def gathered(cls, count: int, owners: Any, corners: Any, labels: Any, **about: Any) -> "Boxes":
        """From boxes in any order, each with the position of its image among `count`."""
        owners = np.asarray(owners, np.int64)
        order = np.argsort(owners, kind="stable")
        offsets = np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=count))])
        corners = np.asarray(corners, float).reshape(-1, 4).clip(-_FARTHEST, _FARTHEST).astype(np.float32)
        return cls(offsets, corners[order], np.asarray(labels, np.int64)[order], **about)

    @classmethod
    def join(cls, parts: Sequence["Boxes"]) -> "Boxes":
        sizes = [part.sizes for part in parts if part.sizes is not None]
        return replace(
            parts[0],
            offsets=np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])),
            corners=np.concatenate([part.corners for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            sizes=np.concatenate(sizes) if len(sizes) == len(parts) else None,
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def of(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """One image's corners and labels."""
        span = slice(self.offsets[row], self.offsets[row + 1])
        return self.corners[span], self.labels[span]

    def target(self, row: int, image: EncodedImage) -> dict[str, Any]:
        """Returns one image's target in torchvision's detection form, in the upright image's pixels."""
        corners, labels = map(torch.tensor, self.of(row))
        (width, height), orientation = image.size, image.orientation
        upright = self.lie_upright(row, image.size, orientation.transposed)
        if self.relative:
            corners *= torch.tensor(2 * (image.size if upright else orientation.size(width, height)))
        if not upright:
            corners = orientation.corners(corners, width, height)
        corners = torch.minimum(corners.float().clamp(min=0), torch.tensor(2 * image.size))
        kept = (corners[:, 2:] > corners[:, :2]).all(1)
        return {"boxes": corners[kept], "labels": labels[kept].long()}

    def lie_upright(self, row: int, size: tuple[int, int], transposed: bool) -> bool:
        """`upright`, for one image of this upright size. `transposed`: its orientation swaps its sides.

        COCO's tools disagree on the orientation. The size that the file states shows what its own tool did.
        """
        stated = None if self.sizes is None else tuple(self.sizes[row].tolist())
        tells = transposed and size[0] != size[1] and stated in (size, size[::-1])
        return stated == size if tells else self.upright

    def owners(self) -> np.ndarray:
        """The image of each box."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def take(self, rows: np.ndarray) -> "Boxes":
        counts = np.diff(self.offsets)[rows]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        picked = np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], counts)
        sizes = None if self.sizes is None else self.sizes[rows]
        return replace(
            self, offsets=offsets, corners=self.corners[picked], labels=self.labels[picked], sizes=sizes
        )

    def only(self, kept: np.ndarray) -> "Boxes":
        """The same images, with some of the boxes."""
        offsets = np.concatenate([[0], np.cumsum(kept)])[self.offsets]
        return replace(self, offsets=offsets, corners=self.corners[kept], labels=self.labels[kept])

    def have_area(self) -> np.ndarray:
        """For each box, whether any of it lies within its image, as far as the label file shows."""
        near, far = self.corners[:, :2], self.corners[:, 2:]
        edges = (
            np.ones(1) if self.relative else np.zeros(1) if self.sizes is None else self.sizes[self.owners()]
        )
        return ((far > near) & (far > 0) & ((near < edges) | (edges == 0))).all(axis=1)

    def renumbered(self, numbers: np.ndarray, class_count: int) -> "Boxes":
        """With class c as `numbers[c]`, and without the boxes for which that is negative."""
        labels = numbers[self.labels]
        ids = dict(zip(numbers.tolist(), self.file_ids, strict=False))
        file_ids = tuple(ids.get(number) for number in range(class_count))
        return replace(self, labels=labels, file_ids=file_ids).only(labels >= 0)

    def rarest_labels(self) -> np.ndarray:
        """For each image, the class among its boxes that has the fewest in all; 0 where it has none."""
        order = np.lexsort((self.labels, np.bincount(self.labels)[self.labels], self.owners()))
        has_boxes = np.diff(self.offsets) > 0
        rarest = np.zeros(len(self), np.int64)
        rarest[has_boxes] = self.labels[order[self.offsets[:-1][has_boxes]]]
        return rarest
