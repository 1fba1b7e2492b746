"""The builder: choose a source and options, see what they give, and bind the loaders."""

from typing import Any

from nbloader.notebook.widgets.builder.form import Builder


def open_builder(shell: Any, source: str | None, options: dict[str, Any], name: str) -> Builder:
    builder = Builder(shell, source, options, name)
    builder.open()
    return builder
