"""A vision tower's MLP, with its GELU in the epilogue of cuBLAS's first product. That has no backward."""

from contextlib import suppress
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_mmops.transformers import probe, purity, source, twins
from torch_mmops.transformers.mlp import activation_of, name_of
from torch_mmops.transformers.patches import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import own_class
from torch_mmops.transformers.wrappers import is_plain_linear, is_traced

_WHAT = "an MLP with a GELU"
_OPS = {"mm", "mul", "add", "pow", "tanh", "gelu"}
_ACTIVATION = "gelu_tanh"  # the one that cuBLAS has


class Form(NamedTuple):
    """The names of a module's parts."""

    up: str
    activation: str
    down: str
    settings: twins.Settings


def _is_served(x: Any, up: Any) -> bool:
    if type(x) is not Tensor or not x.is_cuda or x.dim() < 2 or not is_plain_linear(up) or up.bias is None:
        return False
    is_plain_call = not (torch.is_grad_enabled() or is_traced())
    is_dual = torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return is_plain_call and not (is_dual or torch.is_autocast_enabled("cuda")) and x.element_size() == 2


def _forward(form: Form, stock: Method, mlp: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    parts = mlp._modules
    if kwargs or len(args) != 1 or not _is_served(x := args[0], up := parts[form.up]):
        return stock(mlp, *args, **kwargs)
    if activation_of(parts[form.activation]) != _ACTIVATION or not twins.still_has(mlp, form.settings):
        return stock(mlp, x)
    hidden = torch._addmm_activation(up.bias, x.flatten(0, -2), up.weight.t(), use_gelu=True)
    return parts[form.down](hidden.unflatten(0, x.shape[:-1]))


@recipe
def fused(form: Form) -> Patch:
    return Patch(("mlp",), {"forward": partial(_forward, form)}, knows=("forward",))


@probe.proof()
def _prove(mlp: nn.Module, activation: str) -> Patch:
    """The CPU has no such epilogue, so what is proved is that the module has this form."""
    purity.check(mlp)
    twin = twins.twin(mlp)
    for up, down in permutations(twins.children(mlp).keys() - {activation}):
        chain: Any = nn.Sequential(*(twin._modules[name] for name in (up, activation, down)))
        if chain[0].out_features != chain[2].in_features:
            continue
        x = twins.draw(2, 3, chain[0].in_features)
        with suppress(RuntimeError):  # the wrong order may not fit
            with purity.Vocabulary(_WHAT, _OPS):
                outs = [twin.train(is_training)(x) for is_training in (True, False)]
            if probe.agree(outs, [chain.forward(x)] * 2):
                return fused(Form(up, activation, down, twins.settings(mlp)))
    raise Unfit(f"its results are not those of {_WHAT}")


def recognise(module: nn.Module) -> Found:
    parts = twins.children(module)
    others = [name for name, part in parts.items() if not twins.features(part)]
    is_chain = len(parts) == 3 and len(others) == 1 and name_of(parts[others[0]]) == _ACTIVATION
    if is_chain and not twins.tensors(module) and len(source.method_parameters(own_class(module))) == 1:
        with suppress(Unfit):  # it is then something else, such as a gated MLP
            yield module, _prove(module, others[0])
