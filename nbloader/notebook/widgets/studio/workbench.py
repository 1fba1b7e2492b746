"""The studio's widget."""

from collections.abc import Callable
from itertools import count
from typing import Any

import ipywidgets as widgets

from nbloader.formatting import counted, printable
from nbloader.notebook.widgets import parts
from nbloader.notebook.widgets.panel import Panel
from nbloader.notebook.widgets.studio.code import code_for
from nbloader.notebook.widgets.studio.easel import ORIGINALS, Easel, Painting, Request
from nbloader.notebook.widgets.studio.step_list import StepList
from nbloader.notebook.widgets.studio.steps import steps_of, with_added
from nbloader.notebook.widgets.studio.subject import Subject
from nbloader.reports import markup, tiles

_USUAL_SIZE = 224
_STREAMS_A_STEP = 4  # an added step may bring conversions with it


class Studio(Panel):
    def __init__(self, shell: Any, subject: Subject, name: str) -> None:
        super().__init__(shell, name)
        self.subject = subject
        self.painting: Painting | None = None
        self._easel = Easel(subject)
        self._first_steps = self._applied_steps = steps_of(subject.first_transform)
        self._streams = count(len(self._first_steps), _STREAMS_A_STEP)
        self._images = self._draws = 0
        self._needs_still = True
        self.step_list = StepList(self, self._steps_changed, self._add)
        self.runner.on_failure = self._show_failure

        self.state = parts.html()
        self.reset = self._button("Reset", "Go back to the transform that the studio opened on", self._reset)
        self.apply = self._button(
            "Apply", "Use these steps from the next pass on", self._apply, "nbl-primary"
        )
        self.new_draws = self._button("New draws", "Augment these images anew", self._next_draws)
        self.new_images = self._button("New images", "Show other images", self._next_images)
        classes = [(printable(subject.classes[number]), number) for number in subject.class_choices()]
        self.only_class = widgets.Dropdown(options=[("All classes", -1), *classes], tooltip="Class")
        followed = [
            (f"Image {row + 1}, step by step", row) for row in range(min(ORIGINALS, len(subject.rows)))
        ]
        self.view = widgets.Dropdown(options=[("Grid", -1), *followed], tooltip="View")
        for menu in (self.only_class, self.view):
            menu.observe(self.handler(lambda _: self._paint(at_once=True)), "value")
        parts.show(self.only_class, when=bool(classes))

        self.picture = widgets.Image(format="jpeg")
        self.histogram, self.remarks = parts.html("nbl-histogram"), parts.html()
        self.code, self.new_cell = parts.html(), parts.html()
        self.drawn = parts.column(self.picture, self.histogram, self.remarks)
        parts.show(self.drawn, when=False)
        heading = markup.heading("Augmentation studio", f"{name} · {counted(len(subject.rows), 'image')}")
        tools = parts.row(self.view, self.only_class, parts.row(self.new_draws, self.new_images))
        views = parts.column(
            tools, parts.row(self.drawn, self.status.box, kind="nbl-stage"), kind="nbl-views"
        )
        self.lay_out(
            parts.row(
                parts.html("nbl-title", "nbl-grow", content=heading),
                parts.row(self.state, self.reset, self.apply),
            ),
            parts.row(self.step_list.box, views, kind="nbl-bench"),
            parts.column(self.code, parts.row(self.new_cell), kind="nbl-footer"),
        )

    def start(self) -> None:
        self.step_list.set(self._first_steps)

    def _button(self, label: str, tooltip: str, action: Callable[[], None], *kinds: str) -> widgets.Button:
        button = parts.button(label, tooltip, *kinds)
        button.on_click(self.handler(lambda _: action()))
        return button

    def _add(self, name: str) -> None:
        size = min(*self.painting.size, 512) if self.painting else _USUAL_SIZE
        stream, on_arrays = next(self._streams), self.subject.takes_arrays
        self.step_list.set(with_added(self.step_list.steps, name, size, stream, on_arrays))

    def _next_draws(self) -> None:
        self._draws += 1
        self._paint()

    def _next_images(self) -> None:
        self._images += 1
        self._paint(at_once=True)

    def _apply(self) -> None:
        self._applied_steps = self.step_list.steps
        self.subject.assign(self.subject.composed(self._applied_steps))
        self._needs_still = True
        self._steps_changed()

    def _reset(self) -> None:
        if self._applied_steps is not self._first_steps:
            self.subject.restore()
        self._applied_steps, self._needs_still = self._first_steps, True
        self.step_list.set(self._first_steps, anew=True)

    def _steps_changed(self) -> None:
        self._paint()
        steps, subject = self.step_list.steps, self.subject
        self.apply.disabled = steps == self._applied_steps
        self.reset.disabled = steps == self._first_steps and self._applied_steps is self._first_steps
        applied = "✓ Applied from the next pass" + ", to every subset of the dataset" * subject.is_subset
        state = applied if self.apply.disabled else "Not applied"
        parts.write(self.state, "" if self.reset.disabled else markup.muted(state))
        code = code_for(steps, subject)
        parts.write(self.code, parts.source_code(code))
        self.new_cell.value = parts.new_cell_button(code)

    def _paint(self, at_once: bool = False) -> None:
        only_class, followed = (
            None if menu.value < 0 else menu.value for menu in (self.only_class, self.view)
        )
        request = Request(self.step_list.steps, only_class, self._images, self._draws, followed)
        run = self.runner.start if at_once else self.runner.follow
        run("Drawing", lambda job: self._easel.paint(request, job), self._show)

    def _show(self, painting: Painting) -> None:
        self.painting = painting
        self.picture.value = painting.jpeg
        parts.write(self.histogram, painting.histogram)
        parts.write(
            self.remarks,
            markup.join(*(markup.note(each, colour=markup.WARNING) for each in painting.remarks)),
        )
        self.drawn.remove_class("nbl-stale")
        self.apply.disabled = self.step_list.steps == self._applied_steps
        parts.show(self.drawn, when=True)
        if self._needs_still:
            self._needs_still = False
            self.set_still(tiles.png(painting.sheet), "Each original beside its augmentations.")

    def _show_failure(self) -> None:
        self.drawn.add_class("nbl-stale")
        if self.status.error:
            self.apply.disabled = True
