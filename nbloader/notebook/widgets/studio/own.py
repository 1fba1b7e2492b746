"""Our own datasets, whose samples come from the CompiledTransform that training uses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbloader.errors import DecodeError
from nbloader.notebook.widgets.jobs import Job
from nbloader.notebook.widgets.studio.steps import Step
from nbloader.notebook.widgets.studio.subject import Maker, Original, Sample, Subject, drawing
from nbloader.sources.boxes import Boxes
from nbloader.timing import StageTimer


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
        pipeline = replace(self.dataset.pipeline, transform=None)
        for fetched in pipeline.fetched(rows, private=True):
            try:
                fields = pipeline.make_one(fetched).fields
                thumbnail, target = fields["image"].thumbnail(side), fields.get("label")
            except DecodeError:
                yield f"{fetched.key} does not decode, and is left out here."
                continue
            if target is None:
                label = self.dataset.index.labels[fetched.row]
            else:
                label = target | {"boxes": target["boxes"] * thumbnail.width / fields["image"].size[0]}
            yield Original(fetched.row, fetched.key, fetched, target, np.asarray(thumbnail), label)

    def maker(self, steps: list[Step], job: Job) -> Maker:
        pipeline = self.dataset.pipeline_with(self.composed(steps) if steps else [])
        pipeline.transform.streams = [step.stream for step in steps]

        def run_unfused(samples: list[Any], timer: StageTimer) -> None:
            for sample in samples:
                seed, sample.seed = sample.seed, None
                with drawing(steps, seed or 0, job) as entering:
                    pipeline.transform.apply_unfused(sample, timer, entering)

        def make(original: Original, seed: int) -> Sample:
            fields = pipeline.make_one(original.given, seed, run_unfused).fields
            return Sample(fields["image"], fields.get("label"))

        return make
