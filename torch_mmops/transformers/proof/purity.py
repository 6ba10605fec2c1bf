"""Checking a module's code for what a probe's numbers would miss, such as a clamp that they do not reach.

Code whose work a patch does must be a plain function of its inputs, its weights and the settings that the
patch watches.
"""

import ast
from collections.abc import Collection
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torch_mmops.transformers.core import settings, source
from torch_mmops.transformers.core.modules import own_class
from torch_mmops.transformers.core.patch import Unfit

_COPIES = {"_to_copy", "_unsafe_view", "clone", "cat", "stack"}
_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL"}


class OpFilter(TorchDispatchMode):
    """Raises `Unfit` at any op that is banned, or that is not allowed.

    Views and copies are always allowed.
    """

    def __init__(
        self, what: str, allowed: Collection[str] | None = None, banned: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.what, self.allowed, self.banned = what, allowed, banned

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.rstrip("_")
        is_allowed = self.allowed is None or name in self.allowed or name in _COPIES or op.is_view
        if name in self.banned or not is_allowed:
            raise Unfit(f"it uses {name}, which {self.what} does not")
        return op(*args, **(kwargs or {}))


def _is_of_settings(test: ast.AST, module: str | None) -> bool:
    """Whether a condition reads only the attributes of `module`, which is the name of `self`."""
    match test:
        case ast.Compare(_, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            return True
        case ast.Attribute(ast.Name("torch"), name):
            return isinstance(getattr(torch, name, None), torch.dtype)
        case ast.Name(name):
            return name == module
    return all(_is_of_settings(part, module) for part in ast.iter_child_nodes(test))


def _check_branches(node: ast.AST, module: str | None) -> None:
    match node:
        case ast.If(_, [ast.Raise()], []):
            return
        case ast.ListComp(_, [loop]) if ast.unparse(loop.iter).endswith(".shape)"):  # it only builds a shape
            return
        case ast.If(test) | ast.IfExp(test) | ast.While(test) if not _is_of_settings(test, module):
            raise Unfit(f"it branches on {ast.unparse(test)}")
    for part in ast.iter_child_nodes(node):
        _check_branches(part, module)


def check_branches(function: Any) -> None:
    """Raises `Unfit` if a function branches on anything but None and its own module's attributes."""
    function = source.innermost(function)
    if any("JUMP" in instruction.opname for instruction in source.instructions(function.__code__)):
        is_method = "." in function.__qualname__
        _check_branches(source.tree(function), function.__code__.co_varnames[0] if is_method else None)


def check_code(code: source.Reach) -> None:
    """Raises `Unfit` if the code changes an object, branches on its input, or hides what it reads."""
    if lookups := code.names & {"getattr", "hasattr", "vars", "__dict__"}:
        raise Unfit(f"it uses {min(lookups)}, so we cannot tell what it reads")
    for function in code.functions:
        instructions = {instruction.opname for instruction in source.instructions(function.__code__)}
        if instructions & _STORES:
            raise Unfit(f"its {function.__name__} changes an object")
        check_branches(function)


def check_contexts(module: nn.Module) -> None:
    """Raises `Unfit` if it may call its parts in another mode than its own call's, as with autocast off."""
    for _, name, value in source.reach(own_class(module)).guards:
        if isinstance(source.innermost(value), FunctionType) and source.enters_a_context(value):
            raise Unfit(f"its {name} enters a context, such as autocast")


def check(module: nn.Module) -> None:
    """Checks the code of a module's `forward`, and that each attribute which it reads can be watched."""
    check_code(source.reach(own_class(module)))
    if unwatched := settings.read_by(module).keys() - dict(settings.of(module)).keys():
        raise Unfit(f"it reads {'.'.join(min(unwatched))}, which may change unseen")
