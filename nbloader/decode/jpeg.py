"""JPEG at full size or at 1/2, 1/4 or 1/8. Every decoder here gives the same pixels, at its own speed."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbloader.decode import formats, turbojpeg
from nbloader.decode.orientation import UPRIGHT, Orientation

MAGIC = b"\xff\xd8\xff"
SCALES = (8, 4, 2, 1)

#: Gives that many bytes to decode into.
Space = Callable[[int], np.ndarray]

_END = b"\xff\xd9"
_METADATA, _SCAN = 0xE1, 0xDA


class Header(NamedTuple):
    width: int  # as stored
    height: int
    orientation: Orientation
    ordinary: bool  # one that the fast decoders take: not CMYK, and not damaged


@cache
def _simplejpeg() -> Any:
    try:
        import simplejpeg
    except ImportError:
        return None
    return simplejpeg


def read_header(data: bytes, *, pillow_only: bool = False) -> Header:
    if not pillow_only and _simplejpeg() and not _may_have_metadata(data):
        with suppress(ValueError, KeyError):
            height, width, colours, _ = _simplejpeg().decode_jpeg_header(data)
            formats.require_modest(width, height)
            return Header(width, height, UPRIGHT, colours not in ("CMYK", "YCCK"))
    image = formats.open_image(data)
    return Header(*image.size, formats.orientation_of(image), not pillow_only and image.mode != "CMYK")


def _may_have_metadata(data: bytes) -> bool:
    """Whether Pillow has to look for an orientation, which would cost a tenth of a small image's decoding."""
    place = 2
    while place + 4 <= len(data) and data[place] == 0xFF and data[place + 1] not in (_METADATA, 0xFF):
        if data[place + 1] == _SCAN:
            return False
        place += 2 + (data[place + 2] << 8 | data[place + 3])
    return True


def scaled(length: int, scale: int) -> int:
    return -(-length // scale)


def decode(data: bytes, header: Header, scale: int, space: Space | None = None) -> np.ndarray:
    size = scaled(header.width, scale), scaled(header.height, scale)
    if header.ordinary and _simplejpeg():
        least = {"min_width": size[0], "min_height": size[1]} if scale > 1 else {}
        with suppress(ValueError, KeyError):  # Pillow decides what damage can be lived with
            pixels = _simplejpeg().decode_jpeg(
                data, buffer=space(3 * size[0] * size[1]) if space else None, **least
            )
            if pixels.shape[1::-1] == size:
                return pixels
    image = formats.open_image(data)
    if scale > 1:
        image.draft(None, (header.width // scale, header.height // scale))
    return formats.rgb_pixels(image)


def decode_part(data: bytes, header: Header, scale: int, box: turbojpeg.Box) -> np.ndarray | None:
    """The same as cutting the box out of `decode`. None where that is the way to get it."""
    library = turbojpeg.library()
    # A file that is cut short must fail wherever the crop falls.
    if library and header.ordinary and data.endswith(_END):
        return library.decode_part(data, scale, box, scaled(header.width, scale))
    return None
