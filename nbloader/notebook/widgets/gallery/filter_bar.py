"""Shows the controls that choose and order the gallery's samples."""

from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets as widgets

from nbloader.formatting import printable
from nbloader.notebook.widgets import parts
from nbloader.notebook.widgets.gallery.marks import Mark, MarkFile
from nbloader.notebook.widgets.gallery.samples import (
    ALL_FINDINGS,
    COMPARISONS,
    CONTAINS,
    FILE_SIZE,
    IS_CLASS,
    IS_NOT_CLASS,
    KEY,
    GallerySamples,
    SampleFilter,
)

_MARK_TESTS: dict[str, Callable[[Mark], bool]] = {
    "Marked": lambda mark: True,
    "Marked to drop": lambda mark: mark.drop,
    "Given another class": lambda mark: bool(mark.new_label),
}


class FilterBar:
    """Holds a menu or a field for each part of a `SampleFilter`. Menus that have no choices are hidden."""

    def __init__(self) -> None:
        self.only = widgets.Dropdown(tooltip="Findings and marks")
        self.split = widgets.Dropdown(tooltip="Split")
        self.only_class = widgets.Dropdown(tooltip="Class")
        self.key = widgets.Text(placeholder="Part of a key, or a glob", tooltip="Key")
        self.column = widgets.Dropdown(tooltip="Filter by a column")
        self.test = widgets.Dropdown(tooltip="Condition")
        self.value = widgets.Text(placeholder="Value", tooltip="Value")
        self.sort_by = widgets.Dropdown(tooltip="Sort by")
        self.direction = widgets.Dropdown(options=["Highest first", "Lowest first"], tooltip="Direction")
        self.controls = (
            *(self.only, self.split, self.only_class, self.key),
            *(self.sort_by, self.direction, self.column, self.test, self.value),
        )
        self.box = parts.row(*self.controls, kind="nbl-filters")

    def fill(self, samples: GallerySamples, split: str | None) -> None:
        findings = [(title, place) for place, title in samples.findings.items()]
        marks = list(_MARK_TESTS)[: 2 + samples.has_single_labels]
        every = [("All findings", ALL_FINDINGS)] * bool(findings)
        offer(self.only, "All images", [*every, *findings, *((name, name) for name in marks)])
        self.only.index = int(bool(findings))
        names = [each.name for each in samples.splits] if len(samples.splits) > 1 else []
        offer(self.split, "All splits", ((name, name) for name in names))
        self.split.index = names.index(split) + 1 if split in names else 0
        offer(self.only_class, "All classes", ((name, name) for name in samples.classes))
        offer(self.column, "Any values", ((f"Where {name}", name) for name in samples.column_names))
        sortable = dict.fromkeys([*samples.column_names, KEY, FILE_SIZE])
        offer(self.sort_by, "In the data's order", ((f"Sort by {name}", name) for name in sortable))
        of_class = [IS_CLASS, IS_NOT_CLASS] * samples.has_single_labels
        self.test.options = [*COMPARISONS, CONTAINS, *of_class]
        self.test.index = 0

    def read(self, marks: MarkFile) -> SampleFilter:
        has_column, only = bool(self.column.value), self.only.value
        parts.show(self.direction, when=bool(self.sort_by.value))
        parts.show(self.test, when=has_column)
        parts.show(self.value, when=has_column and self.test.value not in (IS_CLASS, IS_NOT_CLASS))
        test = _MARK_TESTS.get(only)
        return SampleFilter(
            self.split.value or None,
            self.only_class.value or None,
            self.key.value.strip(),
            finding=only if isinstance(only, int) else None,
            marked=test and [key for key, mark in marks.marks.items() if test(mark)],
            column=self.column.value or None,
            test=self.test.value,
            value=self.value.value.strip(),
            sort_by=self.sort_by.value or None,
            descending=self.direction.index == 0,
        )


def offer(menu: widgets.Dropdown, first: str, choices: Iterable[tuple[str, Any]]) -> None:
    """Fills a menu, whose first entry has the value "". One with no other entry is hidden."""
    menu.options = [(first, ""), *((printable(label), value) for label, value in choices)]
    menu.index = 0
    parts.show(menu, when=len(menu.options) > 1)
