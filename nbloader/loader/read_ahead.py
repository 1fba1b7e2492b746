"""Fetching ahead in a known order, within a bounded number of reads and bytes."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import CancelledError, Future, TimeoutError
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice

from nbloader.resources import POLL_SECONDS
from nbloader.storage.listing import ObjectRef
from nbloader.storage.store import Store

READS_AHEAD = 256
BYTES_AHEAD = 256 * 2**20


@dataclass(eq=False, slots=True)
class Ticket:
    ref: ObjectRef
    read: Future[bytes] | None = None

    @property
    def size(self) -> int:
        return self.ref.span[1] - self.ref.span[0] if self.ref.span else self.ref.size


class ReadAhead:
    """Tickets are to be redeemed in about the order in which they were given."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.most_reads = READS_AHEAD
        self.reads = 0
        self._lock = threading.Lock()
        self._waiting: deque[Ticket] = deque()
        self._started: set[Ticket] = set()
        self._bytes = 0
        self._closed = False

    def want(self, ref: ObjectRef) -> Ticket:
        ticket = Ticket(ref)
        with self._lock:
            self._waiting.append(ticket)
            self._top_up()
        return ticket

    def redeem(self, ticket: Ticket) -> bytes:
        with self._lock:
            while ticket.read is None and not self._closed:
                self._start_next()
        try:
            while ticket.read and not self._closed:
                with suppress(TimeoutError):
                    return ticket.read.result(POLL_SECONDS)
            raise CancelledError
        finally:
            with self._lock:
                ticket.read = None
                self._started.discard(ticket)
                self._bytes -= ticket.size
                self._top_up()

    def close(self) -> None:
        # Without the lock: the garbage collector can end a pass on a thread that holds it.
        self._closed = True
        for ticket in list(self._started):
            if read := ticket.read:
                read.cancel()

    def _top_up(self) -> None:
        while self._waiting and not self._closed and len(self._started) < self.most_reads:
            if self._bytes + self._waiting[0].size > BYTES_AHEAD:
                return
            self._start_next()

    def _start_next(self) -> None:
        ticket = self._waiting.popleft()
        ticket.read = self._store.fetch(ticket.ref)
        self.reads += 1
        self._started.add(ticket)
        self._bytes += ticket.size


def read_in_order(store: Store, refs: Iterable[ObjectRef]) -> Generator[bytes, None, None]:
    if not store.is_slow:
        yield from map(store.read, refs)
        return
    with closing(ReadAhead(store)) as ahead:
        wanted = map(ahead.want, refs)
        tickets = deque(islice(wanted, READS_AHEAD))
        while tickets:
            yield ahead.redeem(tickets.popleft())
            tickets.extend(islice(wanted, 1))
