"""What `%load_ext nbloader` adds to a kernel and `%unload_ext` takes away again."""

import sys

from IPython.core.interactiveshell import InteractiveShell

from nbloader.notebook import autowrap, completion
from nbloader.notebook.magic import Magic
from nbloader.notebook.magics.augment import augment
from nbloader.notebook.magics.autowrap import autowrap as autowrap_magic
from nbloader.notebook.magics.check import check_dataset
from nbloader.notebook.magics.load import load_dataset, load_s3_dataset
from nbloader.notebook.magics.preview import preview
from nbloader.notebook.magics.profile import profile_loader
from nbloader.notebook.magics.transform import transform_dataset

MAGICS: tuple[Magic, ...] = (
    load_s3_dataset,
    load_dataset,
    preview,
    augment,
    check_dataset,
    autowrap_magic,
    profile_loader,
    transform_dataset,
)


def load(shell: InteractiveShell) -> None:
    unload(shell)
    for magic in MAGICS:
        magic.register(shell)
    completion.install(shell, MAGICS)
    autowrap.install(shell)


def unload(shell: InteractiveShell) -> None:
    autowrap.uninstall(shell)
    completion.uninstall(shell)
    for magic in MAGICS:
        magic.unregister(shell)
    if panels := sys.modules.get("nbloader.notebook.widgets.panel"):  # imported by the first widget
        for panel in list(panels.open_panels.values()):
            panel.close()
