"""What a source and its options give. A source is listed once, and the preview's images are fetched once."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from nbloader.api import loaders_over
from nbloader.delivery.transfer import check_device
from nbloader.loader.loader import Loader
from nbloader.notebook.widgets.jobs import Job
from nbloader.options.spec import OPTIONS, LoaderSpec
from nbloader.reports.card import Card
from nbloader.reports.gathering import spread_rows
from nbloader.reports.preview import Preview, preview
from nbloader.sources.finding import find_samples
from nbloader.sources.index import Index
from nbloader.storage.listing import ObjectRef
from nbloader.storage.store import Store

PREVIEWED = 8
_MOST_KEPT = 64
#: Options of these groups cannot change which samples are found.
_AFTER_FINDING = ("Images", "Batches", "Delivery")

Splits = dict[str | None, Index]
Loaders = dict[str | None, Loader]


@dataclass
class Look:
    loaders: Loaders  # untouched, and ready to be bound
    name: str
    card: Card
    preview: Preview


class Survey:
    def __init__(self) -> None:
        self._found: tuple[list[Any], Splits] | None = None  # with the options that found them
        self._reads: dict[tuple[str, ObjectRef], Future[bytes]] = {}

    def look(self, spec: LoaderSpec, name: str, job: Job) -> Look:
        check_device(spec.device)
        splits = self._splits(spec)
        job.report("Fetching images")
        on_kept_reads: Splits = {
            split: replace(index, store=_Remembering(index.store, self._reads))  # type: ignore[arg-type]
            for split, index in splits.items()
        }
        trial = loaders_over(on_kept_reads, spec)
        main: Any = trial.get("train", next(iter(trial.values())))
        count = len(main.dataset)
        # Fetched now, so that no cell waits for S3.
        list(main.dataset.pipeline.fetched([*spread_rows(count, PREVIEWED), *range(min(count, 2))]))
        with job.between_cells():
            job.report("Drawing")
            return Look(loaders_over(splits, spec), name, Card(trial, name), preview(main, count=PREVIEWED))

    def _splits(self, spec: LoaderSpec) -> Splits:
        deciding = [name for name, option in OPTIONS.items() if option.group not in _AFTER_FINDING]
        settings, found = [getattr(spec, name) for name in ["source", *deciding]], self._found
        if found is None or found[0] != settings:
            found = self._found = settings, find_samples(spec)
        return found[1]


class _Remembering:
    """A store that keeps its first reads, whatever the loader's `cache` says."""

    def __init__(self, store: Store, reads: dict[tuple[str, ObjectRef], Future[bytes]]) -> None:
        self._store, self._reads = store, reads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        key = self._store.root, ref
        read = self._reads.get(key)
        if read is None or not read.done() or read.cancelled() or read.exception():
            if len(self._reads) >= _MOST_KEPT:
                self._reads.clear()
            read = self._reads[key] = self._store.fetch(ref)
        return read

    read = Store.read
