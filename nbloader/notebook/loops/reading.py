"""From source to what a loop needs: a pure function of the text and the values of its names."""

import ast
from dataclasses import dataclass

from nbloader.delivery.adapting import LoopUsage
from nbloader.delivery.batches import Path
from nbloader.notebook.loops.feeders import Feeder
from nbloader.notebook.loops.syntax import LoopSyntax, Tree, binds, loads, loops_in, parse, spans
from nbloader.notebook.loops.uses import Body
from nbloader.notebook.loops.values import Names
from nbloader.notebook.loops.variables import is_out_of_sight, is_read_elsewhere


@dataclass(frozen=True)
class Relay:
    """A generator's loop that only passes each batch on, as a progress bar's does."""

    path: Path  # from what it yields to the batch


def read_loop(source: str, line: int, names: Names, feeder: Feeder) -> LoopUsage | Relay | None:
    """What the loop that starts at this line does with the feeder's batches. None where that is unclear."""
    tree = parse(source)
    readings: list[LoopUsage | Relay | None] = []
    for loop in loops_in(tree):
        header_end = loop.iterable if isinstance(loop.node, ast.For) else loop.node
        if spans(loop.node, header_end, line) and (path := feeder.path_in(loop.iterable, names)) is not None:
            readings.append(_read(loop, path, tree, names))
    for node in tree.nodes:
        is_here = isinstance(node, ast.YieldFrom) and spans(node, node, line)
        if is_here and (path := feeder.path_in(node.value, names)) is not None:  # type: ignore[attr-defined]
            readings.append(Relay(path))
    return readings[0] if len(readings) == 1 else None


def _read(loop: LoopSyntax, path: Path, tree: Tree, names: Names) -> LoopUsage | Relay | None:
    target = loop.target
    while path and isinstance(target, ast.Tuple | ast.List):
        if path[0] >= len(target.elts) or any(isinstance(each, ast.Starred) for each in target.elts):
            return None
        target, path = target.elts[path[0]], path[1:]
    if isinstance(target, ast.Name) and (yielded := _yielded_at(target.id, loop, tree, names)) is not None:
        return Relay(yielded + path)
    return None if path else Body(loop, tree, names).need_of(target, loop.body)


def _yielded_at(name: str, loop: LoopSyntax, tree: Tree, names: Names) -> Path | None:
    """Where the variable is in what the loop yields, if yielding it is all that is done with it."""
    reads = loads(name, loop.body)
    if len(reads) != 1:
        return None
    user = tree.parent[reads[0]]
    path: Path = ()
    if isinstance(user, ast.Tuple) and not any(isinstance(each, ast.Starred) for each in user.elts):
        path, user = (user.elts.index(reads[0]),), tree.parent[user]
    if not isinstance(user, ast.Yield) or any(binds(name, step) for step in loop.body):
        return None
    return None if is_read_elsewhere(name, loop, tree) or is_out_of_sight(name, loop, tree, names) else path
