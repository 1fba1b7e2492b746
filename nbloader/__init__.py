"""Train PyTorch models on raw images in S3 or a folder, from one line in a notebook.

Only the names in `__all__`, the magics and their flags are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbloader.errors import NbloaderError

if TYPE_CHECKING:
    from nbloader.build import load, load_splits
    from nbloader.delivery.wrapping import wrap
    from nbloader.imaging.steps import on_array
    from nbloader.loading.dataset import ImageDataset
    from nbloader.loading.loader import Loader
    from nbloader.transforming.job import transform_dataset
    from nbloader.views.check import check
    from nbloader.views.preview import preview
    from nbloader.views.profile import profile

__all__ = [
    "ImageDataset",
    "Loader",
    "NbloaderError",
    "check",
    "load",
    "load_splits",
    "on_array",
    "preview",
    "profile",
    "transform_dataset",
    "wrap",
]

# Each name is imported on first use, so that a script or a worker pays only for the rooms it enters.
_HOMES = {
    "ImageDataset": "loading.dataset",
    "Loader": "loading.loader",
    "check": "views.check",
    "load": "build",
    "load_splits": "build",
    "on_array": "imaging.steps",
    "preview": "views.preview",
    "profile": "views.profile",
    "transform_dataset": "transforming.job",
    "wrap": "delivery.wrapping",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbloader' has no attribute {name!r}")
    return getattr(import_module(f"nbloader.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    from nbloader.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from nbloader.notebook import extension

    extension.unload(shell)
