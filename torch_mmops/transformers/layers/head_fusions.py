"""Fuses attention's rotary embedding with the step before it: the heads' norms, or a projection's split.

That step is put off until the rotary embedding, where one op does both.
"""

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from torch_mmops.transformers.core import modes, modules, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, recipe
from torch_mmops.transformers.layers import fusing, norms, rotary

KIND = None

_norm_rotary, _split_rotary = torch.ops.mmops._norm_rotary, torch.ops.mmops._split_rotary
_PENDING = "_mmops_pending"


def _put_off(pending: list[Any], place: int, module: Any, x: Any) -> Any:
    """Returns `module(x)`, or notes that this is still to do and returns `x`."""
    norm = fusing.norm_of(module, x)
    if norm is None or norm.centres or norm.weight is None or x.dim() != 4:
        return module(x)
    pending[place] = module, norm
    return x


def _normalise_and_turn(pending: list[Any], turn: Method, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    if pending[0] and pending[1] and q.dtype == k.dtype:
        tables = rotary.tables_of(turn, q.dim(), q.dtype, cos, sin)
        if tables and not tables.is_interleaved:
            (_, of_q), (_, of_k) = pending
            return (
                _norm_rotary(q, of_q.weight, tables.cos, tables.sin, of_q.eps, of_q.offset),
                _norm_rotary(k, of_k.weight, tables.cos, tables.sin, of_k.eps, of_k.offset),
            )
    q = pending[0][0](q) if pending[0] else q
    k = pending[1][0](k) if pending[1] else k
    return turn(q, k, cos, sin)


def _split_and_turn(turn: Method, qkv: Any, cos: Any, sin: Any) -> Any:
    is_served = modes.is_eager() and fusing.is_ordinary(qkv) and qkv.dim() > 2
    if is_served and (tables := rotary.tables_of(turn, qkv.dim() - 1, qkv.dtype, cos, sin)):
        return _split_rotary(qkv, *tables)
    q, k, v = qkv.unbind(0)
    q, k = turn(q, k, cos, sin)
    return q, k, v


def _turns(forward: ast.FunctionDef, functions: tuple[str, ...]) -> Iterator[tuple[Any, list[Any], str, str]]:
    """Yields each `q, k = function(q, k, cos, sin)`, the earlier statements, last first, and those names."""
    for place, statement in enumerate(forward.body):
        match statement:
            case ast.Assign(
                [ast.Tuple([ast.Name(q), ast.Name(k)])],
                ast.Call(ast.Name(function), [ast.Name(a), ast.Name(b), ast.Name(cos), ast.Name(sin)], []),
            ) if function in functions and (a, b) == (q, k) and len({q, k, cos, sin}) == 4:
                yield statement, forward.body[:place][::-1], q, k


def _norm_call(name: str, earlier: list[Any], parts: tuple[str, ...]) -> ast.Call | None:
    """Returns the call of a norm that gave this variable its value, if it has since only been transposed."""
    for statement in (statement for statement in earlier if name in fusing.names_in(statement)):
        if not isinstance(statement, ast.Assign) or list(map(ast.unparse, statement.targets)) != [name]:
            return None
        value = statement.value
        match value:
            case ast.Call(ast.Attribute(inner, "transpose"), [ast.Constant(1), ast.Constant(2)], []):
                value = inner
        match value:
            case ast.Call(ast.Attribute(ast.Name("self"), part), [x], []) if part in parts:
                return None if isinstance(x, ast.Starred) else value
            case ast.Name(same) if same == name:
                continue
        return None
    return None


def _split(q: str, k: str, earlier: list[Any]) -> tuple[ast.Assign, str] | None:
    """Returns the `q, k, v = x.unbind(0)` whose results have not been used since, and the name of v."""
    used: set[str] = set()
    for statement in earlier:
        match statement:
            case ast.Assign(
                [ast.Tuple([ast.Name(a), ast.Name(b), ast.Name(v)])],
                ast.Call(ast.Attribute(_, "unbind"), [ast.Constant(0)], []),
            ) if (a, b) == (q, k) and v not in (q, k) and used.isdisjoint((q, k, v)):
                return statement, v
        used |= fusing.names_in(statement)
    return None


def _edit(functions: tuple[str, ...], parts: tuple[str, ...], forward: ast.FunctionDef) -> dict[str, Any]:
    """Returns no globals if it has found nothing to fuse."""
    for turn, earlier, q, k in _turns(forward, functions):
        arguments = [ast.unparse(node) for node in (turn.value.func, *turn.value.args)]
        calls: list[Any] = [_norm_call(name, earlier, parts) for name in (q, k)]
        if all(calls):
            for place, call in enumerate(calls):
                put_off = fusing.statement(f"_mmops_put_off({_PENDING}, {place})", call).value
                call.func, call.args = put_off.func, [*put_off.args, call.func, *call.args]
            code = f"_mmops_normalise_and_turn({_PENDING}, {', '.join(arguments)})"
            turn.value = fusing.statement(code, turn).value
            forward.body.insert(0, fusing.statement(f"{_PENDING} = [None, None]", forward))
            return {"_mmops_put_off": _put_off, "_mmops_normalise_and_turn": _normalise_and_turn}
        if found := _split(q, k, earlier):
            (split, v), (function, _, _, cos, sin) = found, arguments
            whole = ast.unparse(split.value.func.value)  # type: ignore[attr-defined]
            forward.body[forward.body.index(split)] = fusing.statement(f"{v} = {whole}", split)
            code = f"{q}, {k}, {v} = _mmops_split_and_turn({function}, {v}, {cos}, {sin})"
            forward.body[forward.body.index(turn)] = fusing.statement(code, turn)
            return {"_mmops_split_and_turn": _split_and_turn}
    return {}


@recipe
def fused_heads(functions: tuple[str, ...], parts: tuple[str, ...]) -> Patch:
    """`functions` names the rotary embeddings, and `parts` the norms."""
    return Patch(KIND, fusion=partial(_edit, functions, parts), needed_by=(rotary.KIND,))


def recognise(module: nn.Module) -> Found:
    own = modules.own_class(module)
    if functions := tuple(name for _, name, _ in rotary.functions_of(own)):
        forward = source.tree(own.forward)
        has_closure = any(
            isinstance(node, (ast.Lambda, ast.FunctionDef)) for node in list(ast.walk(forward))[1:]
        )
        if has_closure or fusing.writes_in_place(forward):
            return
        parts = tuple(name for name, part in modules.children(module).items() if norms.fits(part))
        for _, earlier, q, k in _turns(forward, functions):
            if _split(q, k, earlier) or all(_norm_call(name, earlier, parts) for name in (q, k)):
                yield module, fused_heads(functions, parts)
                return
