"""Draws the studio's grid of tiles and its histograms."""

import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from nbloader.reports import markup, tiles
from nbloader.reports.preview import Preview

_TITLE_BAND = 26  # pixels below each row, which still hold a line of text when the picture is halved
_BINS = 48
_CHART_HEIGHT = 100
_RGB = {"R": "#e5534b", "G": "#3fa654", "B": "#4489e8"}
_MOST_CHARTS = 18


class TileSheet(NamedTuple):
    """Holds tiles in rows. The picture shrinks to fit the screen, so its words are HTML that lies over it."""

    tiles: list[tiles.Tile]
    columns: int
    side: int
    caption: str

    def jpeg(self) -> bytes:
        """Returns the picture without words. A JPEG takes a tenth of a PNG's time and bytes."""
        width, height = self.side + tiles.GAP, self.side + _TITLE_BAND
        rows = math.ceil(len(self.tiles) / self.columns)
        page = Image.new("RGB", (self.columns * width + tiles.GAP, rows * height + tiles.GAP), tiles.GROUND)
        for place, tile in enumerate(self.tiles):
            (row, column), image = divmod(place, self.columns), tiles.fitted(tile.image, self.side)
            left, top = (tiles.GAP + (self.side - length) // 2 for length in image.size)
            page.paste(image, (column * width + left, row * height + top))
        page.save(data := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        return data.getvalue()

    def titles(self) -> markup.Html:
        """Returns a grid that covers the picture. A title may run on below the untitled tiles after it."""
        titled = [place for place, tile in enumerate(self.tiles) if tile.title]
        cells = []
        for place, following in zip(titled, [*titled[1:], len(self.tiles)], strict=True):
            title, (row, column) = self.tiles[place].title, divmod(place, self.columns)
            span = min(following - place, self.columns - column)
            area = f"grid-area:{row + 1}/{column + 1}/auto/span {span}"
            cells.append(markup.tag("span", title, style=area, title=title))
        rows = math.ceil(len(self.tiles) / self.columns)
        grid = f"display:grid;grid-template:repeat({rows},1fr)/repeat({self.columns},minmax(0,1fr))"
        return markup.tag("div", *cells, style=grid)

    def legend(self) -> markup.Html:
        caption = markup.muted(self.caption) if self.caption else ""
        return markup.join(markup.legend(tiles.legend_of(self.tiles)), caption)

    def still(self) -> Preview:
        """Returns the tiles as a saved notebook keeps them, with titles that stay legible in any pane."""
        if all(tile.title for tile in self.tiles):  # one tile after each step
            return Preview(self.tiles, self.columns, self.side, self.caption, {})
        return Preview(self.tiles, self.columns, tiles.SIDE, self.caption, {}, group=self.columns)


def histograms(samples: list[np.ndarray], sizes: set[tuple[int, int]]) -> markup.Html:
    """Draws each channel as the model gets it, all on one scale. A sample has a row of values a channel.

    They are SVG, which is sharp at any width and takes the page's theme.
    """
    number = min(len(sample) for sample in samples)
    channels = np.concatenate([sample[:number] for sample in samples], axis=1)
    is_finite = np.isfinite(channels)
    channels = channels if is_finite.all() else np.where(is_finite, channels, 0)
    low, high = float(channels.min()), float(channels.max())
    bins = ((channels - low) * (_BINS / (high - low or 1))).astype(np.intp).clip(max=_BINS - 1)
    counts = np.array([np.bincount(each, minlength=_BINS) for each in bins])
    top = min(counts.max(), 3 * np.percentile(counts[counts > 0], 85))  # A spike must not flatten the rest.
    names = ["Grey"] if number == 1 else [f"Band {band + 1}" for band in range(min(number, _MOST_CHARTS))]
    colours = _RGB if number == 3 else dict.fromkeys(names, "#8a8f98")
    charts = [
        _chart(name, colour, (each / top).clip(max=1), values)
        for (name, colour), each, values in zip(colours.items(), counts, channels, strict=False)
    ]
    size = "{1}×{0} pixels".format(*min(sizes)) if len(sizes) == 1 else "several sizes"
    flaws = "" if is_finite.all() else " Some values are NaN or infinite."
    about = markup.muted(f"The model gets {size}, with values from {low:.3g} to {high:.3g}.{flaws}")
    grid = "display:grid;grid-template-columns:repeat(3,minmax(0,1fr));gap:4px 12px;margin-top:4px"
    return markup.tag("div", about, markup.tag("div", *charts, style=grid), style="font-size:12px")


def _chart(name: str, colour: str, shares: np.ndarray, values: np.ndarray) -> markup.Html:
    outline = "".join(f"V{_CHART_HEIGHT * (1 - share):.0f}h1" for share in shares)
    svg = markup.Html(
        f'<svg viewBox="0 0 {_BINS} {_CHART_HEIGHT}" preserveAspectRatio="none" '
        f'style="border-bottom:{markup.RULE}">'
        f'<path d="M0 {_CHART_HEIGHT}{outline}V{_CHART_HEIGHT}Z" fill="{colour}" opacity=".8"/></svg>'
    )
    figures = (f"mean {values.mean():.2f},", f"std {values.std():.2f}")
    words = [markup.tag("b", name, style=f"color:{colour}"), *map(markup.muted, figures)]
    return markup.tag("div", svg, markup.tag("div", *words, style="display:flex;flex-wrap:wrap;gap:0 4px"))
