"""A prefix in a bucket."""

import hashlib
from concurrent.futures import Future
from functools import cache
from typing import Any

from nbloader.errors import ReadError, SourceError
from nbloader.spec import LoaderSpec
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.locations import split_bucket
from nbloader.storage.store import Page, ReadStats, Store
from nbloader.storage.threads import PerProcess, Pool

_READERS = PerProcess(lambda: Pool("s3", 32))


@cache
def _client(endpoint: str | None) -> Any:
    import boto3
    from botocore.config import Config

    return boto3.Session().client("s3", endpoint_url=endpoint, config=Config(max_pool_connections=32))


def list_buckets(spec: LoaderSpec) -> list[str]:
    return [bucket["Name"] for bucket in _client(spec.endpoint).list_buckets()["Buckets"]]


class S3Store(Store):
    def __init__(self, root: str, spec: LoaderSpec) -> None:
        self.root = root
        self.stats = ReadStats()
        self._endpoint = spec.endpoint
        self._bucket, prefix = split_bucket(root)
        self._prefix = prefix and prefix + "/"

    @property
    def is_slow(self) -> bool:
        return True

    def _call(self, operation: str, failure: type[Exception] = SourceError, **parameters: Any) -> Any:
        try:
            return getattr(_client(self._endpoint), operation)(Bucket=self._bucket, **parameters)
        except Exception as error:
            raise failure(f"{self.root}: {error}") from None

    def _ref(self, item: dict[str, Any]) -> ObjectRef:
        version = hashlib.md5(item["ETag"].encode()).digest()
        return ObjectRef(item["Key"][len(self._prefix) :], item["Size"], version)

    def list(self) -> Listing:
        refs, more = [], {}
        while True:
            page = self._call("list_objects_v2", Prefix=self._prefix, **more)
            refs += [self._ref(item) for item in page.get("Contents", []) if not item["Key"].endswith("/")]
            if not page["IsTruncated"]:
                break
            more = {"ContinuationToken": page["NextContinuationToken"]}
        if not refs:
            raise SourceError(f"There is nothing under {self.root}/.")
        return Listing.of(refs)

    def browse(self, cursor: str | None = None) -> Page:
        more = {"ContinuationToken": cursor} if cursor else {}
        page = self._call("list_objects_v2", Prefix=self._prefix, Delimiter="/", **more)
        folders = [item["Prefix"][len(self._prefix) : -1] for item in page.get("CommonPrefixes", [])]
        files = [self._ref(item).key for item in page.get("Contents", []) if item["Key"] != self._prefix]
        return Page(folders, files, page.get("NextContinuationToken"))

    def stat(self, key: str) -> ObjectRef | None:
        page = self._call("list_objects_v2", Prefix=self._prefix + key, MaxKeys=1)
        return next((ref for ref in map(self._ref, page.get("Contents", [])) if ref.key == key), None)

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        return _READERS.get().submit(self._get, ref)

    def _get(self, ref: ObjectRef) -> bytes:
        part = {"Range": f"bytes={ref.span[0]}-{ref.span[1] - 1}"} if ref.span else {}
        self.stats.reads += 1
        self.stats.requests += 1
        return self._call("get_object", ReadError, Key=self._prefix + ref.key, **part)["Body"].read()

    def write(self, key: str, data: bytes) -> None:
        self._call("put_object", ReadError, Key=self._prefix + key, Body=data)

    def delete(self, key: str) -> None:
        self._call("delete_object", ReadError, Key=self._prefix + key)
