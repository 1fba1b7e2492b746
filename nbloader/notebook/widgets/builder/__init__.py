"""The builder: choose a source and options, see what they give, and bind the loaders."""

from typing import Any

from nbloader.notebook.widgets.builder.browser import BUCKETS
from nbloader.notebook.widgets.builder.form import Builder


def open_builder(
    shell: Any, source: str | None, options: dict[str, Any], name: str, in_s3: bool = True
) -> Builder:
    """With no source, browsing starts at the buckets, or else in the notebook's folder."""
    builder = Builder(shell, source, options, name, BUCKETS if in_s3 else ".")
    builder.open()
    return builder
