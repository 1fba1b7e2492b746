"""Chooses the samples to hold out for validation: a fraction or a fold, stratified, and by group if asked.

Every choice rests on hashes of the keys. Splits hold across machines and releases, so none may ever change.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from nbloader.errors import OptionError, TransformError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources.boxes import Boxes
from nbloader.sources.columns import column_named
from nbloader.sources.files import composed
from nbloader.sources.index import UNLABELLED, Index, Splits
from nbloader.sources.notes import Note, some_of
from nbloader.storage.listing import PackedStrings

#: So many of the largest groups are placed one by one. The rest are dealt out first, and those even them up.
_MOST_PLACED = 5000
_MOST_PASSES = 4
_QUANTILES = 10
_GOLDEN = 0.6180339887498949


def with_validation(found: Splits, spec: LoaderSpec) -> Splits:
    """Divides the training split by `folds` or `val_fraction`."""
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
        values = column_named(index.columns, "group_column", given).tolist()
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


def key_hashes(index: Index) -> np.ndarray:
    """Returns a 64-bit hash of each sample's key."""
    keys = index.objects.keys
    if not keys.text.isascii():
        keys = PackedStrings.of(map(composed, keys))
    text, blank, digests = keys.text, hashlib.blake2b(digest_size=8), bytearray()
    for start, stop in pairwise(keys.offsets.tolist()):
        digest = blank.copy()  # which is quicker than making one
        digest.update(text[start:stop])
        digests += digest.digest()
    return np.frombuffer(digests, ">u8").astype(np.uint64)


def strata_of(index: Index) -> np.ndarray:
    """Returns each sample's class, counted from 1. With boxes or tags it is the rarest, and 0 is for none."""
    labels = index.labels
    if isinstance(labels, Boxes):
        return labels.rarest_labels()
    if not index.classes:
        return np.zeros(len(index), np.int64)
    if labels.ndim == 1:
        return labels - UNLABELLED
    by_rarity = np.argsort((labels > 0).sum(axis=0), kind="stable")
    has = labels[:, by_rarity] > 0
    return np.where(has.any(axis=1), by_rarity[has.argmax(axis=1)] + 1, 0)


