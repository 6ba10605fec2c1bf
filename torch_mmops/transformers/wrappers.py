"""The wrappers that other tools assign to a module's methods, and the methods that those hold."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_mmops.transformers import source

_LINEAR = source.originals((nn.Linear, "forward"), (F, "linear"))
_FEW_ELEMENTS = 2**18
TWIN = "_mmops_twin"  # an attribute of twins, for which no global hook runs
Place = tuple[Any, Callable[[Any], None]]  # a value, and how to replace it
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def _places(holder: Any, seen: set[int]) -> Iterator[Place]:
    """The attributes and closures of `holder`, and of the callables in those."""
    holder = holder.__func__ if isinstance(holder, MethodType) else holder
    attributes = getattr(holder, "__dict__", {})
    places: list[Place] = [(value, partial(attributes.__setitem__, key)) for key, value in attributes.items()]
    for cell in getattr(holder, "__closure__", None) or ():
        with suppress(ValueError):  # an empty cell
            places.append((cell.cell_contents, partial(setattr, cell, "cell_contents")))
    for value, replace in places:
        if callable(value) and not isinstance(value, (nn.Module, type)):
            yield value, replace
            if id(value) not in seen:
                seen.add(id(value))
                yield from _places(value, seen)


def _is_method(value: Any, module: nn.Module, cls: type) -> bool:
    return (
        isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is getattr(cls, getattr(value, "__name__", ""), None)
    )


def rebind(module: nn.Module, old_class: type) -> None:
    """Points the wrappers that hold a method of `old_class` at that of the class which `module` has now.

    accelerate keeps the method in `_old_forward`, and transformers' tensor parallelism in a closure.
    """
    for value, replace in list(_places(module, set())):
        if _is_method(value, module, old_class):
            replace(MethodType(getattr(type(module), value.__name__), module))


def replacement(module: nn.Module, method: str) -> Any:
    """What has been assigned to `method` of this instance, if that does not call the class's method."""
    assigned = vars(module).get(method)
    held: list[Any] = [assigned, *(value for value, _ in _places(assigned, set()))]
    is_called = any(_is_method(value, module, type(module)) and value.__name__ == method for value in held)
    return None if is_called else assigned


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Whether a call runs the `forward` of one of `classes` and nothing else, so that we may do its work."""
    return type(module) in classes and not (
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or (nn.modules.module._has_any_global_hook() and TWIN not in module.__dict__)
    )


def is_plain_linear(module: Any) -> bool:
    """Whether a call is `F.linear` of ordinary tensors, neither sharded nor quantized."""
    is_stock = is_plain(module, nn.Linear) and source.hold(_LINEAR)
    return is_stock and type(module.weight) in (nn.Parameter, Tensor)


def is_fsdp_unit(module: nn.Module) -> bool:
    """FSDP2 gives each a hook before its forward and one after, which read no argument."""
    return hasattr(type(module), "unshard")


def has_pre_hooks(module: nn.Module) -> bool:
    """Other than FSDP2's."""
    return len(module._forward_pre_hooks) > int(is_fsdp_unit(module))


def has_hooks(module: nn.Module) -> bool:
    """Other than FSDP2's."""
    after = len(module._forward_hooks) + len(module._backward_hooks) + len(module._backward_pre_hooks)
    return has_pre_hooks(module) or after > int(is_fsdp_unit(module))


def is_distributed(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")


def is_traced() -> bool:
    return torch.compiler.is_compiling() or is_jit_tracing()


def is_left_to_the_compiler(x: Tensor) -> bool:
    """In compiled decoding only launches count, and Inductor fuses stock's ops with their neighbours.

    Ask it first: whatever else a patch reads is a guard that each step must check.
    """
    return (
        torch.compiler.is_compiling()
        and not torch.is_grad_enabled()
        and statically_known_true(x.numel() <= _FEW_ELEMENTS)
    )
