"""The user's own modules, which a worker imports from their files and which change under a running kernel."""

import dis
import functools
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

#: Each module's variables that hold plain values.
Settings = Mapping[str, Mapping[str, Any]]

_MOST_ITEMS, _MOST_LEVELS = 1000, 4  # beyond these a value is data, not a setting


def is_users(module: Any) -> bool:
    """As against Python's own and installed packages."""
    # Past getattr, on which lazy modules import things.
    names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    return type(file := names.get("__file__")) is str and _is_users_file(file, str(names.get("__name__")))


@functools.cache
def _is_users_file(file: str, name: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_installed and name.partition(".")[0] not in ("nbloader", "__main__", "torch")


_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class UserModules:
    """As they stand in this process when a pass starts."""

    def __init__(self) -> None:
        modules = {name: vars(module) for name, module in sys.modules.copy().items() if is_users(module)}
        self._specs = {name: names.get("__spec__") for name, names in modules.items()}
        self._code = {name: list(_code_in(names, name)) for name, names in modules.items()}
        self.settings = {name: _settings_in(names, self._code[name]) for name, names in modules.items()}

    def reloaded_since(self, earlier: "UserModules") -> bool:
        """`importlib.reload` makes a new spec, and %autoreload may only swap a function's code.

        The files' times are no guide: an edit must not reach a training that is under way.
        """
        return any(
            self._specs[name] is not earlier._specs[name] or self._code[name] != earlier._code[name]
            for name in self._specs.keys() & earlier._specs.keys()
        )


def adopt(settings: Settings) -> None:
    """In a worker: gives the modules that it has imported the values that they have in its parent."""
    for name, values in settings.items():
        if name in sys.modules:
            vars(sys.modules[name]).update(values)


def _code_in(names: Mapping[str, Any], module: str, level: int = 0) -> Iterator[CodeType]:
    for value in list(names.values()) if level < _MOST_LEVELS else ():
        kind = type(value)
        if kind is FunctionType and value.__module__ == module:
            yield value.__code__
            yield from _code_in(vars(value), module, level + 1)  # a decorator's has the function it wraps
        elif kind in (staticmethod, classmethod, property):
            yield from _code_in({"": value.fget if kind is property else value.__func__}, module, level)
        elif issubclass(kind, type) and value.__module__ == module:
            yield from _code_in(vars(value), module, level + 1)


def _settings_in(names: Mapping[str, Any], code: list[CodeType]) -> dict[str, Any]:
    # What a module assigns by itself is its state, such as a flag that says that a model is loaded.
    state = set().union(*map(_assigned_globals, code))
    public = ((name, value) for name, value in list(names.items()) if not name.startswith("_"))
    return {name: value for name, value in public if name not in state and _is_plain(value)}


@functools.lru_cache(maxsize=2**14)
def _assigned_globals(code: CodeType) -> frozenset[str]:
    if dis.opmap["STORE_GLOBAL"] not in code.co_code[::2]:
        return frozenset()
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL")


def _is_plain(value: Any, level: int = 0) -> bool:
    if type(value) not in (tuple, list, dict):
        return value is None or type(value) in (bool, int, float, str)
    if level == _MOST_LEVELS or not 0 < len(value) <= _MOST_ITEMS:  # an empty one may be a worker's cache
        return False
    parts = [*value, *value.values()] if type(value) is dict else value
    return all(_is_plain(part, level + 1) for part in parts)
