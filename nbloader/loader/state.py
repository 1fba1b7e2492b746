"""A loader's saved state. Every later release must read version 1 as it is here."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbloader.errors import StateError
from nbloader.loader.clock import Place

VERSION = 1
_TYPES = {"data": str, "samples": int, "order": str, "seed": int, "epoch": int, "position": int, "check": int}
_ORDERS = {"shuffled": "shuffle=True", "fixed": "shuffle=False", "sampler": "a sampler of its own"}


class Identity(NamedTuple):
    """What a position only has a meaning for."""

    data: str  # a fingerprint of the keys and sizes
    samples: int
    order: str


def saved(place: Place, identity: Identity) -> dict[str, Any]:
    state = {"version": VERSION, **identity._asdict(), **place._asdict()}
    return state | {"check": _check(state)}


def restored(state: Any, identity: Identity) -> Place:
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
    if (state["data"], state["samples"]) != (identity.data, identity.samples):
        counts = f"it had {state['samples']:,} samples, and this loader has {identity.samples:,}"
        difference = counts if state["samples"] != identity.samples else "the files' names or sizes differ"
        raise StateError(
            f"The state was saved for other data: {difference}. Use the same source, split and options, or "
            f"start the epoch anew with loader.sampler.set_epoch({state['epoch']})."
        )
    if state["order"] != identity.order and state["position"]:
        raise StateError(
            f"The state was saved in mid-epoch by a loader with {_ORDERS[state['order']]}, and this one has "
            f"{_ORDERS[identity.order]}. Build the loader as it was."
        )
    return Place(*(state[name] for name in Place._fields))


def _check(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([state[name] for name in (*Identity._fields, *Place._fields)]).encode())
