"""Spans of large objects, such as samples in tar shards. One that fits the cache is fetched once."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future

from nbloader.resources import PerProcess, ThreadPool
from nbloader.storage.cache.entries import BLOCK
from nbloader.storage.cache.objects import DiskCache
from nbloader.storage.listing import ObjectRef
from nbloader.storage.s3.bucket import Bucket
from nbloader.storage.s3.read import CachedRead, Read
from nbloader.storage.store import ReadStats

PIECE = 128 * BLOCK
#: No span waits for more than this to come first. It is read by itself, and its object is fetched later.
_MOST_BYTES_UNDER_WAY = 512 * 1024 * 1024
#: So few spans are a preview's or a peek's, which are not worth a large download.
GLANCE = 64

_DOWNLOADERS = PerProcess(lambda: ThreadPool("s3-download", 8))


class Downloads:
    """The objects of one store that are on their way into its cache."""

    def __init__(self, bucket: Bucket, prefix: str, stats: ReadStats, cache: DiskCache) -> None:
        self._bucket, self._prefix, self._stats, self._cache = bucket, prefix, stats, cache
        self._lock = threading.Lock()
        self._under_way: dict[ObjectRef, Future[None]] = {}
        self._asked = 0

    def read(self, ref: ObjectRef) -> Future[bytes]:
        read = _SpanRead(self._bucket, self._prefix, ref, self._stats, self._cache)
        read.downloads = self
        return read.start()

    def join(self, ref: ObjectRef) -> Future[None] | None:
        """The download of this span's object, if one is worth waiting for."""
        whole = ref._replace(span=None)
        with self._lock:
            self._asked += 1
            self._under_way = {each: job for each, job in self._under_way.items() if not job.done()}
            if whole not in self._under_way:
                coming = sum(each.size for each in self._under_way)
                is_glance = self._asked <= GLANCE and coming + whole.size > 4 * PIECE
                if is_glance or coming > _MOST_BYTES_UNDER_WAY or not self._cache.has_room(whole.size):
                    return None
                pieces = self._pieces(whole)
                self._under_way[whole] = _DOWNLOADERS.get().submit(self._cache.put_pieces, whole, pieces)
            return self._under_way[whole]

    def _pieces(self, whole: ObjectRef) -> Iterator[bytes]:
        for start in range(0, whole.size, PIECE):
            piece = whole._replace(span=(start, min(start + PIECE, whole.size)))
            yield Read(self._bucket, self._prefix, piece, self._stats).wait()


class _SpanRead(CachedRead):
    downloads: Downloads | None = None

    def prepare(self) -> bool:
        if not super().prepare():
            return False
        downloads, self.downloads = self.downloads, None
        if not downloads:
            return True
        if not (download := downloads.join(self.ref)):
            return super().prepare()  # one may have ended since the first look
        download.add_done_callback(self._resume)
        return False

    def _resume(self, download: Future[None]) -> None:
        if error := download.exception():
            self.fail_with(error)
        else:
            self.start()
