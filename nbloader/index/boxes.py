"""The boxes of many images, in packed arrays."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Boxes:
    offsets: np.ndarray  # int64 (n + 1,): an image's boxes are the rows offsets[i]:offsets[i + 1]
    corners: np.ndarray  # float32 (m, 4), XYXY
    labels: np.ndarray  # int64 (m,), from 1: class 0 is the background
    relative: bool = False  # corners are shares of the width and height, not pixels
    upright: bool = True  # False: they refer to the pixels as stored, before the EXIF orientation
    file_ids: tuple[int | None, ...] = ()  # the label file's own id for each class index

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def of(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """One image's corners and labels."""
        span = slice(self.offsets[row], self.offsets[row + 1])
        return self.corners[span], self.labels[span]

    def take(self, rows: np.ndarray) -> "Boxes":
        counts = np.diff(self.offsets)[rows]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        picked = np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], counts)
        return replace(self, offsets=offsets, corners=self.corners[picked], labels=self.labels[picked])

    def renumbered(self, numbers: np.ndarray, class_count: int) -> "Boxes":
        """With class c as `numbers[c]`, and without the boxes for which that is negative."""
        labels = numbers[self.labels]
        kept = labels >= 0
        offsets = np.concatenate([[0], np.cumsum(kept)])[self.offsets]
        ids = dict(zip(numbers.tolist(), self.file_ids, strict=False))
        file_ids = tuple(ids.get(number) for number in range(class_count))
        return replace(
            self, offsets=offsets, corners=self.corners[kept], labels=labels[kept], file_ids=file_ids
        )

    def rarest_labels(self) -> np.ndarray:
        """For each image, the class among its boxes that has the fewest in all; 0 where it has none."""
        images = np.repeat(np.arange(len(self)), np.diff(self.offsets))
        order = np.lexsort((self.labels, np.bincount(self.labels)[self.labels], images))
        has_boxes = np.diff(self.offsets) > 0
        rarest = np.zeros(len(self), np.int64)
        rarest[has_boxes] = self.labels[order[self.offsets[:-1][has_boxes]]]
        return rarest
