"""A prefix in a bucket. Each method makes one attempt, and RetryingStore makes the others."""

import builtins
import hashlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any

from nbloader.errors import SourceError, did_you_mean
from nbloader.progress import progress
from nbloader.resources import PerProcess, io_pool
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.locations import split_bucket
from nbloader.storage.s3 import connector
from nbloader.storage.s3.access import S3Settings
from nbloader.storage.s3.bucket import BucketConnection, ExpectedRefusal, shared_connection
from nbloader.storage.s3.faults import CHANGED, CUT_SHORT, is_directory_bucket, unreachable
from nbloader.storage.s3.listing import ListedPage, PrefixLister, nothing_under, page_in, version_of
from nbloader.storage.store import FaultKind, Page, ReadMonitor, ReadStats, RequestGroup, Store, StoreFault

_NO_BUCKET = ("NoSuchBucket", "InvalidBucketName")
_BARE_REFUSALS = ("400", "401", "403", "404", "405")
_CHUNK = 256 * 1024
_SMALL = 512 * 1024


class S3Store(Store):
    """Gives the objects below a prefix. What the server or the network does wrong raises a StoreFault."""

    def __init__(self, root: str, settings: S3Settings) -> None:
        self.root = root
        self.stats = ReadStats()
        self._settings = settings
        self._bucket, prefix = split_bucket(root)
        self._prefix = prefix and prefix + "/"
        self._connection = PerProcess(partial(shared_connection, self._bucket, settings))

    @property
    def connection(self) -> BucketConnection:
        return self._connection.get()

    @property
    def is_slow(self) -> bool:
        return True

    @property
    def identity(self) -> str:
        return f"{self._server()} {self.root}"

    def _server(self) -> str:
        """Returns the endpoint, which a profile may name, or nothing for Amazon S3."""
        return self._settings.endpoint or self.connection.client().endpoint or ""

    def list(self) -> Listing:
        return self.list_with(RequestGroup())

    def list_with(self, requests: RequestGroup) -> Listing:
        is_ordered = not is_directory_bucket(self._bucket)
        with progress("Listing") as advance:
            listing = PrefixLister(self._list_page, requests, self._prefix, is_ordered).list(advance)
        if not len(listing):
            prefix = self._prefix[:-1]
            raise nothing_under(self._bucket, prefix, lambda text: requests.call(partial(self._look, text)))
        return listing

    def browse(self, cursor: str | None = None) -> Page:
        skip = len(self._prefix)
        while True:
            page = self._look(self._prefix, cursor)
            files = [key[skip:] for key in page.keys if key != self._prefix]
            if files or page.folders or not page.next_token:
                return Page([folder[skip:-1] for folder in page.folders], files, page.next_token)
            cursor = page.next_token

    def _look(self, beginning: str, cursor: str | None = None) -> ListedPage:
        """Returns the first names that begin with a text. After deletions, S3 may send empty pages."""
        while True:
            page = self._list_page(Prefix=beginning, Delimiter="/", ContinuationToken=cursor)
            if page.keys or page.folders or not page.next_token:
                return page
            cursor = page.next_token

    def _list_page(self, **query: Any) -> ListedPage:
        answer = self._call("list_objects_v2", **{name: value for name, value in query.items() if value})
        if (page := page_in(answer)) is None:
            kind = unreachable(self.connection.has_answered)
            raise StoreFault(kind, "the answer is not S3's", "Check endpoint= and any proxy.")
        return page

    def stat(self, key: str) -> ObjectRef | None:
        try:
            answer = self._call("head_object", *_BARE_REFUSALS, Key=self._prefix + key)
        except ExpectedRefusal:
            # A refused HEAD gives no reason, not even whether it is the key or the bucket that is missing.
            try:
                answer = self._call("get_object", "NoSuchKey", Key=self._prefix + key)
            except ExpectedRefusal:
                return None
            answer["Body"].close()
        return ObjectRef(key, answer["ContentLength"], version_of(answer.get("ETag", "")))

    def reader(self, ref: ObjectRef) -> Callable[[ReadMonitor], bytes]:
        return _ObjectReader(self.connection, self._prefix + ref.key, ref, self.stats).attempt

    def read(self, ref: ObjectRef) -> bytes:
        return self.reader(ref)(ReadMonitor())

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        return io_pool().submit(self.read, ref)

    def write(self, key: str, data: bytes) -> None:
        self._call("put_object", Key=self._prefix + key, Body=data)

    def create(self, key: str, data: bytes) -> bool:
        refusals = "PreconditionFailed", "NotImplemented"
        try:
            self._call("put_object", *refusals, Key=self._prefix + key, Body=data, IfNoneMatch="*")
        except ExpectedRefusal as refusal:
            return refusal.code == "NotImplemented" and super().create(key, data)
        return True

    def delete(self, key: str) -> None:
        self._call("delete_object", Key=self._prefix + key)

    def _call(self, operation: str, *expecting: str, **parameters: Any) -> Any:
        self.stats.requests += 1
        try:
            return self.connection.call(operation, expecting + _NO_BUCKET, Bucket=self._bucket, **parameters)
        except ExpectedRefusal as refusal:
            if refusal.code not in _NO_BUCKET:
                raise
        hint = ""
        with suppress(StoreFault):  # Few roles may list the buckets.
            hint = did_you_mean(self._bucket, self.bucket_names())
        place = f" at {server}" if (server := self._server()) else ""
        raise SourceError(f"There is no bucket {self._bucket!r}{place}.{hint or ' Check its name.'}")

    def bucket_names(self) -> builtins.list[str]:
        """Returns the sorted names of all the buckets of this store's account."""
        return sorted(bucket["Name"] for bucket in self.connection.call("list_buckets").get("Buckets", []))


