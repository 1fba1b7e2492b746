"""Reads each source of a list by itself, and puts their samples in a row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from nbloader.errors import Keywords, Note, SourceError
from nbloader.formatting import composed
from nbloader.options.spec import SPLITS, LoaderSpec
from nbloader.sources.companions.mask_values import joined_masks
from nbloader.sources.keys.class_folders import one_spelling, require_numbers_or_names
from nbloader.sources.keys.files import OpenedSource
from nbloader.sources.keys.listing import is_name, names_no_file
from nbloader.sources.keys.split_names import TRAIN, VAL, splits_of_siblings
from nbloader.sources.keys.splits import own_name, split_of_source
from nbloader.sources.model.columns import TableColumns
from nbloader.sources.model.joined import (
    JoinedPacking,
    JoinedStore,
    join_listings,
    placed_keys,
    places_of,
)
from nbloader.sources.model.labels import BACKGROUND, Labels, NoLabels, Tags, concat, with_named_numbers
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.samples import Samples
from nbloader.sources.one_reading import SourceContents
from nbloader.sources.one_source import label_packed, open_source, read_source
from nbloader.sources.readers.box_corners import with_settled_box_format
from nbloader.storage.listing import Listing, PackedStrings


def read_sources(spec: LoaderSpec) -> SourceContents:
    """Returns the samples of all the sources. Classes and splits are joined by name."""
    specs = [_spec_for(place, spec) for place in range(len(spec.source))]
    opened = [open_source(each.source, each) for each in specs]
    names = [spec.labels] if isinstance(spec.labels, str) else spec.labels
    if (
        names_no_file(spec.labels)
        or callable(spec.labels)
        or (isinstance(names, list | tuple) and all(map(is_name, names)))
    ):
        return _in_a_row([read_source(*pair) for pair in zip(opened, specs, strict=True)], opened, spec)

    def labelled(own_labels: str) -> SourceContents:
        """Joins the one table to all the sources, each of which is read with these labels of its own."""
        bare = {"labels": own_labels, "key_column": None, "label_column": None, "label_separator": None}
        parts = [
            read_source(source, each.replace(**bare)) for source, each in zip(opened, specs, strict=True)
        ]
        whole = _in_a_row(parts, opened, spec)
        contents = label_packed(whole.samples, Listing.of([]), spec)
        return replace(contents, samples=with_settled_box_format(contents.samples), keys=whole.keys)

    contents = labelled("none")
    if isinstance(contents.samples.labels, NoLabels):  # The table only chooses samples.
        return labelled("auto")
    return contents


def _spec_for(place: int, spec: LoaderSpec) -> LoaderSpec:
    """Returns the options for reading one source of the list alone, whose keys lack the place."""
    start = f"{place}/"
    changes: dict[str, Any] = {"source": spec.source[place]}
    if spec.include:
        globs = [spec.include] if isinstance(spec.include, str) else spec.include
        changes["include"] = [
            *globs,
            *filter(None, (glob.removeprefix(start).removeprefix("*/") for glob in globs)),
        ]
    if callable(spec.labels):
        changes["labels"] = lambda key: spec.labels(start + key)
    for option in ("masks", "pairs"):
        if callable(function := getattr(spec, option)):
            changes[option] = _within(function, start)
    return spec.replace(**changes)


def _within(function: Any, start: str) -> Any:
    """Makes a function from a key to another work on the keys within one source."""

    def other_key(key: str) -> Any:
        other = function(start + key)
        return other.removeprefix(start) if isinstance(other, str) else other

    return other_key


def _in_a_row(
    contents: Sequence[SourceContents], opened: Sequence[OpenedSource], spec: LoaderSpec
) -> SourceContents:
    parts = [each.samples for each in contents]
    labels, about_labels = _joined_labels(parts, spec)
    splits, about_splits = _joined_splits(parts, [own_name(each.store.root) for each in opened], spec)
    packing, about_fields = _joined_packing(parts)
    split_columns = [part.split_column for part in parts if part.split_column]
    samples = Samples(
        JoinedStore([part.store for part in parts]),
        join_listings([part.objects for part in parts]),
        labels,
        splits,
        split_columns[0] if split_columns else None,
        TableColumns.join([part.columns for part in parts], list(map(len, parts))),
        masks=_joined_companions(parts, "masks"),
        pairs=_joined_companions(parts, "pairs"),
        origins=_joined_origins(parts),
        packing=packing,
        notes=tuple(_own_notes(parts)),
    )
    samples = _with_keypoints(samples, parts).with_notes([*about_labels, *about_fields, *about_splits])
    keys = PackedStrings.join([placed_keys(place, each.keys) for place, each in enumerate(contents)])
    return SourceContents(samples, keys, _found_in_all(contents))


def _found_in_all(contents: Sequence[SourceContents]) -> Keywords:
    """Returns the options that were found, where they are the same in every source."""
    if all(each.found == contents[0].found for each in contents):
        return contents[0].found
    return {}


def _with_keypoints(samples: Samples, parts: Sequence[Samples]) -> Samples:
    if any(part.keypoints is None for part in parts):
        return samples
    points = np.concatenate([np.asarray(part.keypoints) for part in parts])
    return replace(samples, keypoints=points, keypoint_layout=parts[0].keypoint_layout)


def _joined_origins(parts: Sequence[Samples]) -> PackedStrings | None:
    """A sample that was made from no other is its own origin."""
    if all(part.origins is None for part in parts):
        return None
    origins = []
    for place, part in enumerate(parts):
        origins.append(placed_keys(place, part.keys if part.origins is None else part.origins))
    return PackedStrings.join(origins)


def _joined_packing(parts: Sequence[Samples]) -> tuple[JoinedPacking | None, list[Note]]:
    """Returns how the samples lie in their shards, with a note on the fields that only some sources have."""
    packings = [part.packing for part in parts]
    if all(each is None for each in packings):
        return None, []
    packing = JoinedPacking.of(packings, list(map(len, parts)))
    fields = {name for each in packings if each is not None for name in each.fields}
    if lacking := sorted(fields - set(packing.fields)):
        return packing, [
            Note(f"Not every source has {some_of(lacking)}, so fields cannot name them.", lacking)
        ]
    return packing, []


def _own_notes(parts: Sequence[Samples]) -> Iterator[Note]:
    for place, part in enumerate(parts):
        for note in part.notes:
            yield _placed_note(place, part, note)


def _placed_note(place: int, part: Samples, note: Note) -> Note:
    # Notes on files hold packed keys, and so do those on a table's rows, which have a colon and a quotation.
    are_keys = isinstance(note.keys, PackedStrings) and len(note.keys) and ": '" not in note.keys[0]
    keys = placed_keys(place, note.keys) if are_keys else note.keys
    return replace(note, message=f"{part.store.root}: {note.message}", keys=keys)


def _joined_splits(
    parts: Sequence[Samples], names: Sequence[str], spec: LoaderSpec
) -> tuple[np.ndarray | None, list[Note]]:
    """A source with no splits is the split that it is named for. Beside held-out ones it is else training."""
    together = splits_of_siblings(set(names)) or {}
    numbers = [together.get(name, split_of_source(name, names)) for name in names]
    if spec.val_fraction or spec.folds:  # Training and validation that are listed together are divided anew.
        numbers = [TRAIN if number == VAL else number for number in numbers]
    if all(part.splits is None for part in parts) and max(numbers) <= TRAIN:
        return None, []
    splits, taken = [], []
    for part, number in zip(parts, numbers, strict=True):
        if part.splits is not None:
            splits.append(part.splits)
            continue
        split = max(number, TRAIN)
        splits.append(np.full(len(part), split))
        taken.append(f"{part.store.root} as {SPLITS[split]}")
    notes = [Note(f"Took {', '.join(taken)}.", code="source-splits")] if taken else []
    return np.concatenate(splits), notes


def _joined_labels(parts: Sequence[Samples], spec: LoaderSpec) -> tuple[Labels, list[Note]]:
    _require_one_kind(parts)
    given = list(map(composed, spec.classes or ()))
    each = [with_named_numbers(part.labels, given) for part in parts]
    lists = [[name for name in labels.classes if name != BACKGROUND] for labels in each]
    if spec.classes is None:
        require_numbers_or_names(lists, "source")
    spelling = one_spelling(lists)
    each = [labels.renamed([spelling.get(name, name) for name in labels.classes]) for labels in each]
    whole = concat(each)
    return whole, _lacking_classes_notes(whole, each)


def _require_one_kind(parts: Sequence[Samples]) -> None:
    by_kind = {}
    for part in parts:
        if isinstance(part.labels, Tags):  # Classes become tags beside them.
            by_kind["classes"] = part
        elif not isinstance(part.labels, NoLabels):
            by_kind[part.labels.kind] = part
    if len(by_kind) > 1:
        one, other, *_ = by_kind.values()
        raise SourceError(
            f"{one.store.root} has {one.labels.kind}, but {other.store.root} has {other.labels.kind}. The "
            "sources of a list need one kind of label.",
            code="unlike-labels",
            choices=[{"labels": "none"}],
        )


def _lacking_classes_notes(whole: Labels, parts: Sequence[Labels]) -> list[Note]:
    everywhere = set(whole.classes).intersection(*(labels.classes for labels in parts if labels.classes))
    lacking = [name for name in whole.classes if name not in everywhere]
    if not lacking:
        return []
    text = f"Not every source has {{count}}: {some_of(lacking)}."
    return [Note(text, lacking, count=len(lacking), noun="class")]


def _joined_companions(parts: Sequence[Samples], name: str) -> Any:
    """Joins the sources' masks, or their pairs."""
    each = [getattr(part, name) for part in parts]
    if all(files is None for files in each):
        return None
    if lacking := [part.store.root for part, files in zip(parts, each, strict=True) if files is None]:
        raise SourceError(
            f"There are no {name} in {some_of(lacking)}, but the other sources have some. List only sources "
            f"that all have {name}, or that all have none.",
            code="unlike-labels",
        )
    store = JoinedStore([files.store for files in each])
    objects = join_listings([files.objects for files in each])
    if name == "masks":
        return joined_masks(each, store, objects)
    return replace(each[0], store=store, objects=objects)


def require_each_once(samples: Samples) -> None:
    """Refuses a list in which one source is another or lies inside it, so that images come twice."""
    if not isinstance(samples.store, JoinedStore):
        return
    stores = samples.store.parts
    for outer, inner in permutations(range(len(stores)), 2):
        if not f"{stores[inner].identity}/".startswith(f"{stores[outer].identity}/"):
            continue
        # Shards of one folder can be different sources, and include may have chosen among the images.
        places = places_of(samples.keys)
        own, others = (
            {samples.url(row) for row in np.flatnonzero(places == at).tolist()} for at in (outer, inner)
        )
        if own.isdisjoint(others):
            continue
        choices = [{"exclude": f"{inner}/*"}]
        if below := stores[inner].identity.removeprefix(stores[outer].identity).strip("/"):
            choices.insert(0, {"exclude": f"{outer}/{below}/*"})
        raise SourceError(
            f"The sources {stores[outer].root} and {stores[inner].root} overlap, so {min(own & others)} and "
            "others would come twice.",
            code="overlapping-sources",
            choices=choices,
        )
