"""The store for each scheme, inside the wrappers that it needs. A new kind of store is added here."""

from collections.abc import Callable

from nbloader.errors import SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.storage.local import LocalStore
from nbloader.storage.locations import scheme_of
from nbloader.storage.s3.store import S3Store, list_buckets
from nbloader.storage.store import Store

__all__ = ["list_buckets", "open_backend"]

_BACKENDS: dict[str, Callable[[str, LoaderSpec], Store]] = {"": LocalStore, "s3": S3Store}


def open_backend(root: str, spec: LoaderSpec) -> Store:
    """Returns the store of a normalised root. It makes no request, and the folder need not exist yet."""
    scheme = scheme_of(root)
    if scheme not in _BACKENDS:
        raise SourceError(
            f"{scheme}:// sources cannot be read. Use a folder or s3://bucket/prefix, with endpoint= for "
            "a server that speaks S3."
        )
    return _BACKENDS[scheme](root, spec)