class _ObjectReader:
    """Reads one object, or a span of one. It gives exactly the bytes that were listed, or raises.

    The first attempt is the connector's, which is cheap and shows no ETag. Any further one is boto3's.
    """

    _is_first = True
    _connector_began: float | None = None
    _doubted: bytes | None = None  # what the connector gave, if it was not what the ETag says

    def __init__(self, bucket: BucketConnection, key: str, ref: ObjectRef, stats: ReadStats) -> None:
        self._bucket, self._key, self._ref, self._stats = bucket, key, ref, stats

    def attempt(self, monitor: ReadMonitor) -> bytes:
        is_first, self._is_first = self._is_first, False
        # The connector shows no progress, so on a slow line a large object would seem to have stalled.
        most = connector.MOST_BYTES if monitor.is_line_fast else _SMALL
        suits = is_first and self._ref.span is None and 0 < self._ref.size <= most
        if suits and self._bucket.start_connector():
            if (data := self._through_connector(monitor)) is not None:
                return data
            if monitor.is_over:
                return b""  # Nobody will see it.
        data = self._through_boto(monitor)
        if data == self._doubted:
            self._bucket.has_opaque_etags = True
        elif self._connector_began and not monitor.failures and not monitor.is_over:
            self._bucket.connector.note_failure(self._connector_began)
        return data

    def _through_connector(self, monitor: ReadMonitor) -> bytes | None:
        bucket, ref = self._bucket, self._ref
        self._connector_began = time.monotonic()
        self._stats.requests += 1
        data = bucket.connector.get(self._key)
        if data is None:
            monitor.note_fault()
            return None
        bucket.has_answered = True
        if len(data) == ref.size and (bucket.has_opaque_etags or _has_digest(data, ref.version)):
            return data
        self._doubted = data
        return None

    def _through_boto(self, monitor: ReadMonitor) -> bytes:
        bucket, ref = self._bucket, self._ref
        start, stop = ref.span or (0, ref.size)
        if ref.span and start == stop:
            return b""
        part = {"Range": f"bytes={start}-{stop - 1}"} if ref.span else {}
        self._stats.requests += 1
        try:
            answer = bucket.call("get_object", _NO_BUCKET, Bucket=bucket.name, Key=self._key, **part)
        except ExpectedRefusal:
            fix = "Check its name, and endpoint= if any."
            raise StoreFault(FaultKind.PERMANENT, "there is no such bucket", fix) from None
        with closing(answer["Body"]) as body:
            length = answer.get("ContentLength", stop - start)
            if version_of(answer.get("ETag", "")) != ref.version or length != stop - start:
                raise StoreFault(*CHANGED)
            pieces = []
            try:
                while not monitor.is_over and (piece := body.read(_CHUNK)):
                    pieces.append(piece)
                    monitor.note_progress()
            except Exception as error:
                raise bucket.fault_of(error) or error from None
        data = b"".join(pieces)
        if len(data) != stop - start and not monitor.is_over:
            raise StoreFault(*CUT_SHORT)
        return data


def _has_digest(data: bytes, version: bytes) -> bool:
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    # The ETag of an upload in parts is the digest of its parts' digests.
    return version == digest or version == hashlib.md5(digest, usedforsecurity=False).digest()
