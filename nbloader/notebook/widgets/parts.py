"""Small widgets in our style. `style.css` has the rules for their classes."""

import html as escaping
import json
from collections.abc import Iterable
from typing import Any

import ipywidgets as widgets

from nbloader.reports import markup


def html(*kinds: str, content: str = "") -> widgets.HTML:
    widget = _of_kinds(widgets.HTML(), kinds)
    write(widget, content)
    return widget


def write(widget: widgets.HTML, content: str) -> None:
    """Anything but `markup.Html` is shown as plain text."""
    widget.value = markup.block(content) if content else ""


def button(label: str, tooltip: str, *kinds: str, icon: str = "") -> widgets.Button:
    return _of_kinds(widgets.Button(description=label, tooltip=tooltip, icon=icon), kinds)


def row(*children: widgets.Widget, kind: str = "") -> widgets.Box:
    return _of_kinds(widgets.Box(children), ["nbl-row", *kind.split()])


def column(*children: widgets.Widget, kind: str = "") -> widgets.Box:
    return _of_kinds(widgets.Box(children), ["nbl-column", *kind.split()])


def folded(title: str, child: widgets.Widget) -> widgets.Accordion:
    return widgets.Accordion([child], titles=[title])


def show(*shown: widgets.DOMWidget, when: bool) -> None:
    for widget in shown:
        widget.layout.display = None if when else "none"


def source_code(text: str) -> markup.Html:
    """Text that one click selects."""
    lines = markup.Html("\n".join(markup.join(line) for line in text.split("\n")))
    return markup.Html(f'<pre class="nbl-code">{lines}</pre>')


def new_cell_button(code: str) -> markup.Html:
    """A kernel can add a cell only in answer to running one, so this asks JupyterLab's own commands to."""
    commands = {
        "commands": ["notebook:insert-cell-below", "notebook:replace-selection"],
        "args": {"text": code},
    }
    return markup.Html(
        '<button class="jupyter-button" title="Add a cell below with this code" '
        'data-commandlinker-command="apputils:run-all-enabled" '
        f'data-commandlinker-args="{escaping.escape(json.dumps(commands))}">Put in a new cell</button>'
    )


def close(widget: widgets.Widget) -> None:
    """Closing a box does not close its children, nor any widget its layout and style."""
    for part in [
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ]:
        if part is not None:
            close(part)
    widget.close()


def _of_kinds(widget: Any, kinds: Iterable[str]) -> Any:
    for kind in kinds:
        widget.add_class(kind)
    return widget
