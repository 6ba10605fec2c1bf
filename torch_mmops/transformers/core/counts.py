"""Counting the calls that took an option, and those that took stock's path, for `report`."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch._dynamo.comptime import comptime
from torch.utils.weak import WeakIdKeyDictionary

from torch_mmops.transformers.core import hooks, modes
from torch_mmops.transformers.core.patch import Method

DISTRIBUTED = "it is given a DTensor"
OTHER_ARGUMENTS = "it is called with other arguments than it was proved for"

Counts = Counter[tuple[str, str | None]]
"""Calls, by their kind or option and by the reason for taking stock's path. None means that ours ran."""

# They are kept off the modules, so that no copy or pickle holds them. The key is a module's dict of hooks,
# which the replicas of `nn.DataParallel` share with it.
_COUNTS = WeakIdKeyDictionary()
_IS_PAUSED = ContextVar("is_paused", default=False)


@contextmanager
def paused() -> Iterator[None]:
    """Counts nothing in this thread, for a call that the user did not make."""
    token = _IS_PAUSED.set(True)
    try:
        yield
    finally:
        _IS_PAUSED.reset(token)


def of(module: nn.Module) -> Counts:
    return _COUNTS.get(module._forward_hooks) or Counter()


def forget(module: nn.Module) -> None:
    _COUNTS.pop(module._forward_hooks, None)


def record(module: nn.Module, kind: str | None, reason: str | None = None, warns: bool = False) -> None:
    """Counts one call of `module`. A compiled call counts once, when it is traced.

    Args:
        module: the patched module.
        kind: the patch's kind or option. A patch that has none is not counted.
        reason: why the call takes stock's path, or None if it takes ours.
        warns: the first time that the module has this reason, also warn of it.
    """
    if kind is None:
        return
    if torch.compiler.is_dynamo_compiling():
        comptime(_record_while_tracing)  # it adds nothing to the graph, and no guard
        return
    if hooks.IS_TWIN in module.__dict__ or _IS_PAUSED.get():
        return
    counts = _COUNTS.get(module._forward_hooks) or _COUNTS.setdefault(module._forward_hooks, Counter())
    counts[kind, reason] += 1
    if warns and counts[kind, reason] == 1:
        warnings.warn(f"torch_mmops runs this call without {kind}, because {reason}.", stacklevel=2)


def _record_while_tracing(frame: Any) -> None:
    module = modes.traced_module(frame, "module")
    record(module, *(frame.get_local(name).as_python_constant() for name in ("kind", "reason", "warns")))


def stock_path(
    kind: str, reason: str, stock: Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Counts a call that a patch cannot serve, and runs stock's method on its arguments."""
    record(module, kind, reason)
    return stock(module, *args, **kwargs)
