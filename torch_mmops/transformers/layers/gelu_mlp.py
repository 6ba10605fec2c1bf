"""Fuses the GELU of a vision tower's MLP with its first projection.

In inference a tanh GELU is the epilogue of the product. In training its backward sums the bias's gradient.
"""

from contextlib import suppress
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_mmops.transformers.core import counts, hooks, modes, modules, settings, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.settings import Settings
from torch_mmops.transformers.layers import activations, fusing, projections
from torch_mmops.transformers.proof import probe, purity, runner, stubs, twins

KIND = "mlp"
_WHAT = "an MLP with a GELU"
_OPS = {"mm", "mul", "add", "pow", "tanh", "gelu"}
_GELUS = _EXACT, _TANH = "gelu", "gelu_tanh"  # cuBLAS has the second
_gelu_projection = torch.ops.mmops._gelu_projection


class Form(NamedTuple):
    """The roles of the MLP's parts, by their names."""

    up: str
    activation: str
    down: str
    is_tanh: bool
    settings: Settings


def _has_epilogue(x: Any) -> bool:
    """Whether cuBLAS can fuse a tanh GELU for this input, if no gradient is wanted."""
    if not (fusing.is_ordinary(x) and x.is_cuda and x.dim() > 1 and x.element_size() == 2):
        return False
    return modes.current(x, sees_capture=False) in fusing.MODES


def _is_learning_a_bias(up: Any, x: Any) -> bool:
    if not (projections.is_learning(x) and hooks.is_plain_linear(up)):
        return False
    return getattr(modules.tensor(up, "bias"), "requires_grad", False)


def _needs_no_gradient(up: Any, x: Any) -> bool:
    """It is also so in a frozen tower, while the language model learns."""
    if not torch.is_grad_enabled():
        return True
    if getattr(x, "requires_grad", True) or not hooks.is_plain_linear(up):
        return False
    return not any(tensor.requires_grad for tensor in modules.tensors(up).values())


def _obstacle(form: Form, mlp: Any) -> str | None:
    """Returns the reason why the first projection and the GELU must be called, if there is one."""
    parts = mlp._modules
    if not hooks.is_plain_linear(up := parts[form.up]) or modules.tensor(up, "bias") is None:
        return "its first projection is hooked, wrapped or unbiased"
    if activations.name_if_skippable(parts[form.activation]) != (_TANH if form.is_tanh else _EXACT):
        return activations.CANNOT_BE_SKIPPED
    return None if settings.are_unchanged(mlp, form.settings) else settings.CHANGED


def _activated(form: Form, up: Any, x: Tensor) -> Tensor:
    return _gelu_projection(x, modules.tensor(up, "weight"), modules.tensor(up, "bias"), form.is_tanh)


def _forward(form: Form, stock: Method, mlp: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1:
        return stock(mlp, *args, **kwargs)
    x, parts = args[0], mlp._modules
    is_learning = _is_learning_a_bias(up := parts[form.up], x)
    if not (is_learning or (form.is_tanh and _has_epilogue(x) and _needs_no_gradient(up, x))):
        return stock(mlp, x)  # nothing is lost, so nothing is counted
    if reason := _obstacle(form, mlp):
        return counts.stock_path(KIND, reason, stock, mlp, args, {})
    return projections.alone(parts[form.down], _activated(form, up, x))


def _halves(form: Form, mlp: Any) -> tuple[Method, Any] | None:
    """Tells a fusion the function for the input of the second projection, and that projection."""
    up, activation, down = (mlp._modules[name] for name in (form.up, form.activation, form.down))

    def front(x: Tensor) -> Tensor:
        return _activated(form, up, x) if form.is_tanh and _has_epilogue(x) else activation(up(x))

    return None if _obstacle(form, mlp) else (front, down)


@recipe
def fused(form: Form) -> Patch:
    return Patch(
        KIND,
        wraps={"forward": partial(_forward, form)},
        special_methods={"_mmops_halves": partial(_halves, form)},
        replaces=("forward",),
    )


@runner.proof()
def _prove(mlp: nn.Module, activation: str) -> Patch:
    """Proves that the module is a chain of its three parts. The CPU has no such epilogue to compare."""
    purity.check(mlp)
    purity.check_contexts(mlp)
    twin = twins.twin(mlp)
    for up, down in permutations(modules.children(mlp).keys() - {activation}):
        chain: Any = nn.Sequential(*(twin._modules[name] for name in (up, activation, down)))
        if chain[0].out_features != chain[2].in_features:
            continue
        x = stubs.draw(2, 3, chain[0].in_features)
        with suppress(RuntimeError):  # the wrong order may not fit
            with purity.OpFilter(_WHAT, _OPS):
                outs = [twin.train(is_training)(x) for is_training in (True, False)]
            if probe.agree(outs, [chain.forward(x)] * 2):
                is_tanh = activations.name_of(twin._modules[activation]) == _TANH
                return fused(Form(up, activation, down, is_tanh, settings.of(mlp)))
    raise Unfit(f"its results are not those of {_WHAT}")


def recognise(module: nn.Module) -> Found:
    """Looks for two projections round a GELU."""
    parts = modules.children(module)
    others = [name for name, part in parts.items() if not modules.features(part)]
    is_chain = len(parts) == 3 and len(others) == 1 and activations.name_of(parts[others[0]]) in _GELUS
    if (
        is_chain
        and not modules.tensors(module)
        and len(source.method_parameters(modules.own_class(module))) == 1
    ):
        with suppress(Unfit):  # it is then something else, such as a gated MLP
            yield module, _prove(module, others[0])
