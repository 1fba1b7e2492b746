"""The augmentation studio: change a loader's transform step by step, and see what the model would get."""

from typing import Any

from nbloader.notebook.widgets.studio.finding import subject_of
from nbloader.notebook.widgets.studio.workbench import Studio


def open_studio(shell: Any, loader: Any, name: str) -> Studio:
    """`name` is the expression that gave the loader."""
    studio = Studio(shell, subject_of(loader, name), name)
    studio.open()
    return studio
