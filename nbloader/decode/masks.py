"""Decodes a mask file to class indices."""

import json
import time
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nbloader.decode import formats
from nbloader.decode.failures import decode_failure
from nbloader.decode.image import EncodedImage
from nbloader.decode.keeping import CachedFile, EncodedFile, ImageFacts
from nbloader.decode.orientation import UPRIGHT, Orientation
from nbloader.errors import DecodeError

_MOST_LISTED, _MOST_IN_EXAMPLE = 12, 40
_COLOUR = 2**40  # This is added to a packed colour, so that none equals a stored value.


class MaskSizeError(DecodeError):
    """A mask has another size than its image."""


class MaskValueError(DecodeError):
    """A mask holds a value or a colour that `mask_values` gives no class."""


@dataclass(frozen=True)
class TwoLevels:
    """The reading of a set whose sampled grey masks hold only 0 and one other value, which becomes 1."""

    high: int = 255


@dataclass(frozen=True)
class OneHot:
    """The reading of arrays with a band for each class. If the first is 1, pixels in no band are 0."""

    first_class: int


class ValueTable(NamedTuple):
    """A dict from stored values and colours to class indices, in a form that can be hashed and searched."""

    codes: tuple[int, ...]  # sorted
    indices: tuple[int, ...]

    @classmethod
    def of(cls, classes: Mapping[Any, int]) -> "ValueTable":
        # A grey value also stands for its colour, and the reverse, since tools save the same mask both ways.
        twins = {}
        for key, index in classes.items():
            if key in range(256):
                twins[_code((key, key, key))] = index
            elif isinstance(key, tuple) and len(set(key)) == 1:
                twins[key[0]] = index
        table = twins | {_code(key): index for key, index in classes.items()}
        return cls(tuple(sorted(table)), tuple(table[code] for code in sorted(table)))

    @property
    def has_colours(self) -> bool:
        """Whether some colour in the table is not a grey."""
        return any(code >= _COLOUR and len(set(_key(code))) > 1 for code in self.codes)


class StoredMask(NamedTuple):
    """A mask file's pixels, before `mask_values` has acted on them."""

    pixels: np.ndarray  # HW, or HW3 where the file has colours that are not grey
    palette: np.ndarray | None  # the RGB of each index, where `pixels` are a palette's indices
    orientation: Orientation
    white: float  # the top of the file's range
    is_lossy: bool = False
    is_one_hot: bool = False  # `pixels` then count the bands from 1, with 0 for none

    def brightness(self) -> np.ndarray:
        """Returns each pixel's brightest band, from 0 to 1."""
        if self.palette is not None:
            return np.asarray(self.palette.max(1)[self.pixels] / 255)
        return np.asarray(self._brightest_band() / self.white)

    def cut_at_half(self) -> np.ndarray:
        """Returns 1 where a pixel is more than half as bright as white, and 0 elsewhere."""
        if self.palette is not None:
            return (self.palette.max(1) > 127).view(np.uint8).take(self.pixels)
        return (self._brightest_band() > self.white / 2).view(np.uint8)

    def _brightest_band(self) -> np.ndarray:
        return self.pixels.max(2) if self.pixels.ndim == 3 else self.pixels

    def is_black_and_white(self) -> bool:
        """Tells whether it has white, and few pixels between that and black, as along soft edges."""
        brightness = self.brightness()
        is_white = brightness > 0.85
        if self.pixels.ndim == 3:
            is_white = self.pixels.min(2) > 0.85 * self.white
        between = np.count_nonzero(~is_white & (brightness > 0.15))
        return bool(is_white.any() and between < min(0.15 * brightness.size, int(is_white.sum())))

    def has_flat_greys(self) -> bool:
        """Tells whether the pixels between black and white fill regions, and do not just line edges."""
        brightness = self.brightness()
        here, right, below = brightness[:-1, :-1], brightness[:-1, 1:], brightness[1:, :-1]
        is_between = (here > 0.15) & (here <= 0.85)
        is_flat = is_between & (here == right) & (here == below)
        return bool(4 * np.count_nonzero(is_flat) > np.count_nonzero(is_between))

    def values(self) -> list[Any]:
        """Returns its different values or RGB colours, the commonest first."""
        codes = _packed(self.pixels) if self.pixels.ndim == 3 else self.pixels
        found, counts = np.unique(codes, return_counts=True)
        ordered = found[np.argsort(-counts, kind="stable")].tolist()
        return list(map(_key, ordered)) if self.pixels.ndim == 3 else ordered


