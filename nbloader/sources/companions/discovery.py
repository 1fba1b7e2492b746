"""Looks for masks that nobody named, on behalf of `detect`."""

import posixpath
import re
from collections import deque

import numpy as np

from nbloader.errors import Keywords, SourceError
from nbloader.sources.companions.mask_names import (
    candidates,
    folder_families,
    in_each_subfolder,
    lies_beside_images,
)
from nbloader.sources.companions.pairing import Pairing, is_one_name, pairing_for
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource
from nbloader.sources.keys.mask_pixels import have_few_values
from nbloader.sources.keys.namesakes import (
    is_named_as_drawings,
    is_named_as_images,
)
from nbloader.sources.model.reading import Holds, Reading

_PREDICTIONS = re.compile(r"(?i)predict|inference|(?<![a-z])(preds?|results?)(?![a-z])")
_TIMES_FEWER = 20


def mask_readings(source: ListedSource) -> list[Reading]:
    """Returns a reading for each set of files that seem to be the other images' masks."""
    readings: list[Reading] = []
    refusals = []
    untried = deque(candidates(source.files))
    while untried:
        name, is_sure = untried.popleft()
        if is_named_as_drawings(name) or _PREDICTIONS.search(name):
            continue
        typed = source.unmistakable(name)
        try:
            pairing = pairing_for(source, "masks", typed)
        except SourceError as error:
            if error.code == "two-images-for-a-file" and (is_sure or is_one_name(name)):
                refusals.append(_with_second_images(error, typed))
            if error.code == "two-files-for-an-image":  # as with masks/road/ and masks/car/
                untried.extend((each, is_sure) for each in in_each_subfolder(source.files, name))
            continue
        is_new = not any(np.isin(pairing.named.rows, each.rows).all() for each in readings)
        if is_new and _are_masks(source.files, pairing, is_sure):
            readings.append(Reading({"masks": typed}, Holds.MASKS, pairing.named.rows))
    if refusals and not readings:
        raise refusals[0]
    # A few files that show how the masks were made are no rival to the masks.
    most = max((len(each.rows) for each in readings), default=0)
    return [each for each in readings if _TIMES_FEWER * len(each.rows) > most]


def _are_masks(files: Files, pairing: Pairing, is_sure: bool) -> bool:
    """Tells whether most of the files, or of the other images, are paired, and names or pixels show masks."""
    other_images = len(files.images) - len(pairing.named)
    if 2 * len(pairing.rows) <= min(len(pairing.named), other_images):
        return False
    return is_sure or _look_like_masks(files, pairing)


def _look_like_masks(files: Files, pairing: Pairing) -> bool:
    """Tells whether the files have few values, and are unlike their images in that or in their format."""
    images, masks = np.array(list(pairing.rows)), np.array(list(pairing.rows.values()))
    if not have_few_values(files, masks):
        return False
    image, mask = (posixpath.splitext(files.listing.keys[int(rows[0])])[1] for rows in (images, masks))
    return image != mask or not have_few_values(files, images)


def _with_second_images(error: SourceError, typed: str) -> SourceError:
    """Two images for each mask, as in A/ and B/ beside label/, may be pairs."""
    choices: list[Keywords] = [{"masks": typed, **choice} for choice in error.choices]
    if len(choices) == 2:
        glob = str(choices[1]["include"])
        is_folder = glob.endswith("/*")
        second = glob.strip("*/") if is_folder or is_one_name(typed) else "*" + glob.rpartition("*")[2]
        choices.insert(0, {"masks": typed, "pairs": second})
    return SourceError(error.message, code="several-readings", choices=choices)


def refuse_unpaired_masks(files: Files) -> None:
    """Refuses a folder of masks whose names fit no image, since they would otherwise be samples."""
    folders = files.folders_holding(files.images)
    for names in folder_families(folders, named_as_masks=True):
        if is_named_as_drawings(names[0]):
            continue
        if lies_beside_images(folders, names) and any(map(is_named_as_images, folders)):
            rows = files.images_below(names)
            if have_few_values(files, rows):
                raise SourceError(
                    f"{files.listing.keys[int(rows[0])]} and others in {files.store.root} look like masks, "
                    "but their names do not say which image each belongs to. Give masks= a function from an "
                    "image's key to its mask's.",
                    code="unpaired-masks",
                    choices=[{"labels": "none", "exclude": [f"*{name}/*" for name in names]}],
                )
