"""A store lists, reads and writes the objects below one root. Wrappers add retries and caches."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from nbloader.errors import NbloaderError, ReadError, SourceError, did_you_mean
from nbloader.resources import result_of
from nbloader.storage.listing import Listing, ObjectRef

T = TypeVar("T")

PAGE_NAMES = 1000
LIST_AGAIN = "Load the data set again."
CHECK_SERVER = "Check the network and the server, then run it again; read_timeout= waits longer."
#: A large object is read in pieces of this size, which is a whole number of the disk cache's blocks.
PIECE_BYTES = 8 * 2**20
_PIECES_AHEAD = 4
#: The first request for an object of unknown size asks for this much, which is the whole of most images.
FIRST_BYTES = 2**20


class FaultKind(Enum):
    """Says what to do after a fault."""

    TRANSIENT = auto()  # Try again until the timeout.
    THROTTLED = auto()  # Do the same, with fewer requests in flight.
    OUTAGE = auto()  # Do the same, and start gently when the server is back.
    NO_SERVER = auto()  # Try only briefly: this server has never answered.
    STALE_CREDENTIALS = auto()  # Try a few more times: the store looks for credentials anew each time.
    DENIED = auto()  # Try once more, for the same reason.
    PERMANENT = auto()


class StoreFault(NbloaderError):
    """Says why one attempt failed, and how to mend that. RetryingStore adds what was being done."""

    def __init__(self, kind: FaultKind, cause: str, fix: str, code: str = "") -> None:
        super().__init__(kind, cause, fix, code, code=code)
        self.kind, self.cause, self.fix = kind, cause, fix

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


CHANGED = (FaultKind.PERMANENT, "it has changed since the listing", LIST_AGAIN, "changed")
DELETED = (FaultKind.PERMANENT, "it was deleted after the listing", LIST_AGAIN, "changed")
CUT_SHORT = (FaultKind.TRANSIENT, "the connection broke", CHECK_SERVER)
THROTTLED = (
    FaultKind.THROTTLED,
    "the server keeps asking to slow down",
    "Run fewer jobs on this prefix at once.",
)


def unreachable(has_answered: bool) -> FaultKind:
    """Tells an outage, which is worth waiting for, from a wrong address."""
    return FaultKind.OUTAGE if has_answered else FaultKind.NO_SERVER


class MissingObjectError(ReadError, FileNotFoundError):
    """There is no object at a URI. Code that was written for local files catches it as FileNotFoundError."""

    @classmethod
    def at(cls, url: str) -> "MissingObjectError":
        return cls(f"There is no file {url}.", code="missing_object")


class Beginning(NamedTuple):
    """Holds what the first request for an unlisted object tells: what it is, and its first bytes."""

    ref: ObjectRef
    data: bytes  # FIRST_BYTES of them, or the whole object if it is smaller


@dataclass
class ReadStats:
    """Keeps the running totals of one store in this process. A store's wrappers share them."""

    reads: int = 0  # objects handed out, from anywhere
    cache_hits: int = 0
    requests: int = 0  # sent to a server, retries included
    seconds: float = 0.0  # summed over reads, which overlap


class Page(NamedTuple):
    """Holds some of the names directly below a root."""

    folders: list[str]
    files: list[str]
    next_cursor: str | None


class Connection:
    """Stands for what the stores of one server share in a process. This one needs no setting up."""

    def open(self) -> None:
        """Gets ready for a request. The time that this takes is not counted against the server."""

    def close(self) -> None:
        """Lets go of threads and sockets, as nothing has been asked for a while. It may be opened again."""


class ReadMonitor:
    """Hears how a read goes, and tells it whether to go on. This one is for a read that nobody watches."""

    failures = 0

    @property
    def is_over(self) -> bool:
        """Whether the read was cancelled, or another attempt has ended it."""
        return False

    @property
    def is_line_fast(self) -> bool:
        """Whether reads are known to end long before any timeout."""
        return False

    def note_progress(self) -> None:
        """Hears that bytes have come."""

    def note_fault(self) -> None:
        """Hears of a fault that the attempt got round by itself."""


class RequestGroup:
    """Runs the many requests of one listing. This one runs each at once, and tries none again."""

    def __init__(self) -> None:
        self._done: SimpleQueue[Future[Any]] = SimpleQueue()

    def start(self, request: Callable[[], T]) -> Future[T]:
        future = future_of(request)
        self._done.put(future)
        return future

    def next_done(self) -> Future[Any]:
        """Waits until one more of the started requests has ended, and returns it."""
        return self._done.get()

    def call(self, request: Callable[[], T]) -> T:
        """Runs one request to its end. Any others that end meanwhile are passed over."""
        future = self.start(request)
        while self.next_done() is not future:
            pass
        return future.result()


_NO_CONNECTION = Connection()


