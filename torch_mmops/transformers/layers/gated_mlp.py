"""Runs the gate of a feed-forward layer, `activation(gate) * up`, as one kernel."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops._plain.layers import ACTIVATIONS
from torch_mmops.transformers.core import counts, hooks, modes, modules, settings, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.settings import Settings
from torch_mmops.transformers.layers import activations, fusing, projections
from torch_mmops.transformers.proof import probe, purity, runner, stubs, twins

KIND = "mlp"
_WHAT = "a gated MLP"
_OPS = {"mm", "bmm", "mul", "add", "pow", "tanh", "silu", "gelu", "sigmoid"}
_LEAST_ROWS_TO_PAD = 512  # with fewer, a copy of the weights costs more than their products


class Form(NamedTuple):
    """The roles of a gated MLP's parts, by their names."""

    gate: str
    up: str | None
    """None if `gate` makes both halves."""
    tail: tuple[str, ...]
    """What follows the gate: the projection down, and perhaps a dropout."""
    activation: str
    """The name of a part if `is_part`, and otherwise one of `ACTIVATIONS`."""
    is_part: bool
    settings: Settings


Parts = tuple[Any, Any, Any, str]
"""The gate, up and down, and the name of the activation."""


def _missing_channels(linears: list[Any], x: Tensor) -> int:
    """Returns how many channels of zeros to add, if any.

    cuBLAS's fast kernels need rows of whole vectors, which Qwen2.5-VL's 3,420 channels are not.
    """
    missing = -getattr(linears[-1], "in_features", 0) % 8
    if not (missing and x.is_cuda) or modes.is_compiled():  # Inductor pads by itself
        return 0
    is_worth_it = x.numel() >= _LEAST_ROWS_TO_PAD * x.shape[-1]
    return missing if is_worth_it and len(linears) == 3 and all(map(hooks.is_plain_linear, linears)) else 0


def _padded_mlp(linears: list[Any], x: Tensor, activation: str, missing: int) -> Tensor:
    """The weights are copied anyway, so those of gate and up become one."""
    gate, up, down = linears
    zeros = gate.weight.new_zeros(missing, gate.in_features)
    bias = None
    if gate.bias is not None or up.bias is not None:
        biases = (
            zeros.new_zeros(gate.out_features) if part.bias is None else part.bias for part in (gate, up)
        )
        bias = torch.cat([piece for half in biases for piece in (half, zeros.flatten()[:missing])])
    both = projections.linear(x, torch.cat([gate.weight, zeros, up.weight, zeros]), bias)
    return mm.gated_linear(both, None, F.pad(down.weight, (0, missing)), down.bias, activation)


def _would_save_its_input(down: Any) -> bool:
    """Whether the projection down would keep the gate's result for backward. `gated_linear` does not."""
    is_learning = torch.is_grad_enabled() and hooks.is_plain_linear(down) and down.weight.requires_grad
    return is_learning and not modes.is_compiled()


def _finish(gate: Tensor, up: Tensor | None, activation: str, tail: list[Any]) -> Tensor:
    """Applies the gate to the first projections' results, and then the parts that follow it."""
    if modules.is_distributed(gate) or (
        up is not None and (up.dtype != gate.dtype or up.shape != gate.shape)
    ):
        gate, up = gate.chunk(2, -1) if up is None else (gate, up)
        out = ACTIVATIONS[activation](gate) * up
    elif tail and _would_save_its_input(down := tail[0]):
        out, tail = mm.gated_linear(gate, up, down.weight, down.bias, activation), tail[1:]
    else:
        out = mm.gated_activation(gate, up, activation)
    del gate, up  # before the next result is allocated
    for part in tail:
        out = part(out)
    return out


def _activation(form: Form, mlp: Any) -> str | None:
    return (
        activations.name_if_skippable(mlp._modules.get(form.activation)) if form.is_part else form.activation
    )


