"""The functions that other tools assign to a module's methods, and the methods that those functions hold."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

Place = tuple[Any, Callable[[Any], None]]
"""A value, and a function that replaces it."""


def _places(holder: Any, seen: set[int]) -> Iterator[Place]:
    """Yields the functions among the attributes and the closure of `holder`, and those that they hold."""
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
    """Whether `value` is a method of `cls`, bound to `module`."""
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
    """Returns what has been assigned to `method` of this instance, unless that calls the class's method."""
    assigned = vars(module).get(method)
    held: list[Any] = [assigned, *(value for value, _ in _places(assigned, set()))]
    is_called = any(_is_method(value, module, type(module)) and value.__name__ == method for value in held)
    return None if is_called else assigned