class Store(ABC):
    """Gives the objects in a folder or below a prefix. It is thread-safe, and survives pickle and fork."""

    root: str  # an absolute path or a URI, with no trailing slash
    stats: ReadStats

    @property
    @abstractmethod
    def is_slow(self) -> bool:
        """Whether reads mostly wait, so that it pays to `fetch` many ahead."""

    @property
    def identity(self) -> str:
        """The root and its server, which name what is kept on disk for this store."""
        return self.root

    @abstractmethod
    def list(self) -> Listing:
        """Returns every object below the root, in order of key. A missing or empty root is a SourceError."""

    @abstractmethod
    def browse(self, cursor: str | None = None) -> Page:
        """Returns some of the names directly below the root. A page is empty only if it is the last."""

    @abstractmethod
    def stat(self, key: str) -> ObjectRef | None: ...

    @abstractmethod
    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        """Starts a read and returns at once. It ends in the bytes or a ReadError, unless it is cancelled."""

    def read(self, ref: ObjectRef) -> bytes:
        return result_of(self.fetch(ref))

    def peek(self, ref: ObjectRef) -> Future[bytes]:
        """Starts a read that is not of a sample, and so never makes a cache download the whole object."""
        return self.fetch(ref)

    def stream(self, ref: ObjectRef) -> Generator[bytes, None, None]:
        """Yields a whole object in large pieces, which are read ahead. A cache keeps it if it fits."""
        return pieces_of(self, ref, PIECE_BYTES)

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Writes an object. Readers see the whole of it or none."""

    def create(self, key: str, data: bytes) -> bool:
        """Writes an object unless its key is taken, and returns whether it did.

        This default looks first and then writes, so two processes can both win. A folder and S3 do better.
        """
        if self.stat(key):
            return False
        self.write(key, data)
        return True

    @abstractmethod
    def delete(self, key: str) -> None: ...

    def url(self, key: str) -> str:
        return f"{self.root}/{key}"

    def suggest(self, name: str) -> str:
        """Returns a sentence, with a leading space, that names the file nearest to a missing one, if any."""
        try:
            return did_you_mean(name, self.browse().files)
        except SourceError:
            return ""

    def cache_has_room(self, size: int) -> bool:
        """Returns whether the disk cache would take this many more bytes."""
        return False

    def describe_cache(self) -> str | None:
        """Says where this store's disk cache is and how large, for the card."""
        return None

    # RetryingStore uses the next four. They have defaults, so that it can wrap any store.

    @property
    def connection(self) -> Connection:
        return _NO_CONNECTION

    def reader(self, ref: ObjectRef) -> Callable[[ReadMonitor], bytes]:
        """Returns a function that makes one attempt at a read. Several calls may run side by side."""
        return lambda _: self.read(ref)

    def beginning_reader(self, key: str, with_version: bool) -> Callable[[ReadMonitor], Beginning]:
        """Returns a function that makes one attempt at the beginning of an object that was never listed.

        Without `with_version`, a store may save work by taking the digest of the bytes as their version.
        """

        def attempt(monitor: ReadMonitor) -> Beginning:
            ref = self.stat(key)
            if ref is None:
                raise MissingObjectError.at(self.url(key))
            wanted = ref if ref.size <= FIRST_BYTES else ref._replace(span=(0, FIRST_BYTES))
            return Beginning(ref, self.reader(wanted)(monitor))

        return attempt

    def list_with(self, requests: RequestGroup) -> Listing:
        """Lists as `list` does, but lets the group run each request."""
        return requests.call(self.list)


class StoreWrapper(Store):
    """Passes everything on to the store inside it. A wrapper overrides what it changes."""

    def __init__(self, inner: Store) -> None:
        self.inner = inner
        self.root, self.stats = inner.root, inner.stats

    @property
    def is_slow(self) -> bool:
        return self.inner.is_slow

    @property
    def identity(self) -> str:
        return self.inner.identity

    def url(self, key: str) -> str:
        return self.inner.url(key)

    def list(self) -> Listing:
        return self.inner.list()

    def browse(self, cursor: str | None = None) -> Page:
        return self.inner.browse(cursor)

    def stat(self, key: str) -> ObjectRef | None:
        return self.inner.stat(key)

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        return self.inner.fetch(ref)

    def peek(self, ref: ObjectRef) -> Future[bytes]:
        return self.inner.peek(ref)

    def stream(self, ref: ObjectRef) -> Generator[bytes, None, None]:
        return self.inner.stream(ref)

    def write(self, key: str, data: bytes) -> None:
        self.inner.write(key, data)

    def create(self, key: str, data: bytes) -> bool:
        return self.inner.create(key, data)

    def delete(self, key: str) -> None:
        self.inner.delete(key)

    def cache_has_room(self, size: int) -> bool:
        return self.inner.cache_has_room(size)

    def describe_cache(self) -> str | None:
        return self.inner.describe_cache()


class RoutingStore(Store):
    """Hands each key to the one of several stores that holds it."""

    @abstractmethod
    def _located(self, key: str) -> tuple[Store, str]:
        """Returns the store that holds a key, and the key there."""

    def stat(self, key: str) -> ObjectRef | None:
        store, inner = self._located(key)
        ref = store.stat(inner)
        return ref and ref._replace(key=key)

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        store, key = self._located(ref.key)
        return store.fetch(ref._replace(key=key))

    def peek(self, ref: ObjectRef) -> Future[bytes]:
        store, key = self._located(ref.key)
        return store.peek(ref._replace(key=key))

    def read(self, ref: ObjectRef) -> bytes:
        store, key = self._located(ref.key)
        return store.read(ref._replace(key=key))

    def url(self, key: str) -> str:
        store, inner = self._located(key)
        return store.url(inner)


def pieces_of(store: Store, ref: ObjectRef, piece_bytes: int) -> Generator[bytes, None, None]:
    """Yields an object or its span in order, with the next few pieces on their way. No cache keeps them."""
    start, stop = ref.span or (0, ref.size)
    ahead: deque[Future[bytes]] = deque()
    try:
        for first in range(start, stop, piece_bytes):
            ahead.append(store.peek(ref._replace(span=(first, min(first + piece_bytes, stop)))))
            if len(ahead) == _PIECES_AHEAD:
                yield result_of(ahead.popleft())
        while ahead:
            yield result_of(ahead.popleft())
    finally:
        for future in ahead:
            future.cancel()


def future_of(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Calls a function now, and returns its result or its error as a future."""
    future: Future[T] = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future
