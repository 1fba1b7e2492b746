"""Comparing what loaders deliver."""

import torch

KEYED = ("image", "label", "key")


def by_key(batches):
    """(key, the pixels' bytes) for each sample, in order, from batches of KEYED."""
    return [
        (key, image.contiguous().view(torch.uint8).numpy().tobytes())
        for images, _, keys in batches
        for image, key in zip(images, keys, strict=True)
    ]


def keys_of(batches):
    return [key for *_, keys in batches for key in keys]
