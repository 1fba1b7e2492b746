"""What a store holds, in packed arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nbloader.storage.packed import PackedStrings

VERSION_BYTES = 16


class ObjectRef(NamedTuple):
    """One object as it was listed."""

    key: str  # the path below the source, with forward slashes
    size: int
    version: bytes  # VERSION_BYTES that change with the content: from the ETag, or the modification time
    span: tuple[int, int] | None = None  # (start, stop), to read only that part


@dataclass(frozen=True, eq=False)
class Listing:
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
