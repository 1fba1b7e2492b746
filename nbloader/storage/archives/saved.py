"""What is made from an archive once and kept in the cache's folder: its index, and its unpacked copy.

Each file is named after the archive's location and version, so it is never stale. It is made under a lock,
so that of several ranks one makes it, and it gets its name only when it is whole.
"""

import io
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from nbloader.errors import ReadError, SourceError, warn
from nbloader.formatting import byte_size
from nbloader.options.spec import LoaderSpec
from nbloader.resources import POLL_SECONDS
from nbloader.storage.archives.readers import Advance, for_each
from nbloader.storage.cache.folder import cache_folder, free_bytes, free_room, make_inside, name_for
from nbloader.storage.listing import ObjectRef
from nbloader.storage.local import BINARY, read_part, replacing
from nbloader.storage.store import LIST_AGAIN, Store, StoreWrapper, future_of

Arrays = dict[str, np.ndarray]
#: Writes the unpacked copy of an object to a file. The same object must always give the same bytes.
Unpacker = Callable[[Store, ObjectRef, IO[bytes], Advance], None]

_DAY = 24 * 3600.0
_INDEX_LIFE_SECONDS, _IDLE_COPY_SECONDS = 30 * _DAY, _DAY
_CHECK_ROOM_EVERY = 16 * 2**20
_DAMAGED = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile)


def _path_for(cache_dir: str | None, folder: str, store: Store, ref: ObjectRef, kind: str = "") -> Path:
    version = name_for(str(ref.size), ref.version)
    return cache_folder(cache_dir) / folder / name_for(f"{kind} {store.identity}/{ref.key}") / version


@contextmanager
def _lock_on(path: Path, advance: Advance) -> Iterator[None]:
    """Holds the lock of a file that is to be made. The wait can be cancelled through `advance`."""
    from filelock import FileLock, Timeout

    make_inside(path.parents[2], path.parent)
    with ExitStack() as stack:
        lock = FileLock(path.with_name("lock"))
        while not lock.is_locked:
            advance(0)
            with suppress(Timeout):
                stack.enter_context(lock.acquire(POLL_SECONDS))
        yield


def _delete_other_versions(path: Path) -> None:
    """Also deletes what a killed process has left."""
    for other in path.parent.iterdir():
        if other.name not in (path.name, "lock"):
            other.unlink(missing_ok=True)


def _unused(kind_folder: Path, seconds: float) -> list[Path]:
    """Returns the folders of archives that nobody has opened for so long, the oldest first."""
    with suppress(OSError):
        uses = sorted((folder.stat().st_mtime, folder) for folder in kind_folder.iterdir())
        return [folder for used, folder in uses if time.time() - used > seconds]
    return []


# Indexes


def saved_index(
    store: Store,
    ref: ObjectRef,
    cache_dir: str | None,
    kind: str,
    names: Sequence[str],
    make: Callable[[], Arrays],
    advance: Advance,
) -> Arrays:
    """Returns the named arrays of an index of one kind. It is made only where no sound one is saved."""
    with ExitStack() as stack:
        path = None
        try:
            wanted = _path_for(cache_dir, "indexes", store, ref, kind)
            stack.enter_context(_lock_on(wanted, advance))
            path = wanted
        except ImportError:  # a local loader runs with torch, torchvision, NumPy and Pillow alone
            pass
        except OSError as error:
            _warn_unsaved(kind, cache_dir, error)
        if path:
            with suppress(*_DAMAGED):  # the file's own checksums show damage
                os.utime(path.parent)
                with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
                    return {name: saved[name] for name in names}
        arrays = make()
        try:
            if path:
                _save(path, arrays)
        except OSError as error:
            _warn_unsaved(kind, cache_dir, error)
        return {name: arrays[name] for name in names}


def _save(path: Path, arrays: Any) -> None:
    if free_bytes(path.parent) < 2 * sum(array.nbytes for array in arrays.values()):
        raise OSError(0, "Its disk is full")
    _delete_other_versions(path)
    with replacing(path) as file:
        np.savez(file, **arrays)


def delete_unused_indexes(cache_dir: str | None) -> None:
    with suppress(ImportError):
        for folder in _unused(cache_folder(cache_dir) / "indexes", _INDEX_LIFE_SECONDS):
            shutil.rmtree(folder, ignore_errors=True)


def _warn_unsaved(kind: str, cache_dir: str | None, error: OSError) -> None:
    if kind == "tar":
        warn(
            f"The index of a tar cannot be saved in {cache_folder(cache_dir)}: {error.strerror}. So each "
            "load scans it again. Name another folder with cache_dir=."
        )


# Unpacked copies


