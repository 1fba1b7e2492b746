"""A folder on this machine, or on a file system mounted here."""

import itertools
import os
import stat
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from nbloader.errors import ReadError, SourceError, did_you_mean
from nbloader.options.spec import LoaderSpec
from nbloader.progress import progress
from nbloader.resources import PerProcess, ThreadPool
from nbloader.storage.cache.listings import SavedListing
from nbloader.storage.files import BINARY, read_part, replacing
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.mounts import remote_devices
from nbloader.storage.store import LIST_AGAIN, PAGE_NAMES, Page, ReadStats, Store
from nbloader.storage.walking import unlistable, version_of, walk

_READERS = PerProcess(lambda: ThreadPool("file", 32))


class LocalStore(Store):
    def __init__(self, root: str, spec: LoaderSpec) -> None:
        self.root = root
        self.stats = ReadStats()
        self._saved = SavedListing(root, spec.cache_dir, spec.refresh)
        self._has_remote_links = False

    @property
    def is_slow(self) -> bool:
        return self._has_remote_links or self._is_remote

    @cached_property
    def _is_remote(self) -> bool:
        return os.path.exists(self.root) and os.stat(self.root).st_dev in remote_devices()

    def list(self) -> Listing:
        self._require_folder()
        return self._saved.or_else(self._walk)

    def _walk(self) -> Listing:
        with progress("Listing") as advance:
            listing, self._has_remote_links = walk(self.root, advance)
        if not len(listing):
            raise SourceError(f"{self.root} is empty. Name a folder that holds images.")
        return listing

    def browse(self, cursor: str | None = None) -> Page:
        self._require_folder()
        first = int(cursor or 0)
        try:
            with os.scandir(self.root) as entries:
                page = list(itertools.islice(entries, first, first + PAGE_NAMES + 1))
        except OSError as error:
            raise unlistable(self.root, error) from None
        folders = {entry.name for entry in page[:PAGE_NAMES] if os.path.isdir(entry)}
        files = {entry.name for entry in page[:PAGE_NAMES]} - folders
        return Page(sorted(folders), sorted(files), str(first + PAGE_NAMES) if page[PAGE_NAMES:] else None)

    def _require_folder(self) -> None:
        try:
            if stat.S_ISDIR(os.stat(self.root).st_mode):
                return
        except (FileNotFoundError, NotADirectoryError):
            raise SourceError(f"There is no folder {self.root}.{_nearest_folder(Path(self.root))}") from None
        except OSError as error:
            raise unlistable(self.root, error) from None
        raise SourceError(f"{self.root} is a file. Name a folder, such as {os.path.dirname(self.root)}.")

    def stat(self, key: str) -> ObjectRef | None:
        try:
            info = os.stat(self.url(key))
        except PermissionError as error:
            raise SourceError(_unreadable(self.url(key), error)) from None
        except OSError:
            return None
        return ObjectRef(key, info.st_size, version_of(info)) if stat.S_ISREG(info.st_mode) else None

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        if self.is_slow:
            return _READERS.get().submit(self.read, ref)
        future: Future[bytes] = Future()
        try:
            future.set_result(self.read(ref))
        except ReadError as error:
            future.set_exception(error)
        return future

    def read(self, ref: ObjectRef) -> bytes:
        began = time.perf_counter()
        path = self.url(ref.key)
        start, stop = ref.span or (0, ref.size)
        try:
            descriptor = os.open(path, os.O_RDONLY | BINARY)
            try:
                data = read_part(descriptor, start, stop - start)
                info = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise ReadError(_unreadable(path, error)) from None
        # Some network file systems give an unchanged file another time at each look.
        is_same = version_of(info) == ref.version or (self.is_slow and info.st_size == ref.size)
        if not is_same or len(data) != stop - start:
            raise ReadError(f"{path} cannot be read: it has changed since the listing. {LIST_AGAIN}")
        self.stats.reads += 1
        self.stats.seconds += time.perf_counter() - began
        return data

    def write(self, key: str, data: bytes) -> None:
        path = Path(self.url(key))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(data)
        except OSError as error:
            raise _unwritable(path, error) from None
        self._saved.forget()

    def delete(self, key: str) -> None:
        try:
            Path(self.url(key)).unlink(missing_ok=True)
        except OSError as error:
            raise _unwritable(self.url(key), error) from None
        self._saved.forget()


def _unreadable(path: str, error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return f"{path} cannot be read: it was deleted after the listing. {LIST_AGAIN}"
    if isinstance(error, PermissionError):
        return f"You have no permission to read {path}. Ask its owner, or use chmod -R a+rX."
    return f"{path} cannot be read: {error.strerror}. Check that its disk is mounted."


def _unwritable(path: object, error: OSError) -> ReadError:
    return ReadError(f"{path} cannot be written: {error.strerror}. Name a folder of yours that has room.")


def _nearest_folder(missing: Path) -> str:
    """A sentence about the first name in the path that is not there."""
    while not os.path.isdir(missing.parent) and missing.parent != missing:
        missing = missing.parent
    with suppress(OSError), os.scandir(missing.parent) as entries:
        names = [entry.name for entry in itertools.islice(entries, 10 * PAGE_NAMES) if os.path.isdir(entry)]
        if hint := did_you_mean(missing.name, names):
            return hint
    return f" Check the path: it is right as far as {missing.parent}."
