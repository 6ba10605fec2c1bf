"""Finding the modules whose calls are in progress in this thread, from Python's stack."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from torch_mmops.transformers.core.modules import behind_proxy

_LIBRARIES = "torch.", "torch_mmops.", "transformers.", "peft.", "accelerate.", "deepspeed.", "trl."


class Caller(NamedTuple):
    module: Any
    method: str
    """It is "forward" for any function that runs as that, such as TRL's `_fused_forward`."""
    variables: dict[str, Any]
    """The method's arguments and other local variables, with its `**kwargs` among them."""


def _variables(frame: FrameType) -> dict[str, Any]:
    held = frame.f_locals
    variables = dict(held)
    # Before Python 3.13 the frame keeps this snapshot, which would outlast a `del` of a large tensor.
    if type(held) is dict and sys.getrefcount(held) <= 3 and sys.gettrace() is None:
        held.clear()
    code = frame.f_code
    if code.co_flags & inspect.CO_VARKEYWORDS:
        place = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
        if isinstance(keywords := variables.pop(code.co_varnames[place], None), dict):
            return keywords | variables
    return variables


def on_the_stack() -> Iterator[Caller]:
    """Yields each running `forward` and `generate`, and each method of a user's module, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        name = "forward" if "forward" in code.co_name else code.co_name
        is_users = not frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
        if code.co_argcount and (name in ("forward", "generate") or is_users):
            variables = _variables(frame)
            if isinstance(module := variables.get(code.co_varnames[0]), nn.Module):
                module = behind_proxy(module)
                if name == "forward" or hasattr(type(module), name):
                    yield Caller(module, name, variables)
        frame = frame.f_back
