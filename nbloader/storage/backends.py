"""The store for each scheme, inside the wrappers that it needs. A new kind of store is added here."""

from collections.abc import Callable

from nbloader.errors import SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.storage.cache.listings import SavedListingStore
from nbloader.storage.cache.store import CachingStore
from nbloader.storage.local import LocalStore
from nbloader.storage.locations import scheme_of
from nbloader.storage.retrying import RetryingStore
from nbloader.storage.s3.access import S3Settings
from nbloader.storage.s3.store import S3Store
from nbloader.storage.store import Store

#: Each of these lies across a network, so it gets retries and the disk cache.
_REMOTE_STORES: dict[str, Callable[[str, LoaderSpec], Store]] = {
    "s3": lambda root, spec: S3Store(root, S3Settings.of(spec)),
}


def open_backend(root: str, spec: LoaderSpec) -> Store:
    """Returns the store of a normalised root. It makes no request, and the folder need not exist yet."""
    scheme = scheme_of(root)
    if not scheme:
        return SavedListingStore(LocalStore(root), spec.cache_dir, spec.refresh)
    if scheme not in _REMOTE_STORES:
        raise SourceError(
            f"{scheme}:// sources cannot be read. Use a folder or s3://bucket/prefix, with endpoint= for "
            "a server that speaks S3."
        )
    store: Store = RetryingStore(_REMOTE_STORES[scheme](root, spec), spec.read_timeout)
    store = SavedListingStore(store, spec.cache_dir, spec.refresh)
    return CachingStore(store, spec.cache_dir, spec.cache_size) if spec.cache in ("auto", "disk") else store


def list_buckets(spec: LoaderSpec) -> list[str]:
    server = S3Store("s3://", S3Settings.of(spec))
    return RetryingStore(server, spec.read_timeout).ask("The buckets", server.bucket_names)
