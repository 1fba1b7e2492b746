"""An image on its way through fused steps. Crops and flips are only noted until pixels are needed."""

import numpy as np
import torch
from torch.nn.functional import interpolate, pad
from torchvision.transforms.v2 import functional as kernels

from nbloader.decode.forms import chw
from nbloader.decode.image import EncodedImage
from nbloader.decode.orientation import Orientation
from nbloader.timing import DECODING, StageTimer

#: A JPEG is decoded smaller only while the crop stays this many times the output. Below, detail is lost.
OVERSAMPLING = 2


class Canvas:
    def __init__(self, picture: EncodedImage, boxes: torch.Tensor | None, watch: StageTimer) -> None:
        self.boxes = boxes
        self.width, self.height = picture.size
        self._picture = picture
        self._watch = watch
        self._pixels: torch.Tensor | None = None  # CHW; until there are some, the picture stands for them
        self._transposed, self._mirrored, self._upside_down = picture.orientation
        self._left = self._top = 0  # of the part in use, after transposing and before flipping
        watch.record(DECODING)

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        self._left += self.width - left - width if self._mirrored else left
        self._top += self.height - top - height if self._upside_down else top
        self.width, self.height = width, height
        if self.boxes is not None:
            self.boxes = kernels.crop(self.boxes, top, left, height, width)

    def mirror(self) -> None:
        self._mirrored = not self._mirrored
        if self.boxes is not None:
            self.boxes = kernels.horizontal_flip(self.boxes)

    def turn_upside_down(self) -> None:
        self._upside_down = not self._upside_down
        if self.boxes is not None:
            self.boxes = kernels.vertical_flip(self.boxes)

    def resize(self, width: int, height: int, mode: str) -> None:
        part = self._part(min(self.width / width, self.height / height) / OVERSAMPLING)
        shape = (width, height) if self._transposed else (height, width)
        # Only with exactly these strides does torch resize without first unpacking pixel by pixel.
        packed = torch.from_numpy(np.ascontiguousarray(part).reshape(1, *part.shape).transpose(0, 3, 1, 2))
        self._replace(interpolate(packed, shape, mode=mode, antialias=True)[0], width, height)
        if self.boxes is not None:
            self.boxes = kernels.resize(self.boxes, [height, width])

    def pad(self, left: int, top: int, right: int, bottom: int) -> None:
        padded = pad(self.pixels(), (left, right, top, bottom))
        self._transposed = self._mirrored = self._upside_down = False
        self._replace(padded, padded.shape[2], padded.shape[1])
        if self.boxes is not None:
            self.boxes = kernels.pad(self.boxes, [left, top, right, bottom])

    def pixels(self) -> torch.Tensor:
        """CHW. It may be a view of cached pixels, so it is not to be written to."""
        return Orientation(self._transposed, self._mirrored, self._upside_down).pixels(chw(self._part(1)))

    def _replace(self, pixels: torch.Tensor, width: int, height: int) -> None:
        self._pixels, self.width, self.height = pixels, width, height
        self._left = self._top = 0

    def _part(self, shrink: float) -> np.ndarray:
        """The part in use, HWC, not yet turned."""
        left, top, right, bottom = self._left, self._top, self._left + self.width, self._top + self.height
        if self._transposed:
            left, top, right, bottom = top, left, bottom, right
        if self._pixels is not None:
            return self._pixels.numpy().transpose(1, 2, 0)[top:bottom, left:right]
        part = self._picture.part((left, top, right, bottom), shrink)
        self._watch.record(DECODING)
        return part
