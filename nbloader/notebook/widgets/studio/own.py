"""Our own datasets, whose samples come from the CompiledTransform that training uses."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbloader.errors import DecodeError
from nbloader.notebook.widgets.jobs import Job
from nbloader.notebook.widgets.studio.steps import Step
from nbloader.notebook.widgets.studio.subject import Maker, Original, Sample, Subject, drawing
from nbloader.sources.boxes import Boxes
from nbloader.timing import StageTimer
from nbloader.transforms.compiler import CompiledTransform, Handover, Made


class OwnSubject(Subject):
    def __init__(self, loader: Any, dataset: Any, rows: np.ndarray, attribute: str) -> None:
        super().__init__(loader, dataset, rows, attribute)
        self._first_assigned = dataset.assigned_transform

    def restore(self) -> None:
        self.assign(self._first_assigned)  # a preset by its name, so that to_magic() can spell it again

    def class_choices(self) -> Sequence[int]:
        labels = self.dataset.index.labels
        is_classified = isinstance(labels, Boxes) or labels.dtype.kind == "i"
        return range(self.dataset.has_boxes, len(self.classes) * is_classified)

    def rows_of(self, number: int) -> np.ndarray:
        labels = self.dataset.index.labels
        if isinstance(labels, Boxes):
            return np.intersect1d(self.rows, labels.owners()[labels.labels == number])
        return self.rows[labels[self.rows] == number]

    def originals(self, rows: Sequence[int], side: int, job: Job) -> Iterator[Original | str]:
        for row, fetched in zip(rows, self.dataset.each_picture(rows), strict=True):
            key, picture = self.dataset.index.key(row), copy.copy(fetched)  # not the memory cache's own
            picture.keep = True
            try:
                thumbnail, target = picture.thumbnail(side), self.dataset.target(row, picture)
            except DecodeError:
                yield f"{key} does not decode, and is left out here."
                continue
            if target is None:
                label = self.dataset.index.labels[row]
            else:
                label = target | {"boxes": target["boxes"] * thumbnail.width / picture.size[0]}
            yield Original(row, key, picture, target, np.asarray(thumbnail), label)

    def maker(self, steps: list[Step], job: Job) -> Maker:
        spec = self.dataset.spec
        pipeline = CompiledTransform(self.composed(steps) if steps else [], spec.exact, spec.dtype)
        pipeline.streams = [step.stream for step in steps]

        def middle(handover: Handover, watch: StageTimer) -> Made:
            with drawing(steps, handover.seed or 0, job) as entering:
                return pipeline.middle(handover._replace(seed=None), watch, entering)

        def finish(pixels: Any) -> Any:
            return pipeline.finish(Made(pixels, None, pending=True))

        def make(original: Original, seed: int) -> Sample:
            made = pipeline.begin(original.given, seed, original.target, watch := StageTimer())
            if isinstance(made, Handover):
                made = middle(made, watch)
            return Sample(made.image, made.target, finish if made.pending else None)

        return make
