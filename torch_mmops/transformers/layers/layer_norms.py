"""Runs torch's `LayerNorm` on our kernel, whose backward is one pass."""

from typing import Any

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.core import counts, modes, modules
from torch_mmops.transformers.core.patch import Found, Method, Patch, recipe
from torch_mmops.transformers.layers import fusing

KIND = "norm"


def _is_plain(norm: Any, x: Tensor) -> bool:
    return not x.is_nested and x.shape[-1:] == norm.normalized_shape and not modules.is_distributed(x)


def _is_left_to_inductor(norm: Any) -> bool:
    """Whether a graph keeps torch's op, which Inductor fuses with its neighbours.

    It does unless the norm learns. To sum the weight's gradient, Inductor compiles again when a batch passes
    a certain number of rows, and in torch 2.11 it fails if that number comes from the device.
    """
    if not modes.is_compiled():
        return False
    learns = any(tensor is not None and tensor.requires_grad for tensor in (norm.weight, norm.bias))
    return not (learns and torch.is_grad_enabled())


def _arguments(norm: Any, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> fusing.Norm | None:
    """Returns those of our op, if it takes `x` and the module's tensors are in these dtypes."""
    if _is_left_to_inductor(norm):
        return None
    weight, bias = modules.tensor(norm, "weight"), modules.tensor(norm, "bias")
    for tensor in weight, bias:
        if tensor is not None and (tensor.dtype not in dtypes or modules.is_distributed(tensor)):
            return None
    return fusing.Norm(weight, bias, norm.eps, 0.0, centres=True) if _is_plain(norm, x) else None


def is_widened(x: Tensor) -> bool:
    """Whether autocast would run torch's op in float32, as it does on a GPU."""
    return x.element_size() == 2 and x.is_cuda and torch.is_autocast_enabled("cuda")


def _forward(stock: Method, norm: Any, /, input: Tensor) -> Tensor:
    if found := _norm_of(norm, input):
        return mm.layer_norm(input, found.weight, found.bias, found.eps)
    if _is_left_to_inductor(norm):
        return stock(norm, input)  # nothing is lost, so nothing is counted
    if is_widened(input) and _is_plain(norm, input):
        weight, bias = (None if tensor is None else tensor.float() for tensor in (norm.weight, norm.bias))
        return mm.layer_norm(input.float(), weight, bias, norm.eps)
    return counts.stock_path(KIND, counts.OTHER_ARGUMENTS, stock, norm, (input,), {})


def _norm_of(norm: Any, x: Tensor) -> fusing.Norm | None:
    """Returns what a call computes, if our op gives that in torch's dtype."""
    return None if is_widened(x) else _arguments(norm, x, (x.dtype,))


def _rounded(norm: Any, x: Tensor) -> fusing.Norm | None:
    """Tells a fusion what a call that `is_widened` computes, once that is rounded to the dtype of `x`."""
    return _arguments(norm, x, (x.dtype, torch.float32))


@recipe
def layer_norm() -> Patch:
    return Patch(
        KIND,
        wraps={"forward": _forward},
        special_methods={"_mmops_norm_of": _norm_of, "_mmops_rounded": _rounded},
        modes=modes.UNTRACED | {modes.COMPILED},  # a trace need not depend on us for it
        replaces=("forward",),
    )


def fits(module: nn.Module) -> bool:
    return modules.own_class(module) is nn.LayerNorm and len(module.normalized_shape) == 1  # type: ignore[arg-type]


def recognise(module: nn.Module) -> Found:
    """Looks among a module's parts, since torch's own are offered to no recogniser. No probe is needed."""
    parts = list(modules.children(module).values())
    for part in parts:  # the list grows as the loop finds more
        if fits(part):
            yield part, layer_norm()
        elif isinstance(part, (nn.Sequential, nn.ModuleList)) or modules.is_wrapper(part):
            parts += modules.children(part).values()
