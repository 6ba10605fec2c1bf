"""Keeps our layers ahead of the Hub's default kernels, which each `train()` or `eval()` assigns again."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from torch_mmops.transformers.core import hub
from torch_mmops.transformers.core.patch import KINDS, Method, Patch, recipe
from torch_mmops.transformers.core.subclasses import patches_of, set_patches
from torch_mmops.transformers.layers import rotary

_METHOD = "set_use_kernels"


def settle(module: nn.Module) -> None:
    """Lets the module's patches win over a default kernel, and a kernel that the user chose win over them."""
    if hub.has_chosen_rotary(module):
        set_patches(module, tuple(patch for patch in patches_of(module) if patch.kind != rotary.KIND))
    if any("forward" in patch.replaces for patch in patches_of(module)):
        hub.set_default_kernel_aside(module)
    else:
        hub.put_default_kernel_back(module)


def _set_use_kernels(stock: Method, model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    for module in filter(patches_of, model.modules()):
        settle(module)


@recipe
def settling() -> Patch:
    return Patch(None, wraps={_METHOD: _set_use_kernels}, needed_by=KINDS)


def helpers(model: nn.Module, inside: list[tuple[nn.Module, Patch]]) -> Iterator[Patch]:
    """Yields the patches that a model needs, given those of the modules in it."""
    if vars(model).get("_use_kernels") and hasattr(model, _METHOD) and inside:
        yield settling()
