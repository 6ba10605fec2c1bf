"""Fuses a layer's residual sums with its norms.

Where its `forward` has `h = a + b`, and its next call is `self.norm(h)`, one op gives both. And where a
norm's input also goes to a later sum, the norm's backward adds up the two gradients.
"""

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.core import modes, modules, source
from torch_mmops.transformers.core.patch import Found, Patch, recipe
from torch_mmops.transformers.layers import fusing, layer_norms, norms, projected
from torch_mmops.transformers.layers.projected import Reader

KIND = None

_norm_and_input = torch.ops.mmops._norm_and_input
_NORMED = "_mmops_normed"
_FACTS = "shape", "size", "dtype", "device"


class Site(NamedTuple):
    """A call of a part, which can be fused if that is a norm."""

    statement: Any
    """The sum before the call; or the call's own statement, if its input is kept for a later sum."""
    call: ast.Call
    part: str
    variable: str
    """The name of that sum, or of that input."""


def are_alike(a: Any, b: Any) -> bool:
    """Whether `a + b` is a plain sum, and contiguous as ours is."""
    if not (fusing.is_ordinary(a) and fusing.is_ordinary(b)):
        return False
    return a.is_contiguous() and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def fused_sum(norm: fusing.Norm | None, a: Any, b: Any) -> tuple[Tensor, Tensor] | None:
    """Returns the norm of `a + b`, and that sum, if one op can give both."""
    if norm is None or not are_alike(a, b):
        return None
    if norm.centres:
        return mm.add_layer_norm(b, a, norm.weight, norm.bias, norm.eps)
    return mm.add_rms_norm(b, a, norm.weight, norm.eps, norm.offset)


def _add_and_normalise(reader: Reader | None, layer: Any, module: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return fused_sum(projected.norm_of(layer, module, reader, b), a, b) or (module(total := a + b), total)


def _normalise_and_keep(reader: Reader | None, layer: Any, module: Any, x: Any) -> tuple[Any, Any]:
    """Returns `module(x)`, and `x` or an alias of it."""
    is_learning = torch.is_grad_enabled() and getattr(x, "requires_grad", False)
    may_gain = is_learning or (fusing.is_ordinary(x) and layer_norms.is_widened(x))
    norm = projected.norm_of(layer, module, reader, x) if may_gain and modes.is_eager() else None
    if norm and x.is_contiguous():
        normed, alias = _norm_and_input(x, *norm)
        return normed, alias if is_learning else x
    return module(x), x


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
    return min(
        fusing.sure_calls(statement), key=lambda call: (call.end_lineno, call.end_col_offset), default=None
    )


def _sums(forward: ast.FunctionDef) -> Iterator[Site]:
    """Yields each sum whose next use is a call of a part."""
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
                    yield Site(statement, call, part, total)
            break


def _forks(forward: ast.FunctionDef) -> Iterator[Site]:
    """Yields each call of a part whose input is kept for a later sum, unless `_sums` yields it."""
    after_sums = {site.call for site in _sums(forward)}
    for place, statement in enumerate(forward.body):
        match _first_call(statement):
            case ast.Call(ast.Attribute(ast.Name("self"), part), [ast.Name(kept)], []) as call if (
                call not in after_sums
            ):
                match forward.body[place - 1] if place else None:
                    case ast.Assign([ast.Name(alias)], ast.Name(name)) if name == kept:
                        kept = alias
                later = forward.body[place:]
                if _is_added(kept, later) and not _escapes(kept, later, call):
                    yield Site(statement, call, part, kept)


def _is_added(name: str, later: list[ast.stmt]) -> bool:
    """Whether the variable's present value is a term of a sum in these statements."""
    for statement in later:
        sums = [n for n in ast.walk(statement) if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Add)]
        if any(getattr(term, "id", None) == name for node in sums for term in (node.left, node.right)):
            return True
        if name in fusing.names_in(statement, ast.Store):
            break
    return False


def _edit(parts: tuple[str, ...], forward: ast.FunctionDef) -> dict[str, Any]:
    sums = [site for site in _sums(forward) if site.part in parts]
    forks = [site for site in _forks(forward) if site.part in parts]
    names = {site.call: f"_mmops_normalise{number}" for number, site in enumerate((*sums, *forks))}
    scope = {
        names[site.call]: partial(function, projected.reader_of(forward, site.call))
        for function, sites in ((_add_and_normalise, sums), (_normalise_and_keep, forks))
        for site in sites
    }
    for statement, call, *_ in sums:
        arguments = [ast.Name("self", ast.Load()), call.func, statement.value.left, statement.value.right]
        statement.value = ast.Call(ast.Name(names[call], ast.Load()), arguments, [])
        statement.targets = [ast.Tuple([ast.Name(_NORMED, ast.Store()), *statement.targets], ast.Store())]
    for statement, call, part, kept in forks:
        code = f"{_NORMED}, {kept} = {names[call]}(self, self.{part}, {kept})"
        forward.body.insert(forward.body.index(statement), fusing.statement(code, call))
    fusing.replace(forward, {call: ast.Name(_NORMED, ast.Load()) for call in names})
    return scope


@recipe
def fused_sums(parts: tuple[str, ...]) -> Patch:
    """`parts` names the norms."""
    return Patch(KIND, fusion=partial(_edit, parts), needed_by=(norms.KIND,))


def _is_norm(part: nn.Module | None) -> bool:
    return part is not None and (layer_norms.fits(part) or norms.fits(part))


def recognise(module: nn.Module) -> Found:
    own = modules.own_class(module)
    names = source.names_in(own.forward)
    # The merge and attention have edits of their own.
    if names.isdisjoint({"masked_scatter", "arange"}) and any(
        _is_norm(module._modules.get(name)) for name in names
    ):
        forward = source.tree(own.forward)
        called = {site.part for site in (*_sums(forward), *_forks(forward))}
        parts = sorted(part for part in called if _is_norm(module._modules.get(part)))
        if parts and not fusing.writes_in_place(forward):
            yield module, fused_sums(tuple(parts))
