"""`cuda_graphs`: the patch with which a layer of a tower or of a language model replays CUDA graphs.

It wraps the layer's `__call__`, and so takes the place of transformers' checkpointing too. What lies between
the layers stays in Python: deepstack features, DDP's buckets, and the hooks of other modules.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from torch_mmops.transformers.core import counts, modes, modules, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import parameters_of
from torch_mmops.transformers.replay import calls, capture, effects, fitness
from torch_mmops.transformers.replay.calls import Call
from torch_mmops.transformers.replay.graphs import FIRST_CALL, LayerGraphs, Routine
from torch_mmops.transformers.replay.traits import Traits, mixers_in
from torch_mmops.transformers.sequences import attention, caches, delta_rule
from torch_mmops.transformers.sequences.layout import Sequences

KIND = "cuda_graphs"

_GRAPHS = "_mmops_graphs"
_FILLED = "its cache holds tokens, or is not the default one"
_CHECKPOINTS_WITHOUT_GRADIENTS = "__call__" in vars(GradientCheckpointingLayer)  # as older releases do


def _call(stock: Method, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs.get(parameters_of(layer)[0])
    lane = (
        capture.lane_of(hidden.device) if isinstance(hidden, Tensor) and modes.can_read_the_device() else None
    )
    if lane is None:
        return stock(layer, *args, **kwargs)
    with lane:
        graphs = layer.__dict__.get(_GRAPHS)
        if graphs is None or graphs.buffers.lane is not lane:
            graphs = layer.__dict__[_GRAPHS] = LayerGraphs(lane)
        try:
            out = _replay(graphs, layer, hidden, args, kwargs)
        except Unfit as unfit:
            reason, is_routine = str(unfit), isinstance(unfit, Routine)
        else:
            for record in layer._forward_hooks.values():
                record(layer, args, out)
            counts.record(layer, KIND)
            return out
    counts.record(layer, KIND, reason, warns=not is_routine)
    with graphs.first_call() if reason == FIRST_CALL else nullcontext():
        return stock(layer, *args, **kwargs)


def _replay(
    graphs: LayerGraphs, layer: Any, hidden: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not hidden.numel():
        raise Routine("it has no tokens")
    # Given `Sequences`, the model has found the cache empty.
    cache = None if isinstance(kwargs.get(calls.MASK), Sequences) else caches.cache_in(kwargs)
    if cache is not None and hidden.shape[1] == 1:
        raise Routine(_FILLED)
    fitness.check_modes()
    traits, chain = graphs.check(layer, hidden), graphs.buffers.chain
    for part in traits.delta_nets:
        if caches.cache_in(kwargs) is not None:
            raise Routine("its linear attention has a cache: pass `use_cache=False` if none is needed")
        delta_rule.check_replay(part, hidden, kwargs.get(calls.MASK))
    if cache is not None and not all(caches.is_empty_at(cache, place) for place in traits.places_in_cache):
        raise Routine(_FILLED)
    call, rest = chain.read(traits.interface, args, kwargs)
    if call.cache is not None and call.cache is not cache and not isinstance(call.mask, Sequences):
        raise Unfit(counts.OTHER_ARGUMENTS)
    if traits.recomputes:
        _check_checkpointing(traits, args, call)
    out = graphs.replay(layer, call)
    chain.link(rest, out)
    return out


def _check_checkpointing(traits: Traits, args: tuple[Any, ...], call: Call) -> None:
    """Raises `Unfit` if transformers' checkpointing would do more to this call than recompute it."""
    if call.cache is not None and (torch.is_grad_enabled() or _CHECKPOINTS_WITHOUT_GRADIENTS):
        raise Unfit("checkpointing drops its cache: pass `use_cache=False`")
    if traits.is_reentrant and torch.is_grad_enabled():
        has_gradient = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        has_other_results = call.shared is not None or set(effects.wanted_outputs()) - {"hidden_states"}
        if not has_gradient or has_other_results:
            raise Unfit("reentrant checkpointing withholds some gradients: set `use_reentrant=False`")


def _apply(stock: Method, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A layer that leaves its device gives back its graphs' memory at once."""
    out = stock(layer, *args, **kwargs)
    if (graphs := vars(layer).get(_GRAPHS)) and graphs.has_moved():
        vars(layer)[_GRAPHS] = None
    return out


@recipe
def replayed() -> Patch:
    wraps: dict[str, Method] = {"__call__": _call, "_apply": _apply}
    return Patch(KIND, wraps=wraps, attributes={_GRAPHS: lambda layer: None})


def recognise(module: nn.Module) -> Found:
    """Looks for a list of layers with attention. Each is proved at its first capture, on that call's form."""
    for layers in modules.children(module).values():
        if isinstance(layers, nn.ModuleList) and any(map(attention.is_attention, layers.modules())):
            for layer in (inner for outer in layers.children() for inner in modules.all_unwrapped(outer)):
                if source.method_parameters(modules.own_class(layer)) and mixers_in(layer):
                    yield layer, replayed()
