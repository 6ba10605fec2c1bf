"""Changing one module instance, in a way that can be copied, pickled and undone."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_RECORD = "_mmops_edits"


@dataclass(frozen=True)
class Patch:
    """How to change an instance of one of transformers' classes. Every function takes the module first."""

    replaces: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Methods, by name. Each has the parameters of the one that it stands in for."""
    wraps: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Likewise, but their second argument is the method as it was."""
    before_forward: Callable[..., Any] | None = None
    after_forward: Callable[..., Any] | None = None
    """Also called when `forward` raises, with None for its output."""
    forward_uses: tuple[str, ...] = ()
    """Names that the class's own `forward` must use, or the patch would be passed by."""
    otherwise: "Patch | None" = None
    """For releases of transformers in which this one does not fit."""

    def missing_seam(self, stock: type[nn.Module], actual: type[nn.Module]) -> str | None:
        """Why this does not fit `actual`, which is `stock` or a subclass of it."""
        for method in *self.replaces, *self.wraps:
            if not hasattr(stock, method):
                return f"it has no method {method}"
        for method, function in self.replaces.items():
            if getattr(actual, method) is not getattr(stock, method):
                return f"{actual.__name__} overrides {method}"
            if (found := _parameters(getattr(stock, method))) != (expected := _parameters(function)):
                return f"{method} takes ({found}) rather than ({expected})"
        code = inspect.unwrap(stock.forward).__code__
        unused = [name for name in self.forward_uses if name not in code.co_names + code.co_varnames]
        return f"its forward does not use {unused[0]}" if unused else None


def _parameters(method: Callable[..., Any]) -> str:
    return ", ".join(list(inspect.signature(method).parameters)[1:])


def _call_method(module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(module), method)(module, *args, **kwargs)


class Edits:
    """What has been changed on one module. It lives on that module, and so follows it into a copy."""

    def __init__(self, module: nn.Module, patch: Patch) -> None:
        self.module = module
        self._replaced: dict[str, Any] = {}  # the instance's own earlier value, or None
        self._hooks: list[RemovableHandle] = []
        vars(module)[_RECORD] = self
        for method, function in patch.replaces.items():
            self._set(method, partial(function, module))
        for method, function in patch.wraps.items():
            # A bound method would be pickled by its name, and come back as the wrapper.
            inner = vars(module).get(method) or partial(_call_method, module, method)
            self._set(method, partial(function, module, inner))
        if patch.before_forward:
            self._hooks.append(module.register_forward_pre_hook(patch.before_forward, with_kwargs=True))
        if patch.after_forward:
            self._hooks.append(module.register_forward_hook(patch.after_forward, always_call=True))

    @staticmethod
    def of(module: nn.Module) -> "Edits | None":
        return vars(module).get(_RECORD)

    def _set(self, method: str, function: Callable[..., Any]) -> None:
        attributes = vars(self.module)
        if method == "forward" and "_old_forward" in attributes:
            method = "_old_forward"  # accelerate's wrapper moves tensors between devices, and must stay
        self._replaced[method] = attributes.get(method)
        attributes[method] = function

    def undo(self) -> None:
        attributes = vars(self.module)
        for method, earlier in self._replaced.items():
            del attributes[method]
            if earlier is not None:
                attributes[method] = earlier
        for hook in self._hooks:
            hook.remove()
        del attributes[_RECORD]
