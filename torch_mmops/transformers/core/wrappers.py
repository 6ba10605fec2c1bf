"""The functions that other tools assign to a module's methods, and the methods that those functions hold."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from torch_mmops.transformers.core import guards, hub
from torch_mmops.transformers.core.modules import own_class

Place = tuple[Any, Callable[[Any], None]]
"""A value, and a function that replaces it."""

_HOLD_UNBOUND = "accelerate", "torch.amp"


def _places(holder: Any, module: nn.Module, seen: set[int]) -> Iterator[Place]:
    """Yields a `Place` for each function in the attributes or the closure of `holder`, at any depth."""
    holder = holder.__func__ if isinstance(holder, MethodType) else holder
    attributes = getattr(holder, "__dict__", {})
    places: list[Place] = [(value, partial(attributes.__setitem__, key)) for key, value in attributes.items()]
    for cell in getattr(holder, "__closure__", None) or ():
        with suppress(ValueError):  # an empty cell
            places.append((cell.cell_contents, partial(setattr, cell, "cell_contents")))
    for value, replace in places:
        if callable(value) and not isinstance(value, (nn.Module, type)):
            yield value, replace
            if id(value) not in seen and not _is_of_class(value, module):
                seen.add(id(value))
                yield from _places(value, module, seen)


def _is_of_class(value: Any, module: nn.Module) -> bool:
    """Whether it is a method, bound or not, of the module's class or of one that it had under the patch."""
    function = getattr(value, "__func__", value)
    if not isinstance(function, FunctionType):
        return False
    is_ours = function.__globals__.get("__name__", "").startswith("torch_mmops.")
    return is_ours or any(function is vars(cls).get(function.__name__) for cls in type(module).__mro__)


def _is_bound(value: Any, module: nn.Module, cls: type) -> bool:
    return (
        isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is getattr(cls, getattr(value, "__name__", ""), None)
    )


def _forward_of_any_class(like: Any) -> Callable[..., Any]:
    """Returns an unbound `forward` that is right for any module, since copies share their wrappers."""

    @wraps(like)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(self).forward(self, *args, **kwargs)

    return forward


def _unbound_forwards(module: nn.Module) -> Iterator[Place]:
    """Yields the places in which accelerate's mixed precision holds the class's `forward` as a function."""
    assigned = vars(module).get("forward")
    if isinstance(assigned, MethodType) and guards.is_in(next(guards.authors(assigned)), _HOLD_UNBOUND):
        for value, replace in _places(assigned, module, set()):
            if (
                isinstance(value, FunctionType)
                and value.__name__ == "forward"
                and _is_of_class(value, module)
            ):
                yield value, replace


def rebind(module: nn.Module, old_class: type) -> None:
    """Points the wrappers that hold a method of `old_class` at that of the class which `module` has now.

    accelerate keeps the method in `_old_forward`, and transformers' tensor parallelism in a closure.
    """
    for value, replace in list(_places(module, module, set())):
        if _is_bound(value, module, old_class):
            replace(MethodType(getattr(type(module), value.__name__), module))
    for _, replace in list(_unbound_forwards(module)):
        replace(_forward_of_any_class(own_class(module).forward))


def replacement(module: nn.Module, method: str) -> Any:
    """Returns what has been assigned to `method` of this instance, unless that calls the class's method."""
    assigned = vars(module).get(method)
    held: list[Any] = [assigned, *(value for value, _ in _places(assigned, module, set()))]
    is_called = any(_is_bound(value, module, type(module)) and value.__name__ == method for value in held)
    return None if is_called or (method == "forward" and any(_unbound_forwards(module))) else assigned


def authors_round_forward(module: nn.Module) -> Iterator[str]:
    """Yields the Python module of each function that has been assigned round, or in place of, `forward`."""
    state = module.__dict__
    if (hook := state.get("_hf_hook")) is not None:  # accelerate's wrapper calls these
        yield from (type(part).__module__ for part in getattr(hook, "hooks", [hook]))
    forward = None if "_orig_mod" in module._modules else state.get("forward")  # torch.compile's own
    while forward is not None and not _is_of_class(forward, module):
        if hub.has_kernel(module) and isinstance(forward, MethodType):
            return
        yield (author := next(guards.authors(forward)))
        forward = (
            state.get("_old_forward")
            if author == "accelerate.hooks"
            else getattr(forward, "__wrapped__", None)
        )
