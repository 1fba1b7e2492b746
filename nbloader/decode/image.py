"""One image file, decoded no further than each use needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from nbloader.decode import formats, jpeg
from nbloader.decode.forms import as_pil, chw
from nbloader.decode.orientation import UPRIGHT, Orientation
from nbloader.decode.turbojpeg import Box
from nbloader.errors import DecodeError
from nbloader.options.spec import LoaderSpec


@dataclass(frozen=True)
class DecodeOptions:
    """The options that say how a file's bytes become pixels."""

    exact: bool = False
    mode: str = "rgb"
    value_range: tuple[float, float] | None = None
    decoder: Callable[[Any], Any] | None = None

    @classmethod
    def of(cls, spec: LoaderSpec) -> "DecodeOptions":
        return cls(spec.exact, spec.mode, spec.value_range, spec.decoder)


PLAIN = DecodeOptions()


class EncodedImage:
    """With `keep` set it holds on to what it decodes, and is then an entry of the memory cache."""

    def __init__(self, name: str, data: bytes, options: DecodeOptions = PLAIN) -> None:
        self.name = name
        self.data = data
        self.keep = False
        self.space: jpeg.Space | None = None  # for what is kept
        self.fields: dict[str, Any] = {}  # what a written data set stores beside the image
        self.options = options
        self._known_header: jpeg.Header | None = None
        self._decoded: dict[int, np.ndarray] = {}  # HWC as stored, by scale

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedImage, (self.name, self.data, self.options)

    @property
    def size(self) -> tuple[int, int]:
        """The upright width and height."""
        header = self._header
        return header.orientation.size(header.width, header.height)

    @property
    def orientation(self) -> Orientation:
        return self._header.orientation

    @property
    def is_decoded(self) -> bool:
        return 1 in self._decoded

    @property
    def nbytes(self) -> int:
        stored = len(self.data) + getattr(self.fields, "nbytes", 0)
        return stored + sum(pixels.nbytes for pixels in list(self._decoded.values()))

    def upright(self) -> Image.Image | torch.Tensor:
        """A copy of the whole image: PIL RGB, or a CHW tensor where the file holds floats."""
        pixels = self.orientation.pixels(chw(self._whole(1)))
        return pixels.contiguous().clone() if pixels.is_floating_point() else as_pil(pixels)

    def thumbnail(self, side: int) -> Image.Image:
        """The upright image with its longer side at most `side`. Floats are stretched to show."""
        pixels = chw(self._whole(self._scale_for(max(self.size) / side)))
        if pixels.is_floating_point() and not 0 <= pixels.min() <= pixels.max() <= 1:
            pixels = pixels.nan_to_num(0, 0, 0)
            pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
        image = as_pil(pixels)
        image.thumbnail((side, side), Image.Resampling.BILINEAR)
        return as_pil(self.orientation.pixels(chw(np.array(image))))

    def part(self, box: Box, shrink: float = 1) -> np.ndarray:
        """A box of the pixels as stored, HWC, at up to `shrink` times smaller. Not to be written to."""
        scale = self._scale_for(shrink)
        left, top, right, bottom = box if scale == 1 else [(edge + scale // 2) // scale for edge in box]
        if not self.keep and scale not in self._decoded:
            pixels = jpeg.decode_part(self.data, self._header, scale, (left, top, right, bottom))
            if pixels is not None:
                return pixels
        return self._whole(scale)[top:bottom, left:right]

    def _scale_for(self, shrink: float) -> int:
        if shrink < 2 or not self.data.startswith(jpeg.MAGIC):
            return 1
        return next(scale for scale in jpeg.SCALES if scale <= min(shrink, *self.size))

    @property
    def _header(self) -> jpeg.Header:
        if self._known_header is None:
            try:
                self._known_header = self._read_header()
            except Exception as error:
                raise self._failure(error) from None
        return self._known_header

    def _read_header(self) -> jpeg.Header:
        if self.data.startswith(jpeg.MAGIC):
            return jpeg.read_header(self.data, pillow_only=self.options.exact)
        # Other formats cannot be decoded in part, so they are decoded now.
        if self.data.startswith(formats.NPY_MAGIC):
            pixels, orientation = formats.npy_pixels(self.data), UPRIGHT
        else:
            image = formats.open_image(self.data)
            pixels, orientation = formats.rgb_pixels(image), formats.orientation_of(image)
        self._decoded[1] = pixels
        return jpeg.Header(pixels.shape[1], pixels.shape[0], orientation, ordinary=False)

    def _whole(self, scale: int) -> np.ndarray:
        header = self._header
        pixels = self._decoded.get(scale)
        if pixels is None:
            try:
                pixels = jpeg.decode(self.data, header, scale, self.space if self.keep else None)
            except Exception as error:
                raise self._failure(error) from None
            if self.keep:
                self._decoded[scale] = pixels
        return pixels

    def _failure(self, error: Exception) -> DecodeError:
        cause = str(error).rstrip(".") or type(error).__name__
        return DecodeError(
            f"{self.name} does not decode: {cause}. "
            'Mend or remove it, or pass on_error="skip" to leave such files out.'
        )
