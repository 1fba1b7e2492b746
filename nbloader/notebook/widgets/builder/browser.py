"""Buckets, prefixes and folders, a page at a time."""

import os
from collections.abc import Callable
from typing import NamedTuple

import ipywidgets as widgets

from nbloader.errors import SourceError
from nbloader.formatting import counted, printable
from nbloader.notebook.widgets import parts
from nbloader.notebook.widgets.jobs import Runner
from nbloader.notebook.widgets.panel import Panel
from nbloader.notebook.widgets.status import Status
from nbloader.options.spec import LoaderSpec
from nbloader.reports import markup
from nbloader.storage.opening import list_buckets, normalize_source, open_store
from nbloader.storage.store import Page

BUCKETS = "s3://"


class Place(NamedTuple):
    root: str
    cursors: tuple[str | None, ...] = (None,)  # of each page up to this one

    @property
    def parent(self) -> str:
        if not self.root.startswith(BUCKETS):
            return os.path.dirname(self.root)
        return self.root.rpartition("/")[0] if "/" in self.root.removeprefix(BUCKETS) else BUCKETS

    def child(self, name: str) -> str:
        return self.root + name if self.root.endswith("/") else f"{self.root}/{name}"


class Browser:
    """`spec` gives the options with which S3 is reached. `choose` gets the source that is settled on."""

    def __init__(self, panel: Panel, spec: Callable[[], LoaderSpec], choose: Callable[[str], None]) -> None:
        self.place = Place(BUCKETS)
        self.status = Status()
        self.runner = Runner(self.status, panel.cell_lock, panel.lock)
        self._spec = spec
        self._next_cursor: str | None = None
        self._path, self._about = parts.html("nbl-grow"), parts.html("nbl-grow")
        self.names = widgets.Select(rows=8)
        self.names.observe(panel.handler(self._open_selected), "value")

        def button(label: str, tooltip: str, action: Callable[[], object], *kinds: str) -> widgets.Button:
            made = parts.button(label, tooltip, *kinds)
            made.on_click(panel.handler(lambda _: action()))
            return made

        self.up = button("Up", "The folder above", lambda: self.go(self.place.parent))
        self.previous = button("Previous", "The page before", lambda: self._turn(self.place.cursors[:-1]))
        self.next = button(
            "Next", "The next page", lambda: self._turn((*self.place.cursors, self._next_cursor))
        )
        self.use = button("Use this folder", "Load from here", lambda: choose(self.place.root), "nbl-primary")
        self.box = parts.column(
            parts.row(
                self.up,
                self._path,
                button("Buckets", "Your S3 buckets", lambda: self.go(BUCKETS)),
                button("Local", "The notebook's folder", lambda: self.go(os.getcwd())),
            ),
            self.names,
            self.status.box,
            parts.row(self._about, self.previous, self.next, self.use),
            kind="nbl-browser",
        )

    def go(self, source: str) -> None:
        self._visit(Place(BUCKETS if source.strip().lower() == BUCKETS else normalize_source(source)))

    def _turn(self, cursors: tuple[str | None, ...]) -> None:
        self._visit(self.place._replace(cursors=cursors))

    def _open_selected(self, change: object) -> None:
        if self.names.value:
            self._visit(Place(self.names.value))

    def _visit(self, place: Place) -> None:
        spec = self._spec()
        self.place = place
        self._show(None)
        self.runner.start("Reading", lambda job: _page_of(place, spec), self._show)

    def _show(self, page: Page | None) -> None:
        place, (folders, files, self._next_cursor) = self.place, page or Page([], [], None)
        folders = [name for name in folders if not name.startswith(".")]
        self.names.index = None
        self.names.options = [
            *((f"{printable(name)}/", place.child(name)) for name in folders),
            *((printable(name), "") for name in files),
        ]
        is_paged = bool(self._next_cursor) or len(place.cursors) > 1
        counts = f"{counted(len(folders), 'folder')}, {counted(len(files), 'file')}"
        counts = counted(len(folders), "bucket") if place.root == BUCKETS else counts
        parts.write(self._path, markup.code(place.root))
        parts.write(
            self._about, markup.muted(f"Page {len(place.cursors)}: " * is_paged, counts if page else "")
        )
        parts.show(self.previous, self.next, when=is_paged)
        self.previous.disabled, self.next.disabled = len(place.cursors) == 1, not self._next_cursor
        self.up.disabled, self.use.disabled = place.parent == place.root, place.root == BUCKETS


def _page_of(place: Place, spec: LoaderSpec) -> Page:
    if place.root != BUCKETS:
        return open_store(place.root, spec).browse(place.cursors[-1])
    try:
        return Page(list_buckets(spec), [], None)
    except SourceError as error:
        raise SourceError(f"{error} You can still type s3://bucket above, and browse from there.") from None
