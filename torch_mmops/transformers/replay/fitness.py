"""Telling whether a graph could stand in for some modules' calls, in which no Python would then run."""

from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

from torch_mmops.transformers.core import guards, hooks, hub, modes, source
from torch_mmops.transformers.core.modules import beneath, features
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.replay.frozen import Snapshot, places_of_code

# Their code reads only its arguments and its module's attributes.
_LIBRARIES = (
    *(*guards.STOCK_PACKAGES, "peft", "bitsandbytes", "torch_mmops"),
    *("builtins", "contextlib", "math", "_operator"),
)
_RECORDER = ("transformers.utils.output_capturing",)
_DRAWS = {"rand", "randint", "randperm"}
MOVED = "its weights are sharded or offloaded, and so move at each step"


def check_modes() -> None:
    """Raises `Unfit` if something in this thread expects to see the ops of a call, or the saved tensors."""
    if torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled():
        raise Unfit("a TorchDispatchMode or the detection of anomalies is on")
    if modes.is_transformed():
        raise Unfit("it runs under a function transform, or in forward mode")
    if not (torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled()):
        raise Unfit("the fused kernels of attention are ruled out")
    if parametrize._cache_enabled:
        raise Unfit("`parametrize` is caching its weights")
    if torch.is_grad_enabled():
        is_in_backward = torch._C._current_graph_task_id() != -1
        if is_in_backward or torch._C._autograd._top_saved_tensors_default_hooks(False):
            raise Unfit("its saved tensors are hooked or recomputed: use `gradient_checkpointing_enable`")


def records_outputs(module: nn.Module) -> bool:
    """Whether its only hooks are those by which transformers collects outputs such as `router_logits`."""
    others = module._forward_pre_hooks, module._backward_pre_hooks, module._backward_hooks
    if any(others) or module._forward_hooks_with_kwargs or not module._forward_hooks:
        return False
    return all(guards.is_by(hook, _RECORDER) for hook in module._forward_hooks.values())


def check(root: nn.Module, snapshot: Snapshot, device: torch.device) -> None:
    """Raises `Unfit` if a call of `root` does what a graph would not, or reads what its snapshot misses."""
    parts = [root, *snapshot.parts]
    if torch_module._has_any_global_hook():
        raise Unfit("there is a global hook")
    check_parts(parts)
    for cls in dict.fromkeys(map(type, parts)):
        _check_code(cls)
    if (chooser := next(filter(_may_choose_at_random, parts), None)) is not None:
        raise Unfit(f"its {type(chooser).__name__} may make a random choice, which a graph would freeze")
    if any(tensor.device != device for tensor in snapshot.tensors):
        raise Unfit("it has a tensor on another device than its input")
    for value in snapshot.strange:
        if isinstance(value, Tensor) or not (isinstance(value, type) or _is_known(value, parts)):
            raise Unfit(f"it holds a {type(value).__name__}, which may change unseen")


def check_parts(parts: list[nn.Module]) -> None:
    """Raises `Unfit` if one of these modules is hooked, wrapped, compiled, sharded or offloaded."""
    for part in parts:
        _check_part(part)


def _check_part(part: nn.Module) -> None:
    state, name = vars(part), type(part).__name__
    if state.get("_is_fsdp_managed_module") or state.get("_is_replica") or "ds_grads_remaining" in state:
        raise Unfit(MOVED)
    if getattr(state.get("_hf_hook"), "offload", False):
        raise Unfit(MOVED)
    if part._compiled_call_impl is not None or "_orig_mod" in part._modules:
        raise Unfit(f"its {name} is compiled")
    if "forward" in state and not hub.has_default_kernel(part):
        raise Unfit(f"the forward of its {name} is wrapped")
    if hooks.has_registered(part) and not records_outputs(part):
        raise Unfit(f"its {name} has a hook")


def _may_choose_at_random(part: nn.Module) -> bool:
    """Whether an adapter or a projection may draw on the host, as for LoHa's `module_dropout`.

    That needs no sync, so a capture would not fail. `filler_proof` watches the other parts, which a twin has.
    """
    cls = beneath(type(part))
    is_left_out = guards.is_in(cls.__module__, ("peft",)) or features(part) is not None
    return part.training and is_left_out and not _DRAWS.isdisjoint(source.reach(cls).names)


def _is_known(function: Any, parts: list[nn.Module]) -> bool:
    if isinstance(function, MethodType) and function.__self__ in parts:  # its class has been checked
        return True
    if isinstance(function, ModuleType):
        return _is_constant(function)
    return callable(function) and guards.is_by(function, _LIBRARIES)


def users_functions(cls: type[nn.Module]) -> list[Any]:
    """Returns the functions that a call of such a module may run, and that are no library's."""
    return [each for each in source.reach(beneath(cls)).functions if not guards.is_by(each, _LIBRARIES)]


def _check_code(cls: type[nn.Module]) -> None:
    """A user's or a remote model's code may use only libraries, its own file's functions and constants."""
    code = source.reach(beneath(cls))
    for holder, name in places_of_code(cls):
        value = getattr(holder, name, None)
        is_users = isinstance(value, FunctionType) and not guards.is_by(value, _LIBRARIES)
        if is_users and not (value in code.functions or _wraps_one_of(value, code.functions)):
            raise Unfit(f"its {cls.__name__} calls {name}, whose code we cannot follow")
    for function in users_functions(cls):
        outer = {*function.__code__.co_freevars} - {"__class__"}
        outer |= {name for _, name, value in source.globals_of(function) if not _is_constant(value)}
        if outer := outer | source.names_in(function) & {"print", "open"}:
            raise Unfit(f"its {cls.__name__} uses {min(outer)}, which a graph would miss")


def _wraps_one_of(function: Any, functions: list[Any]) -> bool:
    """Whether it is one of these functions under decorators that are all a library's."""
    *decorators, _ = guards.authors(function)
    return source.innermost(function) in functions and all(guards.is_in(d, _LIBRARIES) for d in decorators)


def _is_constant(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return guards.is_in(value.__name__, _LIBRARIES)
    if isinstance(value, (*source.PLAIN, FunctionType)):
        return True
    return guards.is_in(
        value.__module__ if isinstance(value, type) else type(value).__module__, guards.STOCK_PACKAGES
    )
