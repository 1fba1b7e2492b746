"""The check's result: plain data that draws itself and saves as CSV."""

import csv
import os
from collections import Counter
from typing import Any

import numpy as np

from nbloader.errors import ReadError
from nbloader.formatting import counted, printable
from nbloader.reports import markup
from nbloader.reports.check import drawing
from nbloader.reports.check.findings import Finding, Item, class_counts, training_part
from nbloader.reports.check.scanning import Scan

_COLUMNS = ("kind", "severity", "group", *Item._fields, "advice")
_GROUPS_IN_TEXT = 3
_CLASSES_IN_TEXT = 12


class Report:
    """What `check` found.

    findings       worst first: kind, severity, title, advice, and groups of (split, key, label, detail)
    class_counts   {split: {class: images or boxes}}
    sizes, modes   how many images have each (width, height), and each format and mode
    mean, std      of each channel over the training images, where white is 1
    """

    def __init__(self, scan: Scan, findings: list[Finding]) -> None:
        self.findings = findings
        self.count = len(scan.sizes)
        self.class_counts = {part.split: class_counts(part) for part in scan.parts}
        self.sizes = Counter(map(tuple, scan.sizes[scan.decodes].tolist()))
        self.modes = Counter(filter(None, scan.modes))
        self.mean, self.std = _mean_and_std(scan)
        self._source = ", ".join(dict.fromkeys(part.dataset.root for part in scan.parts))
        self._facts = _facts(scan, self)
        self._thumbnails = drawing.thumbnails(scan, findings)

    @property
    def normalize(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """For `load(..., normalize=report.normalize)`."""
        return self.mean, self.std

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each file or class of each finding, as `pandas.DataFrame` takes them."""
        return [
            dict(zip(_COLUMNS, (finding.kind, finding.severity, number, *item, finding.advice), strict=True))
            for finding in self.findings
            for number, group in enumerate(finding.groups, 1)
            for item in group
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `rows()` as CSV."""
        try:
            # With the byte order mark, Excel reads accents rightly.
            with open(
                os.path.expanduser(path), "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
            ) as file:
                csv.writer(file).writerows([_COLUMNS, *(map(_as_text, row.values()) for row in self.rows())])
        except OSError as error:
            raise ReadError(
                f"{path} cannot be written: {error.strerror}. Name a file in a local folder."
            ) from None

    def _totals(self) -> list[str]:
        found = counted(len(self.findings), "finding") if self.findings else "nothing wrong found"
        return [f"{counted(self.count, 'image')} checked", found]

    def __repr__(self) -> str:
        lines = [f"{self._source}: {', '.join(self._totals())}"]
        for finding in self.findings:
            lines.append(f"  {finding.severity.capitalize():<9} {finding.title}. {finding.advice}")
            lines += [f"{'':<12}{drawing.line(group)}" for group in finding.groups[:_GROUPS_IN_TEXT]]
            if (more := len(finding.groups) - _GROUPS_IN_TEXT) > 0:
                lines.append(f"{'':<12}and {more:,} more")
        facts = dict(self._facts)
        if classes := drawing.class_rows(self.class_counts):
            listed = ", ".join(f"{name} {text}" for name, _, text in classes[:_CLASSES_IN_TEXT])
            facts = {"Classes": listed + ", ..." * (len(classes) > _CLASSES_IN_TEXT)} | facts
        return "\n".join(map(printable, lines + [f"  {name:<9} {text}" for name, text in facts.items()]))

    def _repr_html_(self) -> str:
        facts: dict[str, object] = dict(self._facts)
        if "Channels" in facts:
            facts["Channels"] = markup.code(facts["Channels"])
        if classes := drawing.class_rows(self.class_counts):
            facts["Classes"] = drawing.class_bars(classes, list(self.class_counts))
        return str(
            markup.panel(
                markup.heading(self._source, *self._totals()),
                *(drawing.finding_html(finding, self._thumbnails) for finding in self.findings),
                markup.tag("div", markup.facts(facts.items()), style="margin-top:12px"),
            )
        )


def _mean_and_std(scan: Scan) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each image counts alike, whatever its size, as it does in training."""
    span = training_part(scan)[1]
    moments = scan.moments[span][scan.decodes[span] & np.isfinite(scan.moments[span]).all(axis=(1, 2))]
    if not len(moments):
        return (), ()
    mean, square = moments.mean(axis=0)
    std = np.sqrt(np.maximum(square - mean**2, 0))
    return tuple(float(f"{each:.4g}") for each in mean), tuple(float(f"{each:.4g}") for each in std)


def _facts(scan: Scan, report: Report) -> dict[str, str]:
    facts = {}
    if any(part.split for part in scan.parts):
        facts["Splits"] = ", ".join(f"{part.split} {len(part.rows):,}" for part in scan.parts)
        if len(scan.parts) == 1:
            facts["Splits"] += ". To find leaks, check all the splits together."
    if not len(sizes := scan.sizes[scan.decodes]):
        return facts
    least, middle, most = (
        "{}×{}".format(*each) for each in sizes[np.argsort(sizes.prod(axis=1))[[0, len(sizes) // 2, -1]]]
    )
    facts["Sizes"] = f"all {least}" if len(report.sizes) == 1 else f"{least} to {most}, median {middle}"
    ratios = sizes[:, 0] / sizes[:, 1]
    shapes = {"portrait": ratios < 1, "square": ratios == 1, "landscape": ratios > 1}
    counts = ", ".join(f"{chosen.sum():,} {name}" for name, chosen in shapes.items() if chosen.any())
    extremes = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (ratios.min(), ratios.max())))
    facts["Shapes"] = f"{counts}; width over height {extremes}"
    facts["Modes"] = ", ".join(f"{count:,} {mode}" for mode, count in report.modes.most_common())
    if report.mean:
        facts["Channels"] = f"normalize={report.normalize}"
    return facts


def _as_text(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(
        ("=", "+", "-", "@", "\t", "\r", "\n")
    )
    return f"'{value}" if is_formula else value
