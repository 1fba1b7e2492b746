import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nbloader.reports import markup, tiles
from nbloader.reports.fonts import can_draw, line_mask

ORANGE = (230, 120, 20)


def flat(colour, height=40, width=40):
    return np.full((height, width, 3), colour, np.uint8)


def test_a_sheet_keeps_colours_and_proportions():
    sheet = tiles.sheet([tiles.Tile(flat(ORANGE, 50, 200), "wide"), tiles.Tile(flat((0, 0, 255)))], 2, 100)
    pixels = np.asarray(Image.open(io.BytesIO(tiles.png(sheet))))
    assert (pixels == ORANGE).all(axis=2).sum() == 100 * 25
    assert (pixels == (0, 0, 255)).all(axis=2).sum() == 100 * 100


@given(st.text(st.characters(), max_size=40), st.integers(20, 200))
def test_any_title_fits_its_tile(text, width):
    assert line_mask(text, width).width <= width + 1


@pytest.mark.parametrize(("text", "as_markup"), [("$x^2$", "x²"), ("<b>a</b>", "a"), ("a\nb", "a")])
def test_a_title_is_drawn_letter_for_letter(text, as_markup):
    assert line_mask(text, 200).width > 2 * line_mask(as_markup, 200).width


@pytest.mark.parametrize(
    "names", [("кот", "пёс"), ("猫", "狗"), ("قطة", "كلب"), ("\U00013000", "\U00013001")]
)
def test_names_in_any_script_can_be_told_apart(names):
    first, second = (line_mask(name, 200) for name in names)
    assert first.tobytes() != second.tobytes()


def test_the_font_that_is_always_there_has_european_scripts():
    assert all(map(can_draw, ["café", "cafe\u0301", "γάτα", "кот"]))


def test_boxes_are_drawn_where_they_lie_after_scaling():
    drawn = tiles.with_boxes(flat((0, 0, 0), 200, 400), np.array([[100, 40, 300, 160]]), [""], side=200)
    rows, columns = np.nonzero(drawn.any(axis=2))
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == (50, 20, 150, 80)


def test_markup_escapes_text_at_any_depth():
    attack = "<img src=x>\x1b"
    page = markup.panel(
        markup.heading(attack, attack),
        markup.facts([(attack, markup.bars([(attack, 1, attack)]))]),
        markup.note(attack, [attack]),
    )
    assert page.count("&lt;img src=x&gt;\\x1b") == 7
    assert "<img" not in page
