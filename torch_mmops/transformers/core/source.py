"""Reading a class's code: its parameters, its syntax tree, and the other code that it may call."""

import ast
import dis
import functools
import inspect
import sys
from collections.abc import Container, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_mmops.transformers.core import guards
from torch_mmops.transformers.core.patch import Guard, Unfit

PLAIN = bool, int, float, str, type(None), torch.dtype
_METHOD_TYPES = FunctionType, staticmethod, property
_MODES = "torch.amp", "torch.utils._contextlib"


class Reach(NamedTuple):
    """A method, with the methods of its class and the functions and constants of its file that it uses."""

    functions: list[Any]
    guards: list[Guard]
    """One for each of those, starting with the method itself."""
    names: set[str]
    """The attributes, globals and strings that their code names."""

    @property
    def code(self) -> tuple[Any, ...]:
        """A key that changes whenever any of that code is replaced."""
        return tuple(value for _, _, value in self.guards)


_REACHES: dict[tuple[Any, str], Reach] = {}


def past_the_hub(function: Any) -> Any:
    """Returns the function inside a module that wraps it for the Hub's kernels, or else its argument."""
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function


def innermost(function: Any) -> Any:
    """Returns a function less its decorators, even the one that makes it a module for the Hub's kernels."""
    if isinstance(function, type):
        return function
    if isinstance(function, property):
        return innermost(function.fget)
    function = inspect.unwrap(function)
    return function if (inside := past_the_hub(function)) is function else innermost(inside)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _with_nested(value)


@functools.cache
def instructions(code: CodeType) -> list[dis.Instruction]:
    """Returns the bytecode of a function and of the functions inside it."""
    return [instruction for part in _with_nested(code) for instruction in dis.get_instructions(part)]


@functools.cache
def _names(code: CodeType) -> frozenset[str]:
    names = (name for part in _with_nested(code) for name in (*part.co_names, *part.co_consts))
    return frozenset(name for name in names if isinstance(name, str) and name.isidentifier())


def names_in(function: Any) -> frozenset[str]:
    """Returns the attributes, globals and strings that a function's own code names."""
    function = innermost(function)
    return _names(function.__code__) if isinstance(function, FunctionType) else frozenset()


@functools.cache
def parameters(function: Any) -> dict[str, Any]:
    """Returns a function's named parameters, with their defaults."""
    if not isinstance(function := innermost(function), FunctionType):
        return {}
    found = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def method_parameters(cls: type, method: str = "forward") -> list[str]:
    """Returns the names of a method's parameters after `self`, or a base's if it only passes `*args` on."""
    functions = [getattr(base, method) for base in cls.__mro__ if method in vars(base)]
    return next(filter(None, (list(parameters(function))[1:] for function in functions)), [])


def globals_of(function: Any) -> Iterator[Guard]:
    """Yields a guard for each global that a function names."""
    function = innermost(function)
    scope = sys.modules.get(function.__globals__.get("__name__"))
    if getattr(scope, "__dict__", None) is function.__globals__:
        for name in sorted(names_in(function) & vars(scope).keys()):
            yield scope, name, getattr(scope, name)


def globals_among(function: Any, names: Container[str]) -> list[Guard]:
    """Returns a guard for each of these globals that a function names."""
    return [guard for guard in globals_of(function) if guard[1] in names]


def is_in_same_file(value: Any, function: Any) -> bool:
    """Whether `value` is a function of the file that defines `function`."""
    return callable(value) and getattr(innermost(value), "__globals__", None) is function.__globals__


def is_library(cls: type) -> bool:
    """Whether a class belongs to torch or to transformers' machinery, rather than to a model."""
    package, *folders = cls.__module__.split(".")
    return package in ("builtins", "torch") or (package == "transformers" and folders[:1] != ["models"])


def reach(holder: Any, name: str = "forward") -> Reach:
    """Returns the code that a method of a class, or a function of a Python module, may run."""
    if (known := _REACHES.get((holder, name))) and guards.all_hold(known.guards):
        return known
    bases = [base for base in getattr(holder, "__mro__", ()) if not is_library(base)]
    found = Reach([], [guards.on(holder, name)], set())
    for _, attribute, value in found.guards:  # the list grows as the loop finds more
        function = innermost(value)
        if not isinstance(function, FunctionType) or function in found.functions:
            continue
        names = names_in(function)
        found.functions.append(function)
        found.names.update(names)
        methods = (n for n in names if any(isinstance(vars(base).get(n), _METHOD_TYPES) for base in bases))
        more = [guards.on(holder, method) for method in sorted(methods)]
        if "super" in names:
            more += [guards.on(base, attribute) for base in bases if attribute in vars(base)]
        more += [
            g for g in globals_of(function) if isinstance(g[2], PLAIN) or is_in_same_file(g[2], function)
        ]
        found.guards.extend(guard for guard in more if guard not in found.guards)
    _REACHES[holder, name] = found
    return found


def stored_by(code: Reach) -> set[str]:
    """Returns the attributes that this code assigns to, in which a module keeps state from call to call."""
    found = (instruction for function in code.functions for instruction in instructions(function.__code__))
    return {instruction.argval for instruction in found if instruction.opname == "STORE_ATTR"}


def enters_a_context(function: Any) -> bool:
    """Whether it may run code in a mode of its own, by a `with` or a decorator such as `torch.autocast`."""
    if any(guards.is_in(author, _MODES) for author in guards.authors(function)):
        return True
    return any(each.opname == "WITH_EXCEPT_START" for each in instructions(innermost(function).__code__))


def torch_calls(code: Reach) -> tuple[Guard, ...]:
    """Returns a guard for each function of torch, and each method of a tensor, that this code names."""
    places: dict[tuple[Any, str], None] = {}
    for function in code.functions:
        holder: Any = None  # the Python module that the last instruction loaded, if any
        for instruction in instructions(function.__code__):
            name, value = instruction.argval, None
            if instruction.opname == "LOAD_GLOBAL":
                value = function.__globals__.get(name)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                value = getattr(holder or Tensor, name, None)
                if inspect.isroutine(value):
                    places[holder or Tensor, name] = None
            holder = (
                value if isinstance(value, ModuleType) and guards.is_in(value.__name__, ("torch",)) else None
            )
    return guards.on_stock(*places)


def compiled(module: ast.Module, like: CodeType) -> CodeType:
    """Compiles what `parse` returned, and returns the function's code."""
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True)
    while code.co_name != like.co_name:
        code = [value for value in code.co_consts if isinstance(value, CodeType)][-1]
    return code


def parse(code: CodeType) -> tuple[ast.Module, ast.FunctionDef]:
    """Returns a function's syntax tree, and the module that holds it. Its lines keep their numbers.

    A method is put in a class, so that `super()` compiles. A file that has changed since its import is
    refused.
    """

    def outline(code: CodeType) -> tuple[Any, ...]:
        numbers = [value for value in code.co_consts if isinstance(value, (int, float))]
        return code.co_names, code.co_varnames, code.co_freevars, numbers

    with suppress(OSError, SyntaxError, IndexError):
        lines, first = inspect.getsourcelines(code)
        header = ["class _:\n"] * lines[0][0].isspace()
        module = ast.increment_lineno(ast.parse("".join(header + lines)), first - 1 - len(header))
        function = next((node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)), None)
        if function and outline(compiled(module, code)) == outline(code):
            return module, function
    raise Unfit(f"the source of its {code.co_name} is not available")


@functools.cache
def tree(function: Any) -> ast.FunctionDef:
    """Returns a function's syntax tree for reading. It is shared, and must not be changed."""
    return parse(innermost(function).__code__)[1]
