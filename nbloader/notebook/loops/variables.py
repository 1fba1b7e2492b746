"""Whether a loop's variable can be seen from outside the loop's own body."""

import ast
from collections.abc import Iterator

from nbloader.notebook.loops.syntax import Comprehension, Function, LoopSyntax, Tree, binds, loads
from nbloader.notebook.loops.values import Names, globals_reached

_READ_VARIABLES_BY_NAME = {"eval", "exec", "globals", "locals", "vars", "get_ipython"}


def is_out_of_sight(name: str, loop: LoopSyntax, tree: Tree, names: Names) -> bool:
    """Whether code that is not in the loop's body might read or assign the variable while the body runs."""
    if any(loads(each, loop.body) for each in _READ_VARIABLES_BY_NAME):
        return True
    if isinstance(loop.node, Comprehension):
        return False
    scope = tree.scope_of(loop.node)
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            return True
    return isinstance(scope, ast.Module) and name in globals_reached(loop.body, names)


def is_read_elsewhere(name: str, loop: LoopSyntax, tree: Tree) -> bool:
    """Whether the function or cell may read what the loop left in the variable."""
    if isinstance(loop.node, Comprehension):
        return False
    scope = tree.scope_of(loop.node)
    enclosing = [node for node in tree.ancestors(loop.node) if isinstance(node, ast.For | ast.While)]
    since = min(node.lineno for node in [loop.node, *enclosing])
    for load in loads(name, [scope]):
        around = list(_up_to(scope, load, tree))
        if not any(_has_its_own(name, node, child, loop) for node, child in around):
            runs_later = any(isinstance(node, Function) for node, _ in around)
            if runs_later or load.lineno >= since:
                return True
    return False


def _up_to(scope: ast.AST, node: ast.AST, tree: Tree) -> Iterator[tuple[ast.AST, ast.AST]]:
    while (parent := tree.parent[node]) is not scope:
        yield parent, node
        node = parent


def _has_its_own(name: str, node: ast.AST, child: ast.AST, loop: LoopSyntax) -> bool:
    """Whether, in this child of the node, the name has been given a value afresh."""
    if isinstance(node, ast.For):
        return child in node.body and (
            node is loop.node or (binds(name, node.target) and not _holds(node, loop))
        )
    if isinstance(node, Comprehension):
        first = node.generators[0]
        return child is not first and any(binds(name, each.target) for each in node.generators)
    if isinstance(node, Function):
        parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        return child is not node.args and (name in parameters or binds(name, node))
    return False


def _holds(node: ast.AST, loop: LoopSyntax) -> bool:
    return any(each is loop.node for each in ast.walk(node))
