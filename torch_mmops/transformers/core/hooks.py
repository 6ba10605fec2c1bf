"""Telling which hooks run when a module is called. A function assigned to `forward` counts as a hook here."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from torch_mmops.transformers.core import guards, hub, modes, modules, wrappers

IS_TWIN = "_mmops_twin"  # an attribute of the modules in a probe, for which no global hook runs

_STOCK_LINEAR = guards.on_stock((nn.Linear, "forward"), (F, "linear"))
_ZERO = "deepspeed.runtime.zero", "deepspeed.utils", "torch._dynamo"
# Their hooks move weights, cast, record or swap a kernel. None cares where in the batch a token is.
_TOOLS = (
    *_ZERO,
    *("accelerate.hooks", "accelerate.utils", "deepspeed.runtime.engine", "liger_kernel"),
    *("torch.amp", "torch.distributed", "torch.nn.utils", "torch.utils.module_tracker"),
    *("transformers.distributed", "transformers.integrations.tensor_parallel"),
    *("transformers.utils.output_capturing", "trl", "torch_mmops.transformers.heads"),
)


def has_any(module: nn.Module) -> bool:
    state = module.__dict__
    return bool(
        "forward" in state
        or state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )


def has_registered(module: nn.Module) -> bool:
    """Whether it has a hook proper, rather than a function assigned to `forward`."""
    return any(True for _ in _registered(module))


def _registered(module: nn.Module) -> Iterator[Any]:
    yield from module._forward_pre_hooks.values()
    yield from module._forward_hooks.values()
    yield from module._backward_pre_hooks.values()
    yield from module._backward_hooks.values()


def _asks_for_a_gradient(hook: Any) -> bool:
    """Whether it is the one that transformers or PEFT puts on an embedding, for gradient checkpointing."""
    is_named_so = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
    return is_named_so and guards.is_by(hook, ("transformers", "peft"))


def _are_users(hooks: Iterable[Any]) -> bool:
    return not all(guards.is_by(hook, _TOOLS) or _asks_for_a_gradient(hook) for hook in hooks)


def _has_users_forward(module: nn.Module) -> bool:
    return not all(guards.is_in(author, _TOOLS) for author in wrappers.authors_round_forward(module))


def has_users_hook(module: nn.Module) -> bool:
    """Whether it has a hook that is no known tool's, and so may look at its arguments or change them."""
    return has_any(module) and (_are_users(_registered(module)) or _has_users_forward(module))


def has_users_output_hook(module: nn.Module) -> bool:
    """Whether a hook that is no known tool's gets the module's result."""
    return has_any(module) and (_are_users(module._forward_hooks.values()) or _has_users_forward(module))


def first_users_hook(parts: Sequence[nn.Module]) -> str | None:
    """Describes the first hook on any of these modules that is no known tool's, if there is one."""
    for part in filter(has_any, parts):
        if has_users_hook(part):
            return f"a hook on its {type(part).__name__}"
    if parts and _has_global(parts[0]):
        kinds = "forward_pre", "forward", "backward_pre", "backward"
        if any(_are_users(getattr(torch_module, f"_global_{kind}_hooks").values()) for kind in kinds):
            return "a global hook"
    return None


def _has_global(module: nn.Module) -> bool:
    return bool(torch_module._has_any_global_hook()) and IS_TWIN not in module.__dict__


def is_watched(module: nn.Module) -> bool:
    """Whether any hook at all runs when the module is called."""
    return has_any(module) or _has_global(module)


def can_be_skipped(activation: nn.Module) -> bool:
    """Whether we may do the work of a module that has no weights, and not call it.

    ZeRO-3 hooks every module to gather its weights, and the Hub's default kernel computes the same function.
    """
    if has_any(activation):
        has_other_forward = "forward" in activation.__dict__ and not hub.has_default_kernel(activation)
        if has_other_forward or not all(guards.is_by(hook, _ZERO) for hook in _registered(activation)):
            return False
    return not _has_global(activation)


def is_plain_linear(module: Any) -> bool:
    """Whether a call is `F.linear` of ordinary tensors and nothing else, so that we may use its weights."""
    if type(module) is not nn.Linear or is_watched(module) or not guards.all_hold(_STOCK_LINEAR):
        return False
    weight = modules.tensor(module, "weight")
    return type(weight) in (nn.Parameter, Tensor) or modes.is_exported_tensor(weight)
