"""Reading one object, or a span of one: exactly the bytes that were listed, or an error."""

import hashlib
import time
from contextlib import closing

from nbloader.storage.cache.objects import DiskCache
from nbloader.storage.listing import ObjectRef
from nbloader.storage.s3 import connector
from nbloader.storage.s3.bucket import Bucket
from nbloader.storage.s3.pages import version_of
from nbloader.storage.s3.request import Request
from nbloader.storage.s3.troubles import CHANGED, CUT_SHORT, Trouble
from nbloader.storage.store import ReadStats

_CHUNK = 256 * 1024
_SMALL = 512 * 1024


class Read(Request[bytes]):
    """The first attempt is the connector's, which is cheap and shows no ETag. Any further one is boto3's."""

    _is_connectors_turn = False
    _connector_began: float | None = None
    _doubted: bytes | None = None  # what the connector gave, if it was not what the ETag says

    def __init__(self, bucket: Bucket, prefix: str, ref: ObjectRef, stats: ReadStats) -> None:
        self._key = prefix + ref.key
        super().__init__(bucket, f"s3://{bucket.name}/{self._key}", stats)
        self.ref = ref

    def prepare(self) -> bool:
        super().prepare()
        # The connector shows no progress, so on a slow line a large object would seem to have stalled.
        most = connector.MOST_BYTES if self.bucket.dispatcher.pace.is_brisk else _SMALL
        self._is_connectors_turn = self.ref.span is None and 0 < self.ref.size <= most
        return True

    def attempt(self) -> bytes:
        is_connectors_turn, self._is_connectors_turn = self._is_connectors_turn, False
        if is_connectors_turn and self.bucket.suits_connector():
            if (data := self._through_connector()) is not None:
                return data
            if self.is_over:
                return b""  # nobody will see it
            self.stats.requests += 1
        data = self._through_boto()
        if data == self._doubted:
            self.bucket.has_opaque_etags = True
        elif self._connector_began and not self.failures and not self.is_over:
            self.bucket.connector.note_rescue(self._connector_began)
        return data

    def _through_connector(self) -> bytes | None:
        self._connector_began = began = time.monotonic()
        data = self.bucket.connector.get(self._key)
        if data is None:
            self.bucket.dispatcher.pace.note_fault()
            return None
        self.bucket.has_answered = True
        if not self.hedges:
            self.bucket.dispatcher.pace.note_answer(time.monotonic() - began)
        if len(data) == self.ref.size and (self.bucket.has_opaque_etags or _fits(data, self.ref.version)):
            return data
        self._doubted = data
        return None

    def _through_boto(self) -> bytes:
        began, ref = time.monotonic(), self.ref
        start, stop = ref.span or (0, ref.size)
        if ref.span and start == stop:
            return b""
        part = {"Range": f"bytes={start}-{stop - 1}"} if ref.span else {}
        answer = self.bucket.call("get_object", Bucket=self.bucket.name, Key=self._key, **part)
        with closing(answer["Body"]) as body:
            length = answer.get("ContentLength", stop - start)
            if version_of(answer.get("ETag", "")) != ref.version or length != stop - start:
                raise Trouble(*CHANGED)
            pieces = []
            while not self.is_over and (piece := body.read(_CHUNK)):
                pieces.append(piece)
                self.note_progress()
        data = b"".join(pieces)
        if len(data) != stop - start and not self.is_over:
            raise Trouble(*CUT_SHORT)
        if len(data) <= connector.MOST_BYTES:
            self.bucket.dispatcher.pace.note_answer(time.monotonic() - began)
        return data


class CachedRead(Read):
    """A read that a caller asked for: it counts in the stats, and goes through the disk cache if any."""

    _began = 0.0
    _is_hit = False

    def __init__(
        self, bucket: Bucket, prefix: str, ref: ObjectRef, stats: ReadStats, cache: DiskCache | None
    ) -> None:
        super().__init__(bucket, prefix, ref, stats)
        self._cache = cache

    def prepare(self) -> bool:
        is_first_look, self._began = not self._began, self._began or time.perf_counter()
        if self._cache and (data := self._cache.get(self.ref)) is not None:
            self._is_hit = True
            self.stats.cache_hits += is_first_look
            self.succeed(data)
            return False
        return super().prepare()

    def keep(self, result: bytes) -> None:
        if self._cache and not self._is_hit and self.ref.span is None:
            self._cache.put(self.ref, result)
        self.stats.reads += 1
        self.stats.seconds += time.perf_counter() - self._began


def _fits(data: bytes, version: bytes) -> bool:
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    # The ETag of an upload in parts is the digest of its parts' digests.
    return version == digest or version == hashlib.md5(digest, usedforsecurity=False).digest()
