"""Every way of decoding a JPEG gives the same pixels."""

import io
import itertools

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from nbloader.decode import jpeg
from nbloader.decode.image import EncodedImage
from nbloader.errors import DecodeError
from tests.support.images import encoded

needs_turbojpeg = pytest.mark.skipif(not jpeg.turbojpeg(), reason="libturbojpeg 3 is not installed")
KINDS = ["444", "422", "420", "440", "411", "Gray", "progressive", "restarts"]


def noisy_jpeg(kind, size=(403, 301)):
    """Noise, in which any difference in the interpolation of chroma shows."""
    coarse = np.random.default_rng(0).integers(0, 256, (size[1] // 5, size[0] // 5, 3), np.uint8)
    pixels = np.array(Image.fromarray(coarse).resize(size, Image.Resampling.NEAREST))
    if kind == "progressive":
        return encoded(Image.fromarray(pixels), progressive=True)
    if kind == "restarts":
        return encoded(Image.fromarray(pixels), restart_marker_blocks=7)
    return simplejpeg.encode_jpeg(pixels, 90, colorsubsampling=kind)


@needs_turbojpeg
@pytest.mark.parametrize(("kind", "scale"), list(itertools.product(KINDS, (8, 4, 2, 1))))
def test_decoding_a_crop_equals_cropping_a_decode(kind, scale):
    random, used = np.random.default_rng(1), 0
    for size in [(403, 301), (400, 304), (385, 289)]:
        data = noisy_jpeg(kind, size)
        header = jpeg.read_header(data)
        whole = jpeg.decode(data, header, scale)
        height, width, _ = whole.shape
        for _ in range(60):
            left, right = sorted(random.choice(width + 1, 2, replace=False).tolist())
            top, bottom = sorted(random.choice(height + 1, 2, replace=False).tolist())
            if random.random() < 0.3:
                right, bottom = width, height
            part = jpeg.decode_part(data, header, scale, (left, top, right, bottom))
            if part is not None:
                used += 1
                assert np.array_equal(part, whole[top:bottom, left:right]), (size, left, top, right, bottom)
    assert used > 90


@pytest.mark.parametrize(("kind", "scale"), list(itertools.product(KINDS, (8, 4, 2, 1))))
def test_pillow_gives_the_same_pixels_at_every_scale(kind, scale, monkeypatch):
    data = noisy_jpeg(kind)
    fast = jpeg.decode(data, jpeg.read_header(data), scale)
    monkeypatch.setattr(jpeg, "_simplejpeg", lambda: None)
    assert np.array_equal(fast, jpeg.decode(data, jpeg.read_header(data), scale))


@pytest.mark.parametrize(("shrink", "width"), [(0.5, 400), (1.99, 400), (2, 200), (7.9, 100), (30, 50)])
def test_a_part_is_decoded_no_smaller_than_allowed(shrink, width):
    assert EncodedImage("a.jpg", noisy_jpeg("420")).part((0, 0, 400, 296), shrink).shape[1] == width


def test_a_file_that_is_cut_short_fails_also_where_the_crop_lies_above_the_cut():
    data = noisy_jpeg("420")
    with pytest.raises(DecodeError, match="truncated"):
        EncodedImage("a.jpg", data[: len(data) // 2]).part((0, 0, 64, 16))


def test_damage_that_pillow_lives_with_gives_the_same_pixels_kept_or_not():
    data = noisy_jpeg("420")
    data = data[:-2] + b"\x01\x02\x03\x04\x05\x06\x07\x08\x09" * 3 + data[-2:]
    kept = EncodedImage("a.jpg", data)
    kept.keep = True
    for shrink in (1, 2):
        assert np.array_equal(
            EncodedImage("a.jpg", data).part((8, 8, 200, 100), shrink), kept.part((8, 8, 200, 100), shrink)
        )
    assert np.array_equal(kept.upright(), Image.open(io.BytesIO(data)))
