"""The studio's widget, which keeps its steps in line with what the notebook does to the loader."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import ipywidgets as widgets

from nbloader.errors import OptionError
from nbloader.formatting import counted, printable
from nbloader.notebook.widgets import parts
from nbloader.notebook.widgets.panel import Panel
from nbloader.notebook.widgets.studio.adapters import DatasetAdapter, adapter_for, unwrapped
from nbloader.notebook.widgets.studio.code import OwnSteps, code_for, source_of
from nbloader.notebook.widgets.studio.renderer import ORIGINALS, Renderer, Rendering, RenderSettings
from nbloader.notebook.widgets.studio.step_list import StepList
from nbloader.notebook.widgets.studio.steps import steps_of, transforms_of
from nbloader.notebook.widgets.studio.variables import LoaderName, sharing_warning, variable_for_transform
from nbloader.reports import markup
from nbloader.transforms.steps import flatten, name_of

_USUAL_SIZE, _LARGEST_FIRST_SIZE = 224, 1024
_STREAMS_A_STEP = 4  # An added step may bring conversions with it.


class Studio(Panel):
    """Lets the user change the steps of a loader's transform. The loader is untouched until Apply."""

    def __init__(self, shell: Any, adapter: DatasetAdapter, name: str) -> None:
        super().__init__(shell, name)
        self.rendering: Rendering | None = None
        self._name = LoaderName(name, adapter.loader, shell.user_ns)
        self._streams = count(1000, _STREAMS_A_STEP)
        self._images = self._draws = 0
        self._needs_still = True
        self._is_out_of_date = False
        self._made: dict[int, list[Any]] = defaultdict(list)  # by Apply and the generated cell, for each view
        self.step_list = StepList(self, self._steps_changed, self._add)
        self.runner.on_failure = self._show_failure

        self.state = parts.html()
        self.reset = self.button("Reset", "Go back to the transform that the studio opened on", self._reset)
        self.apply = self.button("Apply", "Use these steps from the next pass on", self._apply, "nbl-primary")
        self.new_draws = self.button("New draws", "Augment these images anew", self._next_draws)
        self.new_images = self.button("New images", "Show other images", self._next_images)
        self.only_class, self.view = widgets.Dropdown(tooltip="Class"), widgets.Dropdown(tooltip="View")
        self.tuned_view = widgets.Dropdown(tooltip="The view whose steps are shown")
        self._title = parts.html("nbl-title", "nbl-grow")
        self.shared, self.news = parts.html(), parts.html()
        self.picture = widgets.Image(format="jpeg")
        self.titles, self._legend = parts.html("nbl-titles"), parts.html("nbl-small")
        self.histogram, self.remarks = parts.html("nbl-histogram"), parts.html()
        self.code, self.new_cell = parts.html(), parts.NewCellButton()
        self.new_cell.button.on_click(self.handler(lambda _: self.new_cell.insert(self._code())))
        self.drawn = parts.column(
            parts.row(self.picture, self.titles, kind="nbl-sheet"), self._legend, self.histogram, self.remarks
        )
        parts.show(self.drawn, when=False)

        self._use(adapter)
        for menu in (self.only_class, self.view):
            self.on_change(menu, lambda: self._render(at_once=True))
        self.on_change(self.tuned_view, self._switch_view)
        tools = parts.row(self.view, self.only_class, parts.row(self.new_draws, self.new_images))
        stage = parts.row(self.drawn, self.status.box, kind="nbl-stage")
        self.lay_out(
            parts.row(self._title, self.tuned_view, parts.row(self.state, self.reset, self.apply)),
            self.shared,
            self.news,
            parts.row(self.step_list.box, parts.column(tools, stage, kind="nbl-views"), kind="nbl-editor"),
            parts.column(self.new_cell.box, self.code, kind="nbl-footer"),
        )
        self._after_cell = self.handler(lambda _: self._catch_up())
        shell.events.register("post_run_cell", self._after_cell)

    def start(self) -> None:
        self.step_list.set(self._first_steps)

    def close(self) -> None:
        with suppress(ValueError):
            self.shell.events.unregister("post_run_cell", self._after_cell)
        super().close()

    def _use(self, adapter: DatasetAdapter) -> None:
        """Starts afresh on a dataset."""
        self.adapter, self._renderer = adapter, Renderer(adapter)
        self._first_steps = self._applied_steps = steps_of(adapter.transform)
        self._in_use = flatten(adapter.transform)  # what the dataset had when we last looked
        self._own_source = adapter.transform  # the transform from which the code takes the user's own steps
        self.step_list.rules = None
        classes = [(printable(adapter.classes[number]), number) for number in adapter.class_choices()]
        followed = [
            (f"Image {row + 1}, step by step", row) for row in range(min(ORIGINALS, len(adapter.rows)))
        ]
        views = [(f"View {view + 1} of {adapter.view_count}", view) for view in range(adapter.view_count)]
        for menu, options, index in (
            (self.only_class, [("All classes", -1), *classes], 0),
            (self.view, [("Grid", -1), *followed], 0),
            (self.tuned_view, views, adapter.view),
        ):
            if tuple(options) != tuple(menu.options):
                with self.setting_controls():
                    menu.options = options
                    menu.index = index
            parts.show(menu, when=len(options) > 1)
        about = f"{self._name.text} · {counted(len(adapter.rows), 'image')}"
        parts.write(self._title, markup.heading("Augmentation studio", about))
        self._warn_of_sharing()

    # The user's actions

    def _add(self, name: str) -> None:
        if rules := self.step_list.rules:
            size = min(*self.rendering.size, _LARGEST_FIRST_SIZE) if self.rendering else _USUAL_SIZE
            self.step_list.set(rules.with_added(self.step_list.steps, name, size, next(self._streams)))

    def _next_draws(self) -> None:
        self._draws += 1
        self._render()

    def _next_images(self) -> None:
        self._images += 1
        self._render(at_once=True)

    def _switch_view(self) -> None:
        code, was_applied = self._code(), self.step_list.steps == self._applied_steps
        self.runner.abandon()
        self._use(adapter_for(self.adapter.loader, self._name.text, self.tuned_view.value))
        self._tell("" if was_applied else "The other view's changes were not applied.", earlier=code)
        self.step_list.set(self._first_steps, anew=True)

    def _apply(self) -> None:
        wanted = _signature(transforms_of(self.step_list.steps))
        self._catch_up()  # A running cell may have changed the loader.
        if self._is_out_of_date or self.step_list.has_problem:
            return
        if _signature(transforms_of(self.step_list.steps)) != wanted:
            return  # `news` says why the steps are no longer those that were meant.
        transform, variable = self.adapter.composed(self.step_list.steps), self._variable()
        if own := OwnSteps.of(self._own_source):
            transform.own_steps = own
        self.adapter.assign(transform)
        self.shell.push({variable: transform})  # to_magic() and to_code() spell a transform by its variable.
        self._made[self.adapter.view].append(transform)
        self._applied_steps, self._in_use, self._needs_still = self.step_list.steps, flatten(transform), True
        self._tell("")
        self._steps_changed()

    def _reset(self) -> None:
        self._catch_up()
        if self._applied_steps is not self._first_steps and not self._is_out_of_date:
            self.adapter.restore()
            self._in_use = flatten(self.adapter.transform)
        self._applied_steps, self._needs_still = self._first_steps, True
        self._own_source = self.adapter.first_transform
        if not self._is_out_of_date:
            self._tell("")
        self.step_list.set(self._first_steps, anew=True)

    # What cells do

    def _catch_up(self) -> None:
        """Follows the name to a new loader, and the dataset to a new transform."""
        name, was_out_of_date = self._name.text, self._is_out_of_date
        try:
            loader = self._name.value()
            is_same = loader is self.adapter.loader and unwrapped(loader)[0] is self.adapter.dataset
            adapter = self.adapter if is_same else adapter_for(loader, name, self.adapter.view)
        except OptionError as error:
            self._is_out_of_date = True
            self._tell(f"This studio is out of date, and can apply nothing. {error}", markup.WARNING)
            self._show_state()
            return
        self._is_out_of_date = False
        if was_out_of_date:
            self._tell("")
        if not is_same:
            self._follow_loader(adapter)
        elif list(map(id, flatten(adapter.transform))) != list(map(id, self._in_use)):
            self._follow_transform()
        else:
            self._warn_of_sharing()
            self._show_state()

    def _follow_loader(self, adapter: DatasetAdapter) -> None:
        name, steps, code = self._name.text, self.step_list.steps, self._code()
        old, new = flatten(self.adapter.first_transform), flatten(adapter.transform)
        was_changed = steps != self._first_steps
        can_keep = _signature(old) == _signature(new) and self._own_source is self.adapter.first_transform
        self.runner.abandon()
        self._use(adapter)
        if was_changed and can_keep:
            fresh = dict(zip(map(id, old), new, strict=True))
            steps = [
                step if step.type else replace(step, core=fresh.get(id(step.core), step.core))
                for step in steps
            ]
            self._tell(f"{name} is a new loader, which does not have these steps until you press Apply.")
        else:
            steps = self._first_steps
            self._tell(f"{name} is a new loader, and these are its steps.", earlier=code * was_changed)
        self._needs_still = True
        self.step_list.set(steps, anew=True)

    def _follow_transform(self) -> None:
        transform, steps, code = self.adapter.transform, self.step_list.steps, self._code()
        before, self._in_use, self._needs_still = self._in_use, flatten(transform), True
        own = [step for step in self._in_use if not source_of(step)]
        if list(map(id, own)) == list(map(id, OwnSteps.of(self._own_source))):
            self._made[self.adapter.view].append(transform)
            if _signature(self._in_use) == _signature(transforms_of(steps)):
                self._applied_steps = steps
                self._tell("")
                self._steps_changed()
                return
            if _signature(self._in_use) == _signature(before):  # The same steps were only built anew.
                self._show_state()
                return
        else:
            self._own_source = transform
        told = f"A cell has changed {self.adapter.attribute}, and these are its steps."
        self._tell(told, earlier=code * (steps != self._first_steps))
        self._applied_steps = steps_of(transform)
        self.step_list.set(self._applied_steps, anew=True)

    def _warn_of_sharing(self) -> None:
        text = sharing_warning(self.adapter, self._name.text, self.shell.user_ns)
        parts.write(self.shared, markup.note(text, colour=markup.WARNING) if text else "")

    def _tell(self, text: str, colour: str = markup.NEUTRAL, earlier: str = "") -> None:
        kept = markup.folded("The steps that were here before", parts.source_code(earlier)) if earlier else ""
        parts.write(self.news, markup.note(markup.join(text, kept), colour=colour) if text else "")

    # Showing

    def _variable(self) -> str:
        return variable_for_transform(self._made[self.adapter.view], self.shell.user_ns)

    def _code(self) -> str:
        transform, variable = self.adapter.composed(self.step_list.steps), self._variable()
        code = code_for(transform, self._own_source, self.adapter.attribute, variable)
        return f"{code}\n{self.adapter.assignment(variable)}"

    def _steps_changed(self) -> None:
        self._render()
        self._show_state()

    def _show_state(self) -> None:
        steps, has_problem = self.step_list.steps, self.step_list.has_problem
        is_applied = steps == self._applied_steps and not has_problem
        self.apply.disabled = is_applied or has_problem or self._is_out_of_date or bool(self.status.error)
        self.reset.disabled = is_applied and self._applied_steps is self._first_steps
        if self._is_out_of_date:
            state = "Out of date"
        elif not is_applied:
            state = "Not applied"
        elif self._applied_steps is self._first_steps:
            state = ""
        else:
            state = (
                "✓ Applied from the next pass" + ", to every subset of the dataset" * self.adapter.is_partial
            )
        parts.write(self.state, markup.muted(state) if state else "")
        parts.write(self.code, parts.source_code(self._code()))

    def _render(self, at_once: bool = False) -> None:
        only_class, followed = (
            None if menu.index in (None, 0) else menu.value for menu in (self.only_class, self.view)
        )
        settings = RenderSettings(self.step_list.steps, only_class, self._images, self._draws, followed)
        run, renderer = self.runner.start if at_once else self.runner.follow, self._renderer
        run("Drawing", lambda job: renderer.render(settings, job), self._show)

    def _show(self, rendering: Rendering) -> None:
        self.rendering = rendering
        self.picture.value = rendering.jpeg
        parts.write(self.titles, rendering.sheet.titles())
        parts.write(self._legend, rendering.sheet.legend())
        parts.write(self.histogram, rendering.histogram)
        rules = self._renderer.rules
        warnings = [
            *rendering.remarks,
            *(rules.remarks(self.step_list.steps, self._first_steps) if rules else ()),
        ]
        notes = [markup.note(each, colour=markup.WARNING) for each in warnings]
        parts.write(self.remarks, markup.join(*notes, *map(markup.note, self.adapter.remarks)))
        self.drawn.remove_class("nbl-stale")
        parts.show(self.drawn, when=True)
        self._show_rules()
        if self._needs_still:
            self._needs_still = False
            still = rendering.sheet.still()
            steps = ", ".join(name_of(step.core) for step in self.step_list.steps if step.is_on)
            html = markup.join(markup.Html(still._repr_html_()), markup.block(markup.code(steps)))
            self.set_still(still.png, "Each original beside its augmentations.", html)

    def _show_failure(self) -> None:
        self.drawn.add_class("nbl-stale")
        self._show_rules()

    def _show_rules(self) -> None:
        if self.step_list.rules is not self._renderer.rules:
            self.step_list.follow(self._renderer.rules)
        self._show_state()


def _signature(transforms: list[Any]) -> list[str]:
    """Returns what two transforms share if the same code built them."""
    return [source_of(each) or name_of(each) for each in transforms]
