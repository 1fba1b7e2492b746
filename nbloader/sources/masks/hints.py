"""Finds masks that were not named, and so are taken for samples."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources import sidecars
from nbloader.sources.files import Files
from nbloader.sources.notes import Note
from nbloader.sources.probing import spread
from nbloader.sources.sidecars import stem_of

_MASK_FOLDER = re.compile(
    r"(^|[\W\d_])(masks?|labels?|annotations?|annot|gt|gtfine|ground[\W_]?truths?|segs?|trimaps?)($|[\W\d_])"
    r"|segmentation|masks$",
    re.IGNORECASE,
)
_MASK_ENDING = re.compile(r"[-_ .](mask|seg|segmentation|gt|label|annotation)s?\.\w+$", re.IGNORECASE)


def is_mask_folder(folder: str) -> bool:
    """Tells whether a path is named as folders of masks are, and not as those of images."""
    return any(map(_MASK_FOLDER.search, folder.split("/"))) and not sidecars.is_image_folder(folder)


def unnamed_masks(files: Files, spec: LoaderSpec) -> list[Note]:
    """Warns where some of the samples look like the masks of the others."""
    for typed, stems in _likely_masks(files):
        others = replace(files, images=np.setdiff1d(files.images, list(stems)))
        with suppress(SourceError):
            pairs = sidecars.pair(others, files, stems, spec) if len(others.images) else {}
            if len(pairs) <= len(stems) / 2:
                continue
            image, mask = (files.listing.keys[row] for row in next(iter(pairs.items())))
            if "*" in typed or _holds_images(posixpath.dirname(image), posixpath.dirname(mask)):
                text = (
                    f"{mask} looks like the mask of {image}, yet the samples include "
                    f"{counted(len(stems), 'such file')}. For segmentation, give masks={typed!r}."
                )
                return [Note(text, files.keys(np.fromiter(stems, np.int64)), warning=True)]
    return []


def _likely_masks(files: Files) -> Iterator[tuple[str, dict[int, str]]]:
    """Yields values of `masks` that are worth trying, each with the image's name for the row of each mask.

    An ordinary source costs no pass over its keys.
    """
    folders = files.folders_holding(files.images)
    names = {name for folder in folders for name in folder.split("/")}
    for name in sorted(filter(_MASK_FOLDER.search, names))[:4]:
        inside = {folder: None for folder in folders if name in folder.split("/")}
        if any(_holds_images(each, next(iter(inside))) for each in folders if each not in inside):
            rows = files.images[files.by_folder(files.images, inside.__contains__) == 1]
            yield name, dict(zip(rows.tolist(), map(stem_of, files.keys(rows)), strict=True))

    # A mask is listed next to its image, so neighbours are sampled.
    sample = [row for at in spread(len(files.images), 50) for row in files.images[at : at + 3].tolist()]
    endings = Counter(match[0] for row in sample if (match := _MASK_ENDING.search(files.listing.keys[row])))
    for ending, _ in endings.most_common(2):
        keys = zip(files.images.tolist(), files.keys(files.images), strict=True)
        yield (
            f"*{ending}",
            {row: stem_of(key[: -len(ending)] + ".") for row, key in keys if key.endswith(ending)},
        )


def _holds_images(folder: str, mask_folder: str) -> bool:
    """Tells a folder of images from a class: mask/1.jpg beside no_mask/1.jpg are two photos of faces."""
    own = set(folder.split("/")) - {"", *mask_folder.split("/")}
    return any(map(sidecars.is_image_folder, own)) or all(map(sidecars.is_split, own))
