"""Making a copy of a method that finds other globals, or whose syntax tree has been edited.

The copy runs the installed release's own code, so it cannot go stale as a transcript of that code would.
"""

import functools
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any

from torch import nn

from torch_mmops.transformers.core import source
from torch_mmops.transformers.core.patch import Edit, Guard, Method, Unfit


def rewritten(function: Any, calls: Mapping[str, Method], edit: Edit | None, guards: list[Guard]) -> Method:
    """Returns a copy of `function` and its decorators.

    Args:
        function: the method to copy.
        calls: as in `Patch`. Functions of the same file that use those globals are copied too.
        edit: as in `Patch`.
        guards: gains a guard for each global that the copy has frozen.
    """
    if not isinstance(function, FunctionType):
        raise Unfit(f"its {getattr(function, '__name__', 'forward')} is no Python function")
    code, scope, closure = function.__code__, function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        old, new = CellType(inner), CellType(rewritten(inner, calls, edit, guards))
        if old not in closure:
            raise Unfit(f"the decorator of its {function.__name__} hides it")
        closure = tuple(new if cell == old else cell for cell in closure)
    else:
        scope = _changed_globals(function, calls, guards)
        if edit:
            module, definition = source.parse(code)
            scope |= edit(definition)
            code = source.compiled(module, code)
    clone = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(clone, function)


def _changed_globals(function: Any, calls: Mapping[str, Method], guards: list[Guard]) -> dict[str, Any]:
    # With a `__name__`, torch.compile would look the globals up in that Python module.
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    for guard in source.globals_of(function):
        holder, name, value = guard
        is_new_helper = guard not in guards and source.is_in_same_file(value, function)
        guards.append(guard)
        if name in calls:
            scope[name] = calls[name](value)
            guards += source.reach(holder, name).guards
        elif is_new_helper and not source.reach(holder, name).names.isdisjoint(calls):
            helper = source.innermost(value) if isinstance(value, nn.Module) else value
            scope[name] = rewritten(helper, calls, None, guards)
    return scope
