"""Several sources seen as one. A key then starts with its source's place in the list, as in 0/cat/a.jpg."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, cast

import numpy as np

from nbloader.errors import ReadError
from nbloader.sources.model.samples import Packing
from nbloader.storage.listing import Listing, ObjectRef, PackedStrings
from nbloader.storage.store import Page, ReadStats, RoutingStore, Store


class JoinedStore(RoutingStore):
    """Reads from several stores, as if each were a folder named 0, 1 and so on."""

    def __init__(self, parts: Sequence[Store]) -> None:
        self.parts = tuple(parts)
        self.root = ", ".join(part.root for part in parts)

    @property
    def stats(self) -> ReadStats:  # type: ignore[override]
        totals = {id(part.stats): astuple(part.stats) for part in self.parts}
        return ReadStats(*map(sum, zip(*totals.values(), strict=True)))

    @property
    def is_slow(self) -> bool:
        return any(part.is_slow for part in self.parts)

    @property
    def identity(self) -> str:
        return ", ".join(part.identity for part in self.parts)

    def list(self) -> Listing:
        return join_listings([part.list() for part in self.parts])

    def browse(self, cursor: str | None = None) -> Page:
        return Page([str(place) for place in range(len(self.parts))], [], None)

    def stat(self, key: str) -> ObjectRef | None:
        if key.partition("/")[0] not in self.browse().folders:
            return None
        return super().stat(key)

    def write(self, key: str, data: bytes) -> None:
        raise ReadError("A list of sources cannot be written to. Name one folder or prefix.")

    def delete(self, key: str) -> None:
        self.write(key, b"")

    def cache_has_room(self, size: int) -> bool:
        return any(part.cache_has_room(size) for part in self.parts)

    def describe_cache(self) -> str | None:
        return next(filter(None, (part.describe_cache() for part in self.parts)), None)

    def _located(self, key: str) -> tuple[Store, str]:
        place, _, inner = key.partition("/")
        return self.parts[int(place)], inner


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedListing(Listing):
    """Lists the samples of several sources, of which some are spans of shards."""

    parts: Sequence[Listing] = field(repr=False)
    positions: np.ndarray = field(repr=False)  # int64 (n, 2): each sample's place, and its row there

    def ref(self, row: int) -> ObjectRef:
        place, inner = self.positions[row].tolist()
        ref = self.parts[place].ref(inner)
        return ref._replace(key=f"{place}/{ref.key}")

    def take(self, rows: np.ndarray) -> "JoinedListing":
        parts, positions = _taken(self.parts, self.positions[rows])
        return replace(cast(JoinedListing, super().take(rows)), parts=parts, positions=positions)


@dataclass(frozen=True, eq=False)
class JoinedPacking(Packing):
    """Lets each source unpack its own samples."""

    parts: Sequence[Packing | None]
    positions: np.ndarray  # as in JoinedListing
    fields: tuple[str, ...] = ()
    followers: tuple[str, ...] = ()
    pictures: tuple[str, ...] = ()
    own_columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Packing | None], counts: Sequence[int]) -> "JoinedPacking":
        """Joins the packings of sources with these many samples. A field counts only where all have it."""

        def shared(attribute: str) -> tuple[str, ...]:
            each = [getattr(part, attribute, ()) for part in parts]
            return tuple(name for name in each[0] if all(name in names for names in each))

        columns = dict.fromkeys(name for part in parts if part for name in part.own_columns)
        return cls(
            parts,
            positions_of(counts),
            shared("fields"),
            shared("followers"),
            shared("pictures"),
            tuple(columns),
        )

    def take(self, rows: np.ndarray) -> "JoinedPacking":
        parts, positions = _taken(self.parts, self.positions[rows])
        return replace(self, parts=parts, positions=positions)

    def unpack(self, row: int, data: bytes, url: str) -> tuple[bytes, Mapping[str, Any]]:
        place, inner = self.positions[row].tolist()
        packing = self.parts[place]
        if packing is None:
            return data, {}
        return packing.unpack(inner, data, url)


def _taken(parts: Sequence[Any], positions: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Keeps only the needed rows of each part, so that a few samples are cheap to send to a worker."""
    taken, positions = [], positions.copy()
    for place, part in enumerate(parts):
        is_its = positions[:, 0] == place
        taken.append(None if part is None else part.take(positions[is_its, 1]))
        positions[is_its, 1] = np.arange(np.count_nonzero(is_its))
    return taken, positions


def placed_keys(place: int, keys: Sequence[str]) -> PackedStrings:
    return PackedStrings.of(f"{place}/{key}" for key in keys)


def places_of(keys: Sequence[str]) -> np.ndarray:
    return np.fromiter((int(key.partition("/")[0]) for key in keys), np.int64, len(keys))


def positions_of(counts: Sequence[int]) -> np.ndarray:
    """Returns the place and the row there of each sample, where the sources have these many."""
    places = np.repeat(np.arange(len(counts)), counts)
    return np.stack([places, np.concatenate([np.arange(count) for count in counts])], axis=1)


def join_listings(listings: Sequence[Listing], places: Sequence[int] | None = None) -> Listing:
    pairs = zip(places or range(len(listings)), listings, strict=True)
    whole = Listing.join(
        [Listing(placed_keys(at, each.keys), each.sizes, each.versions) for at, each in pairs]
    )
    if places or all(type(each) is Listing for each in listings):
        return whole
    positions = positions_of(list(map(len, listings)))
    return JoinedListing(whole.keys, whole.sizes, whole.versions, parts=tuple(listings), positions=positions)
