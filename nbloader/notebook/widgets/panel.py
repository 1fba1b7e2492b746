"""What the builder and the studio share: being opened once for a name, a still picture, and closing."""

import threading
from collections.abc import Callable
from importlib import resources
from typing import Any

import ipywidgets as widgets
from IPython.display import DisplayHandle, display

from nbloader.notebook.widgets import parts
from nbloader.notebook.widgets.jobs import Runner
from nbloader.notebook.widgets.status import Status
from nbloader.notebook.widgets.turns import Turns

#: By kind and name.
open_panels: dict[tuple[str, str], "Panel"] = {}


class Panel:
    """Callbacks come on the kernel's threads and results on ours. All of them hold `lock`."""

    def __init__(self, shell: Any, name: str) -> None:
        self.shell = shell
        self.lock = threading.RLock()
        self.status = Status()
        self.turns = Turns(shell)
        self.runner = Runner(self.status, self.turns, self.lock)
        self.root = parts.column(kind="nbl")
        self._key = type(self).__name__.lower(), name
        self._still: dict[str, Any] = {"text/plain": ""}
        self._still_output: DisplayHandle | None = None

    def start(self) -> None:
        """Begins the work for the first picture."""
        raise NotImplementedError

    def handler(self, action: Callable[..., object]) -> Callable[..., None]:
        """The action as a callback, with its errors shown in the widget."""

        def run(*arguments: Any) -> None:
            with self.lock, self.status.showing_errors():
                action(*arguments)

        return run

    def lay_out(self, *children: widgets.Widget) -> None:
        rules = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
        self.root.children = [widgets.HTML(f"<style>{rules}</style>").add_class("nbl-style"), *children]

    def open(self) -> None:
        if earlier := open_panels.get(self._key):
            earlier.close()
        open_panels[self._key] = self
        about = "nbloader's {} for {}. Run the cell to use it.".format(*self._key)
        display(self.root._repr_mimebundle_() | {"text/plain": about}, raw=True)
        self.handler(self.start)()
        if not self._is_watched():
            self._await_first_picture()
        with self.lock:
            self._still_output = display(self._still, raw=True, display_id=True)

    def set_still(self, png: bytes, about: str) -> None:
        """What a saved notebook keeps. The style sheet hides it while the widget is alive."""
        self._still = {"image/png": png, "text/plain": about}
        if self._still_output:
            self._still_output.update(self._still, raw=True)

    def close(self) -> None:
        with self.lock:
            self.runner.abandon()
            self.turns.close()
            parts.close(self.root)
            open_panels.pop(self._key, None)

    def _is_watched(self) -> bool:
        """nbconvert and papermill take no input, and drop what comes after the last cell has ended."""
        request = getattr(self.shell, "parent_header", None) or {}
        return bool(request.get("content", {}).get("allow_stdin"))

    def _await_first_picture(self) -> None:
        with self.turns.cell_is_waiting():
            try:
                self.runner.wait()
            finally:
                self.runner.cancel()
        if self.status.error:
            raise self.status.error
