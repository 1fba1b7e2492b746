"""Fetching runs ahead in order, within its bounds."""

from concurrent.futures import Future

from nbloader.loader import read_ahead
from nbloader.loader.fetch import ReadAhead
from nbloader.storage.listing import ObjectRef


class HeldStore:
    """Answers only the first read, and leaves the others waiting."""

    def __init__(self):
        self.reads = []

    def fetch(self, ref):
        self.reads.append(Future())
        if len(self.reads) == 1:
            self.reads[0].set_result(ref.key.encode())
        return self.reads[-1]


def wanting(sizes):
    store = HeldStore()
    ahead = ReadAhead(store)
    return store, ahead, [ahead.want(ObjectRef(str(number), size, b"")) for number, size in enumerate(sizes)]


def test_reads_are_bounded_in_number_and_in_bytes():
    assert len(wanting([1] * 1000)[0].reads) == read_ahead.READS_AHEAD
    store, ahead, tickets = wanting([read_ahead.BYTES_AHEAD // 3] * 10)
    assert len(store.reads) == 3
    assert ahead.redeem(tickets[0]) == b"0" and len(store.reads) == 4


def test_an_object_beyond_the_bound_is_read_when_its_turn_comes():
    store, ahead, tickets = wanting([2 * read_ahead.BYTES_AHEAD])
    assert not store.reads and ahead.redeem(tickets[0]) == b"0"


def test_closing_cancels_what_is_waiting():
    store, ahead, _ = wanting([1] * 5)
    ahead.close()
    assert [read.cancelled() for read in store.reads] == [False, True, True, True, True]
