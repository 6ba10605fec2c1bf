"""Telling which activation a module is, and running CLIP's quick GELU in one kernel."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

import torch_mmops as mm
from torch_mmops.transformers.core import counts, guards, hooks
from torch_mmops.transformers.core.modules import is_distributed, own_class
from torch_mmops.transformers.core.patch import Found, Method, Patch, recipe
from torch_mmops.transformers.proof import probe, runner, stubs, twins

KIND = "mlp"
CANNOT_BE_SKIPPED = "its activation has a hook, or has been replaced"
_NAMES: dict[type, str] = {
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.QuickGELUActivation: "quick_gelu",
}
_CALLED = {"silu": (F, "silu"), "quick_gelu": (torch, "sigmoid"), "sigmoid": (torch, "sigmoid")}
_STOCK_CODE = {
    cls: guards.on_stock((cls, "forward"), _CALLED.get(_NAMES.get(cls, ""), (F, "gelu")))
    for cls in (*_NAMES, nn.GELU)
}
_STOCK_CODE[activations.NewGELUActivation] += guards.on_stock((torch, "tanh"), (torch, "pow"))


def _class_of(activation: Any) -> type:
    return getattr(type(activation), "_mmops_own_class", type(activation))


def name_of(activation: Any) -> str | None:
    """Returns the name that `gated_activation` has for this module's function, or None if it lacks it."""
    cls = _class_of(activation)
    if cls is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return _NAMES.get(cls)


def name_if_skippable(activation: Any) -> str | None:
    """Returns `name_of(activation)` if a kernel of ours may do its work now, and None otherwise."""
    name = name_of(activation)
    is_skippable = (
        name and hooks.can_be_skipped(activation) and guards.all_hold(_STOCK_CODE[_class_of(activation)])
    )
    return name if is_skippable else None


def _quick_gelu(stock: Method, activation: nn.Module, /, input: Tensor) -> Tensor:
    """Runs it as a gate on a row of ones, which stays in the cache. Stock takes three kernels."""
    if is_distributed(input) or input.dim() == 0:
        counts.record(activation, KIND, counts.DISTRIBUTED if input.dim() else "its input is a scalar")
        return stock(activation, input)
    return mm.gated_activation(input, input.new_ones(input.shape[-1]).expand_as(input), "quick_gelu")


@recipe
def quick_gelu() -> Patch:
    return Patch(KIND, wraps={"forward": _quick_gelu}, replaces=("forward",))


@runner.proof()
def _prove(activation: nn.Module) -> Patch:
    twin = twins.twin(activation)
    return probe.choose(
        "a quick GELU", twin, [quick_gelu()], [partial(probe.observe, twin, stubs.draw(3, 64))]
    )


def recognise(module: nn.Module) -> Found:
    if own_class(module) is activations.QuickGELUActivation:
        yield module, _prove(module)
