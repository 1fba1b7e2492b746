"""Memory that is used again, since fresh memory costs a page fault for each page."""

import weakref
from collections import deque
from typing import Any

import numpy as np

_ALIGNMENT = 64


class Spares:
    """A block comes back only once nobody holds what was lent, or a tensor or memoryview over it."""

    def __init__(self, most: int = 4) -> None:
        self._blocks: deque[np.ndarray] = deque(maxlen=most)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spares, (self._blocks.maxlen,)

    def lend(self, size: int) -> np.ndarray:
        try:
            block = self._blocks.pop()
        except IndexError:
            block = None
        if block is None or len(block) < size + _ALIGNMENT:
            block = np.empty(size + _ALIGNMENT, np.uint8)
        first = -block.__array_interface__["data"][0] % _ALIGNMENT
        lent = block[first : first + size]
        weakref.finalize(lent, self._blocks.append, block).atexit = False
        return lent
