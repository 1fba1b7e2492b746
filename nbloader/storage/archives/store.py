"""A zip or a tar, or a folder inside one, as a store."""

import weakref
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from nbloader.errors import DecodeError, ReadError, SourceError, did_you_mean
from nbloader.options.spec import LoaderSpec
from nbloader.storage.archives.members import COPY_AGAIN, FAULTS, Member, Members, Storage
from nbloader.storage.archives.readers import Advance, for_each
from nbloader.storage.archives.saved import UnpackedStore, saved_index
from nbloader.storage.archives.tars import gunzip, gunzipped_size, index_tar
from nbloader.storage.archives.zips import index_zip, unzipped
from nbloader.storage.cache.folder import CacheOptions
from nbloader.storage.listing import Listing, ObjectRef, PackedStrings
from nbloader.storage.store import PAGE_NAMES, Page, Store

GZIP_SUFFIXES = (".tar.gz", ".tgz")
TAR_SUFFIXES = (".tar", *GZIP_SUFFIXES)
ARCHIVE_SUFFIXES = (".zip", *TAR_SUFFIXES)

#: Each label file or folder of masks opens its archive anew, and shares the source's index through this.
_in_use: "weakref.WeakValueDictionary[tuple[str, ObjectRef], Members]" = weakref.WeakValueDictionary()


