"""The mask file of each sample."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nbloader.decode.masks import EncodedMask, TwoLevels
from nbloader.storage.listing import Listing
from nbloader.storage.store import Store


@dataclass(frozen=True, eq=False)
class MaskFiles:
    """Where the masks of one split lie, and how they are read."""

    store: Store
    objects: Listing  # a row for each sample
    values: Hashable = "stored"  # how their pixels become class indices, as `EncodedMask` takes it
    classes: tuple[str, ...] = ()  # the names that classes= gave to the indices
    missing: Sequence[str] = ()  # the keys of the whole source's images that were left out for having no mask

    @property
    def binary(self) -> bool:
        return self.values == "binary" or isinstance(self.values, TwoLevels)

    def take(self, rows: np.ndarray) -> "MaskFiles":
        return replace(self, objects=self.objects.take(rows))

    def encoded(self, row: int, data: bytes) -> EncodedMask:
        return EncodedMask(self.store.url(self.objects.keys[row]), data, self.values)
