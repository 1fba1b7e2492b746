"""Anyone's dataset with a `transform`. Its samples come from calling the steps just as it would."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from nbloader.decode.forms import as_pil, describe
from nbloader.errors import OptionError
from nbloader.notebook.widgets.jobs import Job
from nbloader.notebook.widgets.studio.draws import is_contained
from nbloader.notebook.widgets.studio.steps import Step
from nbloader.notebook.widgets.studio.subject import Maker, Original, Sample, Subject, drawing
from nbloader.randomness import seeded_globals
from nbloader.reports import scaling, tiles
from nbloader.reports.entries import entries_in
from nbloader.transforms.failures import UserCodeError
from nbloader.transforms.steps import flatten, is_albumentations, name_of


class ForeignSubject(Subject):
    def __init__(self, loader: Any, dataset: Any, rows: np.ndarray, attribute: str) -> None:
        super().__init__(loader, dataset, rows, attribute)
        self.is_by_keyword = is_albumentations(self.first_transform) or isinstance(
            self.first_transform, ByKeyword
        )

    @cached_property
    def _targets(self) -> np.ndarray | None:
        with suppress(AttributeError, TypeError, ValueError):
            targets = np.asarray(self.dataset.targets)
            if targets.dtype.kind in "iu" and targets.shape == (len(self.dataset),):
                return targets
        return None

    def class_choices(self) -> Sequence[int]:
        return () if self._targets is None else range(len(self.classes))

    def rows_of(self, number: int) -> np.ndarray:
        return self.rows if self._targets is None else self.rows[self._targets[self.rows] == number]

    def composed(self, steps: list[Step]) -> Any:
        transform = super().composed(steps)
        return ByKeyword(flatten(transform)) if self.is_by_keyword else transform

    def assign(self, transform: Any) -> None:
        _set_transform(self.dataset, transform)
        super().assign(transform)

    def originals(self, rows: Sequence[int], side: int, job: Job) -> Iterator[Original | str]:
        for row in rows:
            with job.between_cells(), seeded_globals(row):  # the dataset's own code may draw
                given, sample = self._intercept(row)
            self.takes_arrays = isinstance(given, np.ndarray) and not self.is_by_keyword
            entry = next(iter(entries_in(sample, 1)), None)
            label = None if entry is None or isinstance(entry.label, dict) else entry.label
            values = scaling.hwc(given)
            thumbnail = np.asarray(tiles.fitted(scaling.guessed([values]).colours(values), side))
            yield Original(row, (entry and entry.key) or f"sample {row}", given, None, thumbnail, label)

    def _intercept(self, row: int) -> tuple[Any, Any]:
        """What a copy of the dataset gives its transform, and the sample that it then makes, if it can."""
        calls: list[list[Any]] = []

        def note(*arguments: Any, **keywords: Any) -> Any:
            calls.append([*arguments, *keywords.values()])
            return keywords or arguments[0]

        twin, sample = copy.copy(self.dataset), None
        _set_transform(twin, note)
        try:
            sample = twin[row]
        except Exception as error:
            if not calls:  # later, it only misses the tensor that the transform would have made
                raise UserCodeError.of(f"The dataset failed on sample {row}.", error) from error
        if not calls:
            raise OptionError(f"The dataset never calls {self.attribute}, so changing it would do nothing.")
        if len(calls[0]) != 1 or not (isinstance(calls[0][0], Image.Image) or hasattr(calls[0][0], "ndim")):
            raise OptionError(
                f"The dataset gives its transform {' and '.join(map(describe, calls[0]))}. "
                "The studio's steps take one image. For boxes, load the data with %load_dataset."
            )
        return calls[0][0], sample

    def maker(self, steps: list[Step], job: Job) -> Maker:
        transforms = [step.transform for step in steps]
        is_harmless = all(map(is_contained, transforms))  # any other step may work in place

        def make(original: Original, seed: int) -> Sample:
            image = original.given
            if not (isinstance(image, Image.Image) and is_harmless):
                image = image.copy() if isinstance(image, Image.Image) else copy.deepcopy(image)
            with drawing(steps, seed, job) as entering:
                for place, transform in enumerate(transforms):
                    entering(place)
                    try:
                        image = _call_a_copy(transform, image) if self.is_by_keyword else transform(image)
                    except Exception as error:
                        step = f"Step {place + 1} of the transform, {name_of(transform)},"
                        headline = f"{step} failed on {original.key}. It was given {describe(image)}."
                        raise UserCodeError.of(headline, error) from error
            return Sample(image)

        return make


def _set_transform(dataset: Any, transform: Any) -> None:
    dataset.transform = transform
    both: Any = getattr(dataset, "transforms", None)
    if type(both).__name__ == "StandardTransform":  # some of torchvision's datasets call this in its place
        dataset.transforms = type(both)(transform, both.target_transform)


class ByKeyword(list[Any]):
    """Steps for a dataset that calls its transform in Albumentations' way."""

    def __call__(self, image: Any) -> dict[str, Any]:
        for transform in self:
            image = _call(transform, image)
        return {"image": image}


def _call(transform: Any, image: Any) -> Any:
    if is_albumentations(transform):
        return transform(image=np.array(image))["image"]
    return transform(as_pil(image) if isinstance(image, np.ndarray) else image)


def _call_a_copy(transform: Any, image: Any) -> Any:
    """Albumentations' steps have generators of their own, which are the user's until Apply."""
    if hasattr(transform, "set_random_seed"):
        transform = copy.deepcopy(transform)
        transform.set_random_seed(np.random.randint(2**31))
    return _call(transform, image)
