"""Says how to mend a cell that failed on the form of its batch."""

import ast
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbloader.delivery.adapting import LoopUsage
from nbloader.delivery.batches import is_image, parts_of, roles_in
from nbloader.errors import NbloaderError
from nbloader.notebook.loops import frames, syntax
from nbloader.notebook.loops.uses import Body
from nbloader.notebook.loops.values import Names, value_of
from nbloader.notebook.patching import is_plain

_WRONG_COUNT = re.compile(r"(too many|not enough) values to unpack \(expected (\d+)")
_WRONG_TYPE = re.compile(r"\b(list|tuple|dict|str)\b")


@dataclass(frozen=True)
class _Site:
    """A place where a failing frame took a batch from a loader."""

    loader: DataLoader
    name: str
    target: ast.expr
    statement: ast.For | ast.Assign
    frame: FrameType
    line: int  # the one that failed


def hint_for(error: BaseException, autowrap_is_on: bool) -> str | None:
    if isinstance(error, NbloaderError) or not isinstance(error, AttributeError | TypeError | ValueError):
        return None
    trail = list(traceback.walk_tb(error.__traceback__))
    theirs = [(frame, line) for frame, line in trail if frames.package_of(frame) not in ("IPython", "torch")]
    cell = next((frame.f_globals for frame, _ in theirs if frame.f_code.co_name == "<module>"), {})
    for site in (site for frame, line in reversed(theirs) for site in _sites(frame, line, cell)):
        if found := _wrong_count(site, error, trail[-1][0]) or _wrong_part(site, error, theirs):
            cause, fields = found
            return f"{cause} {_fix(site, fields, not autowrap_is_on and _is_adaptable(site, error))}"
    return None


def _sites(frame: FrameType, line: int, cell: Names) -> Iterator[_Site]:
    tree, names = syntax.parse(frames.source_of(frame)), frames.names_in(frame)
    for node in reversed(tree.nodes):
        if isinstance(node, ast.For) and syntax.spans(node, node, line):
            target, source = node.target, node.iter
        elif isinstance(node, ast.Assign) and node.lineno <= line and syntax.loads("next", [node.value]):
            target, source = node.targets[0], node.value
        else:
            continue
        for part in ast.walk(source):
            value = value_of(part, names)
            is_bar = any(each.__name__ == "tqdm" for each in type(value).__mro__)
            loader = getattr(value, "iterable", None) if is_bar else value
            if isinstance(loader, DataLoader):
                # The fix is typed in a cell, so the cell's name for the loader is the one to use.
                known = (name for name, held in cell.items() if held is loader and name[0] != "_")
                own = "loader" if is_bar else ast.unparse(part)
                name = own if cell.get(own) is loader else next(known, own)
                yield _Site(loader, name, target, node, frame, line)


def _wrong_count(site: _Site, error: BaseException, raised_in: FrameType) -> tuple[str, str] | None:
    match = _WRONG_COUNT.match(str(error))
    if not (match and isinstance(error, ValueError) and raised_in is site.frame):
        return None
    variables = {node.id for node in ast.walk(site.target) if isinstance(node, ast.Name)}
    is_unpacking_batch = site.line == site.statement.lineno or any(
        isinstance(node, ast.Assign)
        and node.lineno == site.line
        and getattr(node.value, "id", "") in variables
        for node in ast.walk(site.statement)
    )
    fields = {"2": "image,label", "3": "image,label,key"}.get(match[2])
    if not (is_unpacking_batch and fields):
        return None
    has = "more" if match[1] == "too many" else "fewer"
    if has == "fewer" and not hasattr(site.loader, "spec"):
        return None  # nothing can give what someone else's data set lacks
    return f"The batches of {site.name} have {has} parts than the {match[2]} that this code unpacks.", fields


def _wrong_part(
    site: _Site, error: BaseException, trail: list[tuple[FrameType, int]]
) -> tuple[str, str] | None:
    if isinstance(error, AttributeError):
        culprits = [error.obj] if hasattr(torch.Tensor, error.name or "") else []
    elif isinstance(error, TypeError) and _WRONG_TYPE.search(str(error)):
        culprits = [value for frame, line in trail for value in _values_on(frame, line)]
    else:
        return None
    names = frames.names_in(site.frame)
    held = [value_of(node, names) for node in ast.walk(site.target) if isinstance(node, ast.Name)]
    for value in held:
        roles = list(roles_in(value).values())
        if "image" in roles and len(set(roles)) > 1 and _is_among(value, culprits):
            return (
                f"Each batch of {site.name} is ({', '.join(roles)}), where this code wants a tensor.",
                "image",
            )
    parts = [part for value in held for part in (value, *parts_of(value).values())]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    for part in parts:
        if tensors and set(roles_in(part).values()) == {"key"} and _is_among(part, culprits):
            cause = f"The batches of {site.name} hold file names, where this code wants a tensor."
            if not all(map(is_image, tensors)):
                return cause, "image,label"
            if isinstance(error, AttributeError) and not _comes_after(part, tensors[0], parts):
                return cause, "image,key"
    return None


def _comes_after(value: Any, other: Any, values: list[Any]) -> bool:
    return next(each for each in values if each is value or each is other) is other


def _values_on(frame: FrameType, line: int) -> list[Any]:
    """The variables that the failing line passes to a call or an operator whole."""
    tree, names = syntax.parse(frames.source_of(frame)), frames.names_in(frame)
    users = (
        node
        for node in tree.nodes
        if isinstance(node, ast.Call | ast.BinOp) and syntax.spans(node, node, line)
    )
    return [value_of(child, names) for node in users for child in ast.iter_child_nodes(node)]


def _is_among(value: Any, others: list[Any]) -> bool:
    return any(value is other for other in others)


def _fix(site: _Site, fields: str, autowrap_would_do: bool) -> str:
    parts = tuple(fields.split(","))
    keyword = f"fields={parts if len(parts) > 1 else fields!r}".replace("'", '"')
    if hasattr(site.loader, "spec"):
        return f"Load it with --fields {fields} (in Python, {keyword})."
    wrapping = f"{site.name} = nbloader.wrap({site.name}, {keyword})"
    if not is_plain(site.loader):
        return f"Use {wrapping}."
    if autowrap_would_do:
        return f"Run %autowrap on and then this cell again, or use {wrapping}."
    return f"Run %autowrap on --fields {fields} and then this cell again, or use {wrapping}."


def _is_adaptable(site: _Site, error: BaseException) -> bool:
    """Whether the loop itself shows what it needs, so that no fields have to be named."""
    tree = syntax.parse(frames.source_of(site.frame))
    for loop in syntax.loops_in(tree):
        if loop.node is site.statement:
            need = Body(loop, tree, frames.names_in(site.frame)).need_of(loop.target, loop.body)
            return need.unpacks if isinstance(error, ValueError) else _looks_up_attributes(need)
    return False


def _looks_up_attributes(need: LoopUsage) -> bool:
    return bool(need.attributes) or (need.unpacks and any(map(_looks_up_attributes, need.parts.values())))
