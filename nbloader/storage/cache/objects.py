"""Objects' bytes on disk. An entry is named after a key, a size and a version, so it is never stale."""

import os
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nbloader.errors import warn
from nbloader.storage.cache.entries import checksums, entry_size, read_entry, write_entry
from nbloader.storage.cache.folder import cache_folder, make_inside, name_for, require_private
from nbloader.storage.cache.quota import JANITOR, LEDGER, Quota, on_disk
from nbloader.storage.listing import Listing, ObjectRef

_REST_SECONDS = 60.0
_LISTED = "listed"

_warned: dict[Path, object] = {}


class DiskCache:
    """The entries of one source, for one process. A fault of the disk costs speed and nothing else."""

    def __init__(self, source: str, cache_dir: str | None, limit: int | None) -> None:
        self._root = cache_folder(cache_dir)
        self._folder = self._root / "objects" / name_for(source)
        self._prefix = os.path.join(self._folder, "")
        self._quota = Quota(self._root, self._folder, limit)
        self._resting_until = 0.0
        self._is_trusted = False

    def get(self, ref: ObjectRef) -> bytes | None:
        path = self._prefix + _name_of(ref)
        try:
            if not self._is_trusted:
                require_private(self._root)
                self._is_trusted = True
            data = read_entry(path, ref)
        except OSError:
            return None
        if data is None:
            self._discard(path, ref)
        self._quota.note_use()
        return data

    def put(self, ref: ObjectRef, data: bytes) -> None:
        if not self._take_room(ref):
            return
        path = self._prefix + _name_of(ref)
        try:
            try:
                write_entry(path, data)
            except FileNotFoundError:  # the cache was cleared
                make_inside(self._root, self._folder)
                write_entry(path, data)
        except FileExistsError:
            self._quota.give_back(entry_size(ref.size))
        except OSError as error:
            self._discard(path, ref)
            self._rest(error)

    def put_pieces(self, ref: ObjectRef, pieces: Iterable[bytes]) -> None:
        """Writes a large object as it comes, in whole blocks. Of several processes, only one takes it."""
        from filelock import FileLock

        path = self._prefix + _name_of(ref)
        unfinished = f"{path}.part"
        try:
            make_inside(self._root, self._folder)
            with FileLock(f"{path}.lock", timeout=_REST_SECONDS):
                self._discard(unfinished, ref)  # left by a kill
                if os.path.exists(path) or not self._take_room(ref):
                    return
                try:
                    with open(unfinished, "wb") as file:
                        sums = []
                        for piece in pieces:
                            file.write(piece)
                            sums.append(checksums(piece))
                        file.writelines(sums)
                    os.replace(unfinished, path)
                finally:
                    self._discard(unfinished, ref)
        except TimeoutError:  # the process that has it is stuck, or on a slow line
            self._resting_until = time.monotonic() + _REST_SECONDS
        except OSError as error:
            self._rest(error)

    def has_room(self, size: int) -> bool:
        return time.monotonic() >= self._resting_until and self._quota.room() >= entry_size(size)

    def keep_only(self, listing: Listing) -> None:
        """If room is short and the source has changed, drops the entries that it no longer lists."""
        JANITOR.get().submit(self._prune, listing)

    def describe(self) -> str:
        from tqdm import tqdm

        used, limit = (tqdm.format_sizeof(size, "B") if size else "0B" for size in self._quota.usage())
        return f"{used} of {limit} on disk, in {self._root}"

    def _prune(self, listing: Listing) -> None:
        used, limit = self._quota.usage()
        if used < 0.8 * limit or not self._folder.exists():
            return
        require_private(self._root)
        digest = f"{zlib.crc32(listing.keys.text)}-{zlib.crc32(listing.versions.tobytes())}"
        marker = self._folder / f"{_LISTED}-{digest}"
        if not marker.exists():
            unlisted = set(os.listdir(self._folder)) - {LEDGER}
            unlisted.difference_update(_name_of(listing.ref(row)) for row in range(len(listing)))
            if freed := sum(_delete(self._folder / name) for name in unlisted if "." not in name):
                self._quota.release(freed)
            marker.touch()

    def _take_room(self, ref: ObjectRef) -> bool:
        try:
            return time.monotonic() >= self._resting_until and self._quota.take(entry_size(ref.size))
        except OSError as error:
            self._rest(error)
            return False

    def _discard(self, path: str, ref: ObjectRef) -> None:
        with suppress(OSError):
            os.unlink(path)
            self._quota.give_back(entry_size(ref.size))

    def _rest(self, error: OSError) -> None:
        self._resting_until = time.monotonic() + _REST_SECONDS
        mine = object()
        if _warned.setdefault(self._root, mine) is mine:
            warn(
                f"The disk cache in {self._root} cannot be written: {error.strerror}. What it lacks is read "
                'from S3 in each epoch. Name another folder with cache_dir=, or give cache="memory".'
            )


def _delete(path: Path) -> int:
    try:
        size = path.stat().st_size
        path.unlink()
    except OSError:
        return 0
    return on_disk(size)


def _name_of(ref: ObjectRef) -> str:
    return name_for(ref.key, ref.version + ref.size.to_bytes(8, "little"))
