"""What a scan shows to be wrong, worst first, each with what to do."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbloader.formatting import counted
from nbloader.reports.check.duplicates import groups_of_copies
from nbloader.reports.check.scanning import Part, Scan
from nbloader.sources.boxes import Boxes

ERROR, WARNING, NOTE = "error", "warning", "note"
_IMBALANCE = 10
_TINY_SHARE = 1 / 4  # of the median side
_STRETCHED = 4  # times the median aspect ratio
_EVEN = 0.5 / 255


class Item(NamedTuple):
    """A file or, with no key, a class."""

    split: str
    key: str
    label: str
    detail: str


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str
    title: str
    advice: str
    groups: list[list[Item]]  # copies of one image share a group; anything else has its own
    numbers: list[list[int]] = field(default_factory=list, repr=False)  # the groups' images in the scan


def findings_of(scan: Scan) -> list[Finding]:
    found = [*_broken(scan), *_copies(scan), *_misplaced_boxes(scan), *_balance(scan), *_oddities(scan)]
    return sorted(
        (each for each in found if each.groups), key=lambda each: (ERROR, WARNING, NOTE).index(each.severity)
    )


def class_counts(part: Part) -> dict[str, int]:
    """The images, or the boxes, of each class."""
    index = part.dataset.index
    has_boxes = isinstance(index.labels, Boxes)
    labels = (
        index.labels.take(part.rows).labels if isinstance(index.labels, Boxes) else index.labels[part.rows]
    )
    if not index.classes:
        return {}
    counts = np.bincount(labels[labels >= 0], minlength=len(index.classes))
    return dict(list(zip(index.classes, counts.tolist(), strict=True))[has_boxes:])


def training_part(scan: Scan) -> tuple[Part, slice]:
    return next((each for each in scan.spans() if each[0].split == "train"), scan.spans()[0])


def _item(scan: Scan, number: int, detail: str = "") -> Item:
    part, row = scan.locate(number)
    index = part.dataset.index
    label = ""
    if isinstance(index.labels, np.ndarray):
        value = index.labels[row]
        label = str(value.tolist()) if value.dtype.kind == "f" else index.classes[value] if value >= 0 else ""
    return Item(part.split, index.key(row), label, detail or "{}×{}".format(*scan.sizes[number]))


def _about(scan: Scan, kind: str, severity: str, title: str, advice: str, groups: list[list[int]]) -> Finding:
    items = [[_item(scan, number) for number in group] for group in groups]
    return Finding(kind, severity, title, advice, items, groups)


def _broken(scan: Scan) -> Iterator[Finding]:
    title = f"{counted(len(scan.broken), 'file does', 'files do')} not decode"
    advice = 'Mend or remove them, or load with on_error="skip".'
    items = [[_item(scan, number, cause)] for number, cause in sorted(scan.broken.items())]
    yield Finding("broken", ERROR, title, advice, items)
    numbers = _singles(~np.isfinite(scan.moments).all(axis=(1, 2)))
    title = f"{counted(len(numbers), 'array holds', 'arrays hold')} NaN or infinity"
    yield _about(scan, "not_finite", ERROR, title, "Fill those values in, or the loss will be NaN.", numbers)


def _copies(scan: Scan) -> Iterator[Finding]:
    leaks, conflicts, exact, near = (list[list[int]]() for _ in range(4))
    for group in groups_of_copies(scan.digests, scan.sketches, np.flatnonzero(scan.decodes)):
        items = [_item(scan, number) for number in group]
        splits, labels = [item.split for item in items], [item.label or None for item in items]
        is_leak, is_conflict = len(set(splits)) > 1, len(set(labels) - {None}) > 1
        if is_leak:
            leaks.append(_one_of_each_first(group, splits))
        if is_conflict:
            conflicts.append(_one_of_each_first(group, labels))
        if not is_leak and not is_conflict:
            (exact if (scan.digests[group] == scan.digests[group[0]]).all() else near).append(group)

    def images(groups: list[list[int]], verb: str, plural: str) -> str:
        return counted(len(groups), f"image {verb}", f"images {plural}")

    advice = "Remove them from val and test, or the scores there will be too good."
    yield _about(scan, "leak", ERROR, f"{images(leaks, 'is', 'are')} in more than one split", advice, leaks)
    title = f"{images(conflicts, 'has', 'have')} more than one label"
    yield _about(scan, "conflict", ERROR, title, "Keep the copy whose label is right.", conflicts)
    advice = "Keep one of each. Copies count twice in training, and can land on both sides of a split."
    yield _about(scan, "duplicate", WARNING, f"{images(exact, 'has', 'have')} exact copies", advice, exact)
    advice = "Look at them. Where they are one photo, resized or saved again, keep the largest."
    yield _about(scan, "near_duplicate", WARNING, f"{images(near, 'has', 'have')} near copies", advice, near)


def _one_of_each_first(group: list[int], values: Iterable[object]) -> list[int]:
    """Only the start of a group is drawn, so that must show the difference."""
    firsts: dict[object, int] = {}
    for number, value in zip(group, values, strict=True):
        firsts.setdefault(value, number)
    return list(dict.fromkeys([*firsts.values(), *group]))


def _misplaced_boxes(scan: Scan) -> Iterator[Finding]:
    items, numbers = [], []
    for part, span in scan.spans():
        if isinstance(boxes := part.dataset.index.labels, Boxes) and boxes.sizes is not None:
            stated, sizes = boxes.sizes[part.rows], scan.sizes[span]
            differs = (np.sort(stated) != np.sort(sizes)).any(axis=1) & stated.all(axis=1) & sizes.all(axis=1)
            for at in np.flatnonzero(differs).tolist():
                detail = "{}×{}, labelled at {:g}×{:g}".format(*sizes[at], *stated[at])
                items.append([_item(scan, span.start + at, detail)])
                numbers.append([span.start + at])
    title = f"{counted(len(items), 'image is', 'images are')} not of the size that the label file states"
    advice = "Their boxes lie in the wrong place. Use the original images, or scale the boxes."
    yield Finding("wrong_size", ERROR, title, advice, items, numbers)


def _balance(scan: Scan) -> Iterator[Finding]:
    train = training_part(scan)[0]
    counts, noun = class_counts(train), ("box", "boxes") if train.dataset.has_boxes else ("image", "images")
    others = [(part.split, class_counts(part)) for part in scan.parts if part is not train]

    def classes(found: list[list[Item]], verb: str, plural: str) -> str:
        return counted(len(found), f"class {verb}", f"classes {plural}")

    unseen = [name for name, count in counts.items() if not count and any(its.get(name) for _, its in others)]
    items = [[Item(train.split, "", name, f"no {noun[1]}")] for name in unseen]
    title = f"{classes(items, 'is', 'are')} evaluated but never trained on"
    yield Finding("untrained_class", ERROR, title, "Move some of their images to the training split.", items)

    most = max(counts.values(), default=0)
    rare = sorted(
        (name for name, count in counts.items() if 0 < count * _IMBALANCE <= most), key=counts.__getitem__
    )
    items = [
        [Item(train.split, "", name, f"{counted(counts[name], *noun)}, against {most:,}")] for name in rare
    ]
    title = f"{classes(items, 'has', 'have')} a tenth or less of the largest one's {noun[1]}"
    advice = "Weight the loss or use a WeightedRandomSampler, and judge by the accuracy of each class."
    yield Finding("imbalance", WARNING, title, advice, items)

    items = [
        [Item(split, "", name, f"no {noun[1]}")]
        for split, its in others
        if any(its.values())
        for name, count in its.items()
        if not count and counts.get(name)
    ]
    title = f"{classes(items, 'is', 'are')} missing from a held-out split"
    yield Finding(
        "unevaluated_class", NOTE, title, "Add images there, or its scores say nothing of them.", items
    )


def _oddities(scan: Scan) -> Iterator[Finding]:
    if not (decodes := scan.decodes).any():
        return
    with np.errstate(invalid="ignore"):
        variances = scan.moments[:, 1] - scan.moments[:, 0] ** 2
    blank = _singles(decodes & (variances < _EVEN**2).all(axis=1))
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


def _singles(chosen: np.ndarray | np.bool_) -> list[list[int]]:
    return np.flatnonzero(chosen)[:, None].tolist()
