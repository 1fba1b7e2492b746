"""The augmentation studio changes a loader's transform step by step, and shows what the model would get."""

from typing import Any

from nbloader.notebook.widgets.studio.adapters import adapter_for
from nbloader.notebook.widgets.studio.widget import Studio


def open_studio(shell: Any, loader: Any, name: str) -> Studio:
    """Displays a studio. `name` is the expression that gave the loader."""
    studio = Studio(shell, adapter_for(loader, name), name)
    studio.open()
    return studio
