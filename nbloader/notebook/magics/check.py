"""`%check_dataset`."""

from typing import Any

from nbloader.notebook.magic import Call, magic
from nbloader.options.spec import SPLITS
from nbloader.reports.check import Report, check


@magic("NAME")
def check_dataset(call: Call) -> Report:
    """Scans for broken files, duplicates, leaks between splits and imbalance. It changes no file.

    Where a load bound train_NAME, val_NAME and test_NAME, all of them are checked together.

    Examples:
      %check_dataset loader
      %check_dataset train_loader, val_loader
      report = %check_dataset loader
    """
    return check(_with_other_splits(call.arguments[0], call.expression, call.shell.user_ns))


def _with_other_splits(given: Any, name: str, variables: dict[str, Any]) -> Any:
    for stem in (name, name.partition("_")[2]):
        splits = {split: variables[f"{split}_{stem}"] for split in SPLITS if f"{split}_{stem}" in variables}
        if any(loader is given for loader in splits.values()):
            # A variable of that name may be left from a load of other data.
            return {split: loader for split, loader in splits.items() if _root(loader) == _root(given)}
    return given


def _root(loader: Any) -> str | None:
    return getattr(getattr(loader, "dataset", None), "root", None)