class ArchiveStore(Store):
    """Reads the members of one object of another store. It cannot be written."""

    def __init__(self, outer: Store, archive: ObjectRef, spec: LoaderSpec, inside: str = "") -> None:
        self.outer, self.archive = outer, archive
        self.archive_url = outer.url(archive.key)
        self.root = f"{self.archive_url}/{inside}".rstrip("/")
        self.stats = outer.stats
        self._prefix = inside and inside + "/"
        self._cache_options = CacheOptions.of(spec)
        is_gzip = archive.key.lower().endswith(GZIP_SUFFIXES)
        self._bytes = UnpackedStore(outer, spec, gunzip) if is_gzip else outer
        self._members: Members | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_members": None}

    @property
    def is_slow(self) -> bool:
        return self._bytes.is_slow

    @property
    def identity(self) -> str:
        return self.outer.identity + self.root.removeprefix(self.outer.root)

    @property
    def members(self) -> Members:
        """All that the archive holds, also outside this store's folder."""
        if self._members is None:
            identity = self.outer.identity, self.archive
            if isinstance(self._bytes, UnpackedStore):
                self._bytes.unpack([self.archive], partial(gunzipped_size, self.outer))
            self._members = _in_use.get(identity) or for_each("Indexing", [self.archive], self._index)[0]
            _in_use[identity] = self._members
        return self._members

    def _index(self, ref: ObjectRef, advance: Advance) -> Members:
        if ref.key.lower().endswith(".zip"):
            kind, make = "zip", partial(index_zip, self._bytes, ref)
        else:
            kind, make = "tar", partial(index_tar, self._bytes, ref, advance)
        arrays = saved_index(self.outer, ref, self._cache_options, kind, Members.ARRAYS, make, advance)
        return Members.of(arrays)

    def within(self, keys: PackedStrings) -> list[str]:
        """Returns those of the archive's sorted keys that lie in this store's folder, as its own keys."""
        return [keys[row][len(self._prefix) :] for row in _rows_under(keys, self._prefix)]

    def list(self) -> Listing:
        whole = self.members.listing
        rows = _rows_under(whole.keys, self._prefix)
        if not rows:
            self._refuse_empty()
        if not self._prefix:
            return whole
        part = slice(rows.start, rows.stop)
        return Listing(PackedStrings.of(self.within(whole.keys)), whole.sizes[part], whole.versions[part])

    def _refuse_empty(self) -> NoReturn:
        """Says why nothing lies below the folder that was named."""
        keys, folder = self.members.listing.keys, self._prefix[:-1]
        if not len(keys):
            contents = "no files"
            if len(self.members.links):
                contents += " but links, which are not followed"
            raise SourceError(f"{self.archive_url} holds {contents}. Name an archive that holds images.")
        parts = folder.split("/")
        for count in range(1, len(parts) + 1):
            path = "/".join(parts[:count])
            if keys.row_of(path) is None:
                continue
            if path.lower().endswith(ARCHIVE_SUFFIXES):
                raise archive_inside(self.archive_url, path)
            raise SourceError(f"{self.archive_url}/{path} is a file. Name the folder that holds it.")
        raise SourceError(
            f"There is no folder {folder!r} in {self.archive_url}.{_hint_for_folder(folder, keys)}"
        )

    def browse(self, cursor: str | None = None) -> Page:
        keys = self.members.listing.keys
        rows = _rows_under(keys, self._prefix)
        if not rows:
            self._refuse_empty()
        row, page = int(cursor or rows.start), Page([], [], None)
        while row < rows.stop and len(page.folders) + len(page.files) < PAGE_NAMES:
            name, slash, _ = keys[row][len(self._prefix) :].partition("/")
            if slash:
                page.folders.append(name)
                row = _rows_under(keys, f"{self._prefix}{name}/").stop
            else:
                page.files.append(name)
                row += 1
        if row < rows.stop:
            return page._replace(next_cursor=str(row))
        return page

    def stat(self, key: str) -> ObjectRef | None:
        listing = self.members.listing
        row = listing.keys.row_of(self._prefix + key)
        return None if row is None else listing.ref(row)._replace(key=key)

    def read(self, ref: ObjectRef) -> bytes:
        member = Member.of(*ref[:3])
        return self._content(ref, member, self._bytes.read(self._span_of(member)))

    def fetch(self, ref: ObjectRef) -> Future[bytes]:
        return self._started(ref, self._bytes.fetch)

    def peek(self, ref: ObjectRef) -> Future[bytes]:
        return self._started(ref, self._bytes.peek)

    def _started(self, ref: ObjectRef, start: Callable[[ObjectRef], Future[bytes]]) -> Future[bytes]:
        """Starts the read of a member's bytes, and returns a future of its unpacked content."""
        member = Member.of(*ref[:3])
        future: Future[bytes] = Future()

        def finish(read: Future[bytes]) -> None:
            with suppress(InvalidStateError):  # It was cancelled meanwhile.
                try:
                    future.set_result(self._content(ref, member, read.result()))
                except Exception as error:
                    future.set_exception(error)

        try:
            read = start(self._span_of(member))
        except DecodeError as error:
            future.set_exception(error)
        else:
            # The read is held weakly, or each member's bytes would wait in a cycle for the garbage collector.
            future.add_done_callback(partial(_cancel, weakref.ref(read)))
            read.add_done_callback(finish)
        return future

    def _span_of(self, member: Member) -> ObjectRef:
        if member.storage in FAULTS:
            raise self._unreadable(member, *FAULTS[Storage(member.storage)])
        return self.archive._replace(span=(member.start, member.start + member.length))

    def _content(self, ref: ObjectRef, member: Member, data: bytes) -> bytes:
        if member.storage != Storage.PLAIN:
            try:
                data = unzipped(member, data)
            except ValueError as error:
                raise self._unreadable(member, str(error), f"The archive is damaged. {COPY_AGAIN}") from None
        return data if ref.span is None else data[slice(*ref.span)]

    def _unreadable(self, member: Member, cause: str, fix: str) -> DecodeError:
        """The fault is that member's alone, so it is the error that on_error="skip" covers."""
        return DecodeError(
            f'{self.url(member.key)} cannot be read: {cause}. {fix} on_error="skip" leaves such images out.',
            cause,
        )

    def write(self, key: str, data: bytes) -> NoReturn:
        raise ReadError(f"{self.archive_url} is an archive, which is never changed. Name a folder.")

    def delete(self, key: str) -> NoReturn:
        self.write(key, b"")

    def cache_has_room(self, size: int) -> bool:
        return self._bytes.cache_has_room(size)

    def describe_cache(self) -> str | None:
        return self._bytes.describe_cache()


def archive_inside(url: str, key: str) -> SourceError:
    return SourceError(
        f"{url} holds {key}, and an archive or shard inside an archive is not read. Unpack the outer one, "
        "and name what was in it."
    )


def _cancel(reference: "weakref.ref[Future[bytes]]", _: object) -> None:
    if read := reference():
        read.cancel()


def _rows_under(keys: PackedStrings, prefix: str) -> range:
    """Returns the rows of the sorted keys that start with a prefix, which is empty or ends in a slash."""
    if not prefix:
        return range(len(keys))
    return range(bisect_left(keys, prefix), bisect_left(keys, prefix[:-1] + chr(ord("/") + 1)))


def _hint_for_folder(wanted: str, keys: PackedStrings) -> str:
    folders = {key.rpartition("/")[0] for key in keys}
    folders |= {each.rpartition("/")[0] for each in folders}
    # An archive often wraps everything in one more folder.
    if deeper := [each for each in folders if each.endswith(f"/{wanted}")]:
        return f" Did you mean {min(deeper)!r}?"
    return did_you_mean(wanted, sorted(folders)[:10_000]) or f" It holds {keys[0]!r}."
