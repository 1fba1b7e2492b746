"""Files of more than 8 bits or three bands, for tests."""

import io

import numpy as np
import tifffile


def levels(shape, low, high, dtype):
    """Random values that reach both ends of a range."""
    values = np.random.default_rng(0).uniform(low, high, shape)
    values.flat[0], values.flat[-1] = low, high
    return values.astype(dtype)


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def tiff(array, **settings):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **settings)
    return buffer.getvalue()


def png(array):
    """Unlike Pillow, this writes colour in 16 bits."""
    import imagecodecs

    return bytes(imagecodecs.png_encode(array))
