"""Shows the steps, each with its switch, its sliders and the buttons that move it."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import numpy as np

from nbloader.notebook.widgets import parts
from nbloader.notebook.widgets.panel import Panel
from nbloader.notebook.widgets.studio.catalogue import STEP_TYPES, SliderSpec
from nbloader.notebook.widgets.studio.steps import Step, StepRules
from nbloader.reports import markup

# A dash right after a digit parts two numbers, and any other is a minus sign.
_BETWEEN_NUMBERS = re.compile(r"\s*(?:–|,|to|(?<=\d)-|\s-\s)\s*|\s+")
_COLOUR_ONLY = ("saturation", "hue")
#: The page builds a new step's widgets a little after this runs, so it waits for the list to have them.
_SCROLL_TO_STEP = "window.nbloader.reveal(this.closest('.nbl-steps')?.firstChild, {place}, {count})"


class SliderRow:
    """Shows one argument as a slider, and as text that can be typed over.

    The slider's own readout would cut a typed number to the slider's ends, and send it only on Enter.
    """

    def __init__(self, spec: SliderSpec, position: Any) -> None:
        self.spec, self.position = spec, position
        self._is_whole, self._is_pair = isinstance(spec.step, int), isinstance(position, tuple)
        if self._is_whole:
            kind = widgets.IntRangeSlider if self._is_pair else widgets.IntSlider
        else:
            kind = widgets.FloatRangeSlider if self._is_pair else widgets.FloatSlider
        self.slider = kind(
            min=spec.least, max=spec.most, step=spec.step, description=spec.label, readout=False
        )
        self.field = widgets.Text(self.text, tooltip=f"Type the {spec.label}")
        self.problem = parts.html("nbl-problem")
        self.box = parts.column(parts.row(self.slider, self.field), self.problem, kind="nbl-slider")
        self.is_echo = False  # The one control is being set from the other.
        self.set_slider()

    @property
    def text(self) -> str:
        return " – ".join(self._written(number) for number in np.ravel(self.position))

    def dragged(self) -> Any:
        """Returns the slider's new position, or None if it has not moved."""
        # The page rounds each handle to the slider's step and reports that, though nobody has moved it.
        old, new = np.array(self.position), np.round(self.slider.value, 6)
        has_moved = abs(new - old) > 0.51 * self.spec.step
        return self._position(np.where(has_moved, new, old)) if has_moved.any() else None

    def typed(self) -> Any:
        """Returns the position that the text stands for, or raises ValueError with what it should be."""
        least, most = self.spec.limits or (self.spec.least, self.spec.most)
        least, most = min(least, self.slider.min), max(most, self.slider.max)
        noun = "whole number" if self._is_whole else "number"
        wanted = f"two {noun}s, the lower first," if self._is_pair else f"a {noun}"
        problem = ValueError(f"Type {wanted} from {least:g} to {most:g}.")
        words, old = _BETWEEN_NUMBERS.split(self.field.value.strip()), np.ravel(self.position).tolist()
        try:  # An end that reads as before keeps the digits that are not shown.
            new = [
                was if word == self._written(was) else float(word)
                for word, was in zip(words, old, strict=True)
            ]
        except ValueError:
            raise problem from None
        is_in_range = all(least <= number <= most for number in new) and new == sorted(new)
        if not is_in_range or (self._is_whole and new != old and any(number % 1 for number in new)):
            raise problem
        return self._position(np.array(new))

    def set_slider(self) -> None:
        """Moves the slider to the position. Its ends give way to one that lies beyond them."""
        least, most = min(self.slider.min, np.min(self.position)), max(self.slider.max, np.max(self.position))
        self.is_echo = True
        self.slider.min, self.slider.max = (
            (math.floor(least), math.ceil(most)) if self._is_whole else (least, most)
        )
        self.slider.value = np.round(self.position).astype(int).tolist() if self._is_whole else self.position
        self.is_echo = False

    def set_field(self) -> None:
        self.is_echo = True
        self.field.value = self.text
        self.is_echo = False

    def complain(self, problem: str) -> None:
        parts.write(self.problem, problem)
        parts.set_class(self.field, "nbl-invalid", bool(problem))

    def _written(self, number: float) -> str:
        return f"{number:g}" if self._is_whole else f"{number:.2f}"

    def _position(self, numbers: np.ndarray) -> Any:
        ends = [int(each) if self._is_whole and not each % 1 else each for each in np.ravel(numbers).tolist()]
        return tuple(ends) if self._is_pair else ends[0]


class StepRow:
    """Shows one step that can be tuned."""

    def __init__(self, step: Step) -> None:
        self.switch = widgets.Checkbox(step.is_on, description=step.label, indent=False)
        self.up = parts.button("", f"Move {step.label} up", "nbl-icon", icon="arrow-up")
        self.down = parts.button("", f"Move {step.label} down", "nbl-icon", icon="arrow-down")
        self.remove = parts.button("", f"Remove {step.label}", "nbl-icon", icon="times")
        self.arguments = [SliderRow(spec, position) for spec, position in step.positions().items()]
        self.sliders = {each.spec: each.slider for each in self.arguments}
        head = parts.row(self.switch, self.up, self.down, self.remove)
        self.box = parts.column(head, *(each.box for each in self.arguments), kind="nbl-step")


