"""A listing says what a store holds, in packed arrays."""

import operator
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

VERSION_BYTES = 16
_CHUNK = 8192  # strings at a time, so that the arrays of indices stay small
_SHOWN = 10


class PackedStrings(Sequence[str]):
    """Holds many strings in two arrays. A list of them is ten times larger, and forked workers copy it."""

    def __init__(self, text: bytes, offsets: np.ndarray) -> None:
        self.text = text
        self.offsets = offsets  # one more than there are strings

    @classmethod
    def of(cls, strings: Iterable[str]) -> "PackedStrings":
        # surrogateescape carries local file names that are not UTF-8.
        pieces = [string.encode(errors="surrogateescape") for string in strings]
        offsets = np.zeros(len(pieces) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, pieces), np.int64, len(pieces)), out=offsets[1:])
        return cls(b"".join(pieces), offsets)

    @classmethod
    def join(cls, parts: Sequence["PackedStrings"]) -> "PackedStrings":
        lengths = [np.zeros(1, np.int64), *(np.diff(part.offsets) for part in parts)]
        return cls(b"".join(part.text for part in parts), np.cumsum(np.concatenate(lengths)))

    def take(self, rows: np.ndarray) -> "PackedStrings":
        """Returns the strings of these rows, without making a Python string of any."""
        rows, text = np.asarray(rows, np.int64), np.frombuffer(self.text, np.uint8)
        starts = self.offsets[:-1][rows]
        lengths = self.offsets[1:][rows] - starts
        offsets, pieces = np.concatenate([[0], np.cumsum(lengths)]), []
        for first in range(0, len(rows), _CHUNK):
            chunk, ends = slice(first, first + _CHUNK), offsets[first : first + _CHUNK + 1]
            # Each new byte lies as far from its old place as the start of its string does.
            shifts = np.repeat(starts[chunk] - ends[:-1], lengths[chunk])
            pieces.append(text[np.arange(ends[0], ends[-1]) + shifts].tobytes())
        return PackedStrings(b"".join(pieces), offsets)

    def row_of(self, string: str) -> int | None:
        """Returns the row of a string, or None if it is not there. The strings must be sorted."""
        row = bisect_left(self, string)
        return row if row < len(self) and self[row] == string else None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        row = range(len(self))[row]
        return self.text[self.offsets[row] : self.offsets[row + 1]].decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _CHUNK):
            for start, stop in pairwise(self.offsets[first : first + _CHUNK + 1].tolist()):
                yield self.text[start:stop].decode(errors="surrogateescape")

    # Users meet it as a note's `keys`, so it compares and prints as a list does.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | tuple | PackedStrings):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self[:_SHOWN]))
        if len(self) > _SHOWN:
            return f"[{shown}, and {len(self) - _SHOWN:,} more]"
        return f"[{shown}]"


class ObjectRef(NamedTuple):
    """Names one object as it was listed, or a span of it."""

    key: str  # the path below the source, with forward slashes
    size: int
    version: bytes  # VERSION_BYTES that change with the content: from the ETag, or the modification time
    span: tuple[int, int] | None = None  # (start, stop), to read only that part


@dataclass(frozen=True, eq=False)
class Listing:
    """Holds the keys, sizes and versions of objects, with a row for each."""

    keys: PackedStrings
    sizes: np.ndarray  # int64, (n,)
    versions: np.ndarray  # uint8, (n, VERSION_BYTES)
    saved_at: float | None = None  # when a reused listing was made, as time.time()

    @classmethod
    def of(cls, refs: Iterable[ObjectRef | tuple[str, int, bytes]]) -> "Listing":
        refs = list(refs)
        versions = np.frombuffer(b"".join([ref[2] for ref in refs]), np.uint8).reshape(-1, VERSION_BYTES)
        sizes = np.array([ref[1] for ref in refs], np.int64)
        return cls(PackedStrings.of([ref[0] for ref in refs]), sizes, versions)

    @classmethod
    def join(cls, parts: Sequence["Listing"]) -> "Listing":
        parts = parts or [cls.of([])]
        return cls(
            PackedStrings.join([part.keys for part in parts]),
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.versions for part in parts]),
        )

    def take(self, rows: np.ndarray) -> "Listing":
        return replace(self, keys=self.keys.take(rows), sizes=self.sizes[rows], versions=self.versions[rows])

    def ref(self, row: int) -> ObjectRef:
        return ObjectRef(self.keys[row], int(self.sizes[row]), self.versions[row].tobytes())

    def __len__(self) -> int:
        return len(self.sizes)
