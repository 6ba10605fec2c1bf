"""A twin of a module: its class and its settings, on the CPU, with random weights and no hooks.

Of the module's tensors only the shapes are read, so it may be on the meta device, offloaded, sharded or
quantized. A projection of any size is stood in for by a cheap one.
"""

import ast
import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from torch_mmops.transformers import source, wrappers
from torch_mmops.transformers.patches import Unfit
from torch_mmops.transformers.patching import own_class

Settings = tuple[tuple[tuple[str, ...], Any], ...]  # paths of attributes, and their values
TOKENS = 32  # the rows of a twin's embeddings
_RANK, _MOST_ELEMENTS = 16, 2**23
_WRAPPED = "base_layer", "original_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"
_INDEX = "layer_idx"
_BOOKKEEPING = {*vars(nn.Module())}


def draw(*shape: int) -> Tensor:
    """Normal values that bfloat16 holds exactly. A probe has a random state of its own."""
    return torch.randn(shape, dtype=torch.bfloat16).float()


class _StandIn(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # past the global hooks


class Projection(_StandIn):
    """A linear map of low rank."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.factors = draw(_RANK, in_features) / in_features**0.5, draw(out_features, _RANK) / _RANK**0.5

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.factors
        return F.linear(F.linear(x, first.to(x.dtype)), second.to(x.dtype))


class Bend(_StandIn):
    """A function of each token that commutes with no other. As experts, it heeds the routes."""

    def forward(self, x: Tensor, *routes: Tensor) -> Tensor:
        return x * torch.sigmoid(x + math.prod(routes).sum(-1, keepdim=True) if routes else x)  # type: ignore


def unwrapped(module: nn.Module) -> Any:
    """What PEFT's and torch's wrappers hold."""
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    return module if inner is None else unwrapped(inner)


def features(module: Any) -> tuple[int, int] | None:
    """Its inputs and outputs, if it is a projection. A model's own subclass, such as a router, is none."""
    module = unwrapped(module)
    sizes: Any = vars(module).get("in_features"), vars(module).get("out_features")
    is_models_own = own_class(module).__module__.startswith(("transformers.models", "transformers_modules"))
    return None if None in sizes or is_models_own else sizes


def children(module: nn.Module) -> dict[str, Any]:
    found = module._modules.items()
    return {name: child for name, child in found if child is not None and name != "parametrizations"}


def tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its own, wherever `parametrize` or FSDP has put them."""
    found: dict[str, Any] = {**vars(module), **module._buffers, **module._parameters}
    for name, steps in getattr(module._modules.get("parametrizations"), "_modules", {}).items():
        found[name] = getattr(steps, "original", None)
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))  # DeepSpeed empties a weight that it shards


def _attributes(holder: Any, names: set[str], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in vars(holder).items():
        if isinstance(value, PreTrainedConfig) and (name in names or path):
            yield from _attributes(value, names, (*path, name))
        elif name in names and name not in _BOOKKEEPING and not isinstance(value, (Tensor, MethodType)):
            yield (*path, name), value


def read_by(module: nn.Module, method: str = "forward") -> dict[tuple[str, ...], Any]:
    """The attributes, of the module and of its config, that the method may read."""
    own = own_class(module)
    names = source.reach(own, method).names
    defaults = {
        (name,): value for name in sorted(names) if isinstance(value := getattr(own, name, own), source.PLAIN)
    }
    return defaults | dict(_attributes(module, names, ()))


def settings(module: nn.Module, method: str = "forward") -> Settings:
    """Those that are plain values or functions."""
    found = read_by(module, method).items()
    return tuple(
        (path, value) for path, value in found if isinstance(value, source.PLAIN) or inspect.isroutine(value)
    )


def still_has(module: nn.Module, expected: Settings) -> bool:
    for path, value in expected:
        found: Any = module
        for name in path:
            found = getattr(found, name, None)
        if found != value:
            return False
    return True


@functools.cache
def _computes_with_index(function: Any) -> bool:
    """Most layers only hand their index to the cache."""
    nodes = list(ast.walk(source.tree(function)))
    handed = [
        arg
        for node in nodes
        if isinstance(node, ast.Call)
        for arg in (*node.args, *(k.value for k in node.keywords))
    ]
    return any(getattr(node, "attr", None) == _INDEX and node not in handed for node in nodes)


def fingerprint(module: nn.Module, method: str = "forward", is_deep: bool = True) -> Any:
    """Equal for modules whose twins would behave alike."""
    module = unwrapped(module)
    if sizes := features(module):
        return sizes
    own = own_class(module)
    code = tuple(value for _, _, value in source.reach(own, method).links)
    read = read_by(module, method)
    if (_INDEX,) in read and not any(map(_computes_with_index, source.reach(own, method).functions)):
        del read[_INDEX,]
    values = repr(read)
    shapes = tuple((name, shape_of(tensor)) for name, tensor in tensors(module).items())
    parts = {name: fingerprint(child) if is_deep else type(child) for name, child in children(module).items()}
    distinct = dict.fromkeys(parts.values()) if isinstance(module, nn.ModuleList) else parts.items()
    return own, code, values, shapes, tuple(distinct)


def _plain_config(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.copy(config)
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            vars(config)[name] = _plain_config(value)
        elif name.lstrip("_").startswith("output_") and value is True:
            vars(config)[name] = False
    vars(config).update(_attn_implementation_internal="sdpa", _experts_implementation_internal="eager")
    return config


def _apart(value: Any, depth: int = 3) -> Any:
    """A copy of containers and plain objects, in which a twin may count and log."""
    if depth == 0 or callable(value) or isinstance(value, (Tensor, PreTrainedConfig)):
        return value
    if type(value) in (list, tuple, set):
        return type(value)(_apart(item, depth - 1) for item in value)
    if type(value) is dict:
        return {key: _apart(item, depth - 1) for key, item in value.items()}
    if hasattr(value, "__dict__") or isinstance(value, (list, dict)):
        value = copy.copy(value)
        getattr(value, "__dict__", {}).update(_apart(getattr(value, "__dict__", {}), depth))
    return value


def _random_tensor(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise Unfit("it has a weight that is too large to probe")
    if not like.is_floating_point():
        return torch.zeros(shape, dtype=like.dtype)
    return draw(*shape) / 2 ** round(math.log(math.prod(shape[1:]) or 1, 4))


def _layers_to_keep(layers: nn.ModuleList) -> int:
    """Up to the first of each sort, and at least two."""
    sorts = list(map(fingerprint, layers))
    return max([2, *(sorts.index(sort) + 1 for sort in set(sorts))])


def twin(
    module: nn.Module,
    stand_in: Callable[[Any], nn.Module | None] = lambda child: None,
    sizes: Mapping[int, int] | None = None,
) -> Any:
    """`stand_in` may give a substitute for any part. `sizes` replaces sizes, in shapes and attributes."""
    sizes, configs = sizes or {}, dict[int, PreTrainedConfig]()

    def part(child: nn.Module) -> nn.Module:
        child = unwrapped(child)
        if (substitute := stand_in(child)) is not None:
            return substitute
        if widths := features(child):
            return Projection(*(sizes.get(width, width) for width in widths))
        return Bend() if "has_gate" in vars(child) else whole(child)

    def attribute(value: Any, module: nn.Module, made: nn.Module) -> Any:
        if isinstance(value, PreTrainedConfig):
            return configs.get(id(value)) or configs.setdefault(id(value), _plain_config(value))
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, made)
        return sizes.get(value, value) if type(value) is int else value

    def whole(module: nn.Module) -> nn.Module:
        own = own_class(module)
        made: Any = object.__new__(own)
        nn.Module.__init__(made)
        names = source.reach(own).names
        for name, value in vars(module).items():
            is_wrapper = callable(value) and hasattr(own, name)
            if not (name in _BOOKKEEPING or isinstance(value, Tensor) or is_wrapper):
                vars(made)[name] = attribute(_apart(value) if name in names else value, module, made)
        vars(made).update({"training": False, "gradient_checkpointing": False, wrappers.TWIN: True})
        made._compiled_call_impl = lambda *args, **kwargs: made.forward(
            *args, **kwargs
        )  # no global hook runs
        made._parameters.update(dict.fromkeys(module._parameters))
        made._buffers.update(dict.fromkeys(module._buffers))
        for name, tensor in tensors(module).items():
            shape = tuple(sizes.get(size, size) for size in shape_of(tensor))
            if isinstance(module, nn.Embedding) and name == "weight":
                shape, made.padding_idx = (TOKENS, *shape[1:]), None
            values = _random_tensor(tensor, shape)
            if name in module._buffers or not values.is_floating_point():
                made._buffers[name] = values
            else:
                made._parameters[name] = nn.Parameter(values)
        parts = list(children(module).items())
        kept = _layers_to_keep(module) if isinstance(module, nn.ModuleList) else None
        made._modules.update({name: None for name, child in module._modules.items() if child is None})
        made._modules.update({name: part(child) for name, child in parts[:kept]})
        return made

    return whole(unwrapped(module))