def _forward(form: Form, stock: Method, mlp: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1:
        return counts.stock_path(KIND, counts.OTHER_ARGUMENTS, stock, mlp, args, kwargs)
    parts, activation = mlp._modules, _activation(form, mlp)
    if activation is None:
        return counts.stock_path(KIND, activations.CANNOT_BE_SKIPPED, stock, mlp, args, kwargs)
    if form.settings and not settings.are_unchanged(mlp, form.settings):
        return counts.stock_path(KIND, settings.CHANGED, stock, mlp, args, kwargs)
    x, tail = args[0], [parts[name] for name in form.tail]
    if form.up is None:
        return _finish(projections.alone(parts[form.gate], x), None, activation, tail)
    if missing := _missing_channels(linears := [parts[form.gate], parts[form.up], *tail], x):
        return _padded_mlp(linears, x, activation, missing)
    if both := projections.together(x, linears[0], linears[1]):
        return _finish(both[0], both[1], activation, tail)
    return _finish(linears[0](x), linears[1](x), activation, tail)


def _three_parts(form: Form, mlp: Any) -> Parts | None:
    parts, activation = mlp._modules, _activation(form, mlp)
    if activation and form.up and len(form.tail) == 1 and settings.are_unchanged(mlp, form.settings):
        return parts[form.gate], parts[form.up], parts[form.tail[0]], activation
    return None


def _halves(form: Form, mlp: Any) -> tuple[Method, Any] | None:
    """Tells a fusion the function for the input of the projection down, and that projection."""
    if (parts := _three_parts(form, mlp)) is None:
        return None
    gate, up, down, activation = parts
    if getattr(down, "in_features", 0) % 8:  # its own call may pad the channels
        return None
    return lambda x: _finish(gate(x), up(x), activation, []), down


@recipe
def gated(form: Form) -> Patch:
    return Patch(
        KIND,
        wraps={"forward": partial(_forward, form)},
        special_methods={
            "_mmops_parts": partial(_three_parts, form),
            "_mmops_halves": partial(_halves, form),
        },
        modes=modes.ALL_BUT_SMALL,
        replaces=("forward",),
    )


def parts_of(mlp: Any) -> Parts:
    """Returns the gate, up, down and activation of an MLP that is only those, or raises `Unfit`."""
    if parts := fusing.ask(mlp, "_mmops_parts"):
        return parts
    raise Unfit(f"it is not {_WHAT} of three projections")


def _widths(mlp: nn.Module) -> dict[str, tuple[int, int]]:
    """Returns the widths of its projections. One may be inside a module that clips or scales it."""

    def widths(part: nn.Module) -> tuple[int, int] | None:
        inner = list(modules.children(part).values())
        return modules.features(part) or (modules.features(inner[0]) if len(inner) == 1 else None)

    return {name: found for name, part in modules.children(mlp).items() if (found := widths(part))}


def _roles(widths: dict[str, tuple[int, int]]) -> Iterator[tuple[str, str | None, str]]:
    """Yields each choice of a gate, an up and a down that the widths allow."""
    for gate, down in permutations(widths, 2):
        if widths[gate][1] == 2 * widths[down][0]:
            yield gate, None, down
        if widths[gate][1] == widths[down][0]:
            yield from (
                (gate, up, down) for up in widths if up not in (gate, down) and widths[up] == widths[gate]
            )


@runner.proof()
def _prove(mlp: nn.Module) -> Patch:
    widths, parts = _widths(mlp), modules.children(mlp)
    known = [name for name, part in parts.items() if activations.name_of(part)]
    others = [name for name in parts if name not in (*widths, *known)]
    if len(widths) > 3 or len(known) > 1 or len(others) > 1 or modules.tensors(mlp):
        raise Unfit(f"it has more parts than {_WHAT}")
    if others and not known and "act" in others[0]:
        raise Unfit(f"we have no kernel for its activation, {type(parts[others[0]]).__name__}")
    purity.check(mlp)
    purity.check_contexts(mlp)
    twin = twins.twin(mlp, lambda part: None if activations.name_of(part) else stubs.TokenWise())
    twin._modules.update({name: stubs.Projection(*sizes) for name, sizes in widths.items()})
    roles = list(_roles(widths))
    x = stubs.draw(2, 3, widths[roles[0][0]][0])
    for is_training in True, False:
        with purity.OpFilter(_WHAT, _OPS):
            twin.train(is_training)(x)

    def trial(x: Tensor, is_training: bool) -> list[Tensor]:
        return probe.observe(twin.train(is_training), x)

    forms = (
        Form(gate, up, tail, activation, bool(known), settings.of(mlp))
        for (gate, up, down), activation in product(roles, known or ACTIVATIONS)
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


def recognise(module: nn.Module) -> Found:
    """Looks for a module of one input whose projections have the widths of a gate, an up and a down."""
    own = modules.own_class(module)
    if 2 <= len(module._modules) <= 8 and len(source.method_parameters(own)) == 1:
        widths = _widths(module)
        is_split = {"chunk", "split", "unbind"} & source.reach(own).names or len(widths) == 2
        is_plain_stack = isinstance(module, (nn.Sequential, nn.ModuleList))
        if not is_plain_stack and any(up or is_split for _, up, _ in _roles(widths)):
            yield module, _prove(module)
