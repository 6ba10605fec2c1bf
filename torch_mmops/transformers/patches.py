"""What a patch is, and how to say that one does not fit."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

KINDS = "merge", "experts", "norm", "rotary", "mlp", "vision", "positions"
OPTIONS = "skip_padding", "skip_logits"

Method = Callable[..., Any]


class Unfit(Exception):
    """Why a module is left as it is."""

    @staticmethod
    def of(error: Exception) -> "Unfit":
        """It has no traceback, whose frames would hold the module."""
        if isinstance(error, Unfit):
            return type(error)(*error.args)
        first_line = str(error).partition("\n")[0]
        return Unfit(f"it cannot be probed ({type(error).__name__}: {first_line})")


class Foreign(Unfit):
    """Another tool has made the module its own. `patch` warns of this."""


@dataclass(frozen=True, eq=False)
class Patch:
    """How to change an instance of a class. A function under `@recipe` makes it."""

    kinds: tuple[str, ...]
    """It is applied if `patch` is asked for any of these kinds or options."""
    wraps: Mapping[str, Method] = field(default_factory=dict)
    """Methods, by name. Before the module, each takes the method as it was, unbound."""
    calls: Mapping[str, Method] = field(default_factory=dict)
    """For some globals of the class's own `forward`: what it is to find instead, as a function of each."""
    edits: Mapping[str, Callable[[ast.FunctionDef], dict[str, Any]]] = field(default_factory=dict)
    """For some methods: what changes the syntax tree, and returns the globals that it then needs."""
    attributes: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """What to note on the module, each as a function of it."""
    knows: tuple[str, ...] = ()
    """The methods for whose code it was proved. It is off once that, or code that it calls, changes."""
    made_by: tuple[Any, ...] = ()
    """Its recipe, and the arguments."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.made_by


# What a recogniser says of a module: a patch for it or for a part of it, or a reason. It may also raise one.
Found = Iterator[tuple[nn.Module, Patch | Unfit]]


def recipe(make: Callable[..., Patch]) -> Callable[..., Patch]:
    """Equal arguments give the same patch. Pickles name the function and hold the arguments."""

    made: dict[Any, Patch] = {}  # torch.compile cannot compare the functions of `functools.cache`

    @functools.wraps(make)
    def cached(*args: Any) -> Patch:
        if args not in made:
            made[args] = dataclasses.replace(make(*args), made_by=(cached, args))
        return made[args]

    return cached
