"""The options that choose among labelled samples: include, classes, val_fraction and limit."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbloader.errors import OptionError, did_you_mean
from nbloader.formatting import counted
from nbloader.options.spec import SPLITS, LoaderSpec
from nbloader.sources.boxes import Boxes
from nbloader.sources.files import glob_matcher
from nbloader.sources.index import UNLABELLED, Index, Note
from nbloader.sources.labelled import BACKGROUND, composed
from nbloader.sources.notes import left_out, some_of

Splits = dict[str | None, Index]


def select(found: Splits, spec: LoaderSpec) -> Splits:
    if spec.include:
        found = _included(found, spec.include)
    if spec.classes:
        found = _with_classes(found, spec.classes)
    if spec.val_fraction:
        found = _with_validation(found, spec.val_fraction)
    if spec.limit:
        found = {split: _limited(index, spec.limit) for split, index in found.items()}
    return {split: found[split] for split in (None, *SPLITS) if split in found}


def _noted(index: Index, notes: Sequence[Note]) -> Index:
    return replace(index, notes=(*index.notes, *notes))


def _only(index: Index, kept: np.ndarray, why: str, warning: bool = False) -> Index:
    if kept.all():
        return index
    noun = f"{index.split} image" if index.split else "image"
    dropped = index.objects.keys.take(np.flatnonzero(~kept))
    return _noted(index.take(np.flatnonzero(kept)), left_out(noun, why, dropped, warning))


def _without_empty(found: Splits) -> Splits:
    """A split that lost all its samples goes, and the others tell of it."""
    notes = [index.notes[-1] for index in found.values() if not len(index)]
    return {split: _noted(index, notes) for split, index in found.items() if len(index)}


def _included(found: Splits, glob: str) -> Splits:
    matches = glob_matcher(glob)

    def matching(index: Index) -> Index:
        kept = np.fromiter(map(matches, index.objects.keys), bool, len(index))
        return _only(index, kept, f"not matching include={glob!r}")

    if chosen := _without_empty({split: matching(index) for split, index in found.items()}):
        return chosen
    example = next(iter(found.values())).key(0)
    raise OptionError(
        f"include={glob!r} matches no image. It must match a whole key, such as {example!r}: "
        "* stands for any text."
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
    if _are_positions(known) and not set(given) & set(known) - {BACKGROUND}:
        if len(given) < len(known):
            raise OptionError(f"The labels run from 0 to {known[-1]}, so classes needs a name for each.")
        known = given[: len(known)]

    numbers = {name: number for number, name in enumerate(given)}
    absent, unnamed = sorted(set(given) - set(known)), [name for name in known if name not in numbers]
    for name in absent[:20]:
        if hint := did_you_mean(name, unnamed):
            raise OptionError(f"classes names {name!r}, which the data lacks.{hint}")
    renumbered = np.array([numbers.get(name, UNLABELLED) for name in known], np.int64)
    chosen = _without_empty({split: _renumbered(index, given, renumbered) for split, index in found.items()})
    if not chosen or set(known) & set(given) <= {BACKGROUND}:
        raise OptionError(f"No image is of a class that classes names. The data has {some_of(known)}.")
    notes = [Note(f"The data lacks {counted(len(absent), 'class')} that classes names.", absent, True)]
    return {split: _noted(index, notes if absent else []) for split, index in chosen.items()}


def _are_positions(classes: tuple[str, ...]) -> bool:
    """Whether the classes are bare numbers, to which `classes=` can give names."""
    return all(name == str(number) for number, name in enumerate(n for n in classes if n != BACKGROUND))


def _renumbered(index: Index, classes: tuple[str, ...], numbers: np.ndarray) -> Index:
    why = "of a class that classes does not name"
    if isinstance(index.labels, Boxes):
        boxes = index.labels.renumbered(numbers, len(classes))
        lost = len(index.labels.labels) - len(boxes.labels)
        notes = [Note(f"Left out {counted(lost, 'box')} {why}.", warning=True)] if lost else []
        return _noted(replace(index, labels=boxes, classes=classes), notes)
    was_unlabelled = index.labels == UNLABELLED
    labels = np.where(was_unlabelled, UNLABELLED, numbers[index.labels])
    return _only(replace(index, labels=labels, classes=classes), was_unlabelled | (labels >= 0), why, True)


def _with_validation(found: Splits, fraction: float) -> Splits:
    if "val" in found:
        raise OptionError("This source has a validation split of its own. Leave out val_fraction.")
    whole = found.get("train", found.get(None))
    if whole is None:
        raise OptionError("This source has no training split to hold samples out of. Leave out val_fraction.")
    ranks, class_sizes = _draw(whole)
    # Every class of two or more is on both sides.
    held = ranks < np.clip(np.floor(class_sizes * fraction + 0.5), 1, class_sizes - 1)
    if not held.any():
        raise OptionError("val_fraction needs a class with two images or more. Add images, or leave it out.")
    text = f"Held out {held.sum():,} of {counted(len(whole), 'image')} for validation."
    whole = _noted(whole, [Note(text)])
    parts: Splits = {split: index for split, index in found.items() if split == "test"}
    for split, rows in (("train", ~held), ("val", held)):
        parts[split] = replace(whole.take(np.flatnonzero(rows)), split=split)
    return parts


def _limited(index: Index, limit: int) -> Index:
    if len(index) <= limit:
        return index
    kept = np.zeros(len(index), bool)
    kept[np.argsort(_draw(index)[0], kind="stable")[:limit]] = True  # one of each class in turn
    return _only(index, kept, f"beyond limit={limit}")


def _draw(index: Index) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's place within its class, by the hash of its key, and the size of that class.

    Splits hold across machines and releases, so this must never change.
    """
    digests = b"".join(
        hashlib.blake2b(composed(key).encode(errors="surrogateescape"), digest_size=8).digest()
        for key in index.objects.keys
    )
    strata = _strata(index)
    order = np.lexsort((np.frombuffer(digests, ">u8"), strata))
    sizes = np.bincount(strata)
    ranks = np.empty(len(index), np.int64)
    ranks[order] = np.arange(len(index)) - (np.cumsum(sizes) - sizes)[strata[order]]
    return ranks, sizes[strata]


def _strata(index: Index) -> np.ndarray:
    if isinstance(index.labels, Boxes):
        return index.labels.rarest_labels()
    return index.labels - UNLABELLED if index.classes else np.zeros(len(index), np.int64)
