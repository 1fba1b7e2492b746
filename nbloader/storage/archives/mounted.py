"""A folder of several archives, as if each were unpacked into a folder of its own name."""

import re
from collections.abc import Mapping
from concurrent.futures import Future

from nbloader.storage.archives.store import ArchiveStore
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.store import Store, StoreWrapper


class MountedArchives(StoreWrapper):
    """Shows the member a.jpg of cat.zip as cat/a.jpg, beside the folder's other files.

    Args:
        folder: The store in which the archives lie.
        archives: The store that each folder stands for. None of those folders lies in another.
        neighbours: The folder's other files. One of them wins over a member of the same key.
    """

    def __init__(self, folder: Store, archives: Mapping[str, ArchiveStore], neighbours: Listing) -> None:
        super().__init__(folder)
        self._archives = dict(archives)
        self._neighbours = neighbours
        self._neighbour_keys = frozenset(neighbours.keys)

    def _located(self, key: str) -> tuple[Store, str]:
        """Returns the store that holds a key, and the key there."""
        if key not in self._neighbour_keys:
            for slash in re.finditer("/", key):
                if archive := self._archives.get(key[: slash.start()]):
                    return archive, key[slash.end() :]
        return self.inner, key

    @property
    def is_slow(self) -> bool:
        return any(archive.is_slow for archive in self._archives.values())

    def list(self) -> Listing:
        neighbours = self._neighbours
        refs = {neighbours.keys[row]: neighbours.ref(row) for row in range(len(neighbours))}
        for name, archive in self._archives.items():
            members = archive.list()
            for ref in map(members.ref, range(len(members))):
                key = f"{name}/{ref.key}"
                refs.setdefault(key, ref._replace(key=key))
        return Listing.of(refs[key] for key in sorted(refs))

    def stat(self, key: str) -> ObjectRef | None:
        store, inner = self._located(key)
        ref = store.stat(inner)
        return ref and ref._replace(key=key)

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        store, key = self._located(ref.key)
        return store.fetch(ref._replace(key=key))

    def peek(self, ref: ObjectRef) -> Future[bytes]:
        store, key = self._located(ref.key)
        return store.peek(ref._replace(key=key))

    def read(self, ref: ObjectRef) -> bytes:
        store, key = self._located(ref.key)
        return store.read(ref._replace(key=key))

    def url(self, key: str) -> str:
        store, inner = self._located(key)
        return store.url(inner)
