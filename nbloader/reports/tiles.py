"""A sheet of titled images. Drawn with Pillow, as a slider must be able to redraw it while it moves."""

import io
import textwrap
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from nbloader.reports.fonts import LINE_HEIGHT, line_mask

SIDE = 112
GAP = 6
_LEAST_WIDTH = 320
# The sheet has a ground of its own, so that its text is legible on a page of any colour.
GROUND, INK, _CAPTION = (38, 41, 46), (232, 234, 237), (168, 174, 182)
_BOX_COLOURS = ("#ffd43b", "#4dd0e1", "#ff8a80", "#9be15d", "#d0a9ff", "#ffa94d", "#8ab4ff", "#f8a5d8")


class Tile(NamedTuple):
    image: np.ndarray  # HWC uint8 RGB, of any size
    title: str = ""


def sheet(tiles: Sequence[Tile], columns: int, side: int = SIDE, caption: str = "") -> Image.Image:
    """The tiles in rows, each fitted into a square of `side` pixels, with the caption below."""
    columns = min(columns, len(tiles))
    title_height = LINE_HEIGHT * any(tile.title for tile in tiles)
    step_x, step_y = side + GAP, side + title_height + GAP
    width = max(columns * step_x + GAP, _LEAST_WIDTH * bool(caption))
    bottom = -(-len(tiles) // columns) * step_y + GAP
    lines = textwrap.wrap(caption, width // 7)
    page = Image.new("RGB", (width, bottom + len(lines) * LINE_HEIGHT + GAP * bool(lines)), GROUND)
    for number, tile in enumerate(tiles):
        left, top = GAP + number % columns * step_x, GAP + number // columns * step_y
        image = fitted(tile.image, side)
        page.paste(image, (left + (side - image.width) // 2, top + (side - image.height) // 2))
        if tile.title:
            mask = line_mask(tile.title, side)
            page.paste(INK, (left + (side - mask.width) // 2, top + side + 1), mask)
    for number, line in enumerate(lines):
        page.paste(_CAPTION, (GAP, bottom + number * LINE_HEIGHT), line_mask(line, width - 2 * GAP))
    return page


def fitted(pixels: np.ndarray, side: int) -> Image.Image:
    """The image with its longer side `side`. A tiny one keeps its sharp pixels."""
    image = Image.fromarray(pixels)
    scale = side / max(image.size)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    method = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BILINEAR
    return image.resize(size, method, reducing_gap=2.0)


def with_boxes(pixels: np.ndarray, corners: np.ndarray, names: Sequence[str], side: int) -> np.ndarray:
    """The image fitted to `side`, with its XYXY boxes and their names. A name always has the same colour."""
    image = fitted(pixels, side)
    pen = ImageDraw.Draw(image)
    scale = np.tile([image.width / pixels.shape[1], image.height / pixels.shape[0]], 2)
    colours = [_BOX_COLOURS[zlib.crc32(ascii(name).encode()) % len(_BOX_COLOURS)] for name in names]
    boxes = list(zip((corners * scale).round().astype(int).tolist(), names, colours, strict=True))
    for (x0, y0, x1, y1), _, colour in boxes:
        pen.rectangle((x0, y0, max(x1 - 1, x0), max(y1 - 1, y0)), outline=colour, width=2)
    for (x0, y0, _, _), name, colour in boxes:  # after the outlines, so that none crosses a name
        if name:
            mask = line_mask(name, image.width)
            left, top = max(min(x0, image.width - mask.width - 4), 0), max(y0 - mask.height, 0)
            image.paste(colour, (left, top, left + mask.width + 4, top + mask.height))
            image.paste("black", (left + 2, top), mask)
    return np.asarray(image)


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)  # photos barely shrink at higher levels, which cost far more
    return buffer.getvalue()
