"""Gives loaders their variables, the same for a magic and for the builder."""

import keyword
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbloader.errors import OptionError
from nbloader.options.serialize import variables_for

if TYPE_CHECKING:
    from nbloader.loader.loader import Loader


def check_name(name: str) -> None:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise OptionError(f"{name!r} cannot be a variable's name. Use one such as loader or my_data.")


def bind(shell: Any, loaders: Mapping[str | None, "Loader"], name: str) -> list[str]:
    """Sets all the variables at once, and returns their names."""
    check_name(name)
    variables = {variable: loaders[split] for variable, split in variables_for(loaders, name).items()}
    shell.push(variables)
    return list(variables)
