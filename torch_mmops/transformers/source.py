"""Reading a class's code, and making copies of it that differ a little.

A copy runs the installed release's own code, so it does not go stale as a transcript would.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_mmops.transformers.patches import Foreign, Method, Unfit

Link = tuple[Any, str, Any]  # a class or a Python module, an attribute of it, and its value
PLAIN = bool, int, float, str, type(None), torch.dtype
_CODE = FunctionType, staticmethod, property
_TRUSTED = {"torch", "transformers", "kernels"}


class Reach(NamedTuple):
    """A method, with the methods of its class and the functions and constants of its file that it uses."""

    functions: list[Any]
    links: list[Link]
    """How each was found."""
    names: set[str]
    """The attributes, globals and strings in their code."""


_REACHES: dict[tuple[Any, str], Reach] = {}


def hold(links: Iterable[Link]) -> bool:
    for holder, name, value in links:  # noqa: SIM110  (a generator would cost each call more)
        if getattr(holder, name, None) is not value:
            return False
    return True


def innermost(function: Any) -> Any:
    """Less its decorators, one of which makes it a module for a kernel from the Hub to replace."""
    if isinstance(function, type):
        return function
    if isinstance(function, property):
        return innermost(function.fget)
    function = inspect.unwrap(function)
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
        return innermost(inspect.getclosurevars(type(function).forward).nonlocals.get("func"))
    return function


@functools.cache
def _names(code: CodeType) -> frozenset[str]:
    strings = [value for value in code.co_consts if isinstance(value, str) and value.isidentifier()]
    nested = [_names(value) for value in code.co_consts if isinstance(value, CodeType)]
    return frozenset(code.co_names).union(strings, *nested)


def names_in(function: Any) -> frozenset[str]:
    function = innermost(function)
    return _names(function.__code__) if isinstance(function, FunctionType) else frozenset()


@functools.cache
def parameters(function: Any) -> dict[str, Any]:
    """The named ones, with their defaults."""
    if not isinstance(function := innermost(function), FunctionType):
        return {}
    found = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def method_parameters(cls: type, method: str = "forward") -> list[str]:
    """Less `self`. Those of a base class, if a subclass only passes its arguments on."""
    functions = [getattr(base, method) for base in cls.__mro__ if method in vars(base)]
    return next(filter(None, (list(parameters(function))[1:] for function in functions)), [])


def globals_of(function: Any) -> Iterator[Link]:
    function = innermost(function)
    scope = sys.modules.get(function.__globals__.get("__name__"))
    if getattr(scope, "__dict__", None) is function.__globals__:
        for name in sorted(names_in(function) & vars(scope).keys()):
            yield scope, name, getattr(scope, name)


def _is_beside(value: Any, function: Any) -> bool:
    """Whether `value` is a function of the same file."""
    return callable(value) and getattr(innermost(value), "__globals__", None) is function.__globals__


def is_library(cls: type) -> bool:
    package, *folders = cls.__module__.split(".")
    return package in ("builtins", "torch") or (package == "transformers" and folders[:1] != ["models"])


def reach(holder: Any, name: str = "forward") -> Reach:
    """`holder` is a class or a Python module."""
    if (known := _REACHES.get((holder, name))) and hold(known.links):
        return known
    bases = [base for base in getattr(holder, "__mro__", ()) if not is_library(base)]
    found = _REACHES[holder, name] = Reach([], [(holder, name, getattr(holder, name, None))], set())
    for _, link_name, value in found.links:  # it grows
        function = innermost(value)
        if not isinstance(function, FunctionType) or function in found.functions:
            continue
        names = names_in(function)
        found.functions.append(function)
        found.names.update(names)
        methods = sorted(n for n in names if any(isinstance(vars(base).get(n), _CODE) for base in bases))
        links = [(holder, method, getattr(holder, method)) for method in methods]
        if "super" in names:
            links += [
                (base, link_name, getattr(base, link_name)) for base in bases if link_name in vars(base)
            ]
        links += [
            link
            for link in globals_of(function)
            if isinstance(link[2], PLAIN) or _is_beside(link[2], function)
        ]
        found.links.extend(link for link in links if link not in found.links)
    return found


def _authors(function: Any) -> Iterator[str]:
    """The modules that define `function` and what it wraps. `functools.wraps` makes `__module__` lie."""
    function = function.fget if isinstance(function, property) else function
    while callable(function):
        yield getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        function = getattr(function, "__wrapped__", None)


def is_trusted(function: Any) -> bool:
    """Whether it and all that it wraps are torch's or transformers' own."""
    authors = [str(function.__module__)] if inspect.isbuiltin(function) else _authors(function)
    return all(author.partition(".")[0] in _TRUSTED for author in authors)


def originals(*places: tuple[Any, str]) -> tuple[Link, ...]:
    """Links that hold while no tool has replaced these functions, before now or later."""
    found = ((holder, name, getattr(holder, name, None)) for holder, name in places)
    return tuple((holder, name, value if is_trusted(value) else None) for holder, name, value in found)


def check_authors(cls: type, links: Iterable[Link]) -> None:
    """Raises if another tool has assigned one of these to the class, or to its Python module."""
    trusted = _TRUSTED | {base.__module__.partition(".")[0] for base in cls.__mro__}
    for _, name, function in links:
        for author in _authors(function):
            if author.partition(".")[0] not in trusted:
                raise Foreign(f"its {name} has been replaced, by {author}")


def _compiled(module: ast.Module, like: CodeType) -> CodeType:
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True)
    while code.co_name != like.co_name:
        code = [value for value in code.co_consts if isinstance(value, CodeType)][-1]
    return code


def _parsed(code: CodeType) -> tuple[ast.Module, ast.FunctionDef]:
    """A method is put in a class, so that `super()` compiles. Its lines keep their numbers."""

    def outline(code: CodeType) -> tuple[Any, ...]:
        numbers = [value for value in code.co_consts if isinstance(value, (int, float))]
        return code.co_names, code.co_varnames, code.co_freevars, numbers

    with suppress(OSError, SyntaxError, IndexError):
        lines, first = inspect.getsourcelines(code)
        header = ["class _:\n"] * lines[0][0].isspace()
        module = ast.increment_lineno(ast.parse("".join(header + lines)), first - 1 - len(header))
        function = next((node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)), None)
        if function and outline(_compiled(module, code)) == outline(code):
            return module, function
    raise Unfit(f"the source of its {code.co_name} is not available")


@functools.cache
def tree(function: Any) -> ast.FunctionDef:
    """Not to be changed."""
    return _parsed(innermost(function).__code__)[1]


def rebuilt(
    function: Any,
    calls: Mapping[str, Method],
    edit: Callable[[ast.FunctionDef], dict[str, Any]] | None,
    links: list[Link],
) -> Method:
    """A copy of `function` and its decorators, as a patch describes it. Adds its globals to `links`."""
    if not isinstance(function, FunctionType):
        raise Unfit(f"its {getattr(function, '__name__', 'forward')} is no Python function")
    code, scope, closure = function.__code__, function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        old, new = CellType(inner), CellType(rebuilt(inner, calls, edit, links))
        if old not in closure:
            raise Unfit(f"the decorator of its {function.__name__} hides it")
        closure = tuple(new if cell == old else cell for cell in closure)
    else:  # with a `__name__`, torch.compile would look the globals up in that module
        scope = {name: value for name, value in scope.items() if name != "__name__"}
        for link in globals_of(function):
            holder, name, value = link
            if name in calls:
                scope[name] = calls[name](value)
                links += reach(holder, name).links
            elif link not in links and _is_beside(value, function) and reach(holder, name).names & {*calls}:
                links.append(link)
                scope[name] = rebuilt(
                    innermost(value) if isinstance(value, nn.Module) else value, calls, None, links
                )
            links.append(link)
        if edit:
            module, definition = _parsed(code)
            scope |= edit(definition)
            code = _compiled(module, code)
    clone = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(clone, function)
