"""Tells whether several readings of a source say the same, as VOC's files and a table made from them do."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nbloader.errors import DecodeError
from nbloader.sources.companions.mask_values import IGNORED
from nbloader.sources.keys.probing import read_sample, spread
from nbloader.sources.model.boxes import Boxes
from nbloader.sources.model.companion_files import MaskFiles
from nbloader.sources.model.labels import Classes, Labels, are_positions
from nbloader.sources.model.samples import Samples

#: Formats count pixels from 0 or from 1, and converters round.
_PIXELS_APART = 1.5
_SHARES_APART = 0.002
_MASKS_COMPARED = 32


def fullest(readings: Sequence[Samples]) -> int | None:
    """Returns the position of a reading that says all that the others say, or None if there is none."""
    for position, samples in enumerate(readings):
        if all(_says_all(samples, other) for other in readings if other is not samples):
            return position
    return None


def shares_many_keys(samples: Samples, other: Samples) -> bool:
    """Tells whether the other reading is about a quarter of these samples or more."""
    return 4 * int(np.count_nonzero(_rows_in(samples, other) >= 0)) >= len(samples)


def groups_alike(samples: Samples, other: Samples) -> bool:
    """Tells whether two readings put the same images into one class, whatever they call it."""
    if not (isinstance(samples.labels, Classes) and isinstance(other.labels, Classes)):
        return False
    rows = _rows_in(samples, other)
    pairs = np.stack([samples.labels.values[rows], other.labels.values], axis=1)
    pairs = np.unique(pairs[(rows >= 0) & (pairs >= 0).all(axis=1)], axis=0)
    # A column of one value agrees with any one folder, and shows nothing.
    return 1 < len(pairs) == len(np.unique(pairs[:, 0])) == len(np.unique(pairs[:, 1]))


def _rows_in(samples: Samples, other: Samples) -> np.ndarray:
    """Returns the row in `samples` of each of the other's samples, or -1."""
    row_of = {key: row for row, key in enumerate(samples.keys)}
    return np.array([row_of.get(key, -1) for key in other.keys], np.int64)


def _says_all(samples: Samples, other: Samples) -> bool:
    rows = _rows_in(samples, other)
    if (rows < 0).any():
        return False
    same = samples.take(rows)
    if other.splits is not None and (same.splits is None or not np.array_equal(same.splits, other.splits)):
        return False
    if same.masks is not None and other.masks is not None and not _are_copies(same.masks, other.masks):
        return False
    labels = _in_pixels_of(same.labels, other.labels)
    if same.labels.kind != labels.kind and not _are_in_pixels(same.labels, labels):
        return False
    return _are_alike(same.labels, labels)


def _are_copies(one: MaskFiles, other: MaskFiles) -> bool:
    """Tells whether one set of masks is the other in another format, as arrays saved from PNG files are.

    Only some masks are decoded. That would not tell a corrected version, which has the same format.
    """
    if one.objects.keys == other.objects.keys:
        return True
    if len({posixpath.splitext(masks.objects.keys[0])[1].lower() for masks in (one, other)}) == 1:
        return False
    shows_something = False
    for row in spread(len(one.objects), _MASKS_COMPARED):
        pixels, other_pixels = _indices_of(one, row), _indices_of(other, row)
        if pixels is None or other_pixels is None or not np.array_equal(pixels, other_pixels):
            return False
        shows_something |= bool(pixels.any())
    return shows_something


def _indices_of(masks: MaskFiles, row: int) -> np.ndarray | None:
    for _, data in read_sample(masks.store, [masks.objects.ref(row)]):
        mask = masks.encoded(row, data)
        with suppress(DecodeError):
            indices = mask.indices(mask.read_stored())
            return np.where(indices < 0, IGNORED, indices)  # An array can have -1 where a PNG needs 255.
    return None


def _in_pixels_of(labels: Labels, other: Labels) -> Labels:
    """Turns the other's boxes from shares into pixels, where these labels state the size of every image."""
    if not (isinstance(labels, Boxes) and isinstance(other, Boxes)):
        return other
    if labels.relative or not other.relative or not labels.stated_sizes().all():
        return other
    scales = np.tile(labels.stated_sizes()[other.owners()], 2)
    return replace(other, corners=other.corners * scales, relative=False)


def _are_in_pixels(*labels: Labels) -> bool:
    return all(isinstance(each, Boxes) and not each.relative for each in labels)


def _are_alike(one: Labels, other: Labels) -> bool:
    rows = range(len(one))
    if isinstance(one, Boxes) and isinstance(other, Boxes):
        other = _with_names_of(one, other)
        return all(_have_same_boxes(one, other, row) for row in rows)
    if one.classes:
        return all(set(one.names_of(row)) == set(other.names_of(row)) for row in rows)
    return one.to_list() == other.to_list()


def _with_names_of(named: Boxes, other: Boxes) -> Boxes:
    """Names classes that are bare numbers, as YOLO's are with no list, after the nearest box of each."""
    if not are_positions(other.classes) or are_positions(named.classes):
        return other
    names = list(other.classes)
    for number, box in zip(*np.unique(other.labels, return_index=True), strict=True):
        corners, labels = named.of(int(other.owners()[box]))
        if len(corners):
            names[number] = named.classes[labels[np.abs(corners - other.corners[box]).sum(axis=1).argmin()]]
    # Two numbers for one name would tell apart more than the names do.
    return other.renamed(names) if len(set(names)) == len(names) else other


def _have_same_boxes(one: Boxes, other: Boxes, row: int) -> bool:
    """Tells whether each box of an image has its like in the other reading. A box of one pixel needs none."""
    apart = _SHARES_APART if one.relative else _PIXELS_APART
    corners, other_corners = one.of(row)[0], other.of(row)[0]
    names, other_names = np.array(one.names_of(row), str), np.array(other.names_of(row), str)
    is_near = (np.abs(corners[:, None] - other_corners[None]) <= apart).all(axis=2)
    is_same = is_near & (names[:, None] == other_names[None])
    for boxes, has_like in ((corners, is_same.any(axis=1)), (other_corners, is_same.any(axis=0))):
        is_speck = (boxes[:, 2:] - boxes[:, :2] <= apart).any(axis=1)
        if not (has_like | is_speck).all():
            return False
    return True
