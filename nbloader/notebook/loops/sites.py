"""Finds where the code of a failed cell took its batch from a loader, in that cell or in an earlier one."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from nbloader.loader.dataset import ImageDataset
from nbloader.notebook.loops import frames, syntax
from nbloader.notebook.loops.values import Names, value_of

_MOST_EARLIER_CELLS = 20


@dataclass(frozen=True)
class BatchSite:
    """Holds a statement that took a batch from a loader, and the frame that later failed."""

    loader: DataLoader
    name: str
    target: ast.expr
    statement: ast.For | ast.Assign
    frame: FrameType
    line: int  # the one that failed
    autowrap_is_on: bool

    @property
    def variables(self) -> dict[str, Any]:
        """The variables that the batch went into, in order, with their values."""
        names = frames.names_in(self.frame)
        nodes = [node for node in ast.walk(self.target) if isinstance(node, ast.Name)]
        return {node.id: value_of(node, names) for node in nodes}

    @property
    def is_counted(self) -> bool:
        return isinstance(self.statement, ast.For) and bool(syntax.loads("enumerate", [self.statement.iter]))

    @property
    def batch_target(self) -> ast.expr:
        """What the batch is assigned to, without the count that `enumerate` puts before it."""
        return self.target.elts[-1] if self.is_counted and isinstance(self.target, ast.Tuple) else self.target

    @property
    def whole_batches(self) -> list[Any]:
        """The batch, where a variable holds all of it and not one part."""
        if not isinstance(target := self.batch_target, ast.Name):
            return []
        value = self.variables[target.id]
        is_pair = self.is_counted and target is self.target and isinstance(value, tuple)
        return list(value[1:]) if is_pair else [value]

    @property
    def ours(self) -> ImageDataset | None:
        """The dataset, where the loader is one that flags can change."""
        dataset = getattr(self.loader, "dataset", None)
        return dataset if hasattr(self.loader, "spec") and isinstance(dataset, ImageDataset) else None

    @property
    def second_field(self) -> str:
        return "mask" if self.ours is not None and self.ours.index.masks is not None else "label"


def sites_in(frame: FrameType, line: int, cell: Names, autowrap_is_on: bool) -> Iterator[BatchSite]:
    """Yields the statements from which a frame that failed at this line may have its batch."""
    tree, names = syntax.parse(frames.source_of(frame)), frames.names_in(frame)
    own = [node for node in reversed(tree.nodes) if _may_have_run(node, line)]
    earlier = list(_earlier_statements(frame, tree, line))
    for node in (*own, *earlier):
        if isinstance(node, ast.For):
            target, source = node.target, node.iter
        elif isinstance(node, ast.Assign) and syntax.loads("next", [node.value]):
            target, source = node.targets[0], node.value
        else:
            continue
        for part in _parts_and_iterators(source, [*own, *earlier]):
            value = value_of(part, names)
            is_bar = any(each.__name__ == "tqdm" for each in type(value).__mro__)
            loader = getattr(value, "iterable", None) if is_bar else value
            if isinstance(loader, DataLoader):
                # The fix is typed in a cell, so the cell's name for the loader is the one to use.
                known = (name for name, held in cell.items() if held is loader and name[0] != "_")
                here = "loader" if is_bar else ast.unparse(part)
                name = here if cell.get(here) is loader else next(known, here)
                yield BatchSite(loader, name, target, node, frame, line, autowrap_is_on)


def _may_have_run(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.For):
        return syntax.spans(node, node, line)
    return isinstance(node, ast.Assign) and node.lineno <= line


def _earlier_statements(frame: FrameType, tree: syntax.Tree, line: int) -> Iterator[ast.stmt]:
    """Yields, latest first, the statements of earlier cells whose variables nothing has assigned since."""
    history = frame.f_globals.get("_ih")
    if frame.f_code.co_name != "<module>" or not isinstance(history, list):
        return
    assigned = {name.id for name in _assigned_in(tree.nodes[0]) if name.lineno < line}
    is_current = bool(history) and history[-1].strip() == frames.source_of(frame).strip()
    for source in reversed(history[: len(history) - is_current][-_MOST_EARLIER_CELLS:]):
        for node in reversed(list(ast.iter_child_nodes(syntax.parse(source).nodes[0]))):
            if isinstance(node, ast.For | ast.Assign):
                target = node.target if isinstance(node, ast.For) else node.targets[0]
                if not any(name.id in assigned for name in _assigned_in(target)):
                    yield node
            if not isinstance(node, syntax.Function):
                assigned |= {name.id for name in _assigned_in(node)}


def _assigned_in(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]


def _parts_and_iterators(source: ast.expr, statements: list[ast.AST]) -> Iterator[ast.AST]:
    """Yields an expression's parts, and for a name that was assigned `iter(loader)`, those of that call."""
    for part in ast.walk(source):
        yield part
        for node in statements if isinstance(part, ast.Name) else ():
            match node:
                case ast.Assign(
                    targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id="iter")) as call
                ):
                    if name == ast.unparse(part):
                        yield from ast.walk(call)
