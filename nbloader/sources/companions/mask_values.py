"""Decides from a sample of a source's masks how all their pixels become class indices, or refuses."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nbloader.decode.masks import (
    EncodedMask,
    MaskValueError,
    OneHot,
    StoredMask,
    TwoLevels,
    ValueTable,
    listed,
)
from nbloader.errors import DecodeError, Keywords, Note, SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.companions.legends import find_legend
from nbloader.sources.keys.listing import ListedSource
from nbloader.sources.keys.probing import read_sample, spread
from nbloader.sources.model.companion_files import MaskFiles
from nbloader.storage.listing import Listing, PackedStrings
from nbloader.storage.store import Store

_SAMPLED, _SAMPLED_LARGEST, _SAMPLED_IF_EMPTY = 12, 4, 100
IGNORED = 255  # VOC's and Cityscapes' index for pixels of no class
_MOST_IN_A_CHOICE = 64
_MOST_SHADES_OF_CLASSES = 16
_MATTE = re.compile(r"(?i)matt(e|ing)|alpha|(?<![a-z])pha(?![a-z])")
_BLACK = (0, 0, 0)


def read_as_masks(masks: MaskFiles, source: ListedSource) -> tuple[MaskFiles, list[Note]]:
    """Returns the masks with their reading, and with the names of their classes where a file gives those."""
    spec = source.spec
    sample = _SampledMasks(_sampled_masks(masks.store, masks.objects), spec)
    masks = replace(masks, seen=tuple(sample.values))
    if isinstance(spec.mask_values, Mapping):
        return replace(masks, values=_checked_table(sample, spec.mask_values, masks.classes)), []
    if spec.mask_values == "binary":
        _require_some_white(sample)
        return replace(masks, values="binary"), []
    if not sample.masks:  # Loading them will say what is wrong.
        return masks, []

    if spec.mask_values == "auto":
        legend = find_legend(source)
        if named := _named_by_colours(masks, sample, legend.colours) or _named_by_values(
            masks, sample, legend.values
        ):
            return named, [
                Note("The masks' classes are those of the table beside them.", code="colour-table")
            ]
    rules = _GUESSES if spec.mask_values == "auto" else (_one_hot, _colours)
    for rule in rules:
        if (found := rule(sample, masks.classes)) is not None:
            values, text = found
            return replace(masks, values=values), [Note(text, list(sample.masks), code="mask-values")]
    _require_named(sample, masks.classes)
    text = f"The sampled masks hold {listed(sample.values)}, which are the class indices."
    return masks, [Note(text, list(sample.masks), code="mask-values")]


def _named_by_colours(
    masks: MaskFiles, sample: "_SampledMasks", colours: dict[str, tuple[int, ...]]
) -> MaskFiles | None:
    """Reads the masks by a legend's colours. A palette may only show its indices, in colours of its own."""
    if not colours or not sample.colours:
        return None
    if not sample.has_rgb and not set(sample.colours) <= set(colours.values()):
        return None
    classes = masks.classes or tuple(colours)
    names = classes if set(colours) <= set(classes) else tuple(colours)
    indices = {colour: names.index(name) for name, colour in colours.items()}
    return replace(masks, values=_checked_table(sample, indices, classes), classes=classes)


def _named_by_values(masks: MaskFiles, sample: "_SampledMasks", values: dict[str, int]) -> MaskFiles | None:
    """Names the masks' indices by a legend that counts from 0 and has every value in them."""
    if masks.classes or sorted(values.values()) != list(range(len(values))):
        return None
    if not set(sample.values) <= set(values.values()):
        return None
    return replace(masks, classes=tuple(sorted(values, key=values.__getitem__)))


def joined_masks(parts: Sequence[MaskFiles], store: Store, objects: Listing) -> MaskFiles:
    """Joins the masks of several sources, which must all be read in one way."""
    missing = [f"{place}/{key}" for place, part in enumerate(parts) for key in part.missing]
    joined = replace(parts[0], store=store, objects=objects, missing=missing)
    run_lengths = [part.run_lengths for part in parts if part.run_lengths is not None]
    if len(run_lengths) == len(parts) and len({part.classes for part in parts}) == 1:
        return replace(joined, run_lengths=PackedStrings.join(run_lengths))
    return replace(joined, values=_shared_values(parts))


