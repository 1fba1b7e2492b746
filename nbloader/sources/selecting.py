"""Applies the options that choose among labelled samples, hold some out, edit them and weight them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbloader.errors import OptionError, TransformError, did_you_mean
from nbloader.formatting import counted
from nbloader.options.spec import FIELDS, SPLITS, LoaderSpec
from nbloader.sources.boxes import Boxes
from nbloader.sources.edits import keys_to_drop, new_labels, relabelled, unmatched_warning
from nbloader.sources.files import glob_matcher
from nbloader.sources.holding_out import folds_of, held_by_fraction, key_hashes, ranks_in_strata, strata_of
from nbloader.sources.index import UNLABELLED, Index, Splits
from nbloader.sources.labelled import BACKGROUND, are_positions, composed, with_classes
from nbloader.sources.labelling.tables import field_names, plain
from nbloader.sources.notes import Note, left_out, some_of

_LIKE_A_NUMBER = re.compile(r"[-+]?(?!0\d)\d[\d.,\s]*")


def require_options_fit(spec: LoaderSpec) -> None:
    """Refuses options that do not combine, before a long listing."""
    if spec.folds and spec.val_fraction:
        raise OptionError("folds and val_fraction both hold out a validation split. Give only one of them.")
    if spec.fold and not spec.folds:
        raise OptionError(f"fold={spec.fold} needs the number of folds. Give folds= too, as in folds=5.")
    if spec.folds and spec.fold >= spec.folds:
        raise OptionError(
            f"fold counts from 0, so with folds={spec.folds} it is at most {spec.folds - 1}, not {spec.fold}."
        )
    if spec.group_column is not None and not (spec.folds or spec.val_fraction):
        raise OptionError(
            "group_column keeps groups apart when samples are held out. Give folds= or val_fraction= too."
        )


def select(found: Splits, source_keys: Sequence[str], spec: LoaderSpec) -> Splits:
    """Applies each option in turn. `source_keys` has every key of the source, even of those left out."""
    if spec.include:
        found = _included(found, spec.include)
    masks = next(iter(found.values())).masks
    if spec.classes and not (masks and masks.classes):  # With masks, it may name their indices.
        found = _with_classes(found, spec.classes)
    if spec.val_fraction or spec.folds:
        found = _with_validation(found, spec)
    # Edits come after the splits are made, so that they move no other sample.
    if spec.exclude is not None:
        found = _excluded(found, source_keys, spec)
    if spec.relabel is not None:
        found = _relabelled(found, source_keys, spec)
    if spec.limit:
        found = {split: _limited(index, spec.limit) for split, index in found.items()}
    if spec.sampling != "uniform":
        found = {split: _weighted(index, spec.sampling) for split, index in found.items()}
    found = {split: index.with_notes(_text_field_warnings(index, spec)) for split, index in found.items()}
    return {split: found[split] for split in (None, *SPLITS) if split in found}


def _all_noted(found: Splits, notes: Sequence[Note]) -> Splits:
    return {split: index.with_notes(notes) for split, index in found.items()}


def _only(index: Index, kept: np.ndarray, why: str) -> Index:
    """Keeps some samples. The user asked for that, so its note is no warning."""
    if kept.all():
        return index
    noun = f"{index.split} image" if index.split else "image"
    dropped = index.objects.keys.take(np.flatnonzero(~kept))
    return index.take(np.flatnonzero(kept)).with_notes(left_out(noun, why, dropped, warning=False))


def _keys_where(index: Index, test: Callable[[str], bool]) -> np.ndarray:
    return np.fromiter(map(test, index.objects.keys), bool, len(index))


def _without_empty(found: Splits, warning: bool = False) -> Splits:
    """Drops each split that lost all its samples, and lets the others tell of it."""
    lasts = [index.notes[-1] for index in found.values() if not len(index)]
    notes = [Note(f"{note.text} That is the whole split.", note.keys, warning) for note in lasts]
    return _all_noted({split: index for split, index in found.items() if len(index)}, notes)


def _column(index: Index, option: str, name: str) -> np.ndarray:
    found = (
        [name] if name in index.columns else [each for each in index.columns if plain(each) == plain(name)]
    )
    if len(found) == 1:
        return index.columns[found[0]]
    known = [*index.columns, *(("uniform", "balanced") if option == "sampling" else ())]
    if index.columns:
        hint = did_you_mean(name, known) or f" It has {some_of(index.columns, 20)}."
        raise OptionError(f"The table has no column {name!r}, which {option} names.{hint}")
    other = "a function of the key" if option == "group_column" else 'sampling="balanced"'
    hint = (
        did_you_mean(name, known)
        or f" Give a label file or DataFrame that has it in labels=, or give {other}."
    )
    raise OptionError(f"{option} names the column {name!r}, but the labels come from no table.{hint}")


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
    chosen = _without_empty(
        {
            split: _only(index, _keys_where(index, matches), f"not matching {shown}")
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
    return _all_noted(
        chosen, [Note(f"In include, {some_of(idle)} matches no image.", idle, True)] * bool(idle)
    )


def _with_classes(found: Splits, given: tuple[str, ...]) -> Splits:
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
    chosen = _without_empty({split: _renumbered(index, known, given) for split, index in found.items()}, True)
    if not chosen or set(known) & set(given) <= {BACKGROUND}:
        raise OptionError(f"No image is of a class that classes names. The data has {some_of(known)}.")
    note = Note(f"The data lacks {counted(len(absent), 'class')} that classes names.", absent, True)
    return _all_noted(chosen, [note] * bool(absent))


def _renumbered(index: Index, known: tuple[str, ...], classes: tuple[str, ...]) -> Index:
    why, old = "of a class that classes does not name", index.labels
    if isinstance(old, Boxes):
        boxes = old.renumbered(with_classes(np.arange(len(known)), known, classes), len(classes))
        lost = len(old.labels) - len(boxes.labels)
        notes = [Note(f"Left out {counted(lost, 'box')} {why}.")] * bool(lost)
        return replace(index, labels=boxes, classes=classes).with_notes(notes)
    labels = with_classes(old, known, classes)
    index = replace(index, labels=labels, classes=classes)
    if old.ndim > 1:
        return index.with_notes(
            left_out("tag", "that classes does not name", sorted(set(known) - set(classes)), False)
        )
    return _only(index, (old == UNLABELLED) | (labels != UNLABELLED), why)


# val_fraction, folds and limit


def _with_validation(found: Splits, spec: LoaderSpec) -> Splits:
    option = "folds" if spec.folds else "val_fraction"
    if "val" in found:
        other = ", or choose its training images with include=" * bool(spec.folds)
        raise OptionError(f"This source has a validation split of its own. Leave out {option}{other}.")
    whole = found.get("train", found.get(None))
    if whole is None:
        raise OptionError(f"This source has no training split to hold samples out of. Leave out {option}.")
    groups, notes = (None, []) if spec.group_column is None else _groups(whole, spec.group_column)
    if spec.folds:
        held = folds_of(whole, spec.folds, groups) == spec.fold
    else:
        held = held_by_fraction(whole, spec.val_fraction or 0, groups)
    text = f"Held out {held.sum():,} of {counted(len(whole), 'image')} for validation"
    text += f", as fold {spec.fold} of {spec.folds}" * bool(spec.folds)
    if groups is not None:
        some, every = (int(np.count_nonzero(np.bincount(each))) for each in (groups[held], groups))
        text += f": {some:,} of {counted(every, 'group')}"
    if spec.folds or groups is not None:
        notes += _untrained_warning(whole, held)
    whole = whole.with_notes([Note(f"{text}."), *notes])
    parts: Splits = {split: index for split, index in found.items() if split == "test"}
    for split, rows in (("train", ~held), ("val", held)):
        parts[split] = replace(whole.take(np.flatnonzero(rows)), split=split)
    return parts


def _groups(index: Index, given: str | Callable[[str], Any]) -> tuple[np.ndarray, list[Note]]:
    """Numbers the groups. A sample that has none is a group of its own."""
    values: list[Any] = []
    if isinstance(given, str):
        values = _column(index, "group_column", given).tolist()
    else:
        for key in index.objects.keys:
            try:
                values.append(given(key))
            except Exception as error:
                raise TransformError(
                    f"The group_column function failed on {key!r}: {type(error).__name__}: {error}."
                ) from error
    try:
        numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    except TypeError:
        raise OptionError(
            "group_column gives lists or other values that cannot name a group. Use text or numbers."
        ) from None
    numbers |= {
        value: -1
        for value in numbers
        if value is None or (isinstance(value, float | str) and (value != value or value == ""))
    }
    groups = np.fromiter(map(numbers.__getitem__, values), np.int64, len(values))
    missing = np.flatnonzero(groups < 0).tolist()
    own: dict[str, int] = {}
    groups[missing] = [own.setdefault(index.key(row), len(numbers) + len(own)) for row in missing]
    text = f"group_column is empty for {counted(len(missing), 'image')}, so each is a group of its own."
    return groups, [Note(text, [index.key(row) for row in missing], warning=True)] * bool(missing)


def _untrained_warning(index: Index, held: np.ndarray) -> list[Note]:
    labels = index.labels
    if isinstance(labels, Boxes) or labels.dtype.kind != "i":
        return []
    trained, tested = (
        np.bincount(labels[rows & (labels >= 0)], minlength=len(index.classes)) for rows in (~held, held)
    )
    names = [index.classes[number] for number in np.flatnonzero((trained == 0) & (tested > 0))]
    text = (
        f"Training has no image of {some_of(names)}: all of them are held out, as they are few or in "
        "few groups."
    )
    return [Note(text, names, warning=True)] * bool(names)


def _limited(index: Index, limit: int) -> Index:
    if len(index) <= limit:
        return index
    ranks, _ = ranks_in_strata(key_hashes(index), strata_of(index))
    kept = np.zeros(len(index), bool)
    kept[np.argsort(ranks, kind="stable")[:limit]] = True  # one of each class in turn
    return _only(index, kept, f"beyond limit={limit}")


# exclude and relabel


def _excluded(found: Splits, source_keys: Sequence[str], spec: LoaderSpec) -> Splits:
    example = next(iter(found.values())).key(0)
    is_dropped: Callable[[str], bool]
    if isinstance(spec.exclude, str) and not spec.exclude.lower().endswith(".csv"):
        is_dropped, notes = glob_matcher(spec.exclude), list[Note]()
        if not any(map(is_dropped, source_keys)):
            raise OptionError(
                f"exclude={spec.exclude!r} matches no file. A glob must match a whole key, such as "
                f"{example!r}: "
                "* stands for any text. A file of keys must end in .csv."
            )
    else:
        keys = keys_to_drop(spec)
        notes = unmatched_warning("exclude", keys, source_keys, example)

        def is_dropped(key: str) -> bool:
            return composed(key) in keys

    kept = {
        split: _only(index, ~_keys_where(index, is_dropped), "that exclude names")
        for split, index in found.items()
    }
    if not (kept := _without_empty(kept, warning=True)):
        raise OptionError(
            "exclude leaves no image. It names the samples to leave out, and include those to keep."
        )
    return _all_noted(kept, notes)


def _relabelled(found: Splits, source_keys: Sequence[str], spec: LoaderSpec) -> Splits:
    first = next(iter(found.values()))
    changes = new_labels(first, spec)
    notes = unmatched_warning("relabel", changes, source_keys, first.key(0))
    return _all_noted({split: relabelled(index, changes) for split, index in found.items()}, notes)


# sampling


def _weighted(index: Index, sampling: str) -> Index:
    is_held_out = index.split in ("val", "test")
    if sampling != "balanced":
        column = _column(index, "sampling", sampling)
        return index if is_held_out else _weighted_by(index, sampling, column)
    if not index.classes or (index.masks and index.masks.classes):
        raise OptionError(
            'sampling="balanced" needs a class for each image, and these have none. Give labels=, or '
            "the name "
            "of a column of weights in sampling."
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
            f"sampling={name!r} needs numbers, but {index.key(row)} has {column[row]!r:.80}. Name a "
            "column of "
            'weights, or give sampling="balanced".'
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
