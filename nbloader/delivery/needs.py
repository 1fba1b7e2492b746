"""What a loop needs of its batches, and the notebook that finds that out. A script has no watcher."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from nbloader.delivery.selection import Fields


@dataclass(frozen=True)
class LoopUsage:
    """What a loop does with a batch, or with one part of it. The defaults say that nothing is known."""

    attributes: frozenset[str] = frozenset()  # those that it is certain to look up
    unpacks: bool = False  # whether the `for` itself takes it apart, into `parts`
    parts: Mapping[Any, "LoopUsage"] = field(default_factory=dict)  # by position or key
    used: bool | None = None
    device: str | None = None  # where its first use sends it, if the host tensor is not used again


@dataclass(frozen=True)
class Loop:
    need: LoopUsage
    catches_failure: Callable[[], bool]  # whether a `try` around the loop would let the cell go on
    adapted: Callable[[str], None]  # told what was done for it
    placed: Callable[[str], None]  # told where its images are copied ahead to


class Watcher(Protocol):
    fields: Fields | None  # for loaders that were given none
    device: str

    def loop_at(self, frame: FrameType, loader: Any, iterator: Any) -> Loop | None:
        """The loop that takes a loader's batches, given the frame that called `next(iterator)`."""


watcher: Watcher | None = None
