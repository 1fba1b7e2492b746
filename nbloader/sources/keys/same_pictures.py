"""Finds folders that hold the same pictures in different versions, as noisy25/ and original/ do.

Many sets number the images of each class from 1, so shared names prove nothing. Where a folder's name speaks
of a version or adds to another's, or its files are far smaller, a few pictures are compared. Other folders
cost no reads.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import permutations

import numpy as np

from nbloader.decode.image import EncodedImage
from nbloader.errors import DecodeError
from nbloader.sources.keys.copies import are_copies
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.mask_pixels import have_few_values
from nbloader.sources.keys.namesakes import (
    is_named_as_drawings,
    is_named_as_images,
    is_named_as_masks,
    stem_of,
    stems_at,
    words_of,
)
from nbloader.sources.keys.probing import read_sample, spread

#: The words for the version that a model is to give, and for other versions.
_TARGET_WORD = re.compile(r"orig\w*|clean|clear|sharp|hr|hq|high|targets?|outputs?|ref|reference|gt|norain")
_VERSION_WORD = re.compile(
    r"\w*(noisy|noise|blur|blurry|blurred|infrared|thermal|visible|depth|gray|grey|sketch|edges?|rainy?)"
    r"|lr|lq|low|ir|nir|hazy|haze|left|right|before|after|source|degraded|enhanced|colou?r"
)
_MOST_FOLDERS, _NAMES_LOOKED_AT = 24, 2000
_MOST_COMPARED_BY_SIZE = 3
_TIMES_SMALLER = 5
_COMPARED, _SIDE = 8, 32


def versions_among(files: Files, classes: Collection[str]) -> list[str]:
    """Returns the folders that hold the same pictures, with the likeliest target last, or else none."""
    if len(classes) > _MOST_FOLDERS:
        return []
    telling = [name for name in classes if _speaks_of_a_version(name)]
    if not telling and len(classes) <= _MOST_COMPARED_BY_SIZE:
        telling = [
            name
            for name, other in permutations(classes, 2)
            if name.startswith(f"{other}_") or _is_far_smaller(files, name, other)
        ]
    if not telling:
        return []
    rows = {name: _rows_by_name(files, name) for name in classes}
    for name in telling:
        others = [other for other in classes if other != name and _share_most(rows[name], rows[other])]
        if not others:
            continue
        own, other = rows[name], rows[others[0]]
        if (
            is_named_as_drawings(name)
            or _are_masks_of(files, own, other)
            or _show_the_same(files, own, other)
        ):
            return sorted([*others, name], key=_is_named_as_target)
        return []  # One comparison keeps the reads few.
    return []


def hold_the_same_pictures(files: Files, folder: str, other: str) -> bool:
    """Tells whether two folders, each given by its whole path, hold versions of the same pictures."""
    rows_by_name = []
    for path in (folder, other):
        rows = files.images[files.lie_in(files.images, path)][:_NAMES_LOOKED_AT]
        rows_by_name.append({stem: row for row, stem in stems_at(files, rows).items()})
    return _share_most(*rows_by_name) and _show_the_same(files, *rows_by_name)


def _is_far_smaller(files: Files, name: str, other: str) -> bool:
    """Tells whether a folder's files take a small part of another's bytes, as masks do of their photos'."""
    sizes, other_sizes = (files.listing.sizes[files.images_below([each])] for each in (name, other))
    if not (len(sizes) and len(other_sizes)):  # A class may be only a part of a name, as in cat_train.
        return False
    return bool(_TIMES_SMALLER * sizes.mean() < other_sizes.mean())


def _speaks_of_a_version(name: str) -> bool:
    if name == "A":  # as pix2pix names its inputs
        return True
    if is_named_as_images(name) or is_named_as_masks(name) or is_named_as_drawings(name):
        return True
    return _is_named_as_target(name) or any(map(_VERSION_WORD.fullmatch, words_of(name)))


def _is_named_as_target(name: str) -> bool:
    """Tells whether a folder is named for the version that a model is to give, as original/ is."""
    return any(map(_TARGET_WORD.fullmatch, words_of(name)))


def _rows_by_name(files: Files, folder_name: str) -> dict[str, int]:
    """Returns the rows of the first images below a folder, by their names without the version's mark.

    So hazy/1_hazy.png, small/1x2.png and clear/1.jpg have one name.
    """
    rows = files.images_below([folder_name])[:_NAMES_LOOKED_AT]
    mark = re.compile(rf"[-_ ]?(?<![a-z]){re.escape(folder_name)}(?![a-z])[-_ ]?|(?<=\d)x\d$", re.IGNORECASE)
    names = [mark.sub("", stem_of(key)) for key in files.keys(rows)]
    return dict(zip(names, rows.tolist(), strict=True))


def _share_most(rows: dict[str, int], others: dict[str, int]) -> bool:
    return 2 * len(rows.keys() & others.keys()) > max(len(rows), len(others))


def _are_masks_of(files: Files, rows: dict[str, int], others: dict[str, int]) -> bool:
    """Tells whether some images have the pixels of masks, and their namesakes are photos of their size."""
    shared = sorted(rows.keys() & others.keys())
    if len(shared) < _COMPARED:
        return False
    masks, photos = (np.array([own[name] for name in shared]) for own in (rows, others))
    sizes = set()
    for ref, data in read_sample(files.store, [files.listing.ref(int(own[0])) for own in (masks, photos)]):
        with suppress(DecodeError):
            sizes.add(EncodedImage(ref.key, data).size)
    return len(sizes) == 1 and have_few_values(files, masks) and not have_few_values(files, photos)


def _show_the_same(files: Files, rows: dict[str, int], others: dict[str, int]) -> bool:
    """Tells whether each of a few images is more like its namesake than like the others' namesakes.

    That needs no measure of how alike is alike enough, and unrelated images pass once in 300,000 times.
    """
    shared = sorted(rows.keys() & others.keys())
    names = [shared[at] for at in spread(len(shared), _COMPARED)]
    firsts, seconds = [rows[name] for name in names], [others[name] for name in names]
    are_of_one_size = np.array_equal(files.listing.sizes[firsts], files.listing.sizes[seconds])
    if are_of_one_size and are_copies(files, firsts[0], seconds[0]):
        return False  # Copies are no versions, and the check reports them.
    first_edges, second_edges = _edges(files, firsts), _edges(files, seconds)
    if min(len(first_edges), len(second_edges)) < _COMPARED:
        return False
    likeness = np.array(first_edges) @ np.array(second_edges).T
    return bool(np.count_nonzero(likeness.argmax(axis=1) == np.arange(_COMPARED)) >= _COMPARED - 1)


def _edges(files: Files, rows: Sequence[int]) -> list[np.ndarray]:
    """Returns a vector of length 1 for each image. Edges stay in place under another light or sensor."""
    vectors = []
    for ref, data in read_sample(files.store, list(map(files.listing.ref, rows))):
        with suppress(DecodeError):
            small = EncodedImage(ref.key, data).thumbnail(4 * _SIDE).convert("L").resize((_SIDE, _SIDE))
            edges = np.hypot(*np.gradient(np.asarray(small, float))).ravel()
            edges -= edges.mean()
            vectors.append(edges / (np.linalg.norm(edges) or 1))
    return vectors
