"""Draws tiles and sheets of them. It uses Pillow, since a slider must be able to redraw them as it moves."""

import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from nbloader.reports.fonts import LINE_HEIGHT, line_mask, title_lines, wrapped

SIDE = 112
GAP = 6
# The sheet has a ground of its own, so that its text is legible on a page of any colour.
GROUND, INK, _CAPTION = (38, 41, 46), (232, 234, 237), (168, 174, 182)
#: Black text is legible on each of these, and the first ones differ most.
COLOURS = (
    *("#ffd43b", "#22d3ee", "#ff6b6b", "#69db4a", "#c084fc", "#ff922b", "#5c8dff", "#ff7ad9"),
    *("#12b886", "#c9905a", "#d8f55a", "#a5d8ff", "#ffc9c9", "#a3a326", "#f03ef0", "#96f2d7"),
    *("#8c7ae6", "#ffe8a3", "#3d9bb3", "#d9668c", "#5ca35c", "#e5c8ff", "#e8590c", "#94a3b8"),
)
IGNORED_COLOUR = "#d0d0d0"  # It is drawn in stripes.
_LEAST_WIDTH = 320
_OPACITY = 0.45
_MOST_TAGS = 8
_MOST_TAGGED_SHARE = 0.2  # of a tile's area
_MOST_OVERLAP = 0.15  # of the smaller of two tags
_SWATCH = 11


class Tile(NamedTuple):
    """A Tile is one image of a sheet, with what is written about it."""

    image: np.ndarray  # HWC uint8 RGB, of any size
    title: str = ""
    legend: Mapping[str, str] = {}  # the colour of each name; "" where it is left clear
    tooltip: str = ""


