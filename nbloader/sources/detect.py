"""Finds the labels and masks of a source that was given without options. Nothing else in `sources` guesses.

`survey` and `companions.discovery` make readings of the listing and of the start of a few files.
Class folders stay the labels, unless something shows that they are none. Otherwise `choosing` takes one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nbloader.errors import SourceError
from nbloader.sources.choosing import (
    Detection,
    asks_for_files,
    mentions,
    one_of,
)
from nbloader.sources.companions.attaching import set_apart
from nbloader.sources.companions.discovery import (
    mask_readings,
    refuse_unpaired_masks,
)
from nbloader.sources.companions.unnamed_pairs import refuse_second_images, refuse_unnamed_pairs
from nbloader.sources.folders_or_files import (
    beside_class_folders,
    choices_for_folders,
    class_folders,
    lists_the_masks,
)
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource
from nbloader.sources.model.reading import Holds
from nbloader.sources.survey import label_readings


def detect(source: ListedSource) -> Detection:
    """Returns the one reading of a source, or refuses it with the choices."""
    spec = source.spec
    if spec.labels_text != "auto":
        return Detection()
    if spec.masks not in (None, True):
        return _for_columns(source, [spec.masks, spec.pairs])
    if isinstance(spec.pairs, str) and (detection := _for_columns(source, [spec.pairs])).options:
        return detection
    if spec.pairs is not None:
        source = ListedSource(set_apart(source).files, spec)
    included = replace(
        source.files, images=source.files.wanted(source.files.images, spec.replace(split=None))
    )
    if spec.pairs is None and spec.masks is None:
        refuse_unnamed_pairs(included)
    return _detect_targets(source, included)


def _detect_targets(source: ListedSource, included: Files) -> Detection:
    """Looks for masks, then for class folders among the other images, and then for label files."""
    masks = [] if source.spec.masks else mask_readings(source)
    if masks:
        mask_rows = np.concatenate([reading.rows for reading in masks])
        photos = replace(source.files, images=np.setdiff1d(source.files.images, mask_rows))
        source = ListedSource(photos, source.spec)
    elif not source.spec.masks and (in_table := _masks_in_a_table(source, included)):
        return in_table
    layout = None if asks_for_files(source.spec) else class_folders(source.files, source.spec)
    if layout and (beside := beside_class_folders(source, layout, masks)):
        return beside
    labels = label_readings(source)
    if masks:
        labels = [each for each in labels if not lists_the_masks(source, each)]
    detection = one_of(source, [*masks, *labels])
    if layout is None or masks:
        return detection
    return replace(detection, ways_out=partial(choices_for_folders, source.files, layout))


def _masks_in_a_table(source: ListedSource, included: Files) -> Detection | None:
    """Refuses images that seem to belong to others where no names pair them, unless a table does."""
    try:
        refuse_unpaired_masks(source.files)
        refuse_second_images(included)
    except SourceError:
        if tables := [each for each in label_readings(source) if "masks" in each.options]:
            return one_of(source, tables)
        raise
    return None


def _for_columns(source: ListedSource, names: Sequence[Any]) -> Detection:
    """Finds the table of which `masks` or `pairs` names a column, if there is one."""
    columns = [name for name in names if isinstance(name, str) and "*" not in name]
    if not columns or any(set(columns) & set(folder.split("/")) for folder in source.files.folders):
        return Detection()
    readings = [each for each in label_readings(source) if mentions(source, each, columns)]
    return one_of(source, [replace(each, holds=max(each.holds, Holds.LABELS)) for each in readings])
