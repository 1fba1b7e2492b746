"""Loading a source and reading all that it gives."""

import warnings

import numpy as np

import nbloader
from tests.support.images import encoded, textured

JPEGS = [encoded(textured(seed, (24, 16))) for seed in range(12)]
PETS = {
    f"{name}/{number}.jpg": JPEGS[3 * at + number]
    for at, name in enumerate(["cat", "dog"])
    for number in range(3)
}


def quietly(function, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nbloader.NbloaderWarning)
        return function(*arguments, **options)


def dataset(source, **options):
    return quietly(nbloader.ImageDataset, source, **options)


def values(source, fields, **options):
    """Returns the fields of every sample, in order."""
    samples = dataset(source, fields=fields, **options)
    return [samples[row] for row in range(len(samples))]


def pixels(images):
    return [np.asarray(image).tobytes() for image in images]


def warned(source, **options):
    """Returns the texts of the warning notes, as one."""
    return " ".join(note.text for note in dataset(source, **options).index.notes if note.warning)
