"""A nameless file that a worker shares with its parent. It goes with them, and takes nothing from /dev/shm.

It holds the place of the step that the worker is in, then the traceback of a crash, then a reply's arrays,
which would need several turns and copies to get through a socket.
"""

import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from nbloader.loader.spares import Spares

_PLACE_BYTES = 4
_ARRAYS_START = 4096
_IMAGE_SIZES = range(2**17, 2**23)  # smaller ones fault no pages, and larger ones are not worth holding


def new_scratch() -> int:
    if hasattr(os, "memfd_create"):
        handle = os.memfd_create("nbloader")
    else:
        handle, path = tempfile.mkstemp()
        os.unlink(path)
    os.write(handle, bytes(_PLACE_BYTES))  # the traceback is written from the file's position
    return handle


def write_place(handle: int, place: int) -> None:
    """-1 is outside any step."""
    os.pwrite(handle, (place + 1).to_bytes(_PLACE_BYTES, "little"), 0)


def read_last_words(handle: int) -> tuple[int | None, str]:
    head = os.pread(handle, _ARRAYS_START, 0)
    place = int.from_bytes(head[:_PLACE_BYTES], "little") - 1
    return place if place >= 0 else None, head[_PLACE_BYTES:].decode(errors="replace").strip("\0\n")


def write_arrays(handle: int, buffers: Sequence[pickle.PickleBuffer]) -> list[int]:
    offset, sizes = _ARRAYS_START, []
    for buffer in buffers:
        left = buffer.raw()
        sizes.append(len(left))
        while left:
            written = os.pwrite(handle, left, offset)
            left, offset = left[written:], offset + written
    return sizes


def read_arrays(handle: int, sizes: Sequence[int], spares: Spares) -> Iterator[memoryview]:
    offset = _ARRAYS_START
    for size in sizes:
        array = spares.lend(size) if size in _IMAGE_SIZES else np.empty(size, np.uint8)
        os.preadv(handle, [array.data], offset)
        offset += size
        yield array.data
