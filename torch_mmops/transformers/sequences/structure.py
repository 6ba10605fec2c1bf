"""Telling a language model from the models round it."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from torch_mmops.transformers.core import hooks, modules, source
from torch_mmops.transformers.core.patch import Method
from torch_mmops.transformers.core.subclasses import is_in_force


def _mask_functions(module: nn.Module) -> list[str]:
    names = source.reach(modules.own_class(module)).names if isinstance(module, PreTrainedModel) else ()
    return [name for name in names if name.startswith("create_") and "mask" in name]


def makes_masks(module: nn.Module) -> bool:
    """Whether it is a model whose `forward` makes masks for causal attention."""
    return any("bidirectional" not in name for name in _mask_functions(module))


def is_decoder(module: nn.Module) -> bool:
    """Whether it is a language model without a head: it takes ids, and has layers and their masks."""
    if not (any(isinstance(part, nn.ModuleList) for part in module.children()) and _mask_functions(module)):
        return False
    return "input_ids" in source.method_parameters(modules.own_class(module))


def _is_compiled(module: nn.Module) -> bool:
    """Whether it has been through `module.compile()`, or it or its `forward` through `torch.compile`."""
    has_compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules or has_compiled_forward


def patched_part(model: Any, name: str | None, recipe: Method) -> Any:
    """Returns that part if it runs such a patch eagerly, and no user's hook sees its arguments first."""
    outer = model._modules.get(name)
    if outer is None or not is_in_force(part := modules.unwrapped(outer), recipe):
        return None
    return (
        None if _is_compiled(outer) or _is_compiled(part) or hooks.first_users_hook([outer, part]) else part
    )


def holds_decoder(module: nn.Module) -> bool:
    return any(map(is_decoder, module.modules()))
