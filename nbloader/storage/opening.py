"""From what a user typed to a store."""

import os

from nbloader.errors import SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.storage.backends import list_buckets, open_backend
from nbloader.storage.listing import ObjectRef
from nbloader.storage.locations import normalize_source, scheme_of
from nbloader.storage.store import Store

__all__ = ["list_buckets", "normalize_source", "open_file", "open_store"]


def open_store(source: str, spec: LoaderSpec) -> Store:
    """Makes no request, and the folder need not exist yet."""
    return open_backend(normalize_source(source), spec)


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
