"""What every storage back end offers."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from nbloader.errors import SourceError, did_you_mean
from nbloader.resources import result_of
from nbloader.storage.listing import Listing, ObjectRef


@dataclass
class ReadStats:
    """Running totals for one store in this process."""

    reads: int = 0  # objects handed out, from anywhere
    cache_hits: int = 0
    requests: int = 0  # sent to a server, retries included
    seconds: float = 0.0  # summed over reads, which overlap


PAGE_NAMES = 1000
LIST_AGAIN = "Load the data set again, with refresh=True."


class Page(NamedTuple):
    """Some of the names directly below a source."""

    folders: list[str]
    files: list[str]
    next_cursor: str | None


class Store(ABC):
    """A folder or a prefix. Stores are thread-safe, and may be pickled and forked."""

    root: str  # an absolute path or s3://bucket/prefix, with no trailing slash
    stats: ReadStats

    @property
    @abstractmethod
    def is_slow(self) -> bool:
        """Whether reads mostly wait, so that it pays to `fetch` many ahead."""

    @abstractmethod
    def list(self) -> Listing:
        """Every object below the root, in order of key. A missing or empty source is a SourceError."""

    @abstractmethod
    def browse(self, cursor: str | None = None) -> Page: ...

    @abstractmethod
    def stat(self, key: str) -> ObjectRef | None: ...

    @abstractmethod
    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        """Starts a read and returns at once. It ends in the bytes or a ReadError, unless cancelled."""

    def read(self, ref: ObjectRef) -> bytes:
        return result_of(self.fetch(ref))

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Readers see the whole object or none of it."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    def url(self, key: str) -> str:
        return f"{self.root}/{key}"

    def suggest(self, name: str) -> str:
        """A sentence, with a leading space, that names the file nearest to a missing one; or nothing."""
        try:
            return did_you_mean(name, self.browse().files)
        except SourceError:
            return ""

    def cache_has_room(self, size: int) -> bool:
        """Whether the disk cache would take this many more bytes."""
        return False

    def describe_cache(self) -> str | None:
        """Where this store's disk cache is and how large, for the card."""
        return None
