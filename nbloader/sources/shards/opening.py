"""Opens a source, and tells shards of any format from plain files."""

from collections.abc import Callable
from typing import NamedTuple

from nbloader.options.spec import LoaderSpec
from nbloader.sources.files import Files
from nbloader.sources.index import Index, Note
from nbloader.sources.labelled import Labelled
from nbloader.sources.shards.reading import written_samples
from nbloader.storage.listing import Listing
from nbloader.storage.opening import open_store
from nbloader.storage.store import Store


class OpenedSource(NamedTuple):
    """A source's store and all that it lists."""

    store: Store
    listing: Listing
    notes: tuple[Note, ...] = ()


def open_source(source: str, spec: LoaderSpec) -> OpenedSource:
    store = open_store(source, spec)
    return OpenedSource(store, store.list())


def shard_samples(
    opened: OpenedSource, spec: LoaderSpec, label: Callable[[Files, LoaderSpec], Labelled]
) -> dict[str | None, Index] | None:
    """Returns every split of a source that holds shards, or None where its files are the samples."""
    return written_samples(opened.store, opened.listing, spec)
