"""Tracks a loader's position in its epochs, and saves it. Every later release must read version 1."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from nbloader.errors import StateError, warn
from nbloader.machine import in_process_group

VERSION = 1
_TYPES = {"data": str, "samples": int, "order": str, "seed": int, "epoch": int, "position": int, "check": int}
_ORDERS = {
    "shuffled": "shuffle=True",
    "fixed": "shuffle=False",
    "weighted": "sampling by weights",
    "sampler": "a sampler of its own",
}


class Position(NamedTuple):
    seed: int
    epoch: int
    position: int = 0  # in the epoch's order, counted over all ranks


class EpochTracker:
    """Knows where the next pass begins, and the position that a saved state holds."""

    def __init__(self, seed: int | None, *, ranks_agree: bool = True) -> None:
        self.seed = seed
        self.epoch = 0
        self.restored_position: int | None = None
        self.reached: Position | None = None  # by the pass that delivered last
        self.times_peeked_at_end = 0
        self._ranks_agree = ranks_agree

    @property
    def upcoming(self) -> Position:
        seed = self.seed
        if seed is None:
            seed = 0 if self._ranks_agree and in_process_group() else torch.initial_seed()
        return Position(seed, self.epoch, self.restored_position or 0)

    @property
    def current(self) -> Position:
        return self.reached or self.upcoming

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.restored_position = None
        self.epoch, self.reached = epoch, None

    def restore(self, position: Position) -> None:
        self.seed, self.epoch, self.restored_position = position
        self.reached, self.times_peeked_at_end = None, 0


class EpochRun:
    """One pass through an epoch.

    A restored pass uses up its epoch only once it is more than a peek. So does a sharded one, since one
    rank alone may peek.
    """

    def __init__(self, tracker: EpochTracker, *, is_sharded: bool = False) -> None:
        self.start = tracker.reached = tracker.upcoming
        self._tracker = tracker
        self._is_restored = tracker.restored_position is not None
        self._is_sharded = is_sharded
        self._first_delivered: int | None = None
        self._is_spent = False
        if not (is_sharded or self._is_restored):
            self.spend()

    def spend(self) -> None:
        """Uses up the epoch, so that the next pass takes the following one."""
        if not self._is_spent and self._tracker.epoch == self.start.epoch:
            self._tracker.epoch, self._tracker.restored_position = self.start.epoch + 1, None
        self._is_spent = True

    def delivered(self, position: int, last: bool) -> None:
        """Notes that the loop has a batch. The same batch may be noted again."""
        if self._first_delivered is None:
            self._first_delivered = position
            # A lone last batch looks like a peek, but must not come again in every epoch.
            self._tracker.times_peeked_at_end += last and self._is_restored and not self._is_sharded
        if position != self._first_delivered or (last and self._tracker.times_peeked_at_end > 1):
            self.spend()
        self._tracker.reached = self._end if last else self.start._replace(position=position)

    def exhausted(self) -> None:
        self.spend()
        self._tracker.reached = self._end

    def close(self) -> None:
        if self._is_restored and not self._is_spent:
            self._tracker.reached = None

    @property
    def _end(self) -> Position:
        return Position(self.start.seed, self.start.epoch + 1)


class Identity(NamedTuple):
    """The data and the kind of order for which a position has a meaning."""

    data: str  # a fingerprint of the keys and sizes, and of any weights
    samples: int
    order: str


def saved(position: Position, identity: Identity, is_corrected: bool, first: list[int]) -> dict[str, Any]:
    """Returns a loader's state. The first release ignores the entries after `check`.

    `is_corrected` says that it read this source as other samples. `first` holds the indices with which a
    sampler of the user's began the epoch.
    """
    state = {"version": VERSION, **identity._asdict(), **position._asdict()}
    later = {"corrected": is_corrected, "first": first}
    return state | {"check": _check(state)} | {name: value for name, value in later.items() if value}


def restored(state: Any, identity: Identity, is_corrected: bool) -> Position:
    _require_sound(state)
    position = Position(*(state[name] for name in Position._fields))
    is_read_otherwise = (state["data"], state["order"]) != (identity.data, identity.order)
    if is_corrected and "corrected" not in state and is_read_otherwise:
        warn(
            f"The state was saved when this source was read as {state['samples']:,} samples. It is now "
            f"read as {identity.samples:,} (see loader.notes), so epoch {position.epoch} starts anew."
        )
        return position._replace(position=0)
    if (state["data"], state["samples"]) != (identity.data, identity.samples):
        difference = f"it had {state['samples']:,} samples, and this loader has {identity.samples:,}"
        if state["samples"] == identity.samples:
            is_weighted = "weighted" in (state["order"], identity.order)
            difference = f"the files' names or sizes differ, or their order{' or weights' * is_weighted}"
        raise StateError(
            f"The state was saved for other data: {difference}. Use the same source, split and options, or "
            f"start the epoch anew with loader.sampler.set_epoch({state['epoch']})."
        )
    if state["order"] != identity.order and state["position"]:
        raise StateError(
            f"The state was saved in mid-epoch by a loader with {_ORDERS[state['order']]}, and this one has "
            f"{_ORDERS[identity.order]}. Build the loader as it was."
        )
    return position


def _require_sound(state: Any) -> None:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise StateError(f"This is not what a loader's state_dict() returns: {state!r:.100}")
    if state["version"] != VERSION:
        raise StateError(
            f"The state has format version {state['version']}, and this nbloader reads {VERSION}. "
            "Upgrade nbloader."
        )
    for name, kind in _TYPES.items():
        if type(state.get(name)) is not kind:
            found = f"is {state[name]!r:.40}" if name in state else "is missing"
            raise StateError(f"The state is damaged: its {name} {found}. Load another checkpoint.")
    if state["check"] != _check(state):
        raise StateError(
            "The state is damaged: its values do not match its checksum. Load another checkpoint."
        )


def _check(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([state[name] for name in (*Identity._fields, *Position._fields)]).encode())
