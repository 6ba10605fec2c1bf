"""Lets an MLP's last product add into the residual stream, where no gradient is wanted.

That writes to the stream, so it is done only right after our own op has made it, before any hook has seen it.
"""

import ast
import re
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_mmops.transformers.core import hooks, modes, modules, source
from torch_mmops.transformers.core.patch import Found, Patch, recipe
from torch_mmops.transformers.layers import fusing, gated_mlp, residuals

KIND = None

# What follows `h = a + b`, and in how many statements.
_ENDINGS = (
    (
        r"(?P<kept>\w+) = (?P<h>\w+); \2 = self\.(?P<norm>\w+)\(\2\); \2 = self\.(?P<mlp>\w+)\(\2\); "
        r"\2 = \1 \+ \2; return \2",
        5,
    ),
    (r"(?P<h>\w+) = \1 \+ self\.(?P<mlp>\w+)\(self\.(?P<norm>\w+)\(\1\)\); return \1", 2),
)
_add_layer_norm_and_shift = torch.ops.mmops._add_layer_norm_and_shift


class Form(NamedTuple):
    line: int
    """That of the first sum."""
    arguments: str
    """The code for those of `_finish`, but the last."""


def _norm_and_sum(module: Any, a: Any, b: Any, bias: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """Returns `module(a + b)` and `a + b + bias`, if one op can give both."""
    norm = fusing.norm_of(module, b)
    if bias is None:
        return residuals.fused_sum(norm, a, b)
    if not (norm and norm.centres and residuals.are_alike(a, b)):
        return None
    fits = (bias.shape, bias.dtype, bias.device) == (a.shape[-1:], a.dtype, a.device)
    return (
        _add_layer_norm_and_shift(b, a, norm.weight, norm.bias, norm.eps, bias)
        if fits and not a.is_meta
        else None
    )


def _add_product(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Returns `total + F.linear(x, weight)`, and may overwrite `total`, which is contiguous."""
    is_alike = x.dtype == total.dtype == weight.dtype and (*x.shape[:-1], len(weight)) == total.shape
    if not (is_alike and fusing.is_ordinary(x) and x.dim() > 1):
        return total + F.linear(x, weight)
    total.flatten(0, -2).addmm_(x.flatten(0, -2), weight.t())
    return total


def _finish(norm: Any, mlp: Any, a: Any, b: Any) -> Tensor | None:
    """Returns `h + mlp(norm(h))` for `h = a + b`, or None if stock's steps must run."""
    if torch.is_grad_enabled() or not modes.is_eager() or modes.is_transformed():
        return None
    halves = fusing.ask(mlp, "_mmops_halves")
    if halves is None or not hooks.is_plain_linear(halves[1]):
        return None
    front, down = halves
    both = _norm_and_sum(norm, a, b, modules.tensor(down, "bias"))
    return both and _add_product(both[1], front(both[0]), modules.tensor(down, "weight"))


def _form_of(forward: ast.FunctionDef) -> Form | None:
    """Looks for the steps with which most layers end, in either of their usual spellings."""
    for spelling, count in _ENDINGS:
        match forward.body[-count - 1 :]:
            case [ast.Assign([ast.Name(h)], ast.BinOp(ast.Name(a), ast.Add(), b)) as first, *rest] if (
                a not in fusing.names_in(b, ast.Store)
            ):
                found = re.fullmatch(spelling, "; ".join(map(ast.unparse, rest)))
                if found and found["h"] == h != found.groupdict().get("kept"):
                    return Form(first.lineno, f"self.{found['norm']}, self.{found['mlp']}, {a}")
    return None


def _edit(form: Form, forward: ast.FunctionDef) -> dict[str, Any]:
    """The first sum may by now be a call that `residuals` has put there. Its last term is computed once."""
    first: Any = [statement for statement in forward.body if statement.lineno == form.line][-1]
    term = first.value.right if isinstance(first.value, ast.BinOp) else first.value.args[-1]
    fusing.replace(forward, {term: ast.Name("_mmops_term", ast.Load())})
    keeping = fusing.statement("_mmops_term = None", first)
    keeping.value = term
    code = f"if (_mmops_out := _mmops_finish({form.arguments}, _mmops_term)) is not None: return _mmops_out"
    place = forward.body.index(first)
    forward.body[place : place + 1] = (
        keeping,
        fusing.statement(code, first),
        first,
        fusing.statement("del _mmops_term", first),
    )
    return {"_mmops_finish": _finish}


@recipe
def adding_product(form: Form) -> Patch:
    return Patch(KIND, fusion=partial(_edit, form), needed_by=(gated_mlp.KIND,))


def recognise(module: nn.Module) -> Found:
    if any(residuals.recognise(module)):
        forward = source.tree(modules.own_class(module).forward)
        is_one_to_a_line = len({statement.lineno for statement in forward.body}) == len(forward.body)
        if is_one_to_a_line and (form := _form_of(forward)):
            yield module, adding_product(form)
