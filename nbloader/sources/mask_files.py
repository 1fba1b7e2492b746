"""The mask file of each sample."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from nbloader.decode.masks import EncodedMask
from nbloader.storage.listing import Listing
from nbloader.storage.store import Store


@dataclass(frozen=True, eq=False)
class MaskFiles:
    store: Store
    objects: Listing  # a row for each sample
    values: Hashable = "stored"  # how their pixels become class indices

    def take(self, rows: np.ndarray) -> "MaskFiles":
        return replace(self, objects=self.objects.take(rows))

    def encoded(self, row: int, data: bytes) -> EncodedMask:
        return EncodedMask(self.store.url(self.objects.keys[row]), data, self.values)
