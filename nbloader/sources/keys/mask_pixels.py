"""Tells masks from photos by the pixels of a few files."""

from contextlib import suppress

import numpy as np

from nbloader.decode import jpeg
from nbloader.decode.masks import EncodedMask, StoredMask
from nbloader.errors import DecodeError
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.probing import read_sample, spread

_FILES_READ = 4
_MOST_VALUES_OF_A_MASK = 64


def have_few_values(files: Files, rows: np.ndarray) -> bool:
    """Tells whether some of these files each hold flat regions of a few values, as a mask does."""
    refs = [files.listing.ref(int(rows[at])) for at in spread(len(rows), _FILES_READ)]
    counts = []
    for ref, data in read_sample(files.store, refs):
        with suppress(DecodeError):
            pixels = EncodedMask(ref.key, data, "stored").read_stored()
            if data.startswith(jpeg.MAGIC):
                counts.append(2 if pixels.is_black_and_white() else _MOST_VALUES_OF_A_MASK + 1)
            elif pixels.pixels.ndim == 2 or len(pixels.values()) > 1:  # One colour alone is no mask.
                counts.append(2 if _is_soft_edged(pixels) else len(pixels.values()))
    # One may be a cover that merely fits the pattern.
    return bool(counts) and 4 * sum(count <= _MOST_VALUES_OF_A_MASK for count in counts) >= 3 * len(counts)


def _is_soft_edged(mask: StoredMask) -> bool:
    """Tells whether nearly all is pure black or white, as in a binary mask that was drawn with a brush."""
    return mask.pixels.ndim == 2 and np.isin(mask.pixels, (0, mask.white)).mean() > 0.95
