"""Decides from a sample of a source's masks how all their pixels become class indices."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from nbloader.decode.masks import (
    EncodedMask,
    MaskValueError,
    StoredMask,
    TwoLevels,
    ValueTable,
    listed,
    needs_dict,
)
from nbloader.errors import DecodeError, Note, SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.probing import read_sample, spread
from nbloader.storage.listing import Listing
from nbloader.storage.store import Store

_SAMPLED, _SAMPLED_LARGEST, _SAMPLED_IF_EMPTY = 12, 4, 100
_IGNORED = 255  # VOC's and Cityscapes' index for pixels of no class


def choose_values(
    store: Store, masks: Listing, spec: LoaderSpec, classes: tuple[str, ...]
) -> tuple[Hashable, list[Note]]:
    """Decides from a sample how the whole set's pixels become class indices."""
    # The largest files show the most values, since an empty mask compresses to almost nothing.
    largest = np.argsort(masks.sizes, kind="stable")[-_SAMPLED_LARGEST:]
    sample = _read_masks(store, masks, [*largest[::-1].tolist(), *spread(len(masks), _SAMPLED)])
    if not any(mask.pixels.any() for mask in sample.values()):
        sample |= _read_masks(store, masks, spread(len(masks), _SAMPLED_IF_EMPTY))
    keys = list(sample)
    if isinstance(spec.mask_values, Mapping):
        table = ValueTable.of(spec.mask_values)
        return table, _table_notes(sample, table, classes)
    if spec.mask_values == "binary":
        return "binary", _binary_notes(sample)

    if coloured := [key for key, mask in sample.items() if mask.pixels.ndim == 3]:
        colours = list(dict.fromkeys(colour for key in coloured for colour in sample[key].values()))
        raise SourceError(
            f"The masks hold colours, not class indices: {coloured[0]} and others have {listed(colours)}. "
            + needs_dict(colours)
        )
    found = _values_in(sample.values())
    grey = [mask for mask in sample.values() if mask.palette is None]
    levels = set(_values_in(grey)) - {0}
    if spec.mask_values == "auto" and grey and levels in (set(), {255}, {65535}) and (levels or found == [0]):
        high = int(max(levels, default=255))
        text = f"The sampled masks hold only 0 and {high}, so all are read as binary, with {high} as 1."
        return TwoLevels(high), [
            Note(text if levels else f"The sampled masks are empty. {text}", keys, not levels)
        ]
    return "stored", _stored_notes(sample, found, spec, classes)


def _read_masks(store: Store, masks: Listing, rows: list[int]) -> dict[str, StoredMask]:
    keys, sample = {masks.ref(row): masks.keys[row] for row in rows}, {}
    for ref, data in read_sample(store, list(keys)):
        with suppress(DecodeError):  # Loading it will say what is wrong.
            sample[keys[ref]] = EncodedMask(keys[ref], data, "stored").read_stored()
    return sample


def _values_in(masks: Iterable[StoredMask]) -> list[Any]:
    return sorted({value for mask in masks for value in mask.values()})


def _table_notes(sample: dict[str, StoredMask], table: ValueTable, classes: tuple[str, ...]) -> list[Note]:
    """Warns at once of what would otherwise stop an epoch or the loss."""
    notes = []
    if classes and (unnamed := sorted({at for at in table.indices if at >= len(classes)} - {_IGNORED})):
        text = f"mask_values gives {listed(unnamed)}, but classes names only 0 to {len(classes) - 1}."
        notes.append(Note(f"{text} Name the others.", warning=True))
    for key, mask in sample.items():
        try:
            EncodedMask(key, b"", table).indices(mask)
        except MaskValueError as error:
            return [*notes, Note(str(error), warning=True)]
    return notes


def _binary_notes(sample: dict[str, StoredMask]) -> list[Note]:
    tops = [
        (mask.pixels if mask.palette is None else mask.palette.max(1)[mask.pixels]).max() / mask.white
        for mask in sample.values()
    ]
    if not 0 < max(tops, default=0) <= 0.5:
        return []
    text = (
        'No pixel of the sampled masks is above half of the range, so mask_values="binary" makes them empty. '
        "Leave it out, or give a dict from each value to 0 or 1."
    )
    return [Note(text, list(sample), warning=True)]


def _stored_notes(
    sample: dict[str, StoredMask], found: list[Any], spec: LoaderSpec, classes: tuple[str, ...]
) -> list[Note]:
    if not found:
        return []
    keys, indices = list(sample), [value for value in found if value != _IGNORED]
    text = f"The sampled masks hold {listed(found)}, which are the class indices."
    if classes and max(indices, default=0) >= len(classes):
        fix = (
            f" But classes names only 0 to {len(classes) - 1}. Name the others, or map them with mask_values."
        )
        return [Note(text + fix, keys, warning=True)]
    if spec.mask_values == "auto" and found == [0, _IGNORED]:  # Grey masks of these are binary by now.
        return [Note(f'{text} If 255 is the object, give mask_values="binary".', keys, warning=True)]
    is_grey = all(mask.palette is None and mask.white == 255 for mask in sample.values())
    is_mixed = found == [0, 1, _IGNORED] and not any(
        {1, _IGNORED} <= set(m.values()) for m in sample.values()
    )
    if spec.mask_values == "auto" and is_grey and is_mixed:
        fix = " None holds both 1 and 255. If both mark the object, give mask_values={0: 0, 1: 1, 255: 1}."
        return [Note(text + fix, keys, warning=True)]
    if spec.mask_values == "auto" and is_grey and max(indices, default=0) > 63:
        extreme = np.mean([((mask.pixels < 8) | (mask.pixels > 247)).mean() for mask in sample.values()])
        if len(found) > 16 and extreme > 0.8:
            fix = ' They look like black and white with soft edges: mask_values="binary" cuts them at half.'
            return [Note(text + fix, keys, warning=True)]
        if len(found) <= 16:
            example = {value: index for index, value in enumerate(found)}
            return [Note(f"{text} If they are only shades of grey, give mask_values={example}.", keys, True)]
    return [Note(text, keys)]
