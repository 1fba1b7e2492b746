"""Comparing what loaders deliver."""

import torch
from torchvision.transforms import v2

KEYED = ("image", "label", "key")


class OwnJitter(v2.ColorJitter):
    """A subclass is never fused, so this runs in a worker."""


UNFUSED = [v2.RandomResizedCrop(16), OwnJitter(0.4, 0.4)]


def by_key(batches):
    """(key, the pixels' bytes) for each sample, in order, from batches of KEYED."""
    return [
        (key, image.contiguous().view(torch.uint8).numpy().tobytes())
        for images, _, keys in batches
        for image, key in zip(images, keys, strict=True)
    ]


def keys_of(batches):
    return [key for *_, keys in batches for key in keys]
