"""Gives plain linear layers a leaner backward, in attention and in MLPs.

Layers that share an input add its gradient up inside their products, and a bias's gradient is our sum.
"""

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_mmops.transformers.core import hooks, modes, modules, source
from torch_mmops.transformers.core.patch import Found, Patch, recipe
from torch_mmops.transformers.layers import fusing

KIND = None

_projections = torch.ops.mmops._projections
_OF_ATTENTION = {"attention_mask", "cu_seqlens"}


def is_learning(x: Any) -> bool:
    """Whether this is an eager call that autograd records, on an input that our ops take."""
    return torch.is_grad_enabled() and modes.is_eager() and fusing.is_ordinary(x) and x.is_floating_point()


def together(x: Any, *layers: Any) -> list[Tensor] | None:
    """Returns each layer's result, or None if calling the layers is needed, or would be as quick."""
    if not (is_learning(x) and all(map(hooks.is_plain_linear, layers))):
        return None
    biases = [modules.tensor(layer, "bias") for layer in layers]
    if not ((len(layers) > 1 and x.requires_grad) or any(b is not None and b.requires_grad for b in biases)):
        return None
    return _projections(x, [modules.tensor(layer, "weight") for layer in layers], biases)


def edges_from(node: Any, output: int) -> Any:
    """Returns the edges along which a node of autograd passes on the gradient of one of its outputs.

    That of `together` has an edge for the input, and two for each layer. A layer's result uses only its own.
    """
    edges = node.next_functions
    is_ours = node.name() == "MmopsProjectionsBackward"
    return (edges[0], *edges[1 + 2 * output : 3 + 2 * output]) if is_ours else edges


def linear(x: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear(x, weight, bias)`."""
    return _projections(x, [weight], [bias])[0] if is_learning(x) else F.linear(x, weight, bias)


def alone(layer: Any, x: Any) -> Any:
    """Returns `layer(x)`."""
    outs = together(x, layer)
    return outs[0] if outs else layer(x)


def _layer_of(node: ast.AST, layers: tuple[str, ...]) -> str | None:
    """Returns the layer's name, if this is a call of one of them on one argument."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name), [x], []) if not isinstance(x, ast.Starred):
            return name if name in layers else None
    return None


def _groups(forward: ast.FunctionDef, layers: tuple[str, ...]) -> Iterator[tuple[ast.stmt, list[Any]]]:
    """Yields the calls of layers that share an input, after the statement that has the first of them."""
    groups: list[tuple[ast.stmt, list[Any]]] = []
    by_input: dict[str, list[Any]] = {}
    for statement in forward.body:
        for call in fusing.sure_calls(statement):
            if _layer_of(call, layers) and isinstance(x := call.args[0], ast.Name):
                if x.id not in by_input:
                    groups.append((statement, by_input.setdefault(x.id, [])))
                by_input[x.id].append(call)
        for name in fusing.names_in(statement, ast.Store):
            by_input.pop(name, None)
    return (group for group in groups if len(group[1]) > 1)


def _edit(layers: tuple[str, ...], biased: tuple[str, ...], forward: ast.FunctionDef) -> dict[str, Any]:
    replacements: dict[ast.AST, ast.expr] = {}
    for number, (first, calls) in enumerate(_groups(forward, layers)):
        outs = f"_mmops_projected{number}"
        arguments = ", ".join(map(ast.unparse, [calls[0].args[0], *(call.func for call in calls)]))
        forward.body.insert(
            forward.body.index(first), fusing.statement(f"{outs} = _mmops_together({arguments})", first)
        )
        for place, call in enumerate(calls):
            choice = f"{outs}[{place}] if {outs} else {ast.unparse(call)}"
            replacements[call] = fusing.statement(choice, call).value
    for node in list(ast.walk(forward)):
        if isinstance(node, ast.Call) and _layer_of(node, biased) and node not in replacements:
            node.func, node.args = ast.Name("_mmops_alone", ast.Load()), [node.func, *node.args]
    fusing.replace(forward, replacements)
    return {"_mmops_together": together, "_mmops_alone": alone}


@recipe
def lean_backward(layers: tuple[str, ...], biased: tuple[str, ...]) -> Patch:
    return Patch(KIND, fusion=partial(_edit, layers, biased), needed_by=("mlp",))


def recognise(module: nn.Module) -> Found:
    """Looks for attention whose projections share an input, or have biases."""
    own = modules.own_class(module)
    parts = {name: modules.unwrapped(part) for name, part in modules.children(module).items()}
    layers = tuple(name for name, part in parts.items() if isinstance(part, nn.Linear))
    parameters = source.method_parameters(own)
    if len(layers) > 1 and not _OF_ATTENTION.isdisjoint(parameters) and "input_ids" not in parameters:
        forward = source.tree(own.forward)
        biased = tuple(name for name in layers if "bias" in modules.tensors(parts[name]))
        if (biased or any(_groups(forward, layers))) and not fusing.writes_in_place(forward):
            yield module, lean_backward(layers, biased)
