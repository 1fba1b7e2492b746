import numpy as np
import pytest
from PIL import Image

from tests.support.deep_images import tiff
from tests.support.images import textured, write_files


def quartered(*values, side=64):
    """A mask whose quarters hold four values, in reading order."""
    return Image.fromarray(np.array(values, np.uint8).reshape(2, 2).repeat(side // 2, 0).repeat(side // 2, 1))


@pytest.fixture(scope="session")
def segmented(tmp_path_factory):
    """Black images, each with a mask that is a quarter each of 0, 1, 2 and 255."""
    files = {f"images/{at}.png": Image.new("RGB", (64, 64)) for at in range(4)}
    files |= {f"masks/{at}.png": quartered(0, 1, 2, 255) for at in range(4)}
    root = write_files(tmp_path_factory.mktemp("segmented"), files)
    return root / "images", {"masks": root / "masks", "classes": ["ground", "road", "tree"]}


@pytest.fixture(scope="session")
def twelve_bits(tmp_path_factory):
    levels = (np.asarray(textured(seed).convert("L"), np.uint16) * 16 for seed in range(4))
    files = {f"a/{at}.png": Image.fromarray(each) for at, each in enumerate(levels)}
    return write_files(tmp_path_factory.mktemp("twelve_bits"), files)


@pytest.fixture(scope="session")
def five_bands(tmp_path_factory):
    """The folder, and its images' values. Band b lies around 1,000 times (b + 1)."""
    values = np.random.default_rng(0).normal(1000 * np.arange(1, 6), 100, (3, 24, 32, 5)).astype(np.uint16)
    settings = {"photometric": "minisblack", "planarconfig": "contig"}
    files = {f"a/{at}.tif": tiff(each, **settings) for at, each in enumerate(values)}
    return write_files(tmp_path_factory.mktemp("five_bands"), files), values
