"""Works out what a scan shows to be wrong, what to do about it, and which files `exclude` leaves out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from nbloader.decode.masks import listed
from nbloader.formatting import counted
from nbloader.options.spec import HELD_OUT
from nbloader.reports.balance import class_counts, drawn_counts
from nbloader.reports.check.duplicates import groups_of_copies
from nbloader.reports.check.scanning import Scan
from nbloader.reports.labelling import is_ignored
from nbloader.sources.boxes import Boxes
from nbloader.sources.index import UNLABELLED, Index

ERROR, WARNING, NOTE = "error", "warning", "note"
_IMBALANCE = 10
_TINY_SHARE = 1 / 4  # of the median side
_STRETCHED = 4  # times the median aspect ratio
_STRAY_SHARE = 0.001  # of all the masks' pixels


class Item(NamedTuple):
    """An Item is a file that a finding is about or, with no key, a class."""

    split: str
    key: str
    label: str
    detail: str


@dataclass(frozen=True)
class Finding:
    """A Finding is one kind of fault, with all that have it."""

    kind: str
    severity: str
    title: str
    advice: str
    groups: list[list[Item]]  # copies of one image share a group; anything else has its own
    numbers: list[list[int]] = field(default_factory=list, repr=False)  # in the scan, where they can be drawn
    dropped: list[Item] = field(default_factory=list, repr=False)  # what `exclude` leaves out for it


def findings_of(scan: Scan) -> list[Finding]:
    """Returns the findings, worst first."""
    searches = (_unusable, _copies, _misplaced_boxes, _masks, _depth, _balance, _oddities)
    found = (finding for search in searches for finding in search(scan) if finding.groups)
    return sorted(found, key=lambda finding: (ERROR, WARNING, NOTE).index(finding.severity))


def _item(scan: Scan, number: int, detail: str = "") -> Item:
    split, row = scan.locate(number)
    index = split.dataset.index
    return Item(split.name, index.key(row), _label(index, row), detail or "{}×{}".format(*scan.sizes[number]))


def _label(index: Index, row: int) -> str:
    if isinstance(index.labels, Boxes):
        return ""
    value = index.labels[row]
    if value.dtype.kind != "f":
        return index.classes[value] if value >= 0 else ""
    if np.isnan(value).all() or (index.classes and (value == UNLABELLED).all()):
        return ""
    if index.classes:
        return " + ".join(index.classes[at] for at in np.flatnonzero(value > 0)) or "no tags"
    return str(value.tolist())


def _about(
    scan: Scan,
    kind: str,
    severity: str,
    title: str,
    advice: str,
    groups: list[list[int]],
    details: Mapping[int, str] | None = None,
    dropped: Iterable[int] = (),
) -> Finding:
    """Returns a finding on groups of images, given by their numbers in the scan."""
    items = {
        number: _item(scan, number, (details or {}).get(number, "")) for group in groups for number in group
    }
    can_be_drawn = all(scan.sizes[number, 0] for number in items) and kind != "broken"
    return Finding(
        *(kind, severity, title, advice, [[items[number] for number in group] for group in groups]),
        numbers=groups if can_be_drawn else [],
        dropped=[items[number] for number in dropped],
    )


def _singles(chosen: np.ndarray | np.bool_ | Mapping[int, str]) -> list[list[int]]:
    numbers = sorted(chosen) if isinstance(chosen, Mapping) else np.flatnonzero(chosen).tolist()
    return [[number] for number in numbers]


def _causes(scan: Scan, kind: str) -> dict[int, str]:
    return {number: cause for number, (its_kind, cause) in scan.faults.items() if its_kind == kind}


def _unusable(scan: Scan) -> Iterator[Finding]:
    causes = _causes(scan, "broken")
    title = f"{counted(len(causes), 'file does', 'files do')} not decode"
    advice = 'Mend or remove them, or load with on_error="skip".'
    yield _about(scan, "broken", ERROR, title, advice, _singles(causes), causes, dropped=causes)

    causes = _causes(scan, "needs_option")
    title = f"{counted(len(causes), 'sound file needs', 'sound files need')} another option to load"
    advice = 'Keep them, and load with mode="unchanged" or a value_range, as each one says.'
    yield _about(scan, "needs_option", ERROR, title, advice, _singles(causes), causes)

    groups = _singles(~scan.is_finite)
    title = f"{counted(len(groups), 'array holds', 'arrays hold')} NaN or infinity"
    advice = "Fill those values in, or the loss will be NaN."
    yield _about(scan, "not_finite", ERROR, title, advice, groups, dropped=(each for (each,) in groups))

    usual = np.bincount(scan.bands[scan.decodes], minlength=1).argmax()
    groups = _singles(scan.decodes & (scan.bands != usual))
    details = {number: counted(int(scan.bands[number]), "band") for (number,) in groups}
    title = (
        f"{counted(len(groups), 'image has', 'images have')} another number of bands than the usual {usual}"
    )
    advice = 'A batch needs one number. Choose the same bands of each in the transform, or pass mode="rgb".'
    yield _about(scan, "mixed_bands", ERROR, title, advice, groups, details)


def _copies(scan: Scan) -> Iterator[Finding]:
    groups: defaultdict[str, list[list[int]]] = defaultdict(list)
    dropped: defaultdict[str, list[int]] = defaultdict(list)
    training = scan.splits[scan.training].name
    unusable = {*_causes(scan, "broken"), *_causes(scan, "mask_size")}
    for group in groups_of_copies(scan.digests, scan.sketches, np.flatnonzero(scan.decodes)):
        items = [_item(scan, number) for number in group]
        splits, labels = [item.split for item in items], [item.label or None for item in items]
        is_leak, is_conflict = len(set(splits)) > 1, len(set(labels) - {None}) > 1
        if is_conflict:
            groups["conflict"].append(_one_of_each_first(group, labels))
            dropped["conflict"] += group
        if is_leak:
            kind = "leak"
            groups[kind].append(_one_of_each_first(group, splits))
        elif is_conflict:
            continue
        else:
            kind = "duplicate" if len(set(scan.digests[group].tolist())) == 1 else "near_duplicate"
            groups[kind].append(group)
        # Of exact copies, the one that stays is the first that is usable and labelled, in the last split.
        kept: dict[int, int] = {}
        places = {split: -place for place, split in enumerate(dict.fromkeys(splits))}
        ranks = [
            (number in unusable, places[item.split], not item.label)
            for number, item in zip(group, items, strict=True)
        ]
        for _, number, split in sorted(zip(ranks, group, splits, strict=True)):
            is_leaked = is_leak and split == training and training not in HELD_OUT
            if is_leaked or kept.setdefault(int(scan.digests[number]), number) != number:
                dropped[kind].append(number)

    def finding(kind: str, severity: str, verb: str, plural: str, what: str, advice: str) -> Finding:
        title = f"{counted(len(groups[kind]), f'image {verb}', f'images {plural}')} {what}"
        return _about(scan, kind, severity, title, advice, groups[kind], dropped=dropped[kind])

    advice = "Keep each in one split only, or the held-out scores will be too good."
    yield finding("leak", ERROR, "is", "are", "in more than one split", advice)
    yield finding(
        "conflict", ERROR, "has", "have", "more than one label", "Keep the copy whose label is right."
    )
    advice = "Keep one of each. Copies count twice in training, and can land on both sides of a split."
    yield finding("duplicate", WARNING, "has", "have", "exact copies", advice)
    advice = "Look at them. Where they are one photo, resized or saved again, keep the largest."
    yield finding("near_duplicate", WARNING, "has", "have", "near copies", advice)


def _one_of_each_first(group: list[int], values: Iterable[object]) -> list[int]:
    """Reorders a group so that its start, which is all that is drawn, shows the difference."""
    firsts: dict[object, int] = {}
    for number, value in zip(group, values, strict=True):
        firsts.setdefault(value, number)
    return list(dict.fromkeys([*firsts.values(), *group]))


def _misplaced_boxes(scan: Scan) -> Iterator[Finding]:
    details = {}
    for split, span in scan.spans():
        if isinstance(boxes := split.dataset.index.labels, Boxes) and boxes.sizes is not None:
            stated, sizes = boxes.sizes[split.rows], scan.sizes[span]
            differs = (np.sort(stated) != np.sort(sizes)).any(axis=1) & stated.all(axis=1) & sizes.all(axis=1)
            for at in np.flatnonzero(differs).tolist():
                details[span.start + at] = "{}×{}, labelled at {:g}×{:g}".format(*sizes[at], *stated[at])
    title = f"{counted(len(details), 'image is', 'images are')} not of the size that the label file states"
    advice = "Their boxes lie in the wrong place. Use the original images, or scale the boxes."
    yield _about(scan, "wrong_size", ERROR, title, advice, _singles(details), details)


def _masks(scan: Scan) -> Iterator[Finding]:
    causes = _causes(scan, "mask_size")
    title = f"{counted(len(causes), 'mask is', 'masks are')} not of the image's size"
    advice = "Resize them by nearest neighbour, or check that masks= pairs the right files."
    yield _about(scan, "mask_size", ERROR, title, advice, _singles(causes), causes, dropped=causes)

    files = [masks for split in scan.splits if (masks := split.dataset.index.masks) is not None]
    classes = files[0].classes if files else ()
    causes, strays = _causes(scan, "mask_values"), _stray_values(scan, classes)
    severity = ERROR if causes or classes else WARNING
    for number, shares in scan.mask_shares.items():
        if its := sorted(strays.intersection(shares)):
            causes[number] = f"its mask holds {listed(its)}"
    title = f"{counted(len(causes), 'mask holds', 'masks hold')} unexpected values"
    advice = (
        "Smooth resizing and JPEG leave such values. Give each a class with mask_values=, name every class "
        "with classes=, or mend the masks."
    )
    yield _about(scan, "mask_values", severity, title, advice, _singles(causes), causes)

    missing = dict.fromkeys(key for masks in files for key in masks.missing)
    title = f"{counted(len(missing), 'image has', 'images have')} no mask"
    advice = "They are left out already. Add their masks, with an empty one where there is nothing to find."
    yield Finding("missing_mask", WARNING, title, advice, [[Item("", key, "", "no mask")] for key in missing])

    details = {
        number: f"only {listed(sorted(shares))}"
        for number, shares in scan.mask_shares.items()
        if all(value == 0 or is_ignored(value, classes) for value in shares)
    }
    title = f"{counted(len(details), 'mask is', 'masks are')} empty"
    advice = "That is right where an image shows nothing to find. Otherwise mend them, or check mask_values."
    yield _about(scan, "empty_mask", WARNING, title, advice, _singles(details), details)


def _stray_values(scan: Scan, classes: tuple[str, ...]) -> set[int]:
    """Returns the values that have no name or, with no names, that are rare and follow a gap."""
    totals: Counter[int] = Counter()
    for shares in scan.mask_shares.values():
        totals.update(shares)
    values = {value for value in totals if not is_ignored(value, classes)}
    if classes:
        return {value for value in values if value >= len(classes)}
    if max(values, default=0) > 255:  # These are ids of instances, which need not be in a row.
        return set()
    masks = Counter(value for shares in scan.mask_shares.values() for value in shares)
    total = len(scan.mask_shares)
    gap = next(value for value in count(1) if value not in values)
    return {
        value
        for value in values
        if value > gap and (totals[value] < _STRAY_SHARE * total or (masks[value] == 1 and total >= 5))
    }


def _depth(scan: Scan) -> Iterator[Finding]:
    if not (warnings := [found for found in scan.depth.findings() if found.warning]):
        return
    numbers = {_item(scan, number).key: number for number in np.flatnonzero(scan.decodes).tolist()}
    for found in warnings:
        its = sorted({numbers[key] for key in found.names})
        # Arrays load with the values that they were saved with, and bands that differ have their own finding.
        if not all(scan.modes[number].startswith("NPY") for number in its) and len(set(scan.bands[its])) == 1:
            title = f"{counted(len(its), 'deep image does', 'deep images do')} not suit these options"
            items = [[_item(scan, number, scan.modes[number])] for number in its]
            yield Finding("depth", WARNING, title, found.text, items)


def _balance(scan: Scan) -> Iterator[Finding]:
    train = scan.splits[scan.training]
    index, noun = train.dataset.index, ("box", "boxes") if train.dataset.has_boxes else ("image", "images")
    counts = class_counts(index, train.all_rows)
    others = [
        (split.name, class_counts(split.dataset.index, split.rows))
        for split in scan.splits
        if split is not train
    ]

    def classes(found: list[list[Item]], verb: str, plural: str) -> str:
        return counted(len(found), f"class {verb}", f"classes {plural}")

    unseen = [name for name, total in counts.items() if not total and any(its.get(name) for _, its in others)]
    items = [[Item(train.name, "", name, f"no {noun[1]}")] for name in unseen]
    title = f"{classes(items, 'is', 'are')} evaluated but never trained on"
    yield Finding("untrained_class", ERROR, title, "Move some of their images to the training split.", items)

    drawn = drawn_counts(index, train.all_rows)
    most, how = max(drawn.values(), default=0), " as drawn" * (index.weights is not None)
    rare = sorted(
        (name for name in drawn if counts[name] and drawn[name] * _IMBALANCE <= most), key=drawn.__getitem__
    )
    items = [
        [Item(train.name, "", name, f"{counted(round(drawn[name]), *noun)}{how}, against {most:,.0f}")]
        for name in rare
    ]
    title = f"{classes(items, 'has', 'have')} a tenth or less of the largest one's {noun[1]}"
    can_balance = isinstance(index.labels, np.ndarray) and index.labels.ndim == 1
    sampling = ' or load with sampling="balanced"' * can_balance
    advice = f"Weight the loss{sampling}, and judge by the score of each class."
    yield Finding("imbalance", WARNING, title, advice, items)

    items = [
        [Item(split, "", name, f"no {noun[1]}")]
        for split, its in others
        if any(its.values())
        for name, total in its.items()
        if not total and counts.get(name)
    ]
    title = f"{classes(items, 'is', 'are')} missing from a held-out split"
    yield Finding(
        "unevaluated_class", NOTE, title, "Add images there, or its scores say nothing of them.", items
    )


def _oddities(scan: Scan) -> Iterator[Finding]:
    if not (decodes := scan.decodes).any():
        return
    blank = _singles(scan.is_blank)
    title = f"{counted(len(blank), 'image is', 'images are')} of one colour"
    yield _about(scan, "blank", WARNING, title, "Remove them, unless that is what they should show.", blank)

    sides = scan.sizes.min(axis=1)
    tiny = _singles(decodes & (sides < _TINY_SHARE * np.median(sides[decodes])))
    title = f"{counted(len(tiny), 'image is', 'images are')} under a quarter of the usual size"
    yield _about(scan, "tiny", NOTE, title, "They will be blurred. Look for icons and placeholders.", tiny)

    ratios = scan.sizes.max(axis=1) / np.maximum(sides, 1)
    narrow = _singles(ratios >= _STRETCHED * np.median(ratios[decodes]))
    title = f"{counted(len(narrow), 'image is', 'images are')} far longer than usual"
    yield _about(scan, "narrow", NOTE, title, "A square crop shows little of them. Pad or cut them.", narrow)
