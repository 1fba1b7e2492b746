"""Labels from a function of the key."""

import numbers
from collections.abc import Callable
from typing import Any

from nbloader.errors import SourceError, TransformError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.files import Files
from nbloader.sources.labelled import Labelled
from nbloader.sources.labelling.entries import Cell, Entries
from nbloader.sources.labelling.joining import join


def label_by_function(files: Files, function: Callable[[str], Any], spec: LoaderSpec) -> Labelled:
    keys = files.keys(files.images)
    cells, are_floats = list[Cell](), False
    for key in keys:
        try:
            value = function(key)
        except Exception as error:
            raise TransformError(
                f"The labels function failed on {key!r}: {type(error).__name__}: {error}. "
                "It can return None to leave an image out."
            ) from error
        value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
        are_floats |= isinstance(value, float) and value == value
        cells.append(_cell(value, key))
    if not any(cells):
        raise SourceError(f"The labels function gave no label for any image, such as {keys[0]!r}.")
    entries = Entries(keys, lambda entry: f"labels({keys[entry]!r})", cells, rows=files.images)
    entries.are_floats = are_floats
    return join(files, entries, spec)


def _cell(value: Any, key: str) -> Cell:
    if isinstance(value, str):
        return value.strip()
    if value is None or isinstance(value, numbers.Real):
        return _number(value)
    if isinstance(value, list | tuple) and value and all(isinstance(each, numbers.Real) for each in value):
        return tuple(map(_number, value))
    raise SourceError(
        f"The labels function gave {value!r:.80} for {key!r}. Return a class name, a number, a list of "
        "numbers, or None to leave the image out."
    )


def _number(value: Any) -> str:
    if value is None or value != value:  # NaN is how pandas says that a label is missing
        return ""
    return str(int(value) if isinstance(value, numbers.Integral) else float(value))
