"""Zip archives: the index from the central directory, and one member from its own bytes."""

import bz2
import io
import lzma
import stat
import struct
import zipfile
import zlib
from contextlib import suppress

import numpy as np

from nbloader.errors import SourceError
from nbloader.resources import gc_paused
from nbloader.storage.archives import members as limits
from nbloader.storage.archives.members import COPY_AGAIN, UNPACK, Member, Storage, key_for, member_arrays
from nbloader.storage.archives.readers import RangeReader
from nbloader.storage.listing import ObjectRef
from nbloader.storage.store import Store

_STORAGE = {
    zipfile.ZIP_STORED: Storage.STORED,
    zipfile.ZIP_DEFLATED: Storage.DEFLATED,
    zipfile.ZIP_BZIP2: Storage.BZIP2,
    zipfile.ZIP_LZMA: Storage.LZMA,
}
_IS_ENCRYPTED, _IS_UTF8 = 0x1, 0x800
_DIRECTORY_ENTRY, _MEMBER_HEADER = b"PK\x01\x02", b"PK\x03\x04"
#: A member's own header: its signature, and the lengths of the name and the extra field that follow.
_HEADER = struct.Struct("<4s22xHH")
_LONGEST_HEADER = _HEADER.size + 2 * 0xFFFF
_ENTRY_BYTES = 400  # more than an entry of the directory has on average
_LZMA_STEP = 4096


@gc_paused()
def index_zip(store: Store, ref: ObjectRef) -> dict[str, np.ndarray]:
    """Returns the arrays of `Members`. Only the directory at the archive's end is read."""
    url = store.url(ref.key)
    try:
        with zipfile.ZipFile(_DirectoryReader(store, ref)) as archive:
            entries, directory_start = archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
        raise _unreadable(store, ref, error) from None
    if any(entry.volume for entry in entries) or any(entry.header_offset < 0 for entry in entries):
        raise SourceError(f"{url} is one part of a split zip, or has lost its start. {UNPACK}")

    entries.sort(key=lambda entry: entry.header_offset)
    stops = [*(entry.header_offset for entry in entries[1:]), directory_start]
    members, links = [], []
    for entry, stop in zip(entries, stops, strict=False):
        name, start = _name_of(entry), min(entry.header_offset, directory_start)
        if name.endswith("/") or not (key := key_for(name)):
            continue
        if stat.S_ISLNK(entry.external_attr >> 16 & 0xFFFF):
            links.append(key)
        else:
            length = min(min(stop, directory_start) - start, _LONGEST_HEADER + entry.compress_size)
            members.append(Member(key, entry.file_size, start, length, _storage_of(entry), entry.CRC))
    return member_arrays(members, links)[0]


class _DirectoryReader(RangeReader):
    """Refuses too long a directory before `zipfile` spends a minute on it."""

    def read(self, size: int | None = -1) -> bytes:
        is_too_long = min(size or 0, self.ref.size) > limits.MOST_MEMBERS * _ENTRY_BYTES
        if is_too_long or (data := super().read(size)).count(_DIRECTORY_ENTRY) > limits.MOST_MEMBERS:
            raise limits.too_many_members(self.store.url(self.ref.key))
        return data


def _unreadable(store: Store, ref: ObjectRef, error: Exception) -> SourceError:
    url, head = store.url(ref.key), RangeReader(store, ref).read(64)
    if not head.startswith(b"PK"):
        return SourceError(f"{url} is not a zip archive: it starts with {head[:24]!r}. {COPY_AGAIN}")
    if isinstance(error, NotImplementedError):
        return SourceError(f"{url} needs a {error}, which is not supported. {UNPACK}")
    return SourceError(f"{url} is cut short or damaged: its directory cannot be read. {COPY_AGAIN}")


def _name_of(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if not name.isascii() and not entry.flag_bits & _IS_UTF8:
        with suppress(UnicodeError):  # macOS writes UTF-8 and does not say so
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _storage_of(entry: zipfile.ZipInfo) -> Storage:
    if entry.flag_bits & _IS_ENCRYPTED:
        return Storage.ENCRYPTED
    if max(entry.file_size, entry.compress_size) > limits.LARGEST_MEMBER:
        return Storage.TOO_LARGE
    if limits.expands_too_far(entry.compress_size, entry.file_size):
        return Storage.EXPANDS_TOO_FAR
    return _STORAGE.get(entry.compress_type, Storage.UNKNOWN_COMPRESSION)


def unzipped(member: Member, data: bytes) -> bytes:
    """Returns a member's content from its bytes in the archive, or raises ValueError with the cause.

    `ZipFile.open` would need the whole directory in each worker, and lets one thread read at a time.
    """
    if len(data) < _HEADER.size or not data.startswith(_MEMBER_HEADER):
        raise ValueError("its header is damaged")
    _, name_length, extra_length = _HEADER.unpack_from(data)
    packed = memoryview(data)[_HEADER.size + name_length + extra_length :]
    try:
        content = _decompressed(member, packed)
    except (zlib.error, lzma.LZMAError, zipfile.BadZipFile, OSError, EOFError):
        raise ValueError("its compressed bytes are damaged, so its checksum fails") from None
    if len(content) != member.size or zlib.crc32(content) != member.checksum:
        raise ValueError("its checksum fails")
    return content


def _decompressed(member: Member, packed: memoryview) -> bytes:
    """Stops just beyond the size that the directory gives, whatever the bytes would expand to."""
    if member.storage == Storage.STORED:
        return bytes(packed[: member.size])
    if member.storage == Storage.DEFLATED:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, member.size + 1)
    if member.storage == Storage.BZIP2:
        return bz2.BZ2Decompressor().decompress(packed, member.size + 1)
    entry = zipfile.ZipInfo()
    entry.compress_type, entry.CRC = zipfile.ZIP_LZMA, member.checksum
    entry.compress_size, entry.file_size = len(packed), member.size
    with zipfile.ZipExtFile(io.BytesIO(packed), "r", entry) as file:
        return b"".join(iter(lambda: file.read(_LZMA_STEP), b""))
