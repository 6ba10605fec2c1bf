"""Telling which modules are alike, so that they can share one proof."""

import ast
import functools
from typing import Any

from torch import nn

from torch_mmops.transformers.core import modules, settings, source

_INDEX = "layer_idx"


@functools.cache
def _computes_with_index(function: Any) -> bool:
    nodes = list(ast.walk(source.tree(function)))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    handed = [arg for call in calls for arg in (*call.args, *(keyword.value for keyword in call.keywords))]
    return any(getattr(node, "attr", None) == _INDEX and node not in handed for node in nodes)


def ignored_settings(code: source.Reach) -> set[str]:
    """Returns the names of attributes that the code reads, but that do not change what it computes.

    Most layers only hand their index to the cache.
    """
    is_idle = _INDEX in code.names and not any(map(_computes_with_index, code.functions))
    return {_INDEX} if is_idle else set()


def of(module: nn.Module, method: str = "forward", is_deep: bool = True) -> Any:
    """Returns a key that is equal for modules whose twins would behave alike. It keeps no module alive.

    Args:
        module: any module.
        method: the one that is to be probed.
        is_deep: with False, only the classes of the module's parts count.
    """
    module = modules.unwrapped(module)
    if sizes := modules.features(module):
        return sizes
    own = modules.own_class(module)
    code, read = source.reach(own, method), settings.read_by(module, method)
    if (_INDEX,) in read and ignored_settings(code):
        del read[_INDEX,]
    shapes = tuple((name, modules.shape_of(tensor)) for name, tensor in modules.tensors(module).items())
    parts = {
        n: of(part) if is_deep else modules.own_class(part) for n, part in modules.children(module).items()
    }
    distinct = dict.fromkeys(parts.values()) if isinstance(module, nn.ModuleList) else parts.items()
    return own, code.code, repr(read), shapes, tuple(distinct)
