"""Taking a module over from the kernel that transformers has fetched for it from the Hub.

Newer releases assign such kernels to `forward` by default, and again whenever a model switches between
training and evaluation. Ours run instead of those defaults. A kernel that the user chose wins over ours.
"""

import functools
from types import MethodType
from typing import Any

from torch import nn
from transformers.integrations import hub_kernels

_REPOSITORY = "_kernel_repo"  # the `kernels` package notes it on each module that it has changed
_SET_ASIDE = "_mmops_hub_kernel"


@functools.cache
def _default_repositories() -> frozenset[Any]:
    def leaves(mapping: Any) -> list[Any]:
        if isinstance(mapping, dict):
            return [leaf for value in mapping.values() for leaf in leaves(value)]
        return [mapping]

    return frozenset(leaves(hub_kernels.get_kernel_mapping_transformers()))


def has_kernel(module: nn.Module) -> bool:
    return _REPOSITORY in module.__dict__


def has_default_kernel(module: nn.Module) -> bool:
    """Whether its `forward` is the kernel that transformers picks by itself."""
    return has_kernel(module) and module.__dict__[_REPOSITORY] in _default_repositories()


def has_chosen_rotary(module: nn.Module) -> bool:
    """Whether the user chose a kernel for the rotary embedding that this module calls."""
    functions = vars(module).get("_kernel_funcs", {}).values()
    rotary = (function for function in functions if "rotary" in function.kernel_layer_name)
    return any(has_kernel(function) and not has_default_kernel(function) for function in rotary)


def _slot(module: nn.Module) -> str:
    """Returns the attribute that holds the kernel. accelerate's wrapper stays on top of it."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def set_default_kernel_aside(module: nn.Module) -> None:
    """Lets the `forward` of the module's class run."""
    if has_default_kernel(module):
        state = vars(module)
        state[_SET_ASIDE] = state.pop(_slot(module)).__func__, state.pop(_REPOSITORY)
        if _slot(module) != "forward":
            state[_slot(module)] = MethodType(type(module).forward, module)


def put_default_kernel_back(module: nn.Module) -> None:
    state = vars(module)
    if (kept := state.pop(_SET_ASIDE, None)) and not has_kernel(module):
        state[_slot(module)], state[_REPOSITORY] = MethodType(kept[0], module), kept[1]
