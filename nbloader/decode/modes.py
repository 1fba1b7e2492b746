"""Turns a file's stored pixels into the bands and values that `mode` and `value_range` ask for."""

import numpy as np
from PIL import Image

from nbloader.decode import formats
from nbloader.decode.formats import StoredFormat, StoredImage
from nbloader.errors import warn

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # Pillow's and JPEG's weights


class NeedsOptionError(ValueError):
    """A file is sound, but does not load with the options given. `fix` is a sentence that names others."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.fix = fix


def is_wide_tiff(about: StoredFormat) -> bool:
    """Tells whether a file is a TIFF of floats or 32-bit integers, which may hold 8-bit levels."""
    return about.format == "TIFF" and (about.dtype.kind == "f" or about.dtype.itemsize >= 4)


def require_fit(stored: StoredImage, has_range: bool) -> None:
    """Refuses an array that has no plain reading as RGB or grey."""
    about, pixels = stored.about, stored.pixels
    if not isinstance(pixels, np.ndarray):
        return
    if about.bands not in (1, 3, 4) and not (about.bands == 2 and about.has_alpha):
        height, width = pixels.shape[:2]
        raise NeedsOptionError(
            f"it has {about.bands} bands of {width}×{height} pixels, which is neither grey nor RGB",
            'Pass mode="unchanged" to load every band',
        )
    if about.format == "NPY" and about.dtype != np.uint8 and about.dtype.kind != "f" and not has_range:
        raise NeedsOptionError(
            f"it holds {about.dtype}, and nothing says which value is white",
            'Pass value_range=(low, high), or mode="unchanged" for the stored values',
        )


def select_bands(stored: StoredImage, mode: str, has_range: bool, eight_bit_tiffs: bool) -> np.ndarray:
    """Returns contiguous HWC pixels with the mode's bands.

    They are uint8 or float32, except that they keep their dtype where `scale_values` is still to follow.
    """
    if mode == "unchanged":
        return np.ascontiguousarray(stored.array())
    require_fit(stored, has_range)
    pixels = stored.pixels
    if isinstance(pixels, Image.Image):
        if mode == "rgb":
            return formats.rgb_pixels(pixels)
        pixels.info.pop("transparency", None)
        return np.array(pixels.convert("L"))[:, :, None]

    pixels = pixels[:, :, : 3 if pixels.shape[2] > 2 else 1]
    if not has_range:
        pixels = _levels_or_floats(pixels, eight_bit_tiffs and is_wide_tiff(stored.about))
    if mode == "rgb" and pixels.shape[2] == 1:
        return pixels.repeat(3, 2)
    if mode == "gray" and pixels.shape[2] == 3:
        if pixels.dtype == np.uint8:
            return np.array(Image.fromarray(pixels).convert("L"))[:, :, None]
        return (pixels * _LUMA).sum(2, np.float32, keepdims=True)
    return np.ascontiguousarray(pixels)


def _levels_or_floats(pixels: np.ndarray, holds_levels: bool) -> np.ndarray:
    if pixels.dtype == np.uint16:
        return formats.eight_bits(pixels)
    if pixels.dtype == bool:
        return pixels * np.uint8(255)
    if holds_levels:
        if (pixels < 0).any() or (pixels > 255).any():
            warn(
                "A TIFF has values outside 0 to 255, though the sampled ones had none, so it is clipped. "
                'Pass value_range=(low, high), or mode="unchanged", to keep them.'
            )
        return np.nan_to_num(pixels).clip(0, 255).astype(np.uint8)
    return pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32, copy=False)


def scale_values(pixels: np.ndarray, value_range: tuple[float, float] | None) -> np.ndarray:
    """Returns float32: the stored values, or those of the range mapped to 0 and 1 and clipped."""
    if value_range is None:
        return pixels.astype(np.float32, copy=False)
    low, high = value_range
    # A narrow range far from zero needs the subtraction done before float32 drops digits.
    needs_doubles = not np.can_cast(pixels.dtype, np.float32)
    values = np.subtract(pixels, low, dtype=np.float64 if needs_doubles else np.float32)
    values /= high - low
    return values.clip(0, 1, out=values).astype(np.float32, copy=False)
