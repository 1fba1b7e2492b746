"""Looks at the stored values of some images, and says where the options lose or misread them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbloader.decode import formats, jpeg, modes
from nbloader.decode.display import number
from nbloader.decode.formats import StoredFormat, StoredImage
from nbloader.decode.image import DecodeOptions, EncodedImage
from nbloader.errors import DecodeError
from nbloader.formatting import counted

_UNCHANGED = 'mode="unchanged"'
_MOST_DARK_BITS = 14
#: What GIS tools store for a pixel with no data. They also take the ends of a float's range.
_NO_DATA, _FAR = (-9999, -32767, -32768), 1e30
_PLAIN_PNG_TYPES = (0, 2, 3)  # grey, RGB and palette, which have no alpha band


class DepthFinding(NamedTuple):
    """Something that the user should know of the sampled files."""

    text: str
    names: list[str]
    warning: bool = True


class _FileDepth(NamedTuple):
    name: str
    about: StoredFormat
    low: float  # of the finite values in the bands that are loaded, without `no_data`
    high: float
    no_data: float | None  # the value that seems to mark missing pixels
    is_finite: bool
    refusal: str  # why the options do not load it, or ""
    drops_bands: bool  # whether it holds more than grey or RGB and alpha


class DepthSurvey:
    """Collects the format and the range of images. `add` may be called on several threads."""

    def __init__(self, options: DecodeOptions) -> None:
        self._options = options
        self._files: list[_FileDepth] = []

    def could_be_deep(self, image: EncodedImage) -> bool:
        """Tells, without decoding, whether measuring an image could show anything."""
        options = self._options
        return options.decoder is not None or options.value_range is not None or not _is_plain(image.data)

    def add(self, image: EncodedImage, name: str | None = None, stored: StoredImage | None = None) -> bool:
        """Measures an image, and tells whether it could be deep at all. A broken one is passed over."""
        if not self.could_be_deep(image):
            return False
        try:
            stored = stored or image.read_stored()
        except DecodeError:
            return True
        pixels, is_whole = stored.array(), self._options.mode == "unchanged"
        loaded = pixels if is_whole else pixels[:, :, : 3 if pixels.shape[2] > 2 else 1]
        is_finite = True
        if loaded.dtype.kind == "f":
            finite = np.isfinite(loaded)
            # A value_range clips infinity.
            is_finite = bool(finite.all() or (self._options.value_range and not np.isnan(loaded).any()))
            loaded = loaded[finite]
        loaded, no_data = _without_no_data(loaded)
        low, high = (float(loaded.min()), float(loaded.max())) if loaded.size else (0.0, 0.0)
        refusal = "" if is_whole else self._refusal(image, stored)
        drops_bands = not is_whole and not refusal and _has_extra_bands(stored, pixels)
        self._files.append(
            _FileDepth(name or image.name, stored.about, low, high, no_data, is_finite, refusal, drops_bands)
        )
        return True

    def _refusal(self, image: EncodedImage, stored: StoredImage) -> str:
        has_range = self._options.value_range is not None
        try:
            if stored.about.format == "TIFF" and not has_range and self._options.decoder is None:
                stored = formats.read(image.data, in_full=False)
            modes.require_fit(stored, has_range)
        except modes.NeedsOptionError as error:
            return f"{error}. {error.fix}"
        except (OSError, ValueError):  # Loading it will say what is wrong.
            pass
        return ""

    @property
    def eight_bit_tiffs(self) -> bool:
        """Whether the float and 32-bit TIFFs hold levels of 0 to 255, and so load as 8-bit images do."""
        if self._options.mode == "unchanged" or self._options.value_range is not None:
            return False
        tiffs = [file for file in self._files if modes.is_wide_tiff(file.about)]
        low, high = _span(tiffs)
        return low >= 0 and 1 < high <= 255 and all(file.no_data is None for file in tiffs)

    def on_not_finite(self) -> list[DepthFinding]:
        """Warns of NaN and infinity. It is apart from `findings`, since the check has its own for those."""
        as_levels = self.eight_bit_tiffs
        files = [file for file in self._files if not (file.is_finite or file.refusal)]
        names = sorted(file.name for file in files if not (as_levels and modes.is_wide_tiff(file.about)))
        fix = "Start the transform with torch.nan_to_num, or leave out the files that the check finds."
        text = "holds NaN or infinity, which loads as it is and makes the loss NaN."
        return [DepthFinding(f"{names[0]} {text} {fix}", names)] if names else []

    def findings(self) -> list[DepthFinding]:
        files = sorted(self._files, key=lambda file: file.name)
        found = []
        if refused := [file for file in files if file.refusal]:
            found.append(
                DepthFinding(f"{refused[0].name} does not load: {refused[0].refusal}.", _names(refused))
            )
        files = [file for file in files if not file.refusal]
        found += self._on_bands(files)
        if self._options.value_range is not None:
            found += self._on_value_range(files, *self._options.value_range)
        else:
            found += self._on_no_data(files)
            found += self._on_values(files) if self._options.mode != "unchanged" else []
        return found

    def _on_bands(self, files: list[_FileDepth]) -> Iterator[DepthFinding]:
        if self._options.mode == "unchanged" and files:
            kinds = sorted({(file.about.bands, file.about.dtype.name) for file in files})
            what = " or ".join(f"{counted(bands, 'band')} of {dtype}" for bands, dtype in kinds)
            differ = len({bands for bands, _ in kinds}) > 1
            text = f"The sampled images have {what}, with values from {_between(files)}."
            yield DepthFinding(text + " A batch needs one number of bands." * differ, _names(files), differ)
        dropping = [file for file in files if file.drops_bands]
        # A few soft-edged logos among files with true alpha are no reason to warn.
        with_alpha = [file for file in files if file.about.has_alpha and not file.drops_bands]
        if dropping and len(dropping) >= len(with_alpha):
            bands = dropping[0].about.bands
            what = "a fourth band that does not look like alpha" if bands == 4 else f"{bands} bands"
            text = (
                f'{dropping[0].name} has {what}, and mode="{self._options.mode}" drops '
                f"{'it' if bands == 4 else 'some'}. Pass {_UNCHANGED} to load every band."
            )
            yield DepthFinding(text, _names(dropping))

    def _on_value_range(self, files: list[_FileDepth], low: float, high: float) -> Iterator[DepthFinding]:
        least, most = _span(files)
        if least < most and min(most, high) - max(least, low) < (high - low) / 16:
            text = (
                f"The sampled images hold values from {_between(files)}, which is little or none of "
                f"value_range=({low:g}, {high:g}). They will look almost blank."
            )
            yield DepthFinding(text, _names(files))

    def _on_no_data(self, files: list[_FileDepth]) -> Iterator[DepthFinding]:
        if marked := [file for file in files if file.no_data is not None]:
            text = (
                f"{marked[0].name} holds {number(marked[0].no_data or 0)}, which usually marks a pixel with "
                f"no data, and loads as it is. {_range_for(files)} clips it, and keeps the other values."
            )
            yield DepthFinding(text, _names(marked))

    def _on_values(self, files: list[_FileDepth]) -> Iterator[DepthFinding]:
        if sixteen := [file for file in files if file.about.dtype == np.uint16]:
            top = int(_span(sixteen)[1])
            bits = max(top.bit_length() + top.bit_length() % 2, 8)
            if top and bits <= _MOST_DARK_BITS:
                text = (
                    f"The sampled 16-bit images hold values up to only {top:,}, so they load as "
                    f"{counted(round(top / 257) + 1, 'dark level')} of 256. Pass "
                    f"value_range=(0, {2**bits - 1}) to keep every level."
                )
                yield DepthFinding(text, _names(sixteen))
            else:
                text = "16-bit images are reduced to 8 bits. value_range=(0, 65535) keeps every level."
                yield DepthFinding(text, _names(sixteen), warning=False)

        deep = [file for file in files if file.about.dtype not in (np.uint8, np.uint16, bool)]
        if self.eight_bit_tiffs:
            levels = [file for file in deep if modes.is_wide_tiff(file.about)]
            deep = [file for file in deep if not modes.is_wide_tiff(file.about)]
            text = (
                f"The sampled float and 32-bit TIFFs hold values from {_between(levels)}, so they load as "
                f"8-bit levels. value_range or {_UNCHANGED} keeps their precision."
            )
            yield DepthFinding(text, _names(levels), warning=False)
        low, high = _span(deep)
        if low < 0 or high > 1:
            text = (
                f"The sampled images hold values from {_between(deep)}, which load as they are, though "
                f"normalisation and most steps expect 0 to 1. Pass {_range_for(deep)} to map them there, "
                f"or {_UNCHANGED} to keep them."
            )
            yield DepthFinding(text, _names(deep))


def _is_plain(data: bytes) -> bool:
    """Tells from its first bytes whether a file holds only grey or colour, in at most 8 bits."""
    if data.startswith(formats.PNG_MAGIC):
        return len(data) < 26 or (data[24] <= 8 and data[25] in _PLAIN_PNG_TYPES)
    return data.startswith((jpeg.MAGIC, b"GIF8", b"BM")) or data[8:12] == b"WEBP"


def _has_extra_bands(stored: StoredImage, pixels: np.ndarray) -> bool:
    about = stored.about
    if about.bands != 4:
        return about.bands > 4 or (about.bands == 2 and not about.has_alpha)
    last = pixels[:, :, 3]
    if about.mode == "CMYK" or (last == last[0, 0]).all():
        return False
    if about.format == "TIFF" and not about.has_alpha:
        return True
    # Writers call any fourth band alpha. True alpha is mostly clear or opaque.
    return bool(((last == 0) | (last == last.max())).mean() < 0.5)


def _without_no_data(values: np.ndarray) -> tuple[np.ndarray, float | None]:
    """Sets apart a usual mark for missing pixels, where it lies far from all the other values."""
    if values.dtype.kind in "if" and values.size:
        for end in float(values.min()), float(values.max()):
            if end in _NO_DATA or abs(end) > _FAR:
                rest = values[values != end]
                if not rest.size or np.abs(rest.astype(float) - end).min() > abs(end) / 2:
                    return rest, end
    return values, None


def _range_for(files: list[_FileDepth]) -> str:
    low, high = _span(files)
    return f"value_range=({math.floor(low)}, {math.ceil(high) + (low == high)})"


def _span(files: list[_FileDepth]) -> tuple[float, float]:
    return min((file.low for file in files), default=0), max((file.high for file in files), default=0)


def _between(files: list[_FileDepth]) -> str:
    return " to ".join(map(number, _span(files)))


def _names(files: list[_FileDepth]) -> list[str]:
    return [file.name for file in files]
