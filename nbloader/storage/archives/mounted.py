"""A folder of several archives, as if each were unpacked into a folder of its own name."""

import re
from collections.abc import Mapping

from nbloader.storage.archives.store import ArchiveStore
from nbloader.storage.listing import Listing
from nbloader.storage.store import RoutingStore, Store, StoreWrapper


class MountedArchives(RoutingStore, StoreWrapper):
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
