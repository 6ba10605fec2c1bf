"""What a patch is, and whether it fits a class."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

Method = Callable[..., Any]
BY_NAME: dict[str, "Patch"] = {}


@dataclass(frozen=True, eq=False)
class Patch:
    """How to change an instance of one of transformers' classes."""

    name: str
    """Pickles hold this, so it must keep its meaning."""
    kinds: tuple[str, ...]
    """It is applied if `patch` is asked for any of these kinds or options."""
    replaces: Mapping[str, Method] = field(default_factory=dict)
    """Methods, by name. Each has the parameters of the one that it stands in for."""
    wraps: Mapping[str, Method] = field(default_factory=dict)
    """Likewise, or `*args` and `**kwargs`. Before the module they take the method as it was, unbound."""
    calls: Mapping[str, Any] = field(default_factory=dict)
    """What the class's own `forward` is to find under the names of some of its module's globals."""
    attributes: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """What to note on the module, each as a function of it."""
    is_transparent: bool = False
    """Whether it only wraps, and would be right round any other code too."""
    absorbs: tuple[str, ...] = ()
    """Other methods whose work it does, and which are no longer called."""
    forward_uses: tuple[str, ...] = ()
    """Names that the class's own `forward` must use, or the patch would be passed by."""
    otherwise: "Patch | None" = None
    """For releases of transformers in which this one does not fit."""
    must_fit: bool = False
    """Whether a class that it does not fit is an error, rather than left as it is."""
    refusal: Callable[[Any], str | None] = lambda module: None
    """Why it would be wrong for a module."""

    def __post_init__(self) -> None:
        BY_NAME[self.name] = self

    @property
    def methods(self) -> list[str]:
        """Those of which it must know the code."""
        names = *self.replaces, *self.wraps, *["forward"] * bool(self.calls), *self.absorbs
        return [] if self.is_transparent else list(names)

    def mismatch(self, stock: type[nn.Module], actual: type[nn.Module]) -> str | None:
        """Why this does not fit `actual`, which is `stock` or a subclass of it."""
        for method in *self.replaces, *self.wraps, *self.absorbs:
            if not hasattr(stock, method):
                return f"it has no method {method}"
        for method in self.methods:
            if getattr(actual, method) is not getattr(stock, method):
                return f"{actual.__name__} overrides {method}"
        for method, function in {**self.wraps, **self.replaces}.items():
            expected = parameters(function, 1 if method in self.replaces else 2)
            found = parameters(getattr(actual, method), 1)
            if expected is not None and found != expected:
                return f"{method} takes ({', '.join(found or ['*args'])}) rather than ({', '.join(expected)})"
        code = inspect.unwrap(stock.forward).__code__
        unused = [
            name for name in (*self.forward_uses, *self.calls) if name not in code.co_names + code.co_varnames
        ]
        return f"its forward does not use {unused[0]}" if unused else None

    def foreign_code(self, stock: type[nn.Module]) -> str | None:
        """Says what another tool has assigned to the class, or to its module, that this would pass by."""
        found = {name: getattr(stock, name) for name in self.methods}
        found |= {name: getattr(sys.modules[stock.__module__], name, None) for name in self.calls}
        for name, function in found.items():
            for module in _authors(function):
                if module.partition(".")[0] not in ("torch", "transformers"):
                    return f"its {name} has been replaced, by {module}"
        return None


def _authors(function: Any) -> Iterator[str]:
    """The modules that define `function` and what it wraps. `functools.wraps` makes `__module__` lie."""
    while function is not None:
        yield getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        function = getattr(function, "__wrapped__", None)


def parameters(method: Method, skipped: int) -> list[str] | None:
    """Less the first few, and those that take a keyword only, which are ours. None if it has `*args`."""
    found = list(inspect.signature(method).parameters.values())
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in found):
        return None
    return [parameter.name for parameter in found[skipped:] if parameter.kind is not parameter.KEYWORD_ONLY]
