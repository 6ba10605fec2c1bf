"""Speeds up the embedding of an image's patches: as a matrix product, and with its result in rows."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_mmops.transformers.core import (
    modules,
    source,
)
from torch_mmops.transformers.core.patch import Found, Method, Patch, recipe
from torch_mmops.transformers.multimodal import towers

KIND = "vision"


def _as_product(stock: Method, conv: Any, /, input: Tensor) -> Tensor:
    """A convolution whose input is the size of its kernel is a matrix product."""
    is_unpadded = conv.padding == "valid" or (conv.padding != "same" and not any(conv.padding))
    if not (is_unpadded and input.shape[2:] == conv.kernel_size and max(conv.dilation) == conv.groups == 1):
        return stock(conv, input)  # it is a real convolution
    # Not by its name in `F`: what a tool puts there is not meant for a convolution.
    out = torch._C._nn.linear(input.flatten(1), conv.weight.flatten(1), conv.bias)
    return out.view(*out.shape, *[1] * len(conv.kernel_size))


@recipe
def as_product() -> Patch:
    return Patch(KIND, wraps={"forward": _as_product}, replaces=("forward", "_conv_forward"))


def _as_rows(stock: Method, embeddings: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    out = stock(embeddings, *args, **kwargs)
    return out.contiguous() if isinstance(out, Tensor) and out.dim() == 3 else out


@recipe
def as_rows() -> Patch:
    """Makes SigLIP's tokens contiguous.

    They are a transposed view, and each residual sum keeps those strides.
    """
    return Patch(KIND, wraps={"forward": _as_rows})


def _returns_a_transposed_convolution(module: nn.Module) -> bool:
    parts = map(modules.unwrapped, module.children())
    if not any(isinstance(part, nn.Conv2d) and part.stride == part.kernel_size != (1, 1) for part in parts):
        return False
    names = source.reach(modules.own_class(module)).names
    return {"flatten", "transpose"} <= names and names.isdisjoint({"cls_token", "class_embedding"})


def recognise(module: nn.Module) -> Found:
    """Neither patch needs a probe: one checks its input at each call, and the other changes no value."""
    if towers.takes_grids(module):  # it is given its images already cut into patches
        for part in module.modules():
            if modules.own_class(part) in (nn.Conv2d, nn.Conv3d) and part.stride == part.kernel_size:
                yield part, as_product()
    if _returns_a_transposed_convolution(module):
        yield module, as_rows()
