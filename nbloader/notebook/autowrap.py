"""Lets loaders adapt to the loops of a kernel."""

from IPython.core.interactiveshell import InteractiveShell


def install(shell: InteractiveShell) -> None:
    pass


def uninstall(shell: InteractiveShell) -> None:
    pass