def _shared_values(parts: Sequence[MaskFiles]) -> Hashable:
    """Returns the one way to read all these masks, or refuses them."""
    # Masks that are all empty show nothing about their source's values.
    telling = [part for part in parts if part.seen != (0,)] or parts
    if len({(part.values, part.classes, part.are_files) for part in telling}) == 1:
        return telling[0].values
    if all(part.binary for part in telling):
        return "binary"
    first = telling[0]
    other = next((part for part in telling if part.values != first.values), telling[-1])
    raise SourceError(
        f"The masks of {first.store.root} hold {listed(first.seen)}, and those of {other.store.root} hold "
        f"{listed(other.seen)}, so they would be read in different ways.",
        code="unlike-masks",
        choices=_choices_for_all(parts),
    )


def _choices_for_all(parts: Sequence[MaskFiles]) -> list[Keywords]:
    as_stored = {"mask_values": "stored"}
    if any(len(part.seen) > 2 for part in parts):
        return [as_stored]
    levels = sorted({value for part in parts for value in part.seen if not isinstance(value, tuple)})
    return [{"mask_values": {level: min(level, 1) for level in levels}}, as_stored]


def _sampled_masks(store: Store, objects: Listing) -> dict[str, StoredMask]:
    def read(rows: Iterable[int]) -> dict[str, StoredMask]:
        keys, masks = {objects.ref(row): objects.keys[row] for row in rows}, {}
        for ref, data in read_sample(store, list(keys)):
            with suppress(DecodeError):  # Loading it will say what is wrong.
                masks[keys[ref]] = EncodedMask(keys[ref], data, "stored").read_stored()
        return masks

    # The largest files show the most values, since an empty mask compresses to almost nothing.
    largest = np.argsort(objects.sizes, kind="stable")[-_SAMPLED_LARGEST:]
    masks = read([*largest[::-1].tolist(), *spread(len(objects), _SAMPLED)])
    if not any(mask.pixels.any() for mask in masks.values()):
        masks |= read(spread(len(objects), _SAMPLED_IF_EMPTY))
    return masks


class _SampledMasks:
    """Some masks by their keys, and what they hold."""

    def __init__(self, masks: dict[str, StoredMask], spec: LoaderSpec) -> None:
        self.masks, self.spec = masks, spec
        self.values_by_key = {key: mask.values() for key, mask in masks.items()}
        self.has_rgb = any(mask.pixels.ndim == 3 for mask in masks.values())
        found: set[Any] = set()
        for key, values in self.values_by_key.items():
            found.update([_colour_of(value, masks[key]) for value in values] if self.has_rgb else values)
        self.values: list[Any] = sorted(found)
        self.are_grey = not self.has_rgb and all(mask.palette is None for mask in masks.values())

    @property
    def colours(self) -> list[Any]:
        """The colours that the masks show, unless they are all grey files."""
        if self.has_rgb:
            return self.values
        return sorted({colour for colour, _ in self.palette_entries()})

    def palette_entries(self) -> set[tuple[tuple[int, ...], int]]:
        """Returns each colour and index that some mask with a palette uses."""
        return {
            (tuple(mask.palette[index].tolist()), index)
            for key, mask in self.masks.items()
            if mask.palette is not None
            for index in self.values_by_key[key]
        }

    def refusal(self, text: str, code: str, *mask_values: Any) -> SourceError:
        choices: list[Keywords] = []
        for each in mask_values:
            if not isinstance(each, dict) or len(each) <= _MOST_IN_A_CHOICE:
                choices.append({"mask_values": each})
        # A photo or a depth map is no mask, and any of those readings would destroy it.
        is_deep = any(mask.white != 255 for mask in self.masks.values()) and len(self.values) > 2
        if isinstance(self.spec.masks, str) and (self.has_rgb or is_deep or len(self.values) > 16):
            as_pairs = {"masks": None, "pairs": self.spec.masks}
            if self.spec.mask_values != "auto":
                as_pairs["mask_values"] = "auto"
            is_likelier = len(self.values) > _MOST_IN_A_CHOICE and code != "soft-masks"
            choices.insert(0 if is_likelier else len(choices), as_pairs)
        return SourceError(text, code=code, choices=choices)


def _colour_of(value: Any, mask: StoredMask) -> tuple[int, ...]:
    """Returns the colour that one of a mask's values shows."""
    if isinstance(value, tuple):
        return value
    if mask.palette is not None:
        return tuple(mask.palette[value].tolist())
    return (value, value, value)


