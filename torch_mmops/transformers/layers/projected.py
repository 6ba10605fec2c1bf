"""Keeps a LayerNorm in 16 bits under autocast, if only linear layers read its result.

Autocast on a GPU gives that result in float32, and each of those layers rounds it. Our kernel also computes
in float32 and rounds once, so it gives them the same input with no cast before or after.
"""

import ast
import functools
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_mmops.transformers.core import guards, hooks, modes, modules, source
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.layers import fusing, layer_norms, lora

_FACTS = "shape", "size", "device"


class Reader(NamedTuple):
    """The one part of a layer that is given a norm's result."""

    part: str
    keyword: str | None
    """None if that is its first argument."""


def _has_scopes(function: ast.FunctionDef) -> bool:
    """Whether it may read a variable later than its place says, or with autocast off."""
    scopes = ast.FunctionDef, ast.Lambda, ast.GeneratorExp, ast.With
    return any(isinstance(node, scopes) for statement in function.body for node in ast.walk(statement))


def reader_of(forward: ast.FunctionDef, call: ast.Call) -> Reader | None:
    """Returns the part that gets the result of this call, if nothing else does."""
    result: ast.AST = call
    for place, statement in enumerate(forward.body):
        match statement:
            case ast.Assign([ast.Name(name)], value) if value is call:
                reads = list(fusing.reads_of(forward.body[place + 1 :], name))
                if len(reads) != 1 or _has_scopes(forward):
                    return None
                result = reads[0][1]
    for node in ast.walk(forward):
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), part), args, keywords):
                if args and args[0] is result:
                    return Reader(part, None)
                if keyword := next((each.arg for each in keywords if each.value is result), None):
                    return Reader(part, keyword)
    return None


@functools.cache
def _layers_given(forward: Any, keyword: str | None) -> tuple[str, ...]:
    """Returns the parts that a `forward` calls on this argument, or none if it does anything else with it."""
    names = list(source.parameters(forward))[1:]
    name, layers = keyword or next(iter(names), None), []
    is_bare = source.innermost(forward) is forward or guards.is_stock(forward)
    with suppress(Unfit):
        if name not in names or not is_bare or _has_scopes(tree := source.tree(forward)):
            return ()
        for user, _ in fusing.reads_of(tree.body, name):
            match user:
                case ast.Call(ast.Attribute(ast.Name("self"), layer), [_], []):
                    layers.append(layer)
                case ast.Attribute(_, fact) if fact in _FACTS:
                    pass
                case _:
                    return ()
    return tuple(layers)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _untraced_layers_given(forward: Any, keyword: str | None) -> tuple[str, ...]:
    """Dynamo would trace through the cache, and then stop at the reading of source."""
    return _layers_given(forward, keyword)


def _rounds_its_input(layer: Any, x: Tensor) -> bool:
    if hooks.is_plain_linear(layer):
        return True
    with suppress(Unfit):  # a compiled call keeps PEFT's code
        return not modes.is_compiled() and hooks.is_plain_linear(lora.parts_of(layer, x)[0])
    return False


def _only_projects(part: Any, keyword: str | None, x: Tensor) -> bool:
    cls: Any = type(part)
    is_own = cls.forward is getattr(cls, "_mmops_subclass", modules.own_class(part)).forward
    if not is_own or cls.__call__ is not nn.Module.__call__ or hooks.is_watched(part):
        return False
    layers = _untraced_layers_given(modules.own_class(part).forward, keyword)
    return bool(layers) and all(_rounds_its_input(part._modules.get(name), x) for name in layers)


def norm_of(layer: Any, norm: Any, reader: Reader | None, x: Any) -> fusing.Norm | None:
    """Returns what `reader` would in effect be given by `norm(x)`, if that is one op of ours."""
    if not (reader and fusing.is_ordinary(x) and layer_norms.is_widened(x)):
        return fusing.norm_of(norm, x)
    part, rounded = layer._modules.get(reader.part), fusing.ask(norm, "_mmops_rounded", x)
    if rounded is None:  # an RMSNorm, which autocast does not widen
        return fusing.norm_of(norm, x)
    is_rounded = part is not None and x.dtype == torch.get_autocast_dtype(x.device.type)
    return rounded if is_rounded and _only_projects(part, reader.keyword, x) else None
