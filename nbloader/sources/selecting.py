"""Applies the options that choose among labelled samples, hold some out, edit them and weight them."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbloader.errors import OptionError, did_you_mean
from nbloader.formatting import counted
from nbloader.options.spec import FIELDS, LoaderSpec
from nbloader.sources.boxes import Boxes
from nbloader.sources.columns import column_named, field_names
from nbloader.sources.edits import excluded, relabelled
from nbloader.sources.files import composed, glob_matcher
from nbloader.sources.holding_out import key_hashes, ranks_in_strata, strata_of, with_validation
from nbloader.sources.index import (
    BACKGROUND,
    UNLABELLED,
    Index,
    Splits,
    are_positions,
    with_classes,
    with_notes,
    without_empty,
)
from nbloader.sources.notes import Note, left_out, some_of

_LIKE_A_NUMBER = re.compile(r"[-+]?(?!0\d)\d[\d.,\s]*")


#: The options that `select` acts on.
SELECTING_OPTIONS = frozenset(
    ("include", "classes", "val_fraction", "folds", "exclude", "relabel", "limit", "sampling", "fields")
)


def select(found: Splits, source_keys: Sequence[str], spec: LoaderSpec) -> Splits:
    """Applies each option in turn. `source_keys` has every key of the source, even of those left out."""
    if spec.include:
        found = _included(found, spec.include)
    masks = next(iter(found.values())).masks
    absent: list[str] = []
    if spec.classes and not (masks and masks.classes):  # With masks, it may name their indices.
        found, absent = _with_classes(found, spec.classes)
    if spec.val_fraction or spec.folds:
        found = with_validation(found, spec)
    # Edits come after the splits are made, so that they move no other sample.
    if spec.exclude is not None:
        found = excluded(found, source_keys, spec)
    if spec.relabel is not None:
        found = relabelled(found, source_keys, spec)
        absent = [name for name in absent if not _has_class(found, name)]
    if absent:
        text = f"The data lacks {counted(len(absent), 'class')} that classes= names."
        found = with_notes(found, [Note(text, absent, warning=True)])
    if spec.limit:
        found = {split: _limited(index, spec.limit) for split, index in found.items()}
    if spec.sampling != "uniform":
        found = {split: _weighted(index, spec.sampling) for split, index in found.items()}
    if spec.fields:
        found = {split: index.with_notes(_text_field_warnings(index, spec)) for split, index in found.items()}
    return found


def _text_field_warnings(index: Index, spec: LoaderSpec) -> list[Note]:
    """Warns of columns in `fields` that look like numbers, but hold text and so come as lists."""
    notes = []
    for name in field_names(spec):
        if name in FIELDS or name not in index.columns or re.search("id$|name|key|code", name.lower()):
            continue
        texts = [value for value in index.columns[name][:1000].tolist() if isinstance(value, str)]
        if 2 * sum(map(bool, map(_LIKE_A_NUMBER.fullmatch, texts))) > len(texts):
            values = (value for value in index.columns[name].tolist() if isinstance(value, str))
            odd = next((value for value in values if not _is_float(value)), texts[0])
            text = (
                f"The column {name!r} holds text, such as {odd!r:.80}, so it comes as a list and not as a "
                "tensor. For a tensor, make all of it numbers, written as in 1234.5."
            )
            notes.append(Note(text, warning=True))
    return notes


# include and classes


def _included(found: Splits, globs: str | tuple[str, ...]) -> Splits:
    matches, shown = glob_matcher(globs), f"include={globs if isinstance(globs, str) else list(globs)!r:.200}"
    chosen = without_empty(
        {
            split: index.only(index.keys_where(matches), f"not matching {shown}")
            for split, index in found.items()
        }
    )
    if not chosen:
        comma = " A comma is part of a glob: for several, give a list." * ("," in globs)
        raise OptionError(
            f"{shown} matches no image. It must match a whole key, such as "
            f"{next(iter(found.values())).key(0)!r}: * stands for any text.{comma}"
        )
    idle = [
        glob
        for glob in (() if isinstance(globs, str) else globs)
        if not any(any(map(glob_matcher(glob), index.objects.keys)) for index in chosen.values())
    ]
    return with_notes(
        chosen, [Note(f"In include, {some_of(idle)} matches no image.", idle, True)] * bool(idle)
    )


def _with_classes(found: Splits, given: tuple[str, ...]) -> tuple[Splits, list[str]]:
    """Returns the splits with the given classes, and those of the classes that the data lacks."""
    first = next(iter(found.values()))
    known, given = first.classes, tuple(map(composed, given))
    if not known:
        raise OptionError(
            "classes was given, but these images have no classes. Give labels=, or leave it out."
        )
    if isinstance(first.labels, Boxes):
        given = (BACKGROUND, *(name for name in given if name != BACKGROUND))
    if are_positions(known) and not set(given) & set(known) - {BACKGROUND}:
        if len(given) < len(known):
            raise OptionError(f"The labels run from 0 to {known[-1]}, so classes needs a name for each.")
        known = given[: len(known)]

    absent, unnamed = sorted(set(given) - set(known)), sorted(set(known) - set(given))
    for name in absent[:20]:
        if hint := did_you_mean(name, unnamed):
            raise OptionError(f"classes names {name!r}, which the data lacks.{hint}")
    chosen = without_empty({split: _renumbered(index, known, given) for split, index in found.items()}, True)
    if not chosen or set(known) & set(given) <= {BACKGROUND}:
        raise OptionError(f"No image is of a class that classes= names. The data has {some_of(known)}.")
    return chosen, absent


def _has_class(found: Splits, name: str) -> bool:
    for index in found.values():
        labels, number = np.asarray(index.labels), index.classes.index(name)
        if (labels == number if labels.ndim == 1 else labels[:, number] > 0).any():
            return True
    return False


def _renumbered(index: Index, known: tuple[str, ...], classes: tuple[str, ...]) -> Index:
    why, old = "of a class that classes= does not name", index.labels
    if isinstance(old, Boxes):
        boxes = old.renumbered(with_classes(np.arange(len(known)), known, classes), len(classes))
        lost = len(old.labels) - len(boxes.labels)
        notes = [Note(f"Left out {counted(lost, 'box')} {why}.")] * bool(lost)
        return replace(index, labels=boxes, classes=classes).with_notes(notes)
    labels = with_classes(old, known, classes)
    index = replace(index, labels=labels, classes=classes)
    if old.ndim > 1:
        return index.with_notes(
            left_out("tag", "that classes= does not name", sorted(set(known) - set(classes)), False)
        )
    return index.only((old == UNLABELLED) | (labels != UNLABELLED), why)


# limit


def _limited(index: Index, limit: int) -> Index:
    if len(index) <= limit:
        return index
    ranks, _ = ranks_in_strata(key_hashes(index), strata_of(index))
    kept = np.zeros(len(index), bool)
    kept[np.argsort(ranks, kind="stable")[:limit]] = True  # one of each class in turn
    return index.only(kept, f"beyond limit={limit}")


# sampling


def _weighted(index: Index, sampling: str) -> Index:
    is_held_out = index.split in ("val", "test")
    if sampling != "balanced":
        column = column_named(index.columns, "sampling", sampling)
        return index if is_held_out else _weighted_by(index, sampling, column)
    if not index.classes or (index.masks and index.masks.classes):
        raise OptionError(
            'sampling="balanced" needs a class for each image, and these have none. Give labels=, or the '
            "name of a column of weights in sampling=."
        )
    if is_held_out:
        return index
    strata = strata_of(index)
    has_several = isinstance(index.labels, Boxes) or index.labels.ndim > 1
    notes = [Note("For balanced sampling, each image counts toward its rarest class.")] * has_several
    return replace(index, weights=1 / np.bincount(strata)[strata]).with_notes(notes)


def _weighted_by(index: Index, name: str, column: np.ndarray) -> Index:
    if column.dtype.kind not in "biuf":
        row = next(
            (row for row, value in enumerate(column) if isinstance(value, str) and not _is_float(value)), 0
        )
        raise OptionError(
            f"sampling={name!r} needs numbers, but {index.key(row)} has {column[row]!r:.80}. Name a column "
            'of weights, or give sampling="balanced".'
        )
    weights = column.astype(np.float64)
    if not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
        row = int(is_valid.argmin())
        what = "no weight" if np.isnan(weights[row]) else f"the weight {weights[row]:g}"
        raise OptionError(
            f"{index.key(row)} has {what} in the column {name!r}. Weights must be finite and not negative: "
            "write 0 for a sample that is never to be drawn."
        )
    if not weights.any():
        raise OptionError(
            f"The weights in the column {name!r} are all zero. Give some samples a weight above 0."
        )
    never = index.objects.keys.take(np.flatnonzero(weights == 0))
    notes = [Note(f"The weight is 0 for {counted(len(never), 'image')}, which are never drawn.", never)]
    return replace(index, weights=weights).with_notes(notes * bool(len(never)))


def _is_float(text: str) -> bool:
    return text.isascii() and text.removeprefix("-").replace(".", "", 1).isdecimal()
