"""What the fusions across modules share.

Each edits a `forward`, so that it calls a function of ours in place of a few of its steps. That function runs
one op if it can, and otherwise those steps. So an edit keeps the meaning of any code, and needs no probe.
"""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from torch_mmops.transformers.core import hooks, modes
from torch_mmops.transformers.core.subclasses import is_current

MODES = frozenset({modes.EAGER, modes.COMPILED})
"""A compiler cannot see into our ops, so it needs their fusions too."""

_LAZY = ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp


class Norm(NamedTuple):
    """The arguments with which one op of ours does all that a norm's module would."""

    weight: Any
    bias: Any
    eps: float
    offset: float
    centres: bool


def is_ordinary(x: Any) -> bool:
    return (type(x) is Tensor or modes.is_exported_tensor(x)) and not x.is_nested


def ask(module: Any, method: str, *args: Any) -> Any:
    """Returns the answer of a patch's special method, if calling the module would run that patch and no hook.

    Otherwise it returns None, and the module must be called.
    """
    cls = type(module)
    if not (hasattr(cls, method) and cls.forward is cls._mmops_subclass.forward):
        return None
    mode = modes.current(args[0] if args else None, sees_capture=False)
    is_served = mode in MODES and mode in cls._mmops_special_modes[method]
    if is_served and not hooks.is_watched(module) and is_current(module):
        return getattr(cls, method)(module, *args)
    return None


def norm_of(module: Any, x: Any) -> Norm | None:
    """Returns what `module(x)` would compute, if that is one op of ours and no hook would see the call."""
    return ask(module, "_mmops_norm_of", x) if is_ordinary(x) else None


def writes_in_place(forward: ast.FunctionDef) -> bool:
    """Whether it may change a tensor. A fusion reads one at another time than stock, or saves another."""
    nodes = list(ast.walk(forward))
    has_method = any(isinstance(node, ast.Attribute) and node.attr.endswith("_") for node in nodes)
    has_out = any(isinstance(node, ast.keyword) and node.arg in ("out", "inplace") for node in nodes)
    is_store = any(isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) for node in nodes)
    return has_method or has_out or is_store or any(isinstance(node, ast.AugAssign) for node in nodes)


def sure_calls(statement: ast.stmt) -> list[ast.Call]:
    """Returns the calls of a simple statement, if it makes each of them exactly once. Otherwise, none."""
    nodes = list(ast.walk(statement))
    if not isinstance(statement, (ast.Assign, ast.Return)) or any(isinstance(node, _LAZY) for node in nodes):
        return []
    return [node for node in nodes if isinstance(node, ast.Call)]


def names_in(node: ast.AST, context: type = ast.expr_context) -> set[str]:
    """Returns the variables that the code names. With `ast.Store`, those that it assigns to."""
    return {
        part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, context)
    }


def reads_of(statements: list[ast.stmt], name: str) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yields each read of the variable's present value in these statements, after the node that holds it."""
    for statement in statements:
        for node in ast.walk(statement):
            for part in ast.iter_child_nodes(node):
                is_read = isinstance(getattr(part, "ctx", None), ast.Load) or isinstance(node, ast.AugAssign)
                if is_read and isinstance(part, ast.Name) and part.id == name:
                    yield node, part
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        if any(name in names_in(target, ast.Store) for target in targets):
            return


def statement(code: str, place: ast.AST) -> Any:
    """Parses one statement, which a traceback will show at that place."""
    (parsed,) = ast.parse(code).body
    for node in ast.walk(parsed):
        ast.copy_location(node, place)
    return parsed


def replace(forward: ast.FunctionDef, replacements: dict[ast.AST, ast.expr]) -> None:
    """Puts these expressions in the places of those nodes, which they may contain."""

    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            self.generic_visit(node)
            return ast.copy_location(replacements[node], node) if node in replacements else node

    Replacer().visit(forward)
