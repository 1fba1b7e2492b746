"""Digests that say whether a job is the one that was begun, also after the kernel was restarted."""

import copyreg
import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from nbloader.sources.boxes import Boxes
from nbloader.sources.index import Index

#: What Python or a decorator notes about a class. It says where the class was typed, not what it does.
_BOOKKEEPING = ("__doc__", "__module__", "__firstlineno__", "__slotnames__", "__annotations__", "_abc_impl")


def source_fingerprint(indexes: list[Index]) -> str:
    """Returns a digest of the files, labels and splits. Begun jobs hold it, so it must never change."""
    digest = hashlib.sha256()
    for index in indexes:
        labels = index.labels
        arrays = [labels.offsets, labels.corners, labels.labels] if isinstance(labels, Boxes) else [labels]
        # The first release had no names for the entries of a vector.
        classes = () if isinstance(labels, np.ndarray) and labels.ndim > 1 else index.classes
        if index.masks is not None:
            arrays += [index.masks.objects.versions, np.frombuffer(index.masks.objects.keys.text, np.uint8)]
        if isinstance(labels, Boxes) and labels.outlines is not None:
            digest.update(function_fingerprint(labels.outlines.tolist()).encode())
        digest.update(ascii((index.split, classes, index.fingerprint)).encode())
        for array in (index.objects.versions, *arrays):
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def function_fingerprint(function: Any) -> str:
    """Returns a digest of a function's code and of all that it uses, such as variables or a model's weights.

    A pickle will not do, since it holds the cell's file name, line numbers and the order of sets.
    """
    return _Digests().of(function).hex()


class _Digests:
    """Digests any value, and each object only once, so that cycles end."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, bytes]] = {}  # with each value, so that its id stays its own

    def of(self, value: Any) -> bytes:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return _digest(ascii(value).encode())
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself"
            parts = [type(value).__qualname__.encode(), *self._parts(value)]
            self._known[id(value)] = value, _digest(b"".join(parts))
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, set | frozenset):
            yield from sorted(map(self.of, value))
        elif isinstance(value, torch.Tensor):
            flat = value.as_subclass(torch.Tensor).detach().cpu().to_dense().flatten().contiguous()
            yield self.of((str(value.dtype), *value.shape))
            yield _digest(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield self.of((str(value.dtype), *value.shape))
            yield _digest(value.tobytes())
        else:
            yield from map(self.of, _contents(value))


def _digest(data: Any) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _contents(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:  # sorted, where it can be: one that was made from a set has no fixed order
        return sorted(value.items()) if all(type(key) is str for key in value) else list(value.items())
    if isinstance(value, ModuleType):
        is_users = value.__name__ != "__main__" and _is_users(value.__name__)
        file = Path(getattr(value, "__file__", None) or "")
        return [value.__name__, file.read_bytes() if is_users and file.is_file() else None]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return _function_contents(value)
    if isinstance(value, type):
        if not _is_users(value.__module__):
            return [value.__module__, value.__qualname__]
        return [
            value.__bases__,
            {name: each for name, each in vars(value).items() if name not in _BOOKKEEPING},
        ]
    if isinstance(value, property):
        return [value.fget]
    try:
        if "__wrapped__" in dir(value):  # staticmethod, lru_cache and their kin
            return [value.__wrapped__]
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # a lock or a connection, which its type alone stands for
        return []
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _function_contents(function: FunctionType) -> list[Any]:
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            closure.append(cell.cell_contents)
    if not _is_users(function.__globals__.get("__name__")):
        # A decorator's closure holds the user's function.
        return [function.__module__, function.__qualname__, closure]
    used = {
        name: function.__globals__[name]
        for name in _names_in(function.__code__) & function.__globals__.keys()
    }
    return [function.__code__, function.__defaults__, function.__kwdefaults__, closure, used]


def _names_in(code: CodeType) -> set[str]:
    """Returns the global names that code reads. `co_names` has attributes too, as in `sample.image`."""
    names = {
        each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    return names.union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _is_users(module_name: str | None) -> bool:
    """Tells whether a module is the user's. Python's own and installed packages go by their names."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return (
        file is not None
        and not file.startswith(sysconfig.get_path("stdlib"))
        and {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
        and module.__name__.partition(".")[0] != "nbloader"
    )
