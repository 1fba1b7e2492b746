"""A prefix in a bucket."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from nbloader.errors import SourceError, did_you_mean
from nbloader.options.spec import LoaderSpec
from nbloader.progress import progress
from nbloader.resources import PerProcess, result_of
from nbloader.storage.cache.listings import SavedListing
from nbloader.storage.cache.objects import DiskCache
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.locations import split_bucket
from nbloader.storage.s3.access import Access
from nbloader.storage.s3.bucket import Bucket, shared_bucket
from nbloader.storage.s3.calls import (
    Call,
    Delete,
    FindEndpoint,
    ListBuckets,
    ListPage,
    NoSuchBucket,
    Put,
    Stat,
)
from nbloader.storage.s3.lister import Lister
from nbloader.storage.s3.missing import nothing_under
from nbloader.storage.s3.pages import ListedPage
from nbloader.storage.s3.read import CachedRead
from nbloader.storage.s3.spans import Downloads
from nbloader.storage.store import Page, ReadStats, Store


def list_buckets(spec: LoaderSpec) -> list[str]:
    return _bucket_names(Access.of(spec))


def _bucket_names(access: Access) -> list[str]:
    answer = ListBuckets(shared_bucket("", access), "The buckets", ReadStats(), "list_buckets").wait()
    return sorted(bucket["Name"] for bucket in answer.get("Buckets", []))


class _Live(NamedTuple):
    """The part of a store that belongs to one process."""

    bucket: Bucket
    identity: str  # the source and its server
    cache: DiskCache | None
    downloads: Downloads | None


class S3Store(Store):
    def __init__(self, root: str, spec: LoaderSpec) -> None:
        self.root = root
        self.stats = ReadStats()
        self._access = Access.of(spec)
        self._bucket_name, prefix = split_bucket(root)
        self._prefix = prefix and prefix + "/"
        self._uses_cache = spec.cache in ("auto", "disk")
        self._cache_dir, self._cache_size, self._refresh = spec.cache_dir, spec.cache_size, spec.refresh
        self._server = self._access.endpoint
        self._made: PerProcess[list[_Live]] = PerProcess(list)

    @property
    def _live(self) -> _Live:
        made = self._made.get()
        if not made:
            made.append(self._go_live())
        return made[0]

    def _go_live(self) -> _Live:
        bucket = shared_bucket(self._bucket_name, self._access)
        if self._server is None:  # a profile may name one
            self._server = FindEndpoint(bucket, self.root, ReadStats()).wait()
        identity = f"{self._server} {self.root}"
        cache = DiskCache(identity, self._cache_dir, self._cache_size) if self._uses_cache else None
        downloads = Downloads(bucket, self._prefix, self.stats, cache) if cache else None
        return _Live(bucket, identity, cache, downloads)

    @property
    def is_slow(self) -> bool:
        return True

    def list(self) -> Listing:
        listing = self._saved_listing().or_else(self._list_anew)
        if cache := self._live.cache:
            cache.keep_only(listing)
        return listing

    def _saved_listing(self) -> SavedListing:
        return SavedListing(self._live.identity, self._cache_dir, self._refresh)

    def _list_anew(self) -> Listing:
        is_ordered = not self._bucket_name.endswith("--x-s3")  # a directory bucket lists in any order
        with progress("Listing") as advance, self._naming_nearest_bucket():
            listing = Lister(self._ask_for_page, self._prefix, is_ordered).list(advance)
        if not len(listing):
            raise nothing_under(self._bucket_name, self._prefix[:-1], self._look)
        return listing

    def _ask_for_page(self, **query: Any) -> Future[ListedPage]:
        return ListPage(self._live.bucket, self.root, self.stats, **query).start()

    def _look(self, beginning: str, cursor: str | None = None) -> ListedPage:
        with self._naming_nearest_bucket():
            return result_of(self._ask_for_page(Prefix=beginning, Delimiter="/", ContinuationToken=cursor))

    @contextmanager
    def _naming_nearest_bucket(self) -> Iterator[None]:
        try:
            yield
        except NoSuchBucket:
            hint = ""
            with suppress(SourceError):  # few roles may list the buckets
                hint = did_you_mean(self._bucket_name, _bucket_names(self._access))
            place = f" at {self._server}" if self._server else ""
            raise SourceError(
                f"There is no bucket {self._bucket_name!r}{place}.{hint or ' Check its name.'}"
            ) from None

    def browse(self, cursor: str | None = None) -> Page:
        page, skip = self._look(self._prefix, cursor), len(self._prefix)
        files = [key[skip:] for key in page.keys if key != self._prefix]
        return Page([folder[skip:-1] for folder in page.folders], files, page.next_token)

    def stat(self, key: str) -> ObjectRef | None:
        with self._naming_nearest_bucket():
            found = Stat(self._live.bucket, self.url(key), self.stats, self._prefix + key).wait()
        return found and ObjectRef(key, *found)

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        live = self._live
        if ref.span and live.downloads:
            return live.downloads.read(ref)
        return CachedRead(live.bucket, self._prefix, ref, self.stats, live.cache).start()

    def write(self, key: str, data: bytes) -> None:
        self._change(Put, key, "put_object", Body=data)

    def delete(self, key: str) -> None:
        self._change(Delete, key, "delete_object")

    def _change(self, kind: type[Call], key: str, operation: str, **parameters: Any) -> None:
        bucket = self._live.bucket
        with self._naming_nearest_bucket():
            kind(bucket, self.url(key), self.stats, operation, Key=self._prefix + key, **parameters).wait()
        self._saved_listing().forget()

    def cache_has_room(self, size: int) -> bool:
        cache = self._live.cache
        return bool(cache and cache.has_room(size))

    def describe_cache(self) -> str | None:
        cache = self._live.cache
        return cache.describe() if cache else None
