"""Every file below a folder. Links are followed, and loops are not."""

import os
import stat
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nbloader.errors import SourceError, warn
from nbloader.resources import PerProcess, ThreadPool
from nbloader.storage.listing import Listing
from nbloader.storage.mounts import remote_devices

#: Tools keep up to millions of files in these, and none is a sample.
_PASSED_OVER = frozenset((".git", ".dvc", ".venv", ".cache", ".snapshot", ".snapshots", ".zfs", "lost+found"))
_CHUNK = 4096
_REMOTE_SLICE = 64
_LOOKERS = PerProcess(lambda: ThreadPool("stat", 32))

_Identity = tuple[int, int]
_File = tuple[str, int, bytes]


class Walked(NamedTuple):
    listing: Listing
    is_remote: bool


def version_of(info: os.stat_result) -> bytes:
    return struct.pack("<qq", info.st_mtime_ns, info.st_size)


def walk(root: str, advance: Callable[[int], object]) -> Walked:
    walker = _Walker(root, advance)
    parts, files = [], []
    for file in walker.files():
        files.append(file)
        if len(files) == _CHUNK:
            parts.append(Listing.of(files))
            files = []
    if broken := walker.broken_links:
        warn(
            f"Left out {len(broken):,} of the links in {root}, such as {broken[0]}: they lead nowhere. "
            "Fetch or mount what they point to, or remove them."
        )
    return Walked(Listing.join([*parts, Listing.of(files)]), walker.is_remote)


class _Walker:
    def __init__(self, root: str, advance: Callable[[int], object]) -> None:
        self._root = root
        self._advance = advance
        self._remote = remote_devices()
        self.broken_links: list[str] = []
        self.is_remote = False

    def files(self) -> Iterator[_File]:
        """In order of key, as S3 lists. There is no recursion, so folders may nest to any depth."""
        # A link to a folder above the root is a loop too.
        above = frozenset(_identity(os.stat(folder)) for folder in Path(self._root).resolve().parents)
        stack = [self._inside("", os.stat(self._root), above)]
        while stack:
            for key, info, above in stack[-1]:
                if key.endswith("/"):
                    stack.append(self._inside(key, info, above))
                    break
                yield key, info.st_size, version_of(info)
            else:
                stack.pop()

    def _inside(
        self, prefix: str, folder: os.stat_result, above: frozenset[_Identity]
    ) -> Iterator[tuple[str, os.stat_result, frozenset[_Identity]]]:
        if _identity(folder) in above:
            return
        above |= {_identity(folder)}
        path = os.path.join(self._root, prefix)
        try:
            with os.scandir(path) as entries:
                names = sorted(_name_of(entry) for entry in entries if entry.name not in _PASSED_OVER)
            for first in range(0, len(names), _CHUNK):
                chunk = names[first : first + _CHUNK]
                infos = self._look_at([path + name for name in chunk], folder.st_dev in self._remote)
                for name, info in zip(chunk, infos, strict=True):
                    if info is None:
                        self._note_broken(prefix + name)
                    elif stat.S_ISREG(info.st_mode) or name.endswith("/"):
                        self.is_remote |= info.st_dev in self._remote
                        yield prefix + name, info, above
                self._advance(len(chunk))
        except OSError as error:
            if not _is_hidden(prefix):
                raise unlistable(os.path.normpath(path), error) from None

    def _look_at(self, paths: list[str], is_remote: bool) -> list[os.stat_result | None]:
        if not is_remote:
            return _stat_each(paths)
        slices = [paths[first : first + _REMOTE_SLICE] for first in range(0, len(paths), _REMOTE_SLICE)]
        futures = [_LOOKERS.get().submit(_stat_each, each) for each in slices]
        try:
            return [info for future in futures for info in future.result()]
        finally:
            for future in futures:
                future.cancel()

    def _note_broken(self, key: str) -> None:
        if not _is_hidden(key) and os.path.islink(os.path.join(self._root, key)):
            self.broken_links.append(key)


def unlistable(path: str, error: OSError) -> SourceError:
    if isinstance(error, PermissionError):
        return SourceError(f"You have no permission to list {path}. Ask its owner, or use chmod -R a+rX.")
    return SourceError(f"{path} cannot be listed: {error.strerror}. Check that its disk is mounted.")


def _name_of(entry: os.DirEntry[str]) -> str:
    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
    return entry.name + "/" if is_folder else entry.name


def _stat_each(paths: list[str]) -> list[os.stat_result | None]:
    infos: list[os.stat_result | None] = []
    for path in paths:
        try:
            infos.append(os.stat(path))
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and not os.path.islink(path):
                raise
            infos.append(None)
    return infos


def _identity(info: os.stat_result) -> _Identity:
    return info.st_dev, info.st_ino


def _is_hidden(key: str) -> bool:
    return key.startswith(".") or "/." in key
