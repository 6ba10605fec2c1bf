"""Changing one module instance, in a way that can be copied, pickled and undone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_RECORD = "_mmops_edits"


class Edits:
    """What has been changed on one module. It lives on that module, and so follows it into a copy."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._replaced: dict[str, Any] = {}  # the instance's own earlier value, or None
        self._hooks: list[RemovableHandle] = []
        vars(module)[_RECORD] = self

    @staticmethod
    def of(module: nn.Module) -> "Edits | None":
        return vars(module).get(_RECORD)

    def replace(self, method: str, function: Callable[..., Any]) -> None:
        """Makes `function(module, ...)` this instance's `method`."""
        attributes = vars(self.module)
        if method == "forward" and "_old_forward" in attributes:
            method = "_old_forward"  # accelerate's wrapper moves tensors between devices, and must stay
        self._replaced[method] = attributes.get(method)
        attributes[method] = partial(function, self.module)

    def before_forward(self, hook: Callable[..., Any]) -> None:
        self._hooks.append(self.module.register_forward_pre_hook(hook, with_kwargs=True))

    def undo(self) -> None:
        attributes = vars(self.module)
        for method, earlier in self._replaced.items():
            del attributes[method]
            if earlier is not None:
                attributes[method] = earlier
        for hook in self._hooks:
            hook.remove()
        del attributes[_RECORD]
