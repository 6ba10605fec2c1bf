"""Telling a language model from the models round it."""

from torch import nn
from transformers import PreTrainedModel

from torch_mmops.transformers.core import modules, source


def makes_masks(module: nn.Module) -> bool:
    """Whether it is a model whose `forward` makes masks for causal attention."""
    if not isinstance(module, PreTrainedModel):
        return False
    names = source.reach(modules.own_class(module)).names
    return any(
        name.startswith("create_") and "mask" in name and "bidirectional" not in name for name in names
    )


def is_decoder(module: nn.Module) -> bool:
    """Whether it is a language model without a head: a list of layers, and the masks for them."""
    return any(isinstance(part, nn.ModuleList) for part in module.children()) and makes_masks(module)


def holds_decoder(module: nn.Module) -> bool:
    return any(map(is_decoder, module.modules()))
