"""The samples of one split: what the loader, the card and the check work from."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nbloader.sources.boxes import Boxes
from nbloader.sources.mask_files import MaskFiles
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.store import Store

UNLABELLED = -1


class Note(NamedTuple):
    """Something left out or decided, for the card to show."""

    text: str  # a whole sentence, with its count
    keys: Sequence[str] = ()  # the keys or rows that it is about
    warning: bool = False


@dataclass(frozen=True, eq=False)
class Index:
    store: Store
    objects: Listing  # a row for each sample, in ImageFolder's order
    labels: np.ndarray | Boxes  # int64 (n,) for classes; float32 (n,) or (n, k) for targets
    classes: tuple[str, ...] = ()
    split: str | None = None
    notes: tuple[Note, ...] = ()
    extra_fields: tuple[str, ...] = ()  # beyond image, label, key and index; `unpack` gives their values
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # the table's others, a value a sample
    weights: np.ndarray | None = None  # float64 (n,): how often each sample is drawn; None for once an epoch
    masks: MaskFiles | None = None

    def __len__(self) -> int:
        return len(self.objects)

    def key(self, row: int) -> str:
        return self.objects.keys[row]

    def url(self, row: int) -> str:
        return self.store.url(self.key(row))

    def ref(self, row: int) -> ObjectRef:
        return self.objects.ref(row)

    def unpack(self, row: int, data: bytes) -> tuple[bytes, Mapping[str, Any]]:
        """The image's bytes and the extra fields, from what the store read for a sample."""
        return data, {}

    def take(self, rows: np.ndarray) -> "Index":
        return replace(
            self,
            objects=self.objects.take(rows),
            labels=labels_at(self.labels, rows),
            columns={name: column[rows] for name, column in self.columns.items()},
            weights=None if self.weights is None else self.weights[rows],
            masks=None if self.masks is None else self.masks.take(rows),
        )

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same files, wherever they lie. Saved states hold it, so it must never change."""
        digest = hashlib.sha256(self.objects.keys.text)
        digest.update(self.objects.sizes.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def labels_at(labels: np.ndarray | Boxes, rows: np.ndarray) -> np.ndarray | Boxes:
    return labels.take(rows) if isinstance(labels, Boxes) else labels[rows]
