"""The gate of a feed-forward layer, in one kernel."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

import torch_mmops as mm
from torch_mmops.transformers import probe, purity, source, twins
from torch_mmops.transformers.patches import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import own_class
from torch_mmops.transformers.wrappers import (
    is_distributed,
    is_left_to_the_compiler,
    is_plain,
    is_plain_linear,
)

_WHAT = "a gated MLP"
_OPS = {"mm", "bmm", "mul", "add", "pow", "tanh", "silu", "gelu", "sigmoid"}
_ACTIVATIONS: dict[type, str] = {
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.QuickGELUActivation: "quick_gelu",
}
_FUNCTIONS: dict[str, Method] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
}
_STOCK_FUNCTIONS = source.originals((F, "silu"), (F, "gelu"))
_STOCK_CODE = {cls: source.originals((cls, "forward")) + _STOCK_FUNCTIONS for cls in (*_ACTIVATIONS, nn.GELU)}
_LEAST_ROWS_TO_PAD = 512  # with fewer, a copy of the weights costs more than their products


class Form(NamedTuple):
    """The names of a module's parts."""

    gate: str
    up: str | None
    """None if `gate` makes both halves."""
    tail: tuple[str, ...]
    """What follows the gate: the projection down, and perhaps a dropout."""
    activation: str
    """A part, or else one of `_FUNCTIONS`."""
    is_part: bool
    settings: twins.Settings


def _class_of(activation: Any) -> type:
    return getattr(type(activation), "_mmops_own_class", type(activation))


def name_of(activation: Any) -> str | None:
    """In `gated_activation`."""
    cls = _class_of(activation)
    if cls is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return _ACTIVATIONS.get(cls)


def activation_of(module: Any) -> str | None:
    """Its name, if we may do its work."""
    name = name_of(module)
    return (
        name
        if name and is_plain(module, type(module)) and source.hold(_STOCK_CODE[_class_of(module)])
        else None
    )


def _missing_channels(linears: list[Any], x: Tensor) -> int:
    """cuBLAS's fast kernels need rows of whole vectors, which Qwen2.5-VL's 3,420 channels are not."""
    missing = -getattr(linears[-1], "in_features", 0) % 8
    if not (missing and x.is_cuda) or torch.compiler.is_compiling():  # Inductor pads by itself
        return 0
    is_worth_it = x.numel() >= _LEAST_ROWS_TO_PAD * x.shape[-1]
    return missing if is_worth_it and len(linears) == 3 and all(map(is_plain_linear, linears)) else 0


def _padded_mlp(linears: list[Any], x: Tensor, activation: str, missing: int) -> Tensor:
    def project(linear: nn.Linear) -> Tensor:
        bias = None if linear.bias is None else F.pad(linear.bias, (0, missing))
        return F.linear(x, F.pad(linear.weight, (0, 0, 0, missing)), bias)

    gate, up, down = linears
    return mm.gated_linear(
        project(gate), project(up), F.pad(down.weight, (0, missing)), down.bias, activation
    )


def _would_save_its_input(down: Any) -> bool:
    is_learning = torch.is_grad_enabled() and is_plain_linear(down) and down.weight.requires_grad
    return is_learning and not torch.compiler.is_compiling()


def _finish(gate: Tensor, up: Tensor | None, activation: str, tail: list[Any]) -> Tensor:
    if is_distributed(gate) or (up is not None and (up.dtype != gate.dtype or up.shape != gate.shape)):
        gate, up = gate.chunk(2, -1) if up is None else (gate, up)
        out = _FUNCTIONS[activation](gate) * up
    elif _would_save_its_input(down := tail[0]):
        out, tail = mm.gated_linear(gate, up, down.weight, down.bias, activation), tail[1:]
    else:
        out = mm.gated_activation(gate, up, activation)
    del gate, up  # before the next result is allocated
    for part in tail:
        out = part(out)
    return out


