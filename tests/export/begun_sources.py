"""The sources of the jobs in begun/, which the first release began and did not finish."""

import os

import numpy as np

from tests.support.images import write_files

#: The second has folders that the first release took for classes, and that now are splits.
LAYOUTS = {"classes": ("cat", "dog"), "splits": ("test_set/cat", "training_set/cat", "training_set/dog")}


def write_source(root, name):
    """Writes the same bytes and modification times on any machine, since a job's fingerprint holds both."""
    keys = [f"{folder}/{number}.ppm" for folder in LAYOUTS[name] for number in range(3)]
    pixels = np.arange(12, dtype=np.uint8)
    write_files(root, {key: b"P6 2 2 255\n" + (pixels + 9 * at).tobytes() for at, key in enumerate(keys)})
    for key in keys:
        os.utime(root / key, (10**9, 10**9))
    return root
