"""Keeps workers in step with the user's own modules, which change under a running kernel.

A worker imports such a module from its file. It is then sent the variables as they stand here, and is
replaced when the module's code has been reloaded.
"""

import dis
import functools
import io
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from enum import EnumMeta
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nbloader.errors import warn
from nbloader.loader.worker_process import Pickler

#: A module, class or function, with the name and the value of one of its attributes.
Variable = tuple[Any, str, Any]

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MOST_ITEMS, _MOST_LEVELS = 1000, 4  # beyond these a plain value is data, and is sent only if code names it


class UserModules:
    """The user's modules as they stand in this process when a pass starts."""

    def __init__(self) -> None:
        self._modules = {name: module for name, module in sys.modules.copy().items() if _is_users(module)}
        self._specs = {name: vars(module).get("__spec__") for name, module in self._modules.items()}
        self._defined = {
            name: list(_defined_in(vars(module), name)) for name, module in self._modules.items()
        }
        self._code = {
            name: [each.__code__ for each in defined if type(each) is FunctionType]
            for name, defined in self._defined.items()
        }

    def reloaded_since(self, earlier: "UserModules") -> bool:
        """Whether any code has changed. `importlib.reload` makes a new spec, and %autoreload may not.

        The files' times are no guide: an edit must not reach a training that is under way.
        """
        return any(
            self._specs[name] is not earlier._specs[name] or self._code[name] != earlier._code[name]
            for name in self._specs.keys() & earlier._specs.keys()
        )

    def packed_with_variables(self, work: Any) -> tuple[bytes, bytes]:
        """Pickles the work, and the variables of the user's modules that it can reach."""
        reach = _Reach()
        pickled = reach.packed(work)
        return pickled, reach.packed(self._variables(reach))

    def _variables(self, reach: "_Reach") -> list[Variable]:
        found: dict[tuple[int, str], Variable | None] = {}
        known = None
        while known != (known := (len(reach.modules), len(reach.names))):  # a variable may lead to more
            for name in self._modules.keys() & (reach.modules | reach.names):
                reach.names.update(*map(_names_in, self._code[name]))
                for variable in self._variables_of(name, reach):
                    if (place := (id(variable[0]), variable[1])) not in found:
                        found[place] = variable if reach.can_send(variable) else None
        return list(filter(None, found.values()))

    def _variables_of(self, module: str, reach: "_Reach") -> Iterator[Variable]:
        # What a module assigns by itself is its state, such as a flag that says that a model is loaded.
        state = set().union(*map(_assigned_names, self._code[module]))
        for holder in (self._modules[module], *self._defined[module]):
            if type(holder) is FunctionType:
                if holder.__defaults__ and not _is_plain(holder.__defaults__):
                    yield holder, "__defaults__", holder.__defaults__
                continue
            for name, value in list(vars(holder).items()) if not isinstance(holder, EnumMeta) else ():
                is_wanted = name in reach.names or (_is_plain(value) and not name.startswith("_"))
                if not is_wanted or name in state or name.startswith("__"):
                    continue
                if not _is_code(value) or _may_be_swapped_in(value, name, module):
                    yield holder, name, value
                else:
                    reach.note(value)


class _Reach:
    """The modules and the names that pickled objects refer to."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.names: set[str] = set()

    def note(self, value: Any) -> None:
        if isinstance(value, CodeType):
            self.names |= _names_in(value)
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, FunctionType | type):
            self.modules.update(each.__module__ for each in getattr(value, "__mro__", [value]))

    def packed(self, value: Any) -> bytes:
        reach, file = self, io.BytesIO()

        class NotingPickler(Pickler):
            def reducer_override(self, value: Any) -> Any:
                reach.note(value)
                return super().reducer_override(value)

        NotingPickler(file, protocol=5).dump(value)
        return file.getvalue()

    def can_send(self, variable: Variable) -> bool:
        holder, name, value = variable
        try:
            self.packed(variable)
        except Exception as error:
            # A lock or a client is rightly the worker's own, but settings beside one would be lost.
            if isinstance(value, dict | SimpleNamespace | Namespace) or _is_users(_module_of(type(value))):
                warn(
                    f"{holder.__name__}.{name} cannot be sent to worker processes ({error}), so they use it "
                    "as its file makes it. If a cell changes it, make it picklable or pass num_workers=0."
                )
            return False
        return True


def _module_of(kind: type) -> ModuleType | None:
    return sys.modules.get(kind.__module__)


def _is_users(module: Any) -> bool:
    """Whether a module is neither Python's own nor from an installed package."""
    # This goes past getattr, on which lazy modules import things.
    names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    return type(file := names.get("__file__")) is str and _is_users_file(file, str(names.get("__name__")))


@functools.cache
def _is_users_file(file: str, name: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_installed and name.partition(".")[0] not in ("nbloader", "__main__", "torch")


def _defined_in(names: Mapping[str, Any], module: str, level: int = 0) -> Iterator[Any]:
    """Yields a module's own functions and classes, and those within them."""
    for value in list(names.values()) if level < _MOST_LEVELS else ():
        kind = type(value)
        if kind in (staticmethod, classmethod, property):
            yield from _defined_in({"": value.fget if kind is property else value.__func__}, module, level)
        elif (kind is FunctionType or issubclass(kind, type)) and value.__module__ == module:
            yield value
            yield from _defined_in(vars(value), module, level + 1)  # a decorator's has the function it wraps


@functools.lru_cache(maxsize=2**14)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=2**14)
def _assigned_names(code: CodeType) -> frozenset[str]:
    """Returns the globals that code assigns, and the attributes that it assigns on a class."""
    steps = list(dis.get_instructions(code))
    return frozenset(
        step.argval
        for before, step in zip([None, *steps], steps, strict=False)
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_ATTR" and before and _may_be_class(before))
    )


def _may_be_class(load: dis.Instruction) -> bool:
    name = load.argval[-1] if isinstance(load.argval, tuple) else load.argval
    return name == "cls" or (
        load.opname == "LOAD_GLOBAL" and str(name)[:1].isupper() and not str(name).isupper()
    )


def _is_code(value: Any) -> bool:
    return (
        isinstance(value, ModuleType | type)
        or hasattr(type(value), "__get__")
        or hasattr(value, "__wrapped__")
    )


def _may_be_swapped_in(code: Any, name: str, module: str) -> bool:
    """Whether a function or class was defined elsewhere or by another name, so a cell may have set it."""
    if getattr(code, "__module__", None) == "__main__":
        return True
    is_importable = isinstance(code, FunctionType | type) and "<" not in code.__qualname__
    return is_importable and (code.__module__, code.__name__) != (module, name)


def _is_plain(value: Any, level: int = 0) -> bool:
    if type(value) not in (tuple, list, dict):
        return value is None or type(value) in (bool, int, float, str)
    if level == _MOST_LEVELS or not 0 < len(value) <= _MOST_ITEMS:
        return False
    parts = [*value, *value.values()] if type(value) is dict else value
    return all(_is_plain(part, level + 1) for part in parts)