class StepList:
    """Shows all the steps. `steps` is replaced at each change, never altered, since a thread may hold it."""

    def __init__(self, panel: Panel, on_change: Callable[[], None], on_add: Callable[[str], None]) -> None:
        self.steps: list[Step] = []
        self.rules: StepRules | None = None  # None until images have gone through the transform
        self.rows: dict[int, StepRow] = {}  # by stream, for the steps that are not fixed
        self._boxes: dict[int, widgets.Box] = {}
        self._handler, self._on_change = panel.handler, on_change
        self.menu = widgets.Dropdown(options=[("Add a step…", "")], disabled=True)
        self.menu.observe(self._handler(lambda _: self._take_choice(on_add)), "value")
        self.not_offered = parts.html("nbl-small")
        self._list = parts.column(kind="nbl-step-list")
        self._script = parts.PageScript()
        self.box = parts.column(
            self._list, self.menu, self.not_offered, self._script.widget, kind="nbl-steps"
        )

    @property
    def has_problem(self) -> bool:
        """Whether a field in view holds text that was not taken."""
        return any(
            each.problem.value for row in self.rows.values() for each in row.arguments if row.switch.value
        )

    def set(self, steps: list[Step], anew: bool = False) -> None:
        """Shows other steps. Rows that stay are kept as they are, unless `anew`."""
        staying = set() if anew else {step.stream for step in steps}
        leaving = [self._boxes.pop(stream) for stream in set(self._boxes) - staying]
        self.rows = {stream: row for stream, row in self.rows.items() if stream in staying}
        self.steps = steps
        for step in steps:
            if step.stream not in self._boxes:
                self._boxes[step.stream] = self._row_for(step) if step.type else _fixed_row(step)
        self.follow(self.rules)
        self._list.children = [self._boxes[step.stream] for step in steps]
        for box in leaving:
            parts.close(box)
        self._on_change()

    def follow(self, rules: StepRules | None) -> None:
        """Offers only the steps, moves and sliders that work on these samples."""
        self.rules, steps = rules, self.steps
        for place, step in enumerate(steps):
            if row := self.rows.get(step.stream):
                row.up.disabled = not (rules and rules.can_swap(steps, place - 1))
                row.down.disabled = not (rules and rules.can_swap(steps, place))
                is_grey = rules is not None and rules.forms(steps)[place].channels == 1
                for each in row.arguments:
                    parts.show(
                        each.box, when=step.is_on and not (is_grey and each.spec.label in _COLOUR_ONLY)
                    )
        self.menu.disabled = rules is None
        if rules is None:
            return
        offered, refused = [("Add a step…", "")], dict[str, list[str]]()
        for name, step_type in STEP_TYPES.items():
            if objection := rules.objection(steps, name):
                refused.setdefault(objection, []).append(step_type.label)
            else:
                offered.append((step_type.label, name))
        if tuple(offered) != tuple(self.menu.options):
            self.menu.options = offered
            self.menu.index = 0
        reasons = [f"{', '.join(labels)}, which {objection}" for objection, labels in refused.items()]
        parts.write(self.not_offered, markup.muted(f"Not offered: {'; '.join(reasons)}.") if reasons else "")

    def _take_choice(self, on_add: Callable[[str], None]) -> None:
        if name := self.menu.value:
            self.menu.index = 0
            before = set(self.rows)
            on_add(name)
            added = [step.stream in self.rows and step.stream not in before for step in self.steps]
            if any(added):
                self._script.run(_SCROLL_TO_STEP.format(place=added.index(True), count=len(added)))

    def _row_for(self, step: Step) -> widgets.Box:
        row = self.rows[step.stream] = StepRow(step)

        def on(action: Callable[..., None], *arguments: Any) -> Callable[..., None]:
            def act(_: object) -> None:
                if self.rows.get(step.stream) is row:  # A second click may come after the row has gone.
                    action([each.stream for each in self.steps].index(step.stream), *arguments)

            return self._handler(act)

        row.switch.observe(
            on(lambda at: self._put(at, replace(self.steps[at], is_on=row.switch.value))), "value"
        )
        row.up.on_click(on(lambda place: self._swap(place - 1)))
        row.down.on_click(on(self._swap))
        row.remove.on_click(on(self._put))
        for argument in row.arguments:
            argument.slider.observe(on(self._drag, argument), "value")
            argument.field.observe(on(self._type, argument), "value")
        return row.box

    def _put(self, place: int, *steps: Step) -> None:
        self.set([*self.steps[:place], *steps, *self.steps[place + 1 :]])

    def _drag(self, place: int, argument: SliderRow) -> None:
        if not argument.is_echo and (position := argument.dragged()) is not None:
            argument.position = position
            argument.set_field()
            argument.complain("")
            self._put(place, self.steps[place].moved(argument.spec, position))

    def _type(self, place: int, argument: SliderRow) -> None:
        if argument.is_echo:
            return
        try:
            position = argument.typed()
            step = self.steps[place].moved(argument.spec, position)
        except ValueError as problem:
            argument.complain(str(problem))
            self._on_change()
            return
        step = self.steps[place] if position == argument.position else step
        argument.position = position
        argument.set_slider()
        argument.complain("")
        self._put(place, step)

    def _swap(self, upper: int) -> None:
        if self.rules and self.rules.can_swap(self.steps, upper):
            steps = self.steps
            self.set([*steps[:upper], steps[upper + 1], steps[upper], *steps[upper + 2 :]])


def _fixed_row(step: Step) -> widgets.Box:
    name = parts.html("nbl-grow", content=markup.code(step.label))
    remark = parts.html(content=markup.tag("span", "fixed", style="font-size:11px;opacity:.6;padding:0 4px"))
    return parts.column(parts.row(name, remark), kind="nbl-step nbl-fixed")
