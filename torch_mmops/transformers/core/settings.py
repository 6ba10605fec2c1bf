"""The plain attributes that a module's code reads, such as an epsilon.

A proof holds only for their values.
"""

import inspect
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from torch_mmops.transformers.core import source
from torch_mmops.transformers.core.modules import own_class

Path = tuple[str, ...]
Settings = tuple[tuple[Path, Any], ...]

CHANGED = "one of its settings has changed since the patch: call `patch` again"
BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that every module has."""


def _attributes(holder: Any, names: set[str], path: Path) -> Iterator[tuple[Path, Any]]:
    for name, value in vars(holder).items():
        if isinstance(value, PreTrainedConfig) and (name in names or path):
            yield from _attributes(value, names, (*path, name))
        elif name in names and name not in BOOKKEEPING and not isinstance(value, (Tensor, MethodType)):
            yield (*path, name), value


def read_by(module: nn.Module, method: str = "forward") -> dict[Path, Any]:
    """Returns every attribute, of the module and of its config, that the method may read."""
    own = own_class(module)
    names = source.reach(own, method).names
    of_class = {(name,): getattr(own, name, own) for name in sorted(names)}
    defaults = {path: value for path, value in of_class.items() if isinstance(value, source.PLAIN)}
    return defaults | dict(_attributes(module, names, ()))


def of(module: nn.Module, method: str = "forward") -> Settings:
    """Returns those of `read_by` that a call can check cheaply: plain values and functions."""
    found = read_by(module, method).items()
    return tuple(
        (path, value) for path, value in found if isinstance(value, source.PLAIN) or inspect.isroutine(value)
    )


def are_unchanged(module: nn.Module, expected: Settings) -> bool:
    for path, value in expected:
        found: Any = module
        for name in path:
            found = getattr(found, name, None)
        if found != value:
            return False
    return True