class UnpackedStore(StoreWrapper):
    """A store in which a span of a .tar.gz or a Parquet file is a span of its unpacked copy.

    A copy that is missing, as on another machine of a cluster, is unpacked again at the first read.
    """

    def __init__(self, packed: Store, spec: LoaderSpec, unpacker: Unpacker) -> None:
        super().__init__(packed)
        self._unpacker = unpacker
        self._cache_dir, self._cache_size = spec.cache_dir, spec.cache_size
        self._paths: dict[tuple[str, bytes], str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_paths": {}}  # another machine has its own cache folder

    @property
    def is_slow(self) -> bool:
        return False

    def path_of(self, ref: ObjectRef) -> Path:
        return _path_for(self._cache_dir, "unpacked", self, ref)

    def unpack(self, refs: Sequence[ObjectRef], size_of: Callable[[ObjectRef], int]) -> None:
        """Makes the copies that are missing, once it is known that there is room for them all."""
        missing = []
        for ref in refs:
            try:
                os.utime(self.path_of(ref).parent)
                make_inside(self.path_of(ref).parents[2], self.path_of(ref).parent)
                self.path_of(ref).stat()
            except OSError:
                missing.append(ref)
        if missing:
            sizes = for_each("Measuring", missing, lambda ref, _: size_of(ref))
            begun = sum(_bytes_in(self.path_of(ref).parent) for ref in missing)  # by another rank
            self._require_room(sum(sizes) - begun, missing, needed=sum(sizes))
            for_each("Unpacking", missing, self._unpack_one)

    def _unpack_one(self, ref: ObjectRef, advance: Advance) -> None:
        path, whole = self.path_of(ref), ref._replace(span=None)
        try:
            with _lock_on(path, advance):
                if not path.exists():
                    _delete_other_versions(path)
                    with replacing(path) as file:
                        copy: Any = _CheckedWriter(file, lambda more: self._require_room(more, [ref]))
                        self._unpacker(self.inner, whole, copy, advance)
                        file.flush()
                        os.fsync(file.fileno())
        except OSError as error:
            raise SourceError(
                f"{self.url(ref.key)} cannot be unpacked into {path.parents[1]}: {error.strerror}. Name a "
                "folder of yours that has room with cache_dir=."
            ) from None

    def _require_room(self, more: int, refs: Sequence[ObjectRef], needed: int | None = None) -> None:
        """Makes room for more bytes by deleting copies that are long unused, or raises."""
        folder = self.path_of(refs[0]).parents[1]
        room, is_capped = free_room(folder), False
        if self._cache_size is not None:
            allowed = self._cache_size - sum(map(_bytes_in, folder.glob("*")))
            room, is_capped = min(room, allowed), allowed < room
        unused = _unused(folder, _IDLE_COPY_SECONDS) if room < more else []
        if room + sum(map(_bytes_in, unused)) < more:
            begun = sum(_bytes_in(self.path_of(ref).parent) for ref in refs)
            what = self.url(refs[0].key) if len(refs) == 1 else self.root
            raise SourceError(
                f"Unpacking {what} needs at least {byte_size(needed or begun + more)}, and {folder} has room "
                f"for {byte_size(max(room + begun, 0))}. Name a folder on a larger disk with cache_dir="
                + (", or raise cache_size." if is_capped else ".")
            )
        while room < more:
            room += _bytes_in(unused[0])
            shutil.rmtree(unused.pop(0), ignore_errors=True)

    def open_copy(self, ref: ObjectRef) -> IO[bytes]:
        return open(self._descriptor(ref), "rb")

    def _descriptor(self, ref: ObjectRef) -> int:
        if not (path := self._paths.get((ref.key, ref.version))):
            path = self._paths[ref.key, ref.version] = str(self.path_of(ref))
        try:
            return os.open(path, os.O_RDONLY | BINARY)
        except FileNotFoundError:
            self._unpack_one(ref, lambda count: None)
            return os.open(path, os.O_RDONLY | BINARY)

    def read(self, ref: ObjectRef) -> bytes:
        if ref.span is None:
            return self.inner.read(ref)
        began, (start, stop) = time.perf_counter(), ref.span
        descriptor = self._descriptor(ref)
        try:
            data = read_part(descriptor, start, stop - start)
        finally:
            os.close(descriptor)
        if len(data) != stop - start:
            self.path_of(ref).unlink(missing_ok=True)
            raise ReadError(f"The unpacked copy of {self.url(ref.key)} was cut short. {LIST_AGAIN}")
        self.stats.reads += 1
        self.stats.seconds += time.perf_counter() - began
        return data

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        return future_of(self.read, ref)

    def peek(self, ref: ObjectRef) -> Future[bytes]:
        return self.fetch(ref)

    def cache_has_room(self, size: int) -> bool:
        return True

    def describe_cache(self) -> str:
        return f"unpacked on disk, in {cache_folder(self._cache_dir)}"


class _CheckedWriter(io.RawIOBase):
    """Asks for room as it writes, since an archive may not tell its true size beforehand."""

    def __init__(self, file: IO[bytes], require_room: Callable[[int], None]) -> None:
        self._file, self._require_room = file, require_room
        self._written = self._checked = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        if self._written + size > self._checked + _CHECK_ROOM_EVERY:
            self._require_room(size)
            self._checked = self._written + size
        self._written += size
        return self._file.write(data)


def _bytes_in(folder: Path) -> int:
    size = 0
    with suppress(OSError):
        for file in folder.iterdir():
            size += file.stat().st_size
    return size