def _forward(form: Form, stock: Method, mlp: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1 or is_left_to_the_compiler(args[0]):
        return stock(mlp, *args, **kwargs)
    parts = mlp._modules
    if form.is_part:
        activation = activation_of(parts.get(form.activation))
    else:
        activation = form.activation if source.hold(_STOCK_FUNCTIONS) else None
    if activation is None or not twins.still_has(mlp, form.settings):
        return stock(mlp, *args)
    x, tail = args[0], [parts[name] for name in form.tail]
    if form.up is None:
        return _finish(parts[form.gate](x), None, activation, tail)
    if missing := _missing_channels(linears := [parts[form.gate], parts[form.up], *tail], x):
        return _padded_mlp(linears, x, activation, missing)
    return _finish(linears[0](x), linears[1](x), activation, tail)


@recipe
def gated(form: Form) -> Patch:
    return Patch(("mlp",), {"forward": partial(_forward, form)}, knows=("forward",))


def _widths(mlp: nn.Module) -> dict[str, tuple[int, int]]:
    """Of its projections. One may be the only part of a module that clips or scales it."""

    def widths(part: nn.Module) -> tuple[int, int] | None:
        inner = list(twins.children(part).values())
        return twins.features(part) or (twins.features(inner[0]) if len(inner) == 1 else None)

    return {name: found for name, part in twins.children(mlp).items() if (found := widths(part))}


def _roles(widths: dict[str, tuple[int, int]]) -> Iterator[tuple[str, str | None, str]]:
    """Those that the widths allow, for the gate, up and down."""
    for gate, down in permutations(widths, 2):
        if widths[gate][1] == 2 * widths[down][0]:
            yield gate, None, down
        if widths[gate][1] == widths[down][0]:
            yield from (
                (gate, up, down) for up in widths if up not in (gate, down) and widths[up] == widths[gate]
            )


@probe.proof()
def _prove(mlp: nn.Module) -> Patch:
    widths, parts = _widths(mlp), twins.children(mlp)
    known = [name for name, part in parts.items() if own_class(part) in (*_ACTIVATIONS, nn.GELU)]
    others = [name for name in parts if name not in (*widths, *known)]
    if len(widths) > 3 or len(known) > 1 or len(others) > 1 or twins.tensors(mlp):
        raise Unfit(f"it has more parts than {_WHAT}")
    if others and not known and "act" in others[0]:
        raise Unfit(f"we have no kernel for its activation, {type(parts[others[0]]).__name__}")
    purity.check(mlp)
    twin = twins.twin(mlp, lambda part: None if own_class(part) in (*_ACTIVATIONS, nn.GELU) else twins.Bend())
    twin._modules.update({name: twins.Projection(*sizes) for name, sizes in widths.items()})
    roles = list(_roles(widths))
    x = twins.draw(2, 3, widths[roles[0][0]][0])
    for is_training in True, False:
        with purity.Vocabulary(_WHAT, _OPS):
            twin.train(is_training)(x)

    def trial(x: Tensor, is_training: bool) -> list[Tensor]:
        return probe.observe(twin.train(is_training), x)

    forms = (
        Form(gate, up, tail, activation, bool(known), twins.settings(mlp))
        for (gate, up, down), activation in product(roles, known or _FUNCTIONS)
        for tail in permutations([*others, down])
        if widths[gate][0] == x.shape[-1] and len(widths) == (3 if up else 2)
    )
    trials: list[probe.Trial] = [
        partial(trial, x, True),
        partial(trial, 64 * x[0], False),
        partial(trial, x.bfloat16(), False),
        partial(probe.observe, probe.under_autocast(twin.__call__), x),
    ]
    return probe.choose(_WHAT, twin, map(gated, forms), trials)


def _quick_gelu(stock: Method, activation: nn.Module, /, input: Tensor) -> Tensor:
    """Stock takes three kernels. A row of ones stays in the cache."""
    if is_distributed(input) or input.dim() == 0:
        return stock(activation, input)
    return mm.gated_activation(input, input.new_ones(input.shape[-1]).expand_as(input), "quick_gelu")


@recipe
def quick_gelu() -> Patch:
    return Patch(("mlp",), {"forward": _quick_gelu}, knows=("forward",))


@probe.proof()
def _prove_quick_gelu(activation: nn.Module) -> Patch:
    twin = twins.twin(activation)
    return probe.choose(
        "a quick GELU", twin, [quick_gelu()], [partial(probe.observe, twin, twins.draw(3, 64))]
    )


def recognise(module: nn.Module) -> Found:
    own = own_class(module)
    if own is activations.QuickGELUActivation:
        yield module, _prove_quick_gelu(module)
    elif 2 <= len(module._modules) <= 8 and len(source.method_parameters(own)) == 1:
        widths = _widths(module)
        is_split = {"chunk", "split", "unbind"} & source.reach(own).names or len(widths) == 2
        is_plain_stack = isinstance(module, (nn.Sequential, nn.ModuleList))
        if not is_plain_stack and any(up or is_split for _, up, _ in _roles(widths)):
            yield module, _prove(module)
