"""Finding the modules whose calls are in progress in this thread, from Python's stack."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from torch_mmops.transformers.core.modules import behind_proxy


class Caller(NamedTuple):
    module: Any
    method: str
    variables: dict[str, Any]
    """The method's arguments and other local variables, with its `**kwargs` among them."""


def on_the_stack() -> Iterator[Caller]:
    """Yields each running `forward` and `generate` of a module, from the innermost outwards.

    That includes what tools assign in their place, such as `_fused_forward` or `lce_forward`.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        is_method = code.co_argcount > 0 and code.co_varnames[0] in ("self", "model", "module")
        if is_method and ("forward" in code.co_name or code.co_name == "generate"):
            variables = frame.f_locals
            if isinstance(module := variables.get(code.co_varnames[0]), nn.Module):
                yield Caller(
                    behind_proxy(module), code.co_name, {**(variables.get("kwargs") or {}), **variables}
                )
        frame = frame.f_back
