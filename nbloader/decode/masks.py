"""Decodes a mask file to class indices."""

from collections.abc import Hashable

import numpy as np

from nbloader.decode import formats
from nbloader.decode.image import EncodedImage


class EncodedMask:
    """One mask file. With `keep` set it holds on to what it decodes, as part of the memory cache."""

    def __init__(self, name: str, data: bytes, values: Hashable) -> None:
        self.name = name
        self.data = data
        self.keep = False
        self._values = values
        self._decoded: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return len(self.data) + (0 if self._decoded is None else self._decoded.nbytes)

    def pixels(self, image: EncodedImage) -> np.ndarray:
        """Returns the class indices that lie on the upright image: HW integers, not to be written to."""
        pixels = np.array(formats.open_image(self.data)) if self._decoded is None else self._decoded
        if self.keep:
            self._decoded = pixels
        return pixels