def ranks_in_strata(hashes: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each sample's place within its stratum, by hash, and the size of that stratum."""
    order = np.lexsort((hashes, strata))
    sizes = np.bincount(strata)
    ranks = np.empty(len(hashes), np.int64)
    ranks[order] = np.arange(len(hashes)) - (np.cumsum(sizes) - sizes)[strata[order]]
    return ranks, sizes[strata]


def held_by_fraction(index: Index, fraction: float, groups: np.ndarray | None) -> np.ndarray:
    """Tells for each sample whether `val_fraction` holds it out."""
    hashes, firsts, copies = _distinct(index)
    if groups is not None:
        groups = _groups_of_keys(index, groups, firsts, copies)
        if groups.max() == 0:
            raise OptionError("group_column gives one group, but val_fraction needs two. Check that column.")
        shares = np.array([1 - fraction, fraction])
        return _assign_groups(groups, _fine_strata(index, firsts), shares)[copies] == 1
    ranks, sizes = ranks_in_strata(hashes, strata_of(index)[firsts])
    # Every class of two or more is on both sides.
    held = ranks < np.clip(np.floor(sizes * fraction + 0.5), 1, sizes - 1)
    if not held.any():
        raise OptionError("val_fraction needs a class with two images or more. Add images, or leave it out.")
    return held[copies]


def folds_of(index: Index, folds: int, groups: np.ndarray | None) -> np.ndarray:
    """Returns each sample's fold. `groups` has a number from 0 for each sample."""
    hashes, firsts, copies = _distinct(index)
    strata = _fine_strata(index, firsts)
    if groups is None:
        _require_enough(folds, len(hashes), "image")
        return _cut_strata(hashes, strata, folds)[copies]
    groups = _groups_of_keys(index, groups, firsts, copies)
    _require_enough(folds, int(groups.max()) + 1, "group")
    return _assign_groups(groups, strata, np.full(folds, 1 / folds))[copies]


def _require_enough(folds: int, count: int, noun: str) -> None:
    if count < folds:
        fix = "Give fewer folds" + (", or check group_column." if noun == "group" else ".")
        raise OptionError(
            f"folds={folds} needs at least {folds} {noun}s, but there {'is' if count == 1 else 'are'} "
            f"only {counted(count, noun)}. {fix}"
        )


def _distinct(index: Index) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the different keys' hashes in order, the first sample of each, and where each sample's is.

    The copies of a repeated row then stay on one side, and the order of the rows cannot matter.
    """
    return np.unique(key_hashes(index), return_index=True, return_inverse=True)


def _groups_of_keys(index: Index, groups: np.ndarray, firsts: np.ndarray, copies: np.ndarray) -> np.ndarray:
    if (differs := groups != groups[firsts][copies]).any():
        key = index.key(int(differs.argmax()))
        raise OptionError(f"{key} is repeated in two different groups. Give all its rows the same group.")
    return _numbered(groups[firsts])


def _numbered(values: np.ndarray) -> np.ndarray:
    """Numbers the values as they first occur. In the order of hashes, their own names then do not matter."""
    firsts = np.full(values.max() + 1, len(values))
    firsts[values[::-1]] = np.arange(len(values))[::-1]
    return np.argsort(np.argsort(firsts))[values]


def _fine_strata(index: Index, firsts: np.ndarray) -> np.ndarray:
    """Returns the strata of distinct samples, where a float target counts by its decile."""
    labels = index.labels
    if isinstance(labels, Boxes) or index.classes or labels.dtype.kind != "f" or labels.size != len(labels):
        return _numbered(strata_of(index)[firsts])
    places = np.argsort(np.argsort(labels[firsts].ravel(), kind="stable"))
    return places * _QUANTILES // len(places)


def _cut_strata(hashes: np.ndarray, strata: np.ndarray, folds: int) -> np.ndarray:
    """Cuts each stratum into runs of hashes, so that adding a file moves few others."""
    ranks, _ = ranks_in_strata(hashes, strata)
    sizes = np.bincount(strata)
    # Dealing the samples out in turn gives each fold its count of a stratum, and keeps the totals within one.
    dealt = np.arange(len(hashes)) % folds
    runs = dealt[np.lexsort((dealt, np.repeat(np.arange(len(sizes)), sizes)))]
    return runs[(np.cumsum(sizes) - sizes)[strata] + ranks]


def _assign_groups(groups: np.ndarray, strata: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Puts whole groups into parts, so that each part has about its share of every stratum.

    It lowers the sum of squares of each part's share of each stratum, over the share that it should have.
    """
    totals, count = np.bincount(strata), int(groups.max()) + 1
    pairs, amounts = np.unique(groups * len(totals) + strata, return_counts=True)
    owners, kinds = np.divmod(pairs, len(totals))
    portions = amounts / totals[kinds]  # of a stratum, held by one group
    sizes = np.bincount(groups)
    starts = np.searchsorted(owners, np.arange(count + 1))
    order = np.argsort(-np.bincount(owners, portions**2), kind="stable")
    placed, dealt = order[:_MOST_PLACED].tolist(), order[_MOST_PLACED:]

    parts = np.full(count, -1)
    chief_kinds = kinds[np.lexsort((-portions, owners))[starts[:-1]]]
    dealt = dealt[np.lexsort((sizes[dealt], chief_kinds[dealt]))]
    parts[dealt] = np.searchsorted(np.cumsum(shares)[:-1], np.arange(len(dealt)) * _GOLDEN % 1, "right")
    held = np.zeros((len(shares), len(totals)))  # each part's portion of each stratum
    is_dealt = parts[owners] >= 0
    np.add.at(held, (parts[owners[is_dealt]], kinds[is_dealt]), portions[is_dealt])
    filled = np.bincount(parts[dealt], sizes[dealt], len(shares)).astype(np.int64)

    for _ in range(_MOST_PASSES):
        before = parts.copy()
        for group in placed:
            span, old = slice(starts[group], starts[group + 1]), parts[group]
            if old >= 0:
                held[old, kinds[span]] -= portions[span]
                filled[old] -= sizes[group]
            costs = ((2 * held[:, kinds[span]] + portions[span]) * portions[span]).sum(axis=1) / shares
            # Rounding makes true ties equal. They go to the part that has the least of its share of samples.
            new = parts[group] = np.lexsort((filled / shares, (costs / costs.max()).round(9)))[0]
            held[new, kinds[span]] += portions[span]
            filled[new] += sizes[group]
        if (parts == before).all():
            break
    _fill_empty(parts, sizes, len(shares))
    return parts[groups]


def _fill_empty(parts: np.ndarray, sizes: np.ndarray, count: int) -> None:
    """Gives each part that has no group the smallest one that another part can spare."""
    for empty in np.setdiff1d(np.arange(count), parts).tolist():
        spare = np.flatnonzero(np.bincount(parts)[parts] > 1)
        parts[spare[sizes[spare].argmin()]] = empty
