"""The steps, each with its switch, its sliders and the buttons that move it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import numpy as np

from nbloader.notebook.widgets import parts
from nbloader.notebook.widgets.panel import Panel
from nbloader.notebook.widgets.studio.catalogue import KINDS, Knob
from nbloader.notebook.widgets.studio.steps import Step, can_swap
from nbloader.reports import markup


class StepRow:
    def __init__(self, step: Step) -> None:
        self.switch = widgets.Checkbox(step.is_on, description=step.label, indent=False)
        self.up = parts.button("", f"Move {step.label} up", "nbl-icon", icon="arrow-up")
        self.down = parts.button("", f"Move {step.label} down", "nbl-icon", icon="arrow-down")
        self.remove = parts.button("", f"Remove {step.label}", "nbl-icon", icon="times")
        self.positions = step.positions()
        self.sliders = {knob: _slider(knob, position) for knob, position in self.positions.items()}
        head = parts.row(self.switch, self.up, self.down, self.remove)
        self.box = parts.column(head, *self.sliders.values(), kind="nbl-step")


class StepList:
    """`steps` is replaced at each change, never altered, so that the thread that draws can hold on to it."""

    def __init__(self, panel: Panel, on_change: Callable[[], None], on_add: Callable[[str], None]) -> None:
        self.steps: list[Step] = []
        self.rows: dict[int, StepRow] = {}  # by stream, for the steps that are not fixed
        self._boxes: dict[int, widgets.Box] = {}
        self._handler, self._on_change = panel.handler, on_change
        choices = [("Add a step…", ""), *((kind.label, name) for name, kind in KINDS.items())]
        self.menu = widgets.Dropdown(options=choices)
        self.menu.observe(self._handler(lambda _: self._take_choice(on_add)), "value")
        self.box = parts.column(self.menu, kind="nbl-steps")

    def set(self, steps: list[Step], anew: bool = False) -> None:
        """Rows that stay are kept as they are, unless `anew`."""
        staying = set() if anew else {step.stream for step in steps}
        leaving = [self._boxes.pop(stream) for stream in set(self._boxes) - staying]
        self.rows = {stream: row for stream, row in self.rows.items() if stream in staying}
        self.steps = steps
        for place, step in enumerate(steps):
            if step.stream not in self._boxes:
                self._boxes[step.stream] = self._row_for(step) if step.kind else _fixed_row(step)
            if row := self.rows.get(step.stream):
                row.up.disabled, row.down.disabled = (
                    not can_swap(steps, place - 1),
                    not can_swap(steps, place),
                )
        self.box.children = [*(self._boxes[step.stream] for step in steps), self.menu]
        for box in leaving:
            parts.close(box)
        self._on_change()

    def _take_choice(self, on_add: Callable[[str], None]) -> None:
        if name := self.menu.value:
            self.menu.index = 0
            on_add(name)

    def _row_for(self, step: Step) -> widgets.Box:
        row = self.rows[step.stream] = StepRow(step)

        def on(action: Callable[..., None], *arguments: Any) -> Callable[..., None]:
            return self._handler(lambda _: action(self._place_of(step.stream), *arguments))

        row.switch.observe(on(self._switch, row), "value")
        row.up.on_click(on(lambda place: self._swap(place - 1)))
        row.down.on_click(on(self._swap))
        row.remove.on_click(on(self._put))
        for knob, slider in row.sliders.items():
            slider.observe(on(self._turn, row, knob), "value")
        return row.box

    def _place_of(self, stream: int) -> int:
        return [step.stream for step in self.steps].index(stream)

    def _put(self, place: int, *steps: Step) -> None:
        self.set([*self.steps[:place], *steps, *self.steps[place + 1 :]])

    def _switch(self, place: int, row: StepRow) -> None:
        parts.show(*row.sliders.values(), when=row.switch.value)
        self._put(place, replace(self.steps[place], is_on=row.switch.value))

    def _turn(self, place: int, row: StepRow, knob: Knob) -> None:
        # The page rounds each handle to the slider's step and reports that, though nobody has moved it.
        old, new = np.array(row.positions[knob]), np.round(row.sliders[knob].value, 6)
        has_moved = abs(new - old) > 0.51 * knob.step
        if has_moved.any():
            row.positions[knob] = (np.where(has_moved, new, old) if new.ndim else new).tolist()
            self._put(place, self.steps[place].turned(knob, row.positions[knob]))

    def _swap(self, upper: int) -> None:
        if can_swap(self.steps, upper):
            steps = self.steps
            self.set([*steps[:upper], steps[upper + 1], steps[upper], *steps[upper + 2 :]])


def _fixed_row(step: Step) -> widgets.Box:
    name = parts.html("nbl-grow", content=markup.code(step.label))
    remark = parts.html(content=markup.tag("span", "fixed", style="font-size:11px;opacity:.6;padding:0 4px"))
    return parts.column(parts.row(name, remark), kind="nbl-step nbl-fixed")


def _slider(knob: Knob, position: Any) -> Any:
    """Its ends give way to a setting that lies beyond them."""
    is_whole, is_pair = isinstance(knob.step, int), isinstance(position, tuple)
    if is_whole:
        kind = widgets.IntRangeSlider if is_pair else widgets.IntSlider
    else:
        kind = widgets.FloatRangeSlider if is_pair else widgets.FloatSlider
    least, most = min(knob.least, np.min(position)), max(knob.most, np.max(position))
    if is_whole:
        position, least, most = np.round(position).tolist(), math.floor(least), math.ceil(most)
    return kind(value=position, min=least, max=most, step=knob.step, description=knob.label)
