"""Finds a loop in its source and the batch among its items, through `enumerate`, `zip` and generators."""

import ast
import gc
import inspect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from types import CellType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any

from nbloader.delivery.adapting import LoopUsage
from nbloader.delivery.batches import Path
from nbloader.notebook.loops.syntax import (
    Comprehension,
    LoopSyntax,
    Tree,
    binds,
    loads,
    loops_in,
    parse,
    spans,
)
from nbloader.notebook.loops.usage import LoopBody, is_read_elsewhere, is_seen_by_other_code
from nbloader.notebook.loops.values import UNKNOWN, Names, code_of, value_of

_MAKERS = {("nbloader.api", "load"), ("nbloader.delivery.wrapping", "wrap")}
_MOST_WRAPPERS = 8
_PLAIN_HOLDERS = (dict, list, tuple, FrameType, CellType, GeneratorType, CoroutineType)


@dataclass(frozen=True)
class BatchOrigin:
    """What hands a loop its batches: a loader, or a running generator that passes them on."""

    loader: Any = UNKNOWN
    iterator: Any = UNKNOWN  # the loader's
    generator: FrameType | None = None
    path: Path = ()  # from an item that it gives to the batch

    @property
    def code(self) -> CodeType | None:
        return self.generator.f_code if self.generator else None

    def path_in(self, iterable: ast.expr, names: Names) -> Path | None:
        """Returns the path from an iterable's item to the batch, if it surely comes from here unchanged."""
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

    def path_at_run_time(self) -> Path | None:
        """Returns that path from the objects that hold the generator, whatever the expression was.

        An expression such as `Meter().every(loader)` cannot be read without running it. No Python code lies
        between the loop and the generator, so only built-in iterators such as `map` could alter its items.
        """
        owners = gc.get_referrers(self.generator) if self.generator else []
        running = [each for each in owners if type(each) is GeneratorType and each.gi_frame is self.generator]
        if len(running) != 1:
            return None
        iterator: Any = running[0]
        path = self.path
        for _ in range(_MOST_WRAPPERS):
            wrappers = _wrappers_of(iterator)
            if not wrappers:
                return path
            if len(wrappers) > 1 or type(wrappers[0]) not in (enumerate, zip, itertools.islice):
                return None
            if type(wrappers[0]) is not itertools.islice:
                inner = wrappers[0].__reduce__()[1]
                parts = inner if type(wrappers[0]) is zip else [UNKNOWN, inner[0]]
                if (step := _only(() if part is iterator else None for part in parts)) is None:
                    return None
                path = (*step, *path)
            iterator = wrappers[0]
        return None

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


def _wrappers_of(iterator: Any) -> list[Any]:
    """Returns the objects written in C that hold an iterator, and so might be drawing from it."""
    holders = gc.get_referrers(iterator)
    # zip and map keep their iterators in a tuple.
    tuples = [each for each in holders if type(each) is tuple]
    holders += gc.get_referrers(*tuples) if tuples else []
    found = {id(each): each for each in holders if not isinstance(each, _PLAIN_HOLDERS)}
    return [each for each in found.values() if not _is_pure_python(type(each))]


def _is_pure_python(kind: type) -> bool:
    return all(
        each is object or "__dict__" in vars(each) or "__slots__" in vars(each) for each in kind.__mro__[-2:]
    )


@dataclass(frozen=True)
class PassThrough:
    """A generator's loop that only passes each batch on, as a progress bar's does."""

    path: Path  # from what it yields to the batch


def read_loop(source: str, line: int, names: Names, origin: BatchOrigin) -> LoopUsage | PassThrough | None:
    """Returns what the loop that starts at this line does with the batches, or None where that is unclear."""
    tree = parse(source)
    # What takes items at this line, each with its iterable. A `yield from` has no loop.
    takers: list[tuple[LoopSyntax | None, ast.expr]] = [
        (loop, loop.iterable)
        for loop in loops_in(tree)
        if spans(loop.node, loop.iterable if isinstance(loop.node, ast.For) else loop.node, line)
    ]
    takers += [
        (None, node.value)
        for node in tree.nodes
        if isinstance(node, ast.YieldFrom) and spans(node, node, line)
    ]
    paths = [(loop, origin.path_in(iterable, names)) for loop, iterable in takers]
    if len(paths) == 1 and paths[0][1] is None and _is_only_taker(tree, line):
        paths = [(paths[0][0], origin.path_at_run_time())]
    found = [(loop, path) for loop, path in paths if path is not None]
    if len(found) != 1:
        return None
    loop, path = found[0]
    return _read(loop, path, tree, names) if loop else PassThrough(path)


def _is_only_taker(tree: Tree, line: int) -> bool:
    """Tells whether the line is free of comprehensions that `loops_in` leaves out, which may be running."""
    here = [node for node in tree.nodes if isinstance(node, Comprehension) and spans(node, node, line)]
    return all(len(node.generators) == 1 and not node.generators[0].ifs for node in here)


def _read(loop: LoopSyntax, path: Path, tree: Tree, names: Names) -> LoopUsage | PassThrough | None:
    target = loop.target
    while path and isinstance(target, ast.Tuple | ast.List):
        if path[0] >= len(target.elts) or any(isinstance(each, ast.Starred) for each in target.elts):
            return None
        target, path = target.elts[path[0]], path[1:]
    if isinstance(target, ast.Name) and (yielded := _yielded_at(target.id, loop, tree, names)) is not None:
        return PassThrough(yielded + path)
    return None if path else LoopBody(loop, tree, names).usage_of(target, loop.body)


def _yielded_at(name: str, loop: LoopSyntax, tree: Tree, names: Names) -> Path | None:
    """Returns where the variable is in what the loop yields, if yielding it is all that is done with it."""
    reads = loads(name, loop.body)
    if len(reads) != 1:
        return None
    user = tree.parent[reads[0]]
    path: Path = ()
    if isinstance(user, ast.Tuple) and not any(isinstance(each, ast.Starred) for each in user.elts):
        path, user = (user.elts.index(reads[0]),), tree.parent[user]
    if not isinstance(user, ast.Yield) or any(binds(name, step) for step in loop.body):
        return None
    return (
        None
        if is_read_elsewhere(name, loop, tree) or is_seen_by_other_code(name, loop, tree, names)
        else path
    )
