"""From what a user typed to a store."""

import os
from collections.abc import Callable

from nbloader.errors import SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.storage.listing import ObjectRef
from nbloader.storage.local import LocalStore
from nbloader.storage.locations import normalize_source, scheme_of
from nbloader.storage.s3.store import S3Store, list_buckets
from nbloader.storage.store import Store

__all__ = ["list_buckets", "normalize_source", "open_file", "open_store"]

#: The back end of each scheme. It gets the normalised root and the options.
_BACK_ENDS: dict[str, Callable[[str, LoaderSpec], Store]] = {
    "": LocalStore,
    "s3": S3Store,
}


def open_store(source: str, spec: LoaderSpec) -> Store:
    """Makes no request, and the folder need not exist yet."""
    root = normalize_source(source)
    scheme = scheme_of(root)
    if scheme not in _BACK_ENDS:
        raise SourceError(
            f"{scheme}:// sources cannot be read. Use a folder or s3://bucket/prefix, with endpoint= for "
            "a server that speaks S3."
        )
    return _BACK_ENDS[scheme](root, spec)


def open_file(location: str, spec: LoaderSpec) -> tuple[Store, ObjectRef]:
    """One file, and the store of its folder."""
    location = normalize_source(location)
    folder, name = location.rsplit("/", 1) if scheme_of(location) else os.path.split(location)
    if folder.endswith(":/"):
        raise SourceError(f"{location} names no file. Add the file's key.")
    store = open_store(folder, spec)
    ref = store.stat(name)
    if ref is None:
        raise SourceError(f"There is no file {location}.{store.suggest(name) or ' Check the path.'}")
    return store, ref