def _numbered(values: Sequence[Any]) -> dict[Any, int]:
    return {value: index for index, value in enumerate(values)}


# The rules. Each returns the reading with a sentence on it, or None where it does not apply, or it refuses.

_Found = tuple[Hashable, str] | None


def _one_hot(sample: _SampledMasks, classes: Sequence[str]) -> _Found:
    if not all(mask.is_one_hot for mask in sample.masks.values()):
        return None
    if 0 in sample.values:
        return OneHot(1), "The masks have a band for each class from 1, and none for the background."
    return OneHot(0), "The masks have a band for each class, from 0."


def _black_and_white_jpegs(sample: _SampledMasks, classes: Sequence[str]) -> _Found:
    masks = sample.masks.values()
    if all(mask.is_lossy for mask in masks) and all(
        m.is_black_and_white() or not m.pixels.any() for m in masks
    ):
        return "binary", "The sampled masks are black and white JPEGs, so all are cut at half, as binary."
    return None


def _black_and_white_with_soft_edges(sample: _SampledMasks, classes: Sequence[str]) -> _Found:
    """A brush or a resize leaves shades along the edges. In a matte they are what is to be learnt."""
    if len(classes) > 2 or any(map(_MATTE.search, sample.masks)):
        return None
    greys = [value for value in sample.values if 64 <= np.max(value) < IGNORED]
    if len(greys) <= _MOST_SHADES_OF_CLASSES:
        return None
    filled = [mask for mask in sample.masks.values() if mask.brightness().max() > 0.15]
    if filled and all(mask.is_black_and_white() and not mask.has_flat_greys() for mask in filled):
        return "binary", "The sampled masks are black and white with soft edges, so all are cut at half."
    return None


def _black_and_white_at_several_depths(sample: _SampledMasks, classes: Sequence[str]) -> _Found:
    if not sample.are_grey or len({mask.white for mask in sample.masks.values()}) < 2:
        return None
    if all(set(sample.values_by_key[key]) <= {0, mask.white} for key, mask in sample.masks.items()):
        return "binary", "The sampled masks differ in depth, and each is black and white, so all are binary."
    return None


def _two_levels(sample: _SampledMasks, classes: Sequence[str]) -> _Found:
    if sample.has_rgb:
        others = [colour for colour in sample.values if colour != _BLACK]
        if len(others) > 1 or max(others[0]) < 128:
            return None
        text = f"The sampled masks hold only black and {others[0]}, which is read as 1."
        return ValueTable.of({_BLACK: 0, others[0]: 1}), text
    levels = set()
    for key, mask in sample.masks.items():
        # A palette's 0 and 1 are binary as they stand.
        levels |= set(sample.values_by_key[key]) - ({0} if mask.palette is None else {0, 1})
    if not levels and sample.values != [0]:
        return None
    high = max(levels, default=255)
    if len(levels) > 1 or high < 128 or high % 1 or len(classes) > high:
        return None
    return TwoLevels(
        int(high)
    ), f"The sampled masks hold only 0 and {high}, so all are binary, with that as 1."


def _colours(sample: _SampledMasks, classes: Sequence[str]) -> _Found:
    if not sample.has_rgb:
        return None
    key = next(key for key, mask in sample.masks.items() if mask.pixels.ndim == 3)
    raise sample.refusal(
        f"The masks hold colours, not class indices: {key} and others have {listed(sample.values)}.",
        "coloured-masks",
        _numbered(sample.values),
        "binary",
    )


def _unlike_palettes(sample: _SampledMasks, classes: Sequence[str]) -> _Found:
    if sample.has_rgb:  # Then all are read by their colours.
        return None
    index_of: dict[Any, int] = {}
    for key, mask in sample.masks.items():
        if mask.palette is None:
            continue
        own = {tuple(mask.palette[index].tolist()): index for index in sample.values_by_key[key]}
        for colour, index in own.items():
            # One palette may show two classes in one colour. Only another file's palette can disagree.
            known = index_of.setdefault(colour, index)
            if known != index and tuple(mask.palette[known].tolist()) != colour:
                raise sample.refusal(
                    f"The masks' palettes differ: the colour {colour} is {index} in {key}, and {known} in "
                    "another file.",
                    "unlike-palettes",
                    _numbered(sample.colours),
                    "stored",
                )
    return None


