"""Fuses a layer's residual sum with the norm that follows it.

The layer's `forward` is edited. Where it has `h = a + b`, and its next call is `self.norm(h)`, one op gives
both. If that norm has a hook, or cannot serve the call, the sum and the norm run apart as they do in stock.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from torch_mmops.transformers.core import hooks, modes, modules, source
from torch_mmops.transformers.core.patch import Found, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import is_current
from torch_mmops.transformers.layers import layer_norms, norms

KIND = None

_NORMED = "_mmops_normed"
_FACTS = "shape", "size", "dtype", "device"
_LAZY = ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp


def _are_alike(a: Any, b: Any) -> bool:
    """Whether `a + b` is a plain sum, and contiguous as ours is."""
    if not type(a) is Tensor is type(b) or a.is_nested or b.is_nested:
        return False
    return a.is_contiguous() and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _add_and_normalise(norm: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Returns `norm(a + b)` and `a + b`."""
    cls = type(norm)
    is_ours = hasattr(cls, "_mmops_of_sum") and cls.forward is cls._mmops_subclass.forward
    is_served = is_ours and modes.current(sees_capture=False) == modes.EAGER and not hooks.is_watched(norm)
    if is_served and _are_alike(a, b) and is_current(norm) and (both := cls._mmops_of_sum(norm, b, a)):
        return both
    total = a + b
    return norm(total), total


def _escapes(total: str, later: list[ast.stmt], call: ast.Call) -> bool:
    """Whether these statements may give the sum to other code than `call` and arithmetic.

    The fused op gives the sum and its norm side by side. So the gradient at the sum itself, which that code
    might ask for, lacks what comes through the norm.
    """
    names = {total}
    for statement in later:
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        assigned = {target.id for target in targets if isinstance(target, ast.Name)}
        value = getattr(statement, "value", None)
        if len(assigned) == len(targets) > 0 and isinstance(value, ast.Name) and value.id in names:
            names |= assigned
            continue
        for node in ast.walk(statement):
            is_harmless = node is call or isinstance(node, ast.BinOp) or getattr(node, "attr", "") in _FACTS
            used = [part for part in ast.iter_child_nodes(node) if getattr(part, "id", None) in names]
            if not is_harmless and any(isinstance(getattr(part, "ctx", None), ast.Load) for part in used):
                return True
        names -= assigned
    return False


def _first_call(statement: ast.stmt) -> ast.Call | None:
    """Returns the call that a simple statement surely makes first."""
    nodes = list(ast.walk(statement))
    if not isinstance(statement, (ast.Assign, ast.Return)) or any(isinstance(node, _LAZY) for node in nodes):
        return None
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    return min(calls, key=lambda call: (call.end_lineno, call.end_col_offset), default=None)


def _sums(forward: ast.FunctionDef) -> Iterator[tuple[Any, ast.Call, str]]:
    """Yields each sum whose next use is a call of a part: its statement, that call and the part's name."""
    for place, statement in enumerate(forward.body):
        match statement:
            case ast.Assign([ast.Name(total)], ast.BinOp(_, ast.Add(), _)):
                names = {total}
            case _:
                continue
        for later in forward.body[place + 1 :]:
            match later, _first_call(later):
                case ast.Assign([ast.Name(alias)], ast.Name(name)), _ if name in names:
                    names.add(alias)
                    continue
                case _, ast.Call(ast.Attribute(ast.Name("self"), part), [ast.Name(name)], []) as call if (
                    name in names and not _escapes(total, forward.body[place + 1 :], call)
                ):
                    yield statement, call, part
            break


def _edit(parts: tuple[str, ...], forward: ast.FunctionDef) -> dict[str, Any]:
    normed = set()
    for statement, call, part in list(_sums(forward)):
        if part in parts:
            arguments = [call.func, statement.value.left, statement.value.right]
            statement.value = ast.Call(ast.Name("_mmops_add_and_normalise", ast.Load()), arguments, [])
            statement.targets = [ast.Tuple([ast.Name(_NORMED, ast.Store()), *statement.targets], ast.Store())]
            normed.add(call)

    class WithResult(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return ast.Name(_NORMED, ast.Load()) if node in normed else self.generic_visit(node)

    WithResult().visit(forward)
    return {"_mmops_add_and_normalise": _add_and_normalise}


@recipe
def fused_sums(parts: tuple[str, ...]) -> Patch:
    """`parts` names the norms."""
    return Patch(KIND, edits={"forward": partial(_edit, parts)}, needed_by=(norms.KIND,))


def _is_norm(part: nn.Module | None) -> bool:
    with suppress(Unfit):
        return part is not None and (layer_norms.fits(part) or any(norms.recognise(part)))
    return False


def _writes_in_place(forward: ast.FunctionDef) -> bool:
    """Our backward needs the sum as it was, where stock's may have saved a copy."""
    nodes = list(ast.walk(forward))
    has_method = any(isinstance(node, ast.Attribute) and node.attr.endswith("_") for node in nodes)
    is_store = any(isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) for node in nodes)
    return has_method or is_store or any(isinstance(node, ast.AugAssign) for node in nodes)


def recognise(module: nn.Module) -> Found:
    """The edit keeps the meaning of the code whatever the module computes, so no probe is needed."""
    own = modules.own_class(module)
    names = source.names_in(own.forward)
    # The merge and attention have edits of their own.
    if names.isdisjoint({"masked_scatter", "arange"}) and any(
        _is_norm(module._modules.get(name)) for name in names
    ):
        forward = source.tree(own.forward)
        parts = sorted({part for *_, part in _sums(forward) if _is_norm(module._modules.get(part))})
        if parts and not _writes_in_place(forward):
            yield module, fused_sums(tuple(parts))
