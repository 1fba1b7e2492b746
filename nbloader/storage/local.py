"""A folder on this machine, or on a file system mounted here."""

import itertools
import os
import stat
import struct
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from nbloader.errors import ReadError, SourceError, did_you_mean
from nbloader.progress import progress
from nbloader.spec import LoaderSpec
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.store import PAGE_NAMES, Page, ReadStats, Store
from nbloader.storage.threads import PerProcess, Pool

_READERS = PerProcess(lambda: Pool("file", 32))


class LocalStore(Store):
    def __init__(self, root: str, spec: LoaderSpec) -> None:
        self.root = root
        self.stats = ReadStats()

    @property
    def is_slow(self) -> bool:
        return False

    def list(self) -> Listing:
        self._require_folder()
        with progress("Listing") as advance:
            refs = []
            for ref in self._walk("", frozenset()):
                refs.append(ref)
                advance(1)
        if not refs:
            raise SourceError(f"{self.root} is empty. Name a folder that holds images.")
        return Listing.of(sorted(refs))

    def _walk(self, prefix: str, above: frozenset[tuple[int, int]]) -> Iterator[ObjectRef]:
        info = os.stat(self.url(prefix))
        if (info.st_dev, info.st_ino) in above:
            return
        for entry in list(os.scandir(self.url(prefix))):
            if os.path.isdir(entry):
                if not entry.name.startswith("."):
                    yield from self._walk(f"{prefix}{entry.name}/", above | {(info.st_dev, info.st_ino)})
            elif ref := self.stat(prefix + entry.name):
                yield ref

    def browse(self, cursor: str | None = None) -> Page:
        self._require_folder()
        first = int(cursor or 0)
        with os.scandir(self.root) as entries:
            page = list(itertools.islice(entries, first, first + PAGE_NAMES + 1))
        folders = {entry.name for entry in page[:PAGE_NAMES] if os.path.isdir(entry)}
        files = {entry.name for entry in page[:PAGE_NAMES]} - folders
        return Page(sorted(folders), sorted(files), str(first + PAGE_NAMES) if page[PAGE_NAMES:] else None)

    def _require_folder(self) -> None:
        if not os.path.isdir(self.root):
            parent, name = os.path.split(self.root)
            near = did_you_mean(name, os.listdir(parent)) if os.path.isdir(parent) else ""
            raise SourceError(f"There is no folder {self.root}.{near}")

    def stat(self, key: str) -> ObjectRef | None:
        with suppress(OSError):
            info = os.stat(self.url(key))
            if stat.S_ISREG(info.st_mode):
                return ObjectRef(key, info.st_size, struct.pack("<qq", info.st_mtime_ns, info.st_size))
        return None

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        return _READERS.get().submit(self.read, ref)

    def read(self, ref: ObjectRef) -> bytes:
        began = time.perf_counter()
        start, stop = ref.span or (0, ref.size)
        try:
            with open(self.url(ref.key), "rb") as file:
                file.seek(start)
                data = file.read(stop - start)
        except OSError as error:
            raise ReadError(f"{self.url(ref.key)} cannot be read: {error.strerror}.") from None
        self.stats.reads += 1
        self.stats.seconds += time.perf_counter() - began
        return data

    def write(self, key: str, data: bytes) -> None:
        path = Path(self.url(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f".{uuid.uuid4().hex}")
        unfinished.write_bytes(data)
        unfinished.replace(path)

    def delete(self, key: str) -> None:
        Path(self.url(key)).unlink(missing_ok=True)
