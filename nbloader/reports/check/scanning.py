"""The one pass: each file is decoded, on every core, and leaves a few hundred bytes of measurements."""

import hashlib
from bisect import bisect_right
from collections import deque
from concurrent.futures import Future
from contextlib import closing
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageStat

from nbloader.decode import formats
from nbloader.decode.image import EncodedImage
from nbloader.errors import DecodeError
from nbloader.loader.dataset import ImageDataset
from nbloader.machine import usable_cores
from nbloader.progress import progress
from nbloader.reports.check.duplicates import SKETCH_BYTES, sketch
from nbloader.resources import ThreadPool

#: Channels are measured at no less than this side, which is about what a model sees.
_MEASURED_SIDE = 224


class Part(NamedTuple):
    split: str
    dataset: ImageDataset
    rows: np.ndarray


class Scan:
    """The images of all parts, numbered in a row. One that does not decode has only its entry in `broken`."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.starts = [0, *accumulate(len(part.rows) for part in parts)]
        count = self.starts[-1]
        self.broken: dict[int, str] = {}  # the cause
        self.digests = np.zeros(count, np.uint64)
        self.sizes = np.zeros((count, 2), np.int64)  # upright width and height
        self.modes = [""] * count
        self.moments = np.zeros((count, 2, 3))  # each channel's mean and mean square, where white is 1
        self.sketches = np.zeros((count, SKETCH_BYTES), np.uint8)

    @property
    def decodes(self) -> np.ndarray:
        return self.sizes[:, 0] > 0

    def locate(self, number: int) -> tuple[Part, int]:
        """An image's part, and its row in that part's dataset."""
        at = bisect_right(self.starts, number) - 1
        return self.parts[at], int(self.parts[at].rows[number - self.starts[at]])

    def spans(self) -> list[tuple[Part, slice]]:
        return [(part, slice(*self.starts[at : at + 2])) for at, part in enumerate(self.parts)]

    def measure(self, number: int, picture: EncodedImage) -> None:
        try:
            stored = picture.orientation.size(*picture.size)
            pixels = picture.part((0, 0, *stored), min(stored) / _MEASURED_SIDE)
        except DecodeError as error:
            self.broken[number] = _cause(error, picture)
            return
        if pixels.dtype == np.uint8:
            image = Image.fromarray(pixels)
            levels = ImageStat.Stat(image)
            self.moments[number] = np.array([levels.sum, levels.sum2]) / [[255], [255**2]] / levels.count
        else:
            image = _stretched(pixels)
            values = pixels.reshape(-1, 3).astype(float)
            with np.errstate(invalid="ignore"):
                self.moments[number] = values.mean(axis=0), (values**2).mean(axis=0)
        is_array = picture.data.startswith(formats.NPY_MAGIC)
        self.modes[number] = f"NPY {pixels.dtype}" if is_array else _mode(picture.data)
        self.digests[number] = int.from_bytes(hashlib.sha256(picture.data).digest()[:8], "big")
        self.sketches[number] = sketch(image, picture.orientation)
        self.sizes[number] = picture.size


def scan(parts: list[Part]) -> Scan:
    found, cores = Scan(parts), usable_cores()
    pool, pending = ThreadPool("check", cores), deque[Future[None]]()
    with progress("Checking", found.starts[-1], "images") as advance:

        def wait_until(most: int) -> None:
            while len(pending) > most:
                pending.popleft().result()
                advance(1)

        try:
            for part, span in found.spans():
                with closing(part.dataset.pipeline.fetched(part.rows, private=True)) as samples:
                    for number, sample in enumerate(samples, span.start):
                        pending.append(pool.submit(found.measure, number, sample.files["image"]))
                        wait_until(4 * cores)
            wait_until(0)
        finally:
            for future in pending:
                future.cancel()
    return found


def _cause(error: DecodeError, picture: EncodedImage) -> str:
    """Without the name and the advice, which the report gives once."""
    return str(error).removeprefix(f"{picture.name} does not decode: ").rpartition(". Mend")[0] or str(error)


def _mode(data: bytes) -> str:
    image = formats.open_image(data)
    return f"{image.format} {image.mode}"


def _stretched(pixels: np.ndarray) -> Image.Image:
    finite = np.nan_to_num(pixels, posinf=0, neginf=0).astype(float)
    low, span = finite.min(), np.ptp(finite) or 1
    return Image.fromarray(((finite - low) * (255 / span)).round().astype(np.uint8))