def sheet(tiles: Sequence[Tile], columns: int, side: int = SIDE, caption: str = "") -> Image.Image:
    """Draws the tiles in rows, each fitted into a square of `side` pixels, above their legend and caption."""
    columns, step = max(min(columns, len(tiles)), 1), side + GAP
    titles, legend = title_lines((tile.title for tile in tiles), side), legend_of(tiles)
    rows = [tiles[first : first + columns] for first in range(0, len(tiles), columns)]
    heights = [step + LINE_HEIGHT * max(len(titles[tile.title]) for tile in row) for row in rows]
    width = max(columns * step + GAP, _LEAST_WIDTH * bool(caption or legend))
    footer = _footer(legend, caption, width)
    page = Image.new("RGB", (width, GAP + sum(heights) + footer.height), GROUND)
    top = GAP
    for row, height in zip(rows, heights, strict=True):
        for left, tile in zip(range(GAP, width, step), row, strict=False):
            image = fitted(tile.image, side)
            page.paste(image, (left + (side - image.width) // 2, top + (side - image.height) // 2))
            for number, line in enumerate(titles[tile.title]):
                mask = line_mask(line, side)
                page.paste(
                    INK, (left + (side - mask.width) // 2, top + side + 1 + number * LINE_HEIGHT), mask
                )
        top += height
    page.paste(footer, (0, top))
    return page


def legend_of(tiles: Iterable[Tile]) -> dict[str, str]:
    """Joins the tiles' legends. It lists no more names than there are colours to tell apart."""
    found = {name: colour for tile in tiles for name, colour in tile.legend.items()}
    order = {colour: place for place, colour in enumerate(("", *COLOURS, IGNORED_COLOUR))}
    if len(found) > len(order):
        more = f"and {len(found) - len(order):,} more, in the same colours"
        return dict(islice(found.items(), len(order))) | {more: ""}
    return dict(sorted(found.items(), key=lambda entry: order.get(entry[1], 0)))


def _footer(legend: Mapping[str, str], caption: str, width: int) -> Image.Image:
    entries, left, top, indent = [], GAP, 0, _SWATCH + 5
    for name, colour in legend.items():
        masks = [line_mask(line, width) for line in wrapped(name, width - 2 * GAP - indent) or [""]]
        if left > GAP and (len(masks) > 1 or left + indent + masks[0].width > width - GAP):
            left, top = GAP, top + LINE_HEIGHT
        entries.append((left, top, colour, masks))
        left, top = left + indent + masks[-1].width + 2 * GAP, top + LINE_HEIGHT * (len(masks) - 1)
    lines, end = wrapped(caption, width - 2 * GAP), top + LINE_HEIGHT * bool(legend)
    footer = Image.new("RGB", (width, end + len(lines) * LINE_HEIGHT + GAP * bool(lines or legend)), GROUND)
    pen = ImageDraw.Draw(footer)
    for left, top, colour, masks in entries:
        pen.rectangle((left, top + 3, left + _SWATCH, top + 3 + _SWATCH), colour or None, _CAPTION)
        for number, mask in enumerate(masks):
            footer.paste(INK, (left + indent, top + number * LINE_HEIGHT), mask)
    for number, line in enumerate(lines):
        footer.paste(_CAPTION, (GAP, end + number * LINE_HEIGHT), line_mask(line, width))
    return footer


def fitted(pixels: np.ndarray, side: int) -> Image.Image:
    """Returns the image with its longer side `side`. A tiny one keeps its sharp pixels."""
    image = Image.fromarray(pixels)
    scale = side / max(image.size)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    method = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BILINEAR
    return image.resize(size, method, reducing_gap=2.0)


def resampled(mask: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns a mask of shape (..., H, W) at another height and width, by nearest neighbour."""
    rows, columns = (
        ((np.arange(new) + 0.5) * (old / new)).astype(int)
        for old, new in zip(mask.shape[-2:], shape, strict=True)
    )
    return mask[..., rows[:, None], columns]


def with_regions(pixels: np.ndarray, indices: np.ndarray, colours: Mapping[int, str]) -> np.ndarray:
    """Tints the pixels of each index that has a colour, and outlines them."""
    values, places = np.unique(indices, return_inverse=True)
    names, places = [colours.get(value, "") for value in values.tolist()], places.reshape(indices.shape)
    tints = np.array([ImageColor.getrgb(name or "black") for name in names], np.float32)[places]
    around = np.pad(indices, 1, mode="edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    opacity = np.where(np.any([each != indices for each in neighbours], axis=0), 1, _OPACITY)
    stripes = np.where(np.indices(indices.shape).sum(axis=0) % 6 < 3, 0.8, 0.25)
    opacity = np.where(np.array([name == IGNORED_COLOUR for name in names])[places], stripes, opacity)
    opacity *= np.array([bool(name) for name in names])[places]
    return (pixels + (tints - pixels) * opacity[:, :, None]).round().astype(np.uint8)


def with_boxes(
    pixels: np.ndarray, corners: np.ndarray, names: Sequence[str], side: int, colours: Sequence[str] = ()
) -> np.ndarray:
    """Returns the image fitted to `side`, with its XYXY boxes, and a tag on each that has a name."""
    image = fitted(pixels, side)
    pen = ImageDraw.Draw(image)
    scale = np.tile([image.width / pixels.shape[1], image.height / pixels.shape[0]], 2)
    rounded = (corners * scale).round().clip(-side, 2 * side).astype(int).tolist()
    boxes = list(zip(rounded, names, colours or COLOURS[:1] * len(names), strict=True))
    thickness = 2 if len(boxes) <= 2 * _MOST_TAGS else 1
    for (x0, y0, x1, y1), _, colour in boxes:
        pen.rectangle((x0, y0, max(x1 - 1, x0), max(y1 - 1, y0)), outline=colour, width=thickness)
    for (x0, y0, _, _), name, colour in boxes:  # Tags come after the outlines, so that none crosses a name.
        if name:
            place = _tag_place(x0, y0, name, image.width)
            image.paste(colour, place)
            image.paste("black", (place[0] + 2, place[1]), line_mask(name, image.width))
    return np.asarray(image)


def is_crowded(pixels: np.ndarray, corners: np.ndarray, names: Sequence[str]) -> bool:
    """Tells whether name tags would be cut short, hide each other or hide much of the image."""
    height, width = pixels.shape[:2]
    if len(names) > _MOST_TAGS or any(len(wrapped(name, width)) > 1 for name in names):
        return True
    starts = corners[:, :2].round().clip(0, max(height, width)).astype(int).tolist()
    places = [_tag_place(x, y, name, width) for (x, y), name in zip(starts, names, strict=True) if name]
    if sum(map(_area, places)) > _MOST_TAGGED_SHARE * height * width:
        return True
    return any(
        _area((*np.maximum(one, other)[:2], *np.minimum(one, other)[2:]))
        > _MOST_OVERLAP * min(_area(one), _area(other))
        for one, other in combinations(places, 2)
    )


def _tag_place(x: int, y: int, name: str, width: int) -> tuple[int, int, int, int]:
    length = line_mask(name, width).width + 4
    left, top = max(min(x, width - length), 0), max(y - LINE_HEIGHT, 0)
    return left, top, left + length, top + LINE_HEIGHT


def _area(box: Sequence[int]) -> int:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)  # Photos barely shrink at higher levels, which cost far more.
    return buffer.getvalue()


def jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90, subsampling=0)  # Subsampling would blur thin coloured lines.
    return buffer.getvalue()