class EncodedMask(EncodedFile):
    """One mask file.

    Args:
        name: The file's path or URI, for messages.
        data: Its bytes. They may be None where the cache has its pixels.
        values: "stored", "binary", a `TwoLevels`, a `OneHot` or a `ValueTable`.
        cached: Its place in the pixel cache.

    Attributes:
        keep: Whether it holds on to what it decodes, for several uses.
    """

    def __init__(
        self, name: str, data: bytes | None, values: Hashable, cached: CachedFile | None = None
    ) -> None:
        super().__init__(name, data, cached)
        self._values = values
        self._kept: np.ndarray | None = None

    def pixels(self, image: EncodedImage) -> np.ndarray:
        """Returns the class indices that lie on the upright image, not to be written to.

        They are HW and contiguous: uint8 where they fit, and otherwise int32.
        """
        if self._kept is not None:
            return self._kept
        cached = self.cached
        if cached is not None and (in_memory := cached.in_memory(1)) is not None:
            self._kept = in_memory[:, :, 0]
            return self._kept
        if cached is not None and (from_disk := cached.from_disk(1)) is not None:
            return from_disk[:, :, 0]

        began = time.thread_time()
        pixels = np.ascontiguousarray(self._lying_on(image))
        seconds = time.thread_time() - began
        if cached is not None and cached.wants(1, pixels.nbytes, seconds):
            cached.keep(1, pixels[:, :, None].copy(), ImageFacts(*image.size), seconds)
        if self.keep:
            self._kept = pixels
        return pixels

    def _lying_on(self, image: EncodedImage) -> np.ndarray:
        stored = self.read_stored()
        return self._turned(self.indices(stored), stored.orientation, image)

    def stored(self) -> np.ndarray:
        """Returns the file's own values or colours, upright by its own EXIF orientation."""
        stored = self.read_stored()
        return stored.orientation.array(stored.pixels)

    def read_stored(self) -> StoredMask:
        try:
            return _stored_mask(formats.read(self.data))
        except Exception as error:
            raise decode_failure(self.name, self.data, error) from None

    def _turned(self, pixels: np.ndarray, own: Orientation, image: EncodedImage) -> np.ndarray:
        """A mask with no orientation of its own follows its image's, unless only its size as it is fits."""
        height, width = pixels.shape
        orientation = image.orientation if own == UPRIGHT else own
        if orientation.size(width, height) == image.size:
            return orientation.array(pixels)
        if (width, height) == image.size:
            return pixels
        sizes = "is {}×{}, but {} is {}×{}".format(*own.size(width, height), image.name, *image.size)
        raise MaskSizeError(
            f"The mask {self.name} {sizes}. Resize the mask by nearest neighbour, or check that masks= pairs "
            "the right files.",
            f"its mask {sizes}",
        )

    def indices(self, stored: StoredMask) -> np.ndarray:
        """Returns the class indices of a file's pixels, not yet turned upright."""
        pixels, values = stored.pixels, self._values
        if isinstance(values, ValueTable):
            return self._looked_up(stored, values)
        if isinstance(values, OneHot) and values.first_class == 0:
            return self._bands_from_zero(pixels)
        if values == "binary":
            return stored.cut_at_half()
        if pixels.ndim == 3:
            raise self._unexpected(f"has the colours {listed(stored.values())}", needs_dict(stored.values()))
        if isinstance(values, TwoLevels) and (stored.palette is None or pixels.max() > 1):
            return self._high_as_one(stored, values.high)
        return self._as_whole_numbers(pixels)

    def _bands_from_zero(self, bands_from_one: np.ndarray) -> np.ndarray:
        if not bands_from_one.all():
            raise self._unexpected("has a pixel in no band", "Give each pixel a class.")
        return bands_from_one - bands_from_one.dtype.type(1)

    def _high_as_one(self, stored: StoredMask, high: int) -> np.ndarray:
        is_high = stored.pixels == high
        if np.count_nonzero(is_high) != np.count_nonzero(stored.pixels):
            others = [value for value in stored.values() if value not in (0, high)]
            raise self._unexpected(
                f"holds {listed(others)}, but the sampled masks hold only 0 and {high}",
                'Pass mask_values="binary" to cut at half, or "stored" to keep the values.',
            )
        return is_high.view(np.uint8)

    def _as_whole_numbers(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype == np.uint8:
            return pixels
        with np.errstate(invalid="ignore"):
            whole = pixels.astype(np.int32)
        if not np.can_cast(pixels.dtype, np.int32) and (odd := pixels[whole != pixels]).size:
            raise self._unexpected(
                f"holds {listed(np.unique(odd).tolist())}, which is no class index",
                'Pass mask_values="binary" to cut at half.',
            )
        return whole

    def _looked_up(self, stored: StoredMask, table: ValueTable) -> np.ndarray:
        pixels = stored.pixels
        if pixels.ndim == 3:
            return self._indices_of(_packed(pixels), table)
        if pixels.dtype != np.uint8:
            return self._indices_of(pixels, table)

        # With only 256 possible values, each is searched once and not for every pixel.
        if stored.palette is not None and table.has_colours:
            codes = _packed(stored.palette)
        else:
            codes = np.arange(256)
        is_unused = np.bincount(pixels.ravel(), minlength=256) == 0
        return self._indices_of(codes, table, may_be_unknown=is_unused).take(pixels)

    def _indices_of(
        self, codes: np.ndarray, table: ValueTable, may_be_unknown: np.ndarray | None = None
    ) -> np.ndarray:
        known_codes, indices = np.array(table.codes), np.array(table.indices)
        indices = indices.astype(np.uint8 if 0 <= indices.min() <= indices.max() <= 255 else np.int32)
        places = np.searchsorted(known_codes, codes).clip(max=len(known_codes) - 1)
        is_known = known_codes[places] == codes
        if may_be_unknown is not None:
            is_known |= may_be_unknown
        if not is_known.all():
            unknown = [_key(code) for code in np.unique(codes[~is_known])[: _MOST_LISTED + 1].tolist()]
            raise self._unexpected(
                f"holds {listed(unknown)}, which mask_values lacks", "Give each a class index in that dict."
            )
        return indices[places]

    def _unexpected(self, what: str, fix: str) -> DecodeError:
        return MaskValueError(f"The mask {self.name} {what}. {fix}", f"its mask {what}")


class RunLengthMask(EncodedMask):
    """A mask as Kaggle writes it: pairs of a start and a length, down the columns, from 1.

    `data` is a JSON list with the class index and the text of each class's runs.
    """

    def _lying_on(self, image: EncodedImage) -> np.ndarray:
        width, height = image.size
        runs_by_class = json.loads(self.data)
        is_small = all(index < 256 for index, _ in runs_by_class)
        pixels = np.zeros(width * height, np.uint8 if is_small else np.int32)
        for index, text in runs_by_class:
            for start, length in np.array(text.split(), np.int64).reshape(-1, 2).tolist():
                if start - 1 + length > len(pixels):
                    what = f"has a run up to pixel {start - 1 + length:,}, but its image is {width}×{height}"
                    raise self._unexpected(what, "Check that the table is for images of this size.")
                pixels[start - 1 : start - 1 + length] = index
        return pixels.reshape(width, height).T


def listed(values: Iterable[Any]) -> str:
    values = list(values)
    text = ", ".join(map(str, values[:_MOST_LISTED]))
    if len(values) > _MOST_LISTED:
        text += " and more"
    return text


def needs_dict(colours: list[Any]) -> str:
    """Returns a sentence that shows the `mask_values` for masks of these colours."""
    example = {colour: index for index, colour in enumerate(sorted(colours[:_MOST_IN_EXAMPLE]))}
    return f'Give each colour a class index, as in mask_values={example}, or pass mask_values="binary".'


def _stored_mask(stored: formats.StoredImage) -> StoredMask:
    image = stored.pixels
    if isinstance(image, Image.Image) and image.mode == "P":
        return StoredMask(np.array(image), _palette_of(image), stored.orientation, white=255)

    pixels, about = stored.array(), stored.about
    if about.format == "NPY" and about.bands > 1 and _is_one_hot(pixels):
        return StoredMask(_band_numbers(pixels), None, stored.orientation, white=1, is_one_hot=True)

    pixels = _grey_or_colours(_without_alpha(pixels, about))
    if pixels.dtype == bool or about.mode == "1":
        return StoredMask(pixels.view(np.uint8), None, stored.orientation, white=1)
    if pixels.dtype in (np.uint8, np.uint16):
        white = np.iinfo(pixels.dtype).max
        return StoredMask(pixels, None, stored.orientation, white, is_lossy=about.format == "JPEG")
    # Floats and wide integers have no range of their own. They hold either 0 to 1 or 8-bit levels.
    return StoredMask(pixels, None, stored.orientation, white=255 if (pixels > 1).any() else 1)


def _palette_of(image: Image.Image) -> np.ndarray:
    """Returns the RGB of all 256 indices, with black for those that the file leaves out."""
    palette = np.zeros(3 * 256, np.uint8)
    colours = image.getpalette() or []
    palette[: len(colours)] = colours
    return palette.reshape(256, 3)


def _band_numbers(one_hot: np.ndarray) -> np.ndarray:
    """Returns the band that each pixel is in, counted from 1, or 0 where it is in none."""
    numbers = np.where(one_hot.any(2), one_hot.argmax(2) + 1, 0)
    return numbers.astype(np.uint8 if one_hot.shape[2] < 256 else np.int32)


def _without_alpha(pixels: np.ndarray, about: formats.StoredFormat) -> np.ndarray:
    """Returns the one or three bands that tell a mask's classes apart."""
    if about.bands in (1, 3):
        return pixels
    is_grey_and_alpha = about.bands == 2 and about.has_alpha
    if about.bands != 4 and not is_grey_and_alpha:
        raise ValueError(
            f"it has {about.bands} bands, and a mask must have one class index or colour a pixel"
        )
    colour, alpha = pixels[:, :, :-1], pixels[:, :, -1:]
    # Painting tools save a mask as one colour that is opaque on the object and clear elsewhere.
    if (colour == colour[0, 0]).all() and (alpha != alpha[0, 0]).any():
        return alpha
    return colour


def _grey_or_colours(pixels: np.ndarray) -> np.ndarray:
    """Returns HW where all bands are equal, and otherwise the colours as they are."""
    if pixels.shape[2] == 1 or (pixels[:, :, 1:] == pixels[:, :, :1]).all():
        return pixels[:, :, 0]
    if pixels.dtype != np.uint8:
        raise ValueError(f"it has colours in {pixels.dtype}, and a mask's colours must have 8 bits")
    return pixels


def _is_one_hot(pixels: np.ndarray) -> bool:
    return bool(np.isin(pixels, (0, 1)).all() and np.count_nonzero(pixels, axis=2).max() <= 1)


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., band].astype(np.int64) for band in range(3))
    return _COLOUR + (red << 16 | green << 8 | blue)


def _code(key: Any) -> int:
    return int(_packed(np.array(key))) if isinstance(key, tuple) else key


def _key(code: Any) -> Any:
    is_colour = isinstance(code, int) and code >= _COLOUR
    return tuple((code - _COLOUR).to_bytes(3, "big")) if is_colour else code
