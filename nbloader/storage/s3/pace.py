"""How many requests may be in flight, and how long one may take before it is tried again."""

import time

from nbloader.machine import usable_cores
from nbloader.storage.s3.access import MOST_CONNECTIONS

_READS_A_CORE = 700  # in a second: more than a core decodes
_AT_FIRST = 64
_USUAL = 32
_FEWEST = 2
_CROWDED_SECONDS = 1.0
_WARY_SECONDS = 30.0


class Pace:
    """Updated from many threads without a lock: a lost update does no harm."""

    def __init__(self) -> None:
        self.limit = float(_AT_FIRST)
        self._rate = _READS_A_CORE * usable_cores()
        self._quickest = self._typical = 0.0
        self._wary_until = self._throttled_until = 0.0

    @property
    def is_brisk(self) -> bool:
        """Whether reads are known to end long before any timeout."""
        return 0 < self._typical < _CROWDED_SECONDS

    def note_answer(self, seconds: float) -> None:
        self._typical += (seconds - self._typical) / 16 if self._typical else seconds
        self._quickest = min(seconds, self._quickest * 1.002 or seconds)
        if seconds > max(_CROWDED_SECONDS, 4 * self._quickest):
            # The line is full, so more in flight would only make each one slower.
            self.limit = max(self.limit - 0.5, _FEWEST)
        elif seconds < _CROWDED_SECONDS:
            enough = min(max(self._rate * self._quickest, _USUAL), MOST_CONNECTIONS)
            step = self.limit / 200 if time.monotonic() < self._throttled_until else 8
            self.limit = min(self.limit + step, enough)

    def note_fault(self) -> None:
        self._wary_until = time.monotonic() + _WARY_SECONDS

    def note_outage(self) -> None:
        """Hundreds of reads that all start when the server is back would wait long for the CPU."""
        self.limit = min(self.limit, _USUAL)

    def note_slow_down(self) -> None:
        """With the slow growth after it, this settles where about one answer in twenty is SlowDown."""
        self.limit = max(self.limit * 0.9, _FEWEST)
        self._throttled_until = time.monotonic() + _WARY_SECONDS

    @property
    def patience(self) -> float:
        """Seconds of silence before a second try. Requests cost money, so a sound server gets longer."""
        if self._typical and time.monotonic() < self._wary_until:
            return max(0.15, 2 * self._typical)
        return max(2.0, 4 * self._typical)
