"""Building a module's twin: a copy with its class and settings, on the CPU, with random weights and no hooks.

Of the module's tensors only the shapes are read, so it may be on the meta device, offloaded, sharded or
quantized. Its projections and experts become stubs, so the twin of a large model is small.
"""

import copy
import math
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from torch_mmops.transformers.core import hooks, modules, settings, source
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.proof import fingerprints, stubs

TOKENS = 32  # the rows of a twin's embeddings
_MOST_ELEMENTS = 2**23


def _plain_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns a copy that asks for no extra outputs, and for implementations that run on the CPU."""
    config = copy.copy(config)
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            vars(config)[name] = _plain_config(value)
        elif name.lstrip("_").startswith("output_") and value is True:
            vars(config)[name] = False
    vars(config).update(_attn_implementation_internal="sdpa", _experts_implementation_internal="eager")
    return config


def _private_copy(value: Any, depth: int = 3) -> Any:
    """Returns a copy of containers and plain objects, so that a twin which counts or logs leaves no trace."""
    if depth == 0 or callable(value) or isinstance(value, (Tensor, PreTrainedConfig)):
        return value
    if type(value) in (list, tuple, set):
        return type(value)(_private_copy(item, depth - 1) for item in value)
    if type(value) is dict:
        return {key: _private_copy(item, depth - 1) for key, item in value.items()}
    if hasattr(value, "__dict__") or isinstance(value, (list, dict)):
        value = copy.copy(value)
        getattr(value, "__dict__", {}).update(_private_copy(getattr(value, "__dict__", {}), depth))
    return value


def _random_tensor(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise Unfit("it has a weight that is too large to probe")
    if not like.is_floating_point():
        return torch.zeros(shape, dtype=like.dtype)
    return stubs.draw(*shape) / 2 ** round(math.log(math.prod(shape[1:]) or 1, 4))


def _layers_to_keep(layers: nn.ModuleList) -> int:
    """Returns how many layers make one of each sort, and at least two. Projections are no layers."""
    if all(modules.features(modules.unwrapped(part)) for part in layers):
        return len(layers)
    sorts = list(map(fingerprints.of, layers))
    return max([2, *(sorts.index(sort) + 1 for sort in set(sorts))])


def marked(module: Any) -> Any:
    """Makes a new module part of a probe, so that its calls are not counted and run no global hook."""
    vars(module)[hooks.IS_TWIN] = True
    module._compiled_call_impl = lambda *args, **kwargs: module.forward(*args, **kwargs)
    return module


def twin(
    module: nn.Module,
    substitute: Callable[[Any], nn.Module | None] = lambda part: None,
    sizes: Mapping[int, int] | None = None,
) -> Any:
    """Returns the module's twin, in evaluation mode.

    Args:
        module: any module.
        substitute: is given each part, at any depth, and may return a module to take its place.
        sizes: sizes to replace, in the shapes of tensors and in attributes.
    """
    sizes, configs = sizes or {}, dict[int, PreTrainedConfig]()

    def part(child: nn.Module) -> nn.Module:
        child = modules.unwrapped(child)
        if (other := substitute(child)) is not None:
            return other
        if widths := modules.features(child):
            return stubs.Projection(*(sizes.get(width, width) for width in widths))
        return stubs.TokenWise() if "has_gate" in vars(child) else whole(child)

    def attribute(value: Any, module: nn.Module, made: nn.Module) -> Any:
        if isinstance(value, PreTrainedConfig):
            return configs.get(id(value)) or configs.setdefault(id(value), _plain_config(value))
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, made)
        return sizes.get(value, value) if type(value) is int else value

    def whole(module: nn.Module) -> nn.Module:
        own = modules.own_class(module)
        made: Any = object.__new__(own)
        nn.Module.__init__(made)
        names, state = source.reach(own).names, source.stored_by(source.reach(own))
        for name, value in vars(module).items():
            is_wrapper = callable(value) and hasattr(own, name)
            if not (
                name in settings.BOOKKEEPING or isinstance(value, (Tensor, modules.Opaque)) or is_wrapper
            ):
                vars(made)[name] = attribute(_private_copy(value) if name in names else value, module, made)
        vars(made).update(training=False, gradient_checkpointing=False)
        if "_kernel_funcs" in vars(made):  # the Hub's kernels need a GPU
            made._kernel_funcs = {name: type(function)() for name, function in made._kernel_funcs.items()}
        made._parameters.update(dict.fromkeys(module._parameters))
        made._buffers.update(dict.fromkeys(module._buffers))
        for name, tensor in modules.tensors(module).items():
            shape = tuple(sizes.get(size, size) for size in modules.shape_of(tensor))
            if isinstance(module, nn.Embedding) and name == "weight":
                shape, made.padding_idx = (TOKENS, *shape[1:]), None
            values = _random_tensor(tensor, shape)
            if name in state and name in vars(module):
                vars(made)[name] = values
            elif name in module._buffers or not values.is_floating_point():
                made._buffers[name] = values
            else:
                made._parameters[name] = nn.Parameter(values)
        parts = list(modules.children(module).items())
        kept = _layers_to_keep(module) if isinstance(module, nn.ModuleList) else None
        made._modules.update({name: None for name, child in module._modules.items() if child is None})
        made._modules.update({name: part(child) for name, child in parts[:kept]})
        return marked(made)

    return whole(modules.unwrapped(module))


def shrink_vocabulary(model: Any) -> None:
    """Tells the twin of a model that it has `TOKENS` classes, for a head that has been given that many."""
    configs = [model.config, *(getattr(model.config, name, None) for name in model.config.sub_configs)]
    for sized in filter(None, (model, *configs)):
        if "vocab_size" in vars(sized):
            sized.vocab_size = TOKENS


def shrink_windows(config: PreTrainedConfig, size: int) -> None:
    """Gives a twin's config windows and chunks that a probe's few tokens go past, if it has any."""
    for name in "sliding_window", "attention_chunk_size", "local_attention":
        if type(vars(config).get(name)) is int and vars(config)[name]:
            vars(config)[name] = size
