"""Noticing that code has been replaced, and telling whose code a function is.

A guard names an attribute of a class or a Python module, and the value that it had when a patch was proved.
"""

import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from torch_mmops.transformers.core.patch import Foreign, Guard

STOCK_PACKAGES = "torch", "transformers", "kernels"


def all_hold(guards: Iterable[Guard]) -> bool:
    for holder, name, value in guards:  # a generator would cost each call more
        if getattr(holder, name, None) is not value and _original(getattr(holder, name, None)) is not value:
            return False
    return True


def _original(function: Any) -> Any:
    """DeepSpeed's ZeRO-3 replaces `F.linear` for good, with a function that only saves less for backward."""
    return torch._C._nn.linear if getattr(function, "__name__", None) == "zero3_linear_wrap" else function


def on(holder: Any, name: str) -> Guard:
    """Returns a guard that holds while this attribute keeps its present value."""
    return holder, name, _original(getattr(holder, name, None))


def on_stock(*places: tuple[Any, str]) -> tuple[Guard, ...]:
    """Returns guards that hold while no tool has replaced these functions, whether before now or later."""
    found = (on(holder, name) for holder, name in places)
    return tuple((holder, name, value if is_stock(value) else None) for holder, name, value in found)


def authors(function: Any) -> Iterator[str]:
    """Yields the Python modules that define `function` and each function that it wraps.

    They come from the functions' globals, because `functools.wraps` copies `__module__`.
    """
    function = function.fget if isinstance(function, property) else function
    while callable(function):
        code = function.func if isinstance(function, partial) else function
        if inspect.isbuiltin(code) or inspect.ismethoddescriptor(code):
            yield getattr(code, "__module__", None) or getattr(code, "__objclass__", torch.Tensor).__module__
        else:
            yield getattr(code, "__globals__", {}).get("__name__") or type(code).__module__
        function = getattr(function, "__wrapped__", None)


def is_in(python_module: str, packages: tuple[str, ...]) -> bool:
    """Whether a Python module is one of these packages or modules, or is inside one."""
    return any(python_module == package or python_module.startswith(package + ".") for package in packages)


def is_by(function: Any, packages: tuple[str, ...]) -> bool:
    """Whether these packages define `function` and all that it wraps."""
    return all(is_in(author, packages) for author in authors(function))


def is_stock(function: Any) -> bool:
    return is_by(function, STOCK_PACKAGES)


def check_authors(cls: type, guards: Iterable[Guard]) -> None:
    """Raises `Foreign` if another tool has replaced one of these functions, which `cls` uses."""
    trusted = *STOCK_PACKAGES, *(base.__module__.partition(".")[0] for base in cls.__mro__)
    for _, name, function in guards:
        for author in authors(function):
            if not is_in(author, trusted):
                raise Foreign(f"its {name} has been replaced, by {author}")


def check(guards: Iterable[Guard]) -> None:
    """Raises `Foreign` if one of these guards does not hold."""
    for holder, name, value in guards:
        if not all_hold([(holder, name, value)]):
            raise Foreign(
                f"its {name} has been replaced, by {next(authors(getattr(holder, name)), 'a value')}"
            )
