"""The builder's widget."""

from typing import Any

import ipywidgets as widgets

from nbloader.errors import OptionError
from nbloader.notebook.binding import bind, check_name
from nbloader.notebook.widgets import parts
from nbloader.notebook.widgets.builder.browser import BUCKETS, Browser
from nbloader.notebook.widgets.builder.controls import Controls, field
from nbloader.notebook.widgets.builder.survey import Look, Survey
from nbloader.notebook.widgets.panel import Panel
from nbloader.options.serialize import to_code, to_magic
from nbloader.options.spec import LoaderSpec
from nbloader.reports import markup

_NO_SOURCE_YET = "s3://bucket/prefix"


class Builder(Panel):
    def __init__(self, shell: Any, source: str | None, options: dict[str, Any], name: str, home: str) -> None:
        super().__init__(shell, name)
        self._home = home
        self._survey = Survey()
        self._has_splits = False
        changed = self.handler(lambda _: self._look())

        hint = f"{_NO_SOURCE_YET} or a folder"
        self.source = widgets.Text(source or "", placeholder=hint, continuous_update=False).add_class(
            "nbl-grow"
        )
        self.source.observe(self.handler(lambda _: self._take_source()), "value")
        self.reload = parts.button("Reload", "List the source again")
        self.reload.on_click(self.handler(lambda _: self._take_source()))
        self.browse = parts.button("Browse", "Show or hide buckets and folders")
        self.browse.on_click(self.handler(lambda _: self._browse(self.browser.box.layout.display == "none")))
        self.browser = Browser(self, self._spec, self._choose)

        about_name = "--name: The loader's variable. Splits are train_NAME and so on."
        self.name = field(widgets.Text, "Variable", about_name, value=name, continuous_update=False)
        self.name.observe(changed, "value")
        self.controls = Controls(options, self.name, changed)

        self.card, self.picture = parts.html(), parts.html()
        self.found = parts.column(self.card, self.picture, kind="nbl-found")
        self.lines, self.new_cell = parts.html("nbl-lines"), parts.html()
        self.outcome = parts.html("nbl-grow")
        self.build = parts.button("Build", "Bind the loaders to their variables", "nbl-primary")
        self.build.on_click(self.handler(lambda _: self._look(and_bind=True)))
        self.runner.on_failure = lambda: self.found.add_class("nbl-stale")
        parts.show(self.found, self.browser.box, when=False)
        self.lay_out(
            parts.html("nbl-title", content=markup.heading("Build a loader")),
            parts.row(self.source, self.browse, self.reload),
            self.browser.box,
            self.controls.box,
            self.status.box,
            self.found,
            parts.column(
                self.lines, parts.row(self.outcome, parts.row(self.new_cell, self.build)), kind="nbl-footer"
            ),
        )

    def start(self) -> None:
        self._look()
        self._browse(not self._source)

    def close(self) -> None:
        self.browser.runner.abandon()
        super().close()

    @property
    def _source(self) -> str:
        text = self.source.value.strip()
        return "" if text.lower() == BUCKETS else text

    def _spec(self) -> LoaderSpec:
        return LoaderSpec.of(self._source or _NO_SOURCE_YET, self.controls.options(self.shell.user_ns))

    def _browse(self, is_open: bool) -> None:
        parts.show(self.browser.box, when=is_open)
        if is_open:
            self.browser.go(self._source or self._home)

    def _choose(self, source: str) -> None:
        self._browse(False)
        self.source.value = source

    def _take_source(self) -> None:
        self._survey, self._has_splits = Survey(), False
        parts.show(self.found, when=False)
        self._look()
        self._browse(self.browser.box.layout.display != "none")

    def _look(self, and_bind: bool = False) -> None:
        self.runner.abandon()
        self.status.clear()
        self.build.disabled = True
        self.new_cell.value = self.outcome.value = ""
        try:
            spec, name, survey = self._spec(), self.name.value.strip(), self._survey
            check_name(name)
        except Exception:
            self.found.add_class("nbl-stale")
            self.lines.add_class("nbl-stale")
            raise
        self._spell(spec, name)
        self.build.disabled = self.reload.disabled = not self._source
        if self._source:
            show = self._bind if and_bind else self._show
            self.runner.start("Listing", lambda job: survey.look(spec, name, job), show)

    def _show(self, look: Look) -> None:
        self.card.value = look.card._repr_html_()
        self.picture.value = look.preview._repr_html_() or markup.picture(look.preview.png)
        self.found.remove_class("nbl-stale")
        parts.show(self.found, when=True)
        self.set_still(look.preview.png, repr(look.card))
        self._has_splits = len(look.loaders) > 1
        self._spell(self._spec(), look.name)

    def _bind(self, look: Look) -> None:
        self._show(look)
        variables = bind(self.shell, look.loaders, look.name)
        parts.write(self.outcome, markup.join("✓ Built ", markup.code(", ".join(variables))))

    def _spell(self, spec: LoaderSpec, name: str) -> None:
        self.lines.remove_class("nbl-stale")
        try:
            magic, call = to_magic(spec, name), to_code(spec)
        except OptionError as error:  # the loader can be built all the same
            parts.write(self.lines, markup.note(str(error), colour=markup.WARNING))
            return
        if self._has_splits:
            call, name = call.replace("nbloader.load(", "nbloader.load_splits(", 1), f"{name}s"
        lines = [("Magic", parts.source_code(magic)), ("Python", parts.source_code(f"{name} = {call}"))]
        parts.write(self.lines, markup.facts(lines))
        self.new_cell.value = parts.new_cell_button(magic) if self._source else ""
