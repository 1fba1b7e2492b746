"""Decoding only a part of a JPEG, through libturbojpeg 3 where that is installed."""

import ctypes
import ctypes.util
import glob
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

Box = tuple[int, int, int, int]  # left, top, right, bottom

_DECOMPRESS, _STOP_ON_WARNING, _SUBSAMPLING, _RGB = 1, 0, 4, 0
_MCU_WIDTHS = {0: 8, 1: 16, 2: 16, 3: 8, 4: 8, 5: 32, 6: 8}  # by TJSAMP: 444, 422, 420, grey, 440, 411, 441
_MARGIN = 2  # chroma is interpolated from its neighbours, which a cut edge would lack


class _Factor(ctypes.Structure):
    _fields_ = (("numerator", c_int), ("denominator", c_int))


class _Region(ctypes.Structure):
    _fields_ = (("left", c_int), ("top", c_int), ("width", c_int), ("height", c_int))


class Library:
    def __init__(self, path: str) -> None:
        # Giving the GIL up costs more than the short calls take, so only decoding does it.
        short, long = ctypes.PyDLL(path), ctypes.CDLL(path)
        self._open = _typed(short.tj3Init, c_void_p, c_int)
        self._close = _typed(short.tj3Destroy, None, c_void_p)
        self._set = _typed(short.tj3Set, c_int, c_void_p, c_int, c_int)
        self._get = _typed(short.tj3Get, c_int, c_void_p, c_int)
        self._read_header = _typed(short.tj3DecompressHeader, c_int, c_void_p, c_char_p, c_size_t)
        self._scale = _typed(short.tj3SetScalingFactor, c_int, c_void_p, _Factor)
        self._crop = _typed(short.tj3SetCroppingRegion, c_int, c_void_p, _Region)
        self._decode = _typed(
            long.tj3Decompress8, c_int, c_void_p, c_char_p, c_size_t, c_void_p, c_int, c_int
        )

    def decode_part(self, data: bytes, scale: int, box: Box, full_width: int) -> np.ndarray | None:
        """The box of the image at 1/scale, which is `full_width` wide. None if anything is unusual."""
        handle = self._open(_DECOMPRESS)
        try:
            self._set(handle, _STOP_ON_WARNING, 1)
            if self._read_header(handle, data, len(data)) or self._scale(handle, _Factor(1, scale)):
                return None
            mcu_width = _MCU_WIDTHS.get(self._get(handle, _SUBSAMPLING))
            if mcu_width is None:
                return None
            left, top, right, bottom = box
            first = max(left - _MARGIN, 0)
            first -= first % (mcu_width // scale)
            width = min(right + _MARGIN, full_width) - first
            if width < 16 or self._crop(handle, _Region(first, top, width, bottom - top)):
                return None  # the library interpolates the chroma of a narrow strip in another way
            pixels = np.empty((bottom - top, width, 3), np.uint8)
            if self._decode(handle, data, len(data), pixels.__array_interface__["data"][0], 0, _RGB):
                return None
            return pixels[:, left - first : right - first]
        finally:
            self._close(handle)


def _typed(function: Any, result: Any, *arguments: Any) -> Any:
    function.restype, function.argtypes = result, arguments
    return function


@cache
def library() -> Library | None:
    for path in _places():
        with suppress(OSError, AttributeError):  # not there, or version 2
            return Library(path)
    return None


def _places() -> Iterator[str]:
    if (named := os.environ.get("NBLOADER_TURBOJPEG")) is not None:
        yield named or os.devnull
        return
    for prefix in (sys.prefix, sys.base_prefix):
        yield from sorted(glob.glob(os.path.join(glob.escape(prefix), "lib", "libturbojpeg.*")))
    if found := ctypes.util.find_library("turbojpeg"):
        yield found
