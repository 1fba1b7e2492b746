"""A control for each option of a loader. Its kind chooses the control, so a new option needs no code here."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import ipywidgets as widgets

from nbloader.errors import OptionError
from nbloader.notebook.flags import checked
from nbloader.notebook.widgets import parts
from nbloader.options import kinds
from nbloader.options.serialize import Namespace, from_text, to_text
from nbloader.options.spec import OPTIONS, Option
from nbloader.reports import markup


class Control:
    def __init__(self, option: Option, value: Any) -> None:
        self.option = option
        self.widget = _widget_for(option)
        self._unspoken = option.default  # what an empty control stands for
        if option.is_default(value):
            return
        if isinstance(option.kind, kinds.Switch):
            self.widget.value = value
        elif text := _text_for(option, value):
            self.widget.value = text
        else:
            self._unspoken, self.widget.placeholder = value, "as given"

    def value(self, namespace: Namespace) -> Any:
        entered = self.widget.value
        if not isinstance(entered, str):
            return entered
        if not entered.strip():
            return self._unspoken
        return checked(self.option, from_text(self.option, entered.strip(), namespace), self.option.name)


class Controls:
    def __init__(
        self, given: Mapping[str, Any], first: widgets.Widget, on_change: Callable[..., None]
    ) -> None:
        self.by_name = {name: Control(each, given.get(name, each.default)) for name, each in OPTIONS.items()}
        for control in self.by_name.values():
            control.widget.observe(on_change, "value")
        common = [control.widget for control in self.by_name.values() if control.option.common]
        rest = [control for control in self.by_name.values() if not control.option.common]
        groups = [
            _group(title, (control.widget for control in rest if control.option.group == title))
            for title in dict.fromkeys(control.option.group for control in rest)
        ]
        self.box = parts.column(
            parts.row(first, *common, kind="nbl-fields"), parts.folded("More options", parts.column(*groups))
        )

    def options(self, namespace: Namespace) -> dict[str, Any]:
        return {name: control.value(namespace) for name, control in self.by_name.items()}


def field(control: type[widgets.DOMWidget], label: str, help: str, **traits: Any) -> Any:
    """A control with its label above it."""
    return control(description=label, tooltip=help, **traits).add_class("nbl-field")


def _widget_for(option: Option) -> Any:
    kind, about = option.kind, (option.name.replace("_", " ").capitalize(), f"{option.flag}: {option.help}")
    default = "" if option.default is None else str(option.default).removeprefix("torch.")
    if isinstance(kind, kinds.Switch):
        choices = [("auto", None)] * (option.default is None) + [("on", True), ("off", False)]
        return field(
            widgets.Dropdown, *about, options=choices, index=[v for _, v in choices].index(option.default)
        )
    if isinstance(kind, kinds.Choice | kinds.Dtype):
        return field(widgets.Dropdown, *about, options=[""] * (not default) + list(kind.words), value=default)
    if kind.words:
        return field(
            widgets.Combobox, *about, options=kind.words, placeholder=default, continuous_update=False
        )
    return field(widgets.Text, *about, placeholder=default or "\u200b", continuous_update=False)


def _text_for(option: Option, value: Any) -> str | None:
    with suppress(OptionError):  # an object that no variable holds
        return to_text(option, value)
    return None


def _group(title: str, fields: Iterable[widgets.Widget]) -> widgets.Box:
    heading = parts.html(content=markup.tag("b", title, style="font-size:12px"))
    return parts.column(heading, parts.row(*fields, kind="nbl-fields"), kind="nbl-group")
