"""Runs a layer's learned scale for each channel as one kernel, with the residual sum after it.

ATen does not vectorize a product that broadcasts, and takes three passes for its backward.
"""

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_mmops.transformers.core import modes, modules, source
from torch_mmops.transformers.core.patch import Found, Patch, recipe
from torch_mmops.transformers.layers import fusing, norms, residuals

KIND = None


def _fits(x: Any, scale: Any, residual: Any) -> bool:
    """Whether our op gives the dtype and the layout that stock's would."""
    if not (modes.is_eager() and fusing.is_ordinary(x) and type(scale) in (nn.Parameter, Tensor)):
        return False
    if (scale.shape, scale.dtype, scale.device) != (x.shape[-1:], x.dtype, x.device) or x.dim() == 0:
        return False
    is_dense = x.is_contiguous() and x.is_floating_point()
    return is_dense and (residual is None or residuals.are_alike(residual, x))


def _product(statement: ast.stmt, scales: tuple[str, ...]) -> tuple[str, str] | None:
    """Returns the names in `x = self.scale * x`, which may be under `if self.scale is not None`."""
    match statement:
        case ast.If(test, [inner], []) if found := _product(inner, scales):
            return found if ast.unparse(test) == f"self.{found[1]} is not None" else None
        case ast.Assign([ast.Name(x)], ast.BinOp(left, ast.Mult(), right)):
            factors = {ast.unparse(left), ast.unparse(right)}
            return next(((x, scale) for scale in scales if factors == {x, f"self.{scale}"}), None)
    return None


def _residual(statement: ast.stmt, x: str) -> str | None:
    """Returns the other name in `x = x + residual`."""
    match statement:
        case ast.Assign([ast.Name(total)], ast.BinOp(ast.Name(a), ast.Add(), ast.Name(b))) if total == x:
            return b if a == x != b else a if b == x != a else None
    return None


def _steps(forward: ast.FunctionDef, scales: tuple[str, ...]) -> Iterator[tuple[list[Any], str, str]]:
    """Yields the statements that one op can stand in for, the variable that they set, and its arguments."""
    for statement, following in zip(forward.body, forward.body[1:], strict=False):
        if found := _product(statement, scales):
            x, scale = found
            residual = _residual(following, x)
            yield [statement, following] if residual else [statement], x, f"{x}, self.{scale}, {residual}"


def _edit(scales: tuple[str, ...], forward: ast.FunctionDef) -> dict[str, Any]:
    for statements, x, arguments in list(_steps(forward, scales)):
        code = f"if _mmops_fits_scale({arguments}): {x} = _mmops_scaled_sum({arguments})"
        choice, first = fusing.statement(code, statements[0]), forward.body.index(statements[0])
        choice.orelse = statements
        forward.body[first : first + len(statements)] = [choice]
    return {"_mmops_fits_scale": _fits, "_mmops_scaled_sum": torch.ops.mmops._scaled_sum}


@recipe
def fused_scales(scales: tuple[str, ...]) -> Patch:
    return Patch(KIND, fusion=partial(_edit, scales), needed_by=(norms.KIND,))


def recognise(module: nn.Module) -> Found:
    """Looks for a layer, which has parts, that multiplies by a vector of its own."""
    vectors = (name for name, weight in modules.tensors(module).items() if len(modules.shape_of(weight)) == 1)
    if modules.children(module) and (scales := tuple(vectors)):
        forward = source.tree(modules.own_class(module).forward)
        if any(_steps(forward, scales)) and not fusing.writes_in_place(forward):
            yield module, fused_scales(scales)
