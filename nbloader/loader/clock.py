"""Where a loader is in its epochs, and where its next pass begins."""

from typing import NamedTuple

import torch
import torch.distributed


class Place(NamedTuple):
    seed: int
    epoch: int
    position: int = 0  # in the epoch's order, counted over all ranks


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Clock:
    def __init__(self, seed: int | None, *, ranks_agree: bool = True) -> None:
        self.seed = seed
        self.epoch = 0
        self._ranks_agree = ranks_agree
        self._restored_position: int | None = None
        self._reached: Place | None = None  # by the latest pass

    @property
    def upcoming(self) -> Place:
        seed = self.seed
        if seed is None:
            seed = 0 if self._ranks_agree and in_process_group() else torch.initial_seed()
        return Place(seed, self.epoch, self._restored_position or 0)

    @property
    def place(self) -> Place:
        """What a saved state holds."""
        return self._reached or self.upcoming

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._restored_position = None
        self.epoch, self._reached = epoch, None

    def restore(self, place: Place) -> None:
        self.seed, self.epoch, self._restored_position = place
        self._reached = None

    def begin(self, *, patient: bool = False) -> "Lap":
        """A patient pass, like a restored one, takes its epoch only once it is more than a peek."""
        lap = Lap(self, self.upcoming, is_restored=self._restored_position is not None)
        self._reached = lap.start
        if not (patient or lap.is_restored):
            lap.spend()
        return lap


class Lap:
    """One pass."""

    def __init__(self, clock: Clock, start: Place, is_restored: bool) -> None:
        self.start = start
        self.is_restored = is_restored
        self._clock = clock
        self._delivered = 0
        self._is_spent = False

    def spend(self) -> None:
        if not self._is_spent and self._clock.epoch == self.start.epoch:
            self._clock.epoch, self._clock._restored_position = self.start.epoch + 1, None
        self._is_spent = True

    def delivered(self, position: int, last: bool) -> None:
        self._delivered += 1
        if self._delivered > 1:
            self.spend()
        self._clock._reached = self._end if last else self.start._replace(position=position)

    def exhausted(self) -> None:
        self.spend()
        if not self._delivered:
            self._clock._reached = self._end

    def close(self) -> None:
        if self.is_restored and not self._is_spent:
            self._clock._reached = None

    @property
    def _end(self) -> Place:
        return Place(self.start.seed, self.start.epoch + 1)
