"""Many strings in two arrays. A list of Python strings is ten times larger, and forked workers copy it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

_CHUNK = 65536


class PackedStrings(Sequence[str]):
    def __init__(self, text: bytes, offsets: np.ndarray) -> None:
        self.text = text
        self.offsets = offsets  # one more than there are strings

    @classmethod
    def of(cls, strings: Iterable[str]) -> "PackedStrings":
        # surrogateescape carries local file names that are not UTF-8.
        return cls._of_bytes([string.encode(errors="surrogateescape") for string in strings])

    @classmethod
    def _of_bytes(cls, pieces: list[bytes]) -> "PackedStrings":
        offsets = np.zeros(len(pieces) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, pieces), np.int64, len(pieces)), out=offsets[1:])
        return cls(b"".join(pieces), offsets)

    @classmethod
    def join(cls, parts: Sequence["PackedStrings"]) -> "PackedStrings":
        lengths = [np.zeros(1, np.int64), *(np.diff(part.offsets) for part in parts)]
        return cls(b"".join(part.text for part in parts), np.cumsum(np.concatenate(lengths)))

    def take(self, rows: np.ndarray) -> "PackedStrings":
        parts = []
        for first in range(0, len(rows), _CHUNK):
            chunk = rows[first : first + _CHUNK]
            spans = zip(self.offsets[chunk].tolist(), self.offsets[chunk + 1].tolist(), strict=True)
            parts.append(self._of_bytes([self.text[start:stop] for start, stop in spans]))
        return self.join(parts)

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
