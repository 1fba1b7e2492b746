"""Where in the items of a loop's iterable the batches are, through `enumerate`, `zip` and generators."""

import ast
import inspect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, GeneratorType
from typing import Any

from nbloader.delivery.batches import Path
from nbloader.notebook.loops.values import UNKNOWN, Names, code_of, value_of

_MAKERS = {("nbloader.api", "load"), ("nbloader.delivery.wrapping", "wrap")}


@dataclass(frozen=True)
class Feeder:
    """What hands a loop its batches: a loader, or the code of a generator that passes them on."""

    loader: Any = UNKNOWN
    iterator: Any = UNKNOWN  # the loader's
    code: CodeType | None = None
    path: Path = ()  # from an item that it gives to the batch

    def path_in(self, iterable: ast.expr, names: Names) -> Path | None:
        """From an item of this iterable to the batch. None if it is not known to come from here unchanged."""
        if not isinstance(iterable, ast.Call):
            value = value_of(iterable, names)
            # A loop may share a bare iterator with other code, which wants the batches as they are.
            return None if value is self.iterator else self._path_in_value(value)
        callee, arguments = value_of(iterable.func, names), iterable.args
        if self._is_made_by(callee):
            return self.path
        if not arguments or any(isinstance(each, ast.Starred) for each in arguments):
            return None
        if callee is zip:
            return _only(self.path_in(each, names) for each in arguments)
        if callee is enumerate:
            return _only([None, self.path_in(arguments[0], names)])
        passes_on = callee is itertools.islice or (callee is iter and len(arguments) == 1)
        return self.path_in(arguments[0], names) if passes_on else None

    def _path_in_value(self, value: Any) -> Path | None:
        if value is UNKNOWN:
            return None
        if value is self.loader or value is self.iterator:
            return self.path
        if type(value) is GeneratorType:
            return self.path if value.gi_running and value.gi_code is self.code else None
        if type(value) in (enumerate, zip):
            inner = value.__reduce__()[1]
            return _only(map(self._path_in_value, inner if type(value) is zip else [UNKNOWN, inner[0]]))
        return self.path if self._iterates(type(value)) else None

    def _is_made_by(self, callee: Any) -> bool:
        if self.code is None:
            is_maker = code_of(callee) and (callee.__module__, callee.__name__) in _MAKERS
            return callee is type(self.loader) or bool(is_maker)
        return self._iterates(callee) if issubclass(type(callee), type) else code_of(callee) is self.code

    def _iterates(self, kind: type) -> bool:
        return self.code is not None and code_of(inspect.getattr_static(kind, "__iter__", None)) is self.code


def _only(paths: Iterable[Path | None]) -> Path | None:
    found = [(position, *path) for position, path in enumerate(paths) if path is not None]
    return found[0] if len(found) == 1 else None
