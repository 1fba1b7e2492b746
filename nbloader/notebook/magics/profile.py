"""`%profile_loader` and `%%profile_loader`."""

from typing import Any

from IPython.display import display

from nbloader.errors import OptionError
from nbloader.notebook.magic import Call, magic
from nbloader.reports.profile import profile
from nbloader.reports.waiting import WaitWatch


@magic("[NAME]", takes_cell=True)
def profile_loader(call: Call) -> Any:
    """Says where a loader's time goes and what to change, or how long a cell waited for data.

    The line form reads batches for a few seconds. It moves no epoch of a loader of ours.

    Examples:
      %profile_loader loader

      %%profile_loader
      for images, labels in loader:
          train_step(images, labels)
    """
    if call.cell is not None:
        return _profile_cell(call.shell, call.cell)
    if not call.arguments:
        raise OptionError(
            "Name a loader, as in %profile_loader loader, or start a cell with %%profile_loader."
        )
    return profile(call.arguments[0])


def _profile_cell(shell: Any, cell: str) -> None:
    with WaitWatch() as watch:
        result = shell.run_cell(cell)
    error = result.error_before_exec or result.error_in_exec
    if error is None or isinstance(error, KeyboardInterrupt):  # a long training is profiled by stopping it
        display(watch.profile())
    if error is not None:
        error._render_traceback_ = list  # shown already, and raised again so that Run All stops
        raise error
