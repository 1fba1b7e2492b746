"""The dataset that the studio works on: its originals, and its way from an original to a sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbloader.notebook.widgets.jobs import Job
from nbloader.notebook.widgets.studio.draws import SteadyDraws, is_contained
from nbloader.notebook.widgets.studio.steps import Step, composed
from nbloader.randomness import mix, seed_globals, seeded_globals


@dataclass(eq=False)
class Original:
    row: int
    key: str
    given: Any  # what the transform starts from
    target: Any  # its boxes, if it has any
    thumbnail: np.ndarray
    label: Any  # a class, or the boxes on the thumbnail


class Sample(NamedTuple):
    image: Any
    target: Any = None
    finish: Callable[[Any], Any] | None = None  # where `image` is still `uint8`, what the model gets of it


#: Makes a sample from an original and a seed.
Maker = Callable[[Original, int], Sample]


class Subject(ABC):
    """`rows` are those of `dataset` that the loader uses, and `attribute` spells `dataset.transform`."""

    takes_arrays = False
    is_by_keyword = False

    def __init__(self, loader: Any, dataset: Any, rows: np.ndarray, attribute: str) -> None:
        self.loader, self.dataset, self.rows, self.attribute = loader, dataset, rows, attribute
        classes = getattr(dataset, "classes", None)
        self.classes = [] if classes is None else [str(name) for name in classes]
        self.first_transform = dataset.transform
        self.is_subset = len(rows) < len(dataset)

    @abstractmethod
    def class_choices(self) -> Sequence[int]:
        """The classes whose rows can be told without reading them."""

    @abstractmethod
    def rows_of(self, number: int) -> np.ndarray: ...

    @abstractmethod
    def originals(self, rows: Sequence[int], side: int, job: Job) -> Iterator[Original | str]:
        """For each row its original, or a sentence on why it has none."""

    @abstractmethod
    def maker(self, steps: list[Step], job: Job) -> Maker:
        """For steps that are all switched on."""

    def composed(self, steps: list[Step]) -> Any:
        return composed(steps, like=self.first_transform)

    def assign(self, transform: Any) -> None:
        self.dataset.transform = transform
        if getattr(self.loader, "_iterator", None) is not None:
            self.loader._iterator = None  # torch's persistent workers hold the dataset as it was

    def restore(self) -> None:
        self.assign(self.first_transform)


@contextmanager
def drawing(steps: list[Step], seed: int, job: Job) -> Iterator[Callable[[int], None]]:
    """A block in which these steps can run. It gives a function to call with each step's place."""
    borrows = not all(is_contained(step.core) for step in steps)

    def entering(place: int) -> None:
        draws.reseed(mix(seed, steps[place].stream))
        if borrows:
            seed_globals(mix(seed, steps[place].stream))

    with ExitStack() as stack:
        if borrows:
            stack.enter_context(job.between_cells())
            stack.enter_context(seeded_globals(seed))
        draws = stack.enter_context(SteadyDraws())
        yield entering
