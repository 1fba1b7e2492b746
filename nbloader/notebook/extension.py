"""What `%load_ext nbloader` adds to a kernel and `%unload_ext` takes away again."""

from IPython.core.interactiveshell import InteractiveShell

from nbloader.notebook import autowrap, completion
from nbloader.notebook.magic import Magic

MAGICS: tuple[Magic, ...] = ()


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