def _unclear_levels(sample: _SampledMasks, classes: Sequence[str]) -> _Found:
    """Refuses grey masks whose values may be no class indices, unless `classes` names them all."""
    largest = max((value for value in sample.values if value != IGNORED), default=0)
    if not sample.are_grey or len(classes) > largest > 1:
        return None
    _refuse_one_or_255(sample)
    if any(value % 1 for value in sample.values) or (len(sample.values) > 256 and not classes):
        text = f"The sampled masks hold {listed(sample.values)}, which are no class indices."
        raise sample.refusal(text, "no-class-indices", "binary", "stored")
    # With many classes, a sample of masks shows many. Three values of which one is 63 are shades.
    if largest > 63 or (largest > 33 and len(sample.values) <= 4):
        _refuse_shades(sample)
    return None


def _refuse_one_or_255(sample: _SampledMasks) -> None:
    has_both = any({1, IGNORED} <= set(each) for each in sample.values_by_key.values())
    if sample.values == [0, 1, IGNORED] and not has_both:
        text = (
            f"The sampled masks hold {listed(sample.values)}, and none holds both 1 and 255. Both may mark "
            "the object, or 255 may be ignored."
        )
        raise sample.refusal(text, "one-or-255", {0: 0, 1: 1, 255: 1}, "stored")


def _refuse_shades(sample: _SampledMasks) -> None:
    values, masks = sample.values, sample.masks.values()
    if len(values) <= _MOST_SHADES_OF_CLASSES:
        text = f"The sampled masks hold {listed(values)}, which may be shades of grey, or class indices."
        raise sample.refusal(text, "shades-of-grey", _numbered(values), "stored")
    if all(mask.is_black_and_white() or not mask.pixels.any() for mask in masks):
        text = "The sampled masks are black and white with soft edges, whose shades are no class indices."
        raise sample.refusal(text, "soft-masks", "binary", "stored")
    if any(mask.is_lossy for mask in masks) or all(len(each) > 64 for each in sample.values_by_key.values()):
        text = "The sampled masks hold many shades each, as a photo or a depth map does."
        raise sample.refusal(text, "no-class-indices", "binary", "stored")


_GUESSES = (
    _one_hot,
    _black_and_white_jpegs,
    _black_and_white_with_soft_edges,
    _black_and_white_at_several_depths,
    _unlike_palettes,
    _two_levels,
    _colours,
    _unclear_levels,
)


# Checks of what the options say


def _require_named(sample: _SampledMasks, classes: Sequence[str]) -> None:
    indices = [value for value in sample.values if value != IGNORED]
    if not classes or max(indices, default=0) < len(classes):
        return
    fitting = [values for values in (sample.values, indices) if len(values) <= len(classes)]
    tables = [{IGNORED: IGNORED} | _numbered(values) for values in fitting[:1]]
    error = sample.refusal(
        f"The sampled masks hold {listed(sample.values)}, but classes names only 0 to {len(classes) - 1}.",
        "too-few-classes",
        *({value: table[value] for value in sample.values} for table in tables),
    )
    error.choices.append({"classes": None})
    raise error


def _checked_table(sample: _SampledMasks, indices: Mapping[Any, int], classes: Sequence[str]) -> ValueTable:
    """Refuses at once what would otherwise stop an epoch or the loss."""
    table = ValueTable.of(indices)
    unnamed = sorted({index for index in table.indices if index >= len(classes)} - {IGNORED})
    if classes and unnamed:
        raise SourceError(
            f"mask_values gives {listed(unnamed)}, but classes names only 0 to {len(classes) - 1}.",
            code="too-few-classes",
            choices=[{"classes": None}],
        )
    if sample.spec.on_error != "skip":
        for key, mask in sample.masks.items():
            try:
                EncodedMask(key, b"", table).indices(mask)
            except MaskValueError as error:
                raise SourceError(
                    error.message, code="unknown-mask-value", choices=[{"on_error": "skip"}]
                ) from None
    return table


def _require_some_white(sample: _SampledMasks) -> None:
    tops = [mask.brightness().max() for mask in sample.masks.values()]
    if 0 < max(tops, default=0) <= 0.5:
        raise sample.refusal(
            'No pixel of the sampled masks is above half of the range, so mask_values="binary" '
            "would make them "
            "all empty.",
            "empty-binary",
            {value: int(value not in (0, _BLACK)) for value in sample.values},
        )
