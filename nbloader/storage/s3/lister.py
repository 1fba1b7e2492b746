"""Lists a prefix in many stretches at once, whether its keys lie in folders or not.

A stretch is listed page by page. While there are few, a one-key probe looks for the next key beyond each
beginning of the latest key, the shortest first. A key that it finds cuts a stretch in two.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import pairwise
from os.path import commonprefix
from queue import SimpleQueue
from typing import Any

import numpy as np

from nbloader.storage.listing import Listing
from nbloader.storage.s3.pages import ListedPage

_WIDTH = 16
_SERIAL_PAGES = 2  # a listing of this many pages and one more is not worth a probe


@dataclass(eq=False)
class _Stretch:
    """The keys after `after`, up to and including `until`."""

    after: str
    until: str | None
    reached: str
    parts: list[Listing] = field(default_factory=list)
    is_done: bool = False

    def has_ahead(self, key: str) -> bool:
        return not self.is_done and self.reached < key and (self.until is None or key < self.until)


class Lister:
    """Runs on the caller's thread, which only waits, packs pages and shows progress."""

    def __init__(self, ask: Callable[..., Future[ListedPage]], prefix: str, is_ordered: bool) -> None:
        self._ask = ask
        self._prefix = prefix
        self._is_ordered = is_ordered
        self._stretches = [_Stretch("", None, "")]
        self._asked: dict[Future[ListedPage], _Stretch | None] = {}  # None for a probe
        self._answered: SimpleQueue[Future[ListedPage]] = SimpleQueue()
        self._probed: set[str] = set()
        self._pages = 0

    def list(self, advance: Callable[[int], object]) -> Listing:
        try:
            self._send(self._stretches[0])
            while not all(stretch.is_done for stretch in self._stretches):
                future = self._answered.get()
                if stretch := self._asked.pop(future):
                    advance(self._take(stretch, future.result()))
                elif not future.exception() and future.result().keys:
                    self._cut_at(future.result().keys[0])
        finally:
            for future in self._asked:
                future.cancel()
        if not self._is_ordered and len(self._stretches) > 1:  # the cuts may have lost keys
            return Lister(self._ask, self._prefix, is_ordered=False).list(advance)
        listing = Listing.join([part for stretch in self._stretches for part in stretch.parts])
        return listing if self._is_ordered else _in_order(listing)

    def _send(self, stretch: _Stretch | None, **parameters: Any) -> None:
        future = self._ask(Prefix=self._prefix, **parameters)
        self._asked[future] = stretch
        future.add_done_callback(self._answered.put)

    def _take(self, stretch: _Stretch, page: ListedPage) -> int:
        self._pages += 1
        keys = page.keys
        self._is_ordered &= all(before < key for before, key in pairwise([stretch.reached, *keys]))
        count = len(keys) if stretch.until is None else bisect_right(keys, stretch.until)
        stretch.reached = keys[-1] if keys else stretch.reached
        stretch.is_done = not page.next_token or count < len(keys) or stretch.reached == stretch.until
        if not stretch.is_done:
            self._send(stretch, ContinuationToken=page.next_token)
            if keys and self._is_ordered and self._pages > _SERIAL_PAGES:
                self._probe_beyond(stretch, commonprefix([keys[0], keys[-1]]))  # noqa: RUF071 - not paths
        skip = len(self._prefix)
        rows = zip(keys[:count], page.sizes, page.versions, strict=False)
        files = [(key[skip:], size, version) for key, size, version in rows if not key.endswith("/")]
        stretch.parts.append(Listing.of(files))
        return len(files)

    def _probe_beyond(self, stretch: _Stretch, beginning: str) -> None:
        for place in range(len(self._prefix), len(beginning)):
            if len(self._asked) >= _WIDTH:
                return
            letter = beginning[place]
            beyond = beginning[:place] + chr(min(ord(letter) + 1, 0x7E))
            is_plain = letter.isascii() and letter.isalnum()
            if is_plain and beyond not in self._probed and stretch.has_ahead(beyond):
                self._probed.add(beyond)
                self._send(None, StartAfter=beyond, MaxKeys=1)

    def _cut_at(self, key: str) -> None:
        place = bisect_left(self._stretches, key, key=lambda stretch: stretch.after)
        earlier = self._stretches[place - 1]
        if self._is_ordered and earlier.has_ahead(key):
            later = _Stretch(key, earlier.until, key)
            earlier.until = key
            self._stretches.insert(place, later)
            self._send(later, StartAfter=key)


def _in_order(listing: Listing) -> Listing:
    """Each key once."""
    rows = {key: row for row, key in enumerate(listing.keys)}
    return listing.take(np.array([rows[key] for key in sorted(rows)], np.int64))
