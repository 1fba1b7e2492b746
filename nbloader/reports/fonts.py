"""One line of text as a mask of pixels. Nothing in the text has a meaning: there is no markup and no math."""

import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from nbloader.formatting import printable

FONT_SIZE = 12
LINE_HEIGHT = 17


@lru_cache(maxsize=512)
def line_mask(text: str, width: int) -> Image.Image:
    """The text, cut short with an ellipsis where it is wider than `width`."""
    text = _plain(text)
    if not can_draw(text):
        text = ascii(text)[1:-1]  # escapes at least tell names apart, as empty boxes do not
    font = _font(_font_for(text))
    if (length := font.getlength(text)) > width:
        text = text[: int(len(text) * width / length) + 1] + "…"
        while len(text) > 1 and font.getlength(text) > width:
            text = text[:-2] + "…"
    mask = Image.new("L", (max(int(font.getlength(text)) + 1, 1), LINE_HEIGHT))
    ImageDraw.Draw(mask).text((0, FONT_SIZE + 1), text, 255, font, anchor="ls")
    return mask


def can_draw(text: str) -> bool:
    return _font_for(_plain(text)) is not None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", printable(text[:300]))


def _font_for(text: str) -> str | None:
    rare = frozenset(letter for letter in text if ord(letter) > 0x17F)
    return _font_with(rare) if rare else _usual_font()


@cache
def _usual_font() -> str:
    # Found without importing matplotlib, which would take longer than drawing does.
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return str(Path(spec.origin).with_name("mpl-data") / "fonts" / "ttf" / "DejaVuSans.ttf")


@lru_cache(maxsize=512)
def _font_with(letters: frozenset[str]) -> str | None:
    from matplotlib import font_manager

    # Not matplotlib's saved list of fonts, which misses any that were installed since.
    for path in [_usual_font(), *sorted(font_manager.findSystemFonts())]:
        with suppress(OSError, RuntimeError):  # a font that FreeType cannot open or scale
            font = font_manager.get_font(path)
            if all(font.get_char_index(ord(letter)) for letter in letters) and _font(path):
                return path
    return None


@cache
def _font(path: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, FONT_SIZE)
