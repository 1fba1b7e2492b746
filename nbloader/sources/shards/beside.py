"""Shows the files that lie beside a folder's one archive as if they lay in it, where they can label it."""

import numpy as np

from nbloader.sources.keys.files import OpenedSource
from nbloader.storage.listing import Listing
from nbloader.storage.store import RoutingStore, Store, StoreWrapper


class ArchiveAndNeighbours(RoutingStore, StoreWrapper):
    """Reads the neighbours from the folder, and every other key from the archive."""

    def __init__(self, archive: Store, folder: Store, neighbours: Listing) -> None:
        super().__init__(archive)
        self.archive, self._folder, self._neighbours = archive, folder, frozenset(neighbours.keys)

    def _located(self, key: str) -> tuple[Store, str]:
        if key in self._neighbours:
            return self._folder, key
        return self.archive, key


def with_neighbours(archive: OpenedSource, folder: Store, neighbours: Listing) -> OpenedSource:
    """Adds the neighbours to the archive's listing. A member of the same name wins."""
    is_new = [archive.store.stat(key) is None for key in neighbours.keys]
    neighbours = neighbours.take(np.flatnonzero(is_new))
    if not len(neighbours):
        return archive
    store = ArchiveAndNeighbours(archive.store, folder, neighbours)
    return archive._replace(store=store, listing=Listing.join([archive.listing, neighbours]))
