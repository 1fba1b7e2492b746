"""One object's file: its bytes, then a checksum for each block, so that a part can be trusted."""

import os
import zlib

from nbloader.storage.files import BINARY, read_part
from nbloader.storage.listing import ObjectRef

BLOCK = 128 * 1024
_SUM_BYTES = 4


def entry_size(size: int) -> int:
    return size + _SUM_BYTES * _blocks_in(size)


def checksums(data: bytes) -> bytes:
    view = memoryview(data)
    sums = [zlib.crc32(view[start : start + BLOCK]) for start in range(0, len(data), BLOCK)]
    return b"".join([each.to_bytes(_SUM_BYTES, "little") for each in sums])


def read_entry(path: str, ref: ObjectRef) -> bytes | None:
    """The object or its span; None if the entry is damaged or unfinished."""
    descriptor = os.open(path, os.O_RDONLY | BINARY)
    try:
        if ref.span is None:
            whole = read_part(descriptor, 0, entry_size(ref.size))
            data = whole[: ref.size]
            return data if len(data) == ref.size and checksums(data) == whole[ref.size :] else None
        start, stop = ref.span
        first, last = start // BLOCK, _blocks_in(stop)
        blocks = read_part(descriptor, first * BLOCK, min(last * BLOCK, ref.size) - first * BLOCK)
        sums = read_part(descriptor, ref.size + first * _SUM_BYTES, (last - first) * _SUM_BYTES)
        data = blocks[start - first * BLOCK : stop - first * BLOCK]
        return data if len(data) == stop - start and checksums(blocks) == sums else None
    finally:
        os.close(descriptor)


def write_entry(path: str, data: bytes) -> None:
    """Writes in place: an entry that a kill leaves unfinished fails its checksums."""
    rest = memoryview(data + checksums(data))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, 0o600)
    try:
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)


def _blocks_in(size: int) -> int:
    return -(-size // BLOCK)
