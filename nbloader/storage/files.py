"""Reading and writing files in few system calls: each one hands the GIL over, and waits to get it back."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

BINARY = getattr(os, "O_BINARY", 0)


def read_part(descriptor: int, start: int, count: int) -> bytes:
    """Gives fewer bytes only at the end of the file. A start of 0 is for a file that was just opened."""
    if start:
        os.lseek(descriptor, start, os.SEEK_SET)
    pieces = []
    while count and (piece := os.read(descriptor, count)):
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the path's place once it is whole."""
    unfinished = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with unfinished.open("wb") as file:
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
