"""Telling whether a call of `generate` is one that we serve, and what its steps would be given."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torch_mmops.transformers.core import guards, modules, source
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.generation import states
from torch_mmops.transformers.generation.step_cache import StepCache, Windows
from torch_mmops.transformers.replay import fitness, frozen
from torch_mmops.transformers.sequences import caches

ONE_TOKEN = "it makes one token, which needs no step"
_PAGED_LAYERS = DynamicLayer, DynamicSlidingWindowLayer
_MOST_TOKENS = 2**30  # in a row of pages
_UPDATE = "_update_model_kwargs_for_generation"
# All that PaliGemma's override of that method names.
_SETS_TOKEN_TYPES = {"super", _UPDATE, "get", "token_type_ids", "torch", "cat", "new_ones", "shape"}


class Call(NamedTuple):
    """The named arguments of transformers' `_sample`. The others are for the model."""

    input_ids: Tensor
    logits_processor: Any
    stopping_criteria: Any
    generation_config: Any
    synced_gpus: bool = False
    streamer: Any = None


class Arguments(NamedTuple):
    """Those of a model's `forward` at its first step of decoding."""

    by_row: dict[str, Tensor]
    """Each is `[..., rows, 1]`. Later steps have other tokens, and the positions that follow."""
    constants: dict[str, Any]
    unread: tuple[str, ...]
    """The names of the rest, which a step must not read."""
    cache: str
    """The name of that argument."""
    windows: Windows

    @property
    def device(self) -> torch.device:
        return self.by_row["input_ids"].device

    def key(self) -> Hashable:
        """Returns what is equal for calls that can share graphs, if their model has not changed."""
        formats = tuple((name, x.shape[:-2], x.dtype) for name, x in self.by_row.items())
        settings = self.device, frozen.torch_settings(self.device.type)
        return formats, tuple(self.constants.items()), self.unread, self.cache, self.windows, settings


def _only_sets_token_types(method: Any) -> bool:
    """Whether it updates a step's arguments as its base does, but for a fixed type of each new token."""
    return guards.is_stock(method) and source.names_in(method) == _SETS_TOKEN_TYPES


def _check_methods(model: Any) -> None:
    """We take a step's arguments to follow from the last one's as transformers' own code has it."""
    updates = (vars(holder)[_UPDATE] for holder in (model, *type(model).__mro__) if _UPDATE in vars(holder))
    methods = {
        "_prefill": model._prefill.__func__,
        _UPDATE: next(method for method in updates if not _only_sets_token_types(method)),
        "_sample": modules.own_class(model)._sample,
    }
    for name, method in methods.items():
        if method is not getattr(GenerationMixin, name) or not guards.is_stock(method):
            raise Unfit(f"its {name} is not transformers' usual one")
    if not guards.is_stock(model.prepare_inputs_for_generation):
        raise Unfit("its prepare_inputs_for_generation is not transformers' own")


def _check_call(call: Call, mask: Any) -> None:
    ids, config = call.input_ids, call.generation_config
    if call.synced_gpus:
        raise Unfit("its steps are synchronised with other processes")
    if config.is_assistant:  # its prefill differs, and its cache must be able to take tokens back
        raise Unfit("it is another model's assistant")
    if torch.is_grad_enabled():
        raise Unfit("it records gradients")
    if ids.dim() != 2 or len(ids) == 0 or not (ids.is_cpu or ids.is_cuda):
        raise Unfit("its prompts are not rows of tokens, on the CPU or on CUDA")
    if config.max_length is not None and config.max_length <= ids.shape[1] + 1:
        raise Unfit(ONE_TOKEN)
    if config.output_attentions or config.output_hidden_states:
        raise Unfit("it asks for its attentions or its hidden states")
    if mask is not None and mask.shape[:-1] != ids.shape[:1]:
        raise Unfit("its mask is not `[batch, tokens]`")


def _windows(cache: Any, config: Any) -> Windows:
    if cache is None or not config.use_cache:
        raise Unfit("it uses no cache")
    if getattr(cache, "_is_user_defined", False) or config.cache_implementation is not None:
        raise Unfit("it was given a cache, or the name of one")
    paged = {index: layer for index, layer in enumerate(cache.layers) if type(layer) in _PAGED_LAYERS}
    are_all_known = len(paged) + len(states.of(cache)) == len(cache.layers)
    if type(cache) is not DynamicCache or not (paged and are_all_known):
        raise Unfit("its cache has layers of a sort that we do not know")
    if reason := caches.obstacle(cache):
        raise Unfit(reason)
    windows = {index: layer.sliding_window if layer.is_sliding else None for index, layer in paged.items()}
    if 1 in windows.values():  # stock's cache then forgets nothing
        raise Unfit("its window is one token")
    return tuple(windows.items())


def _sorted(given: dict[str, Any], cache: str, windows: Windows) -> Arguments:
    rows, by_row, constants, unread = len(given["input_ids"]), {}, {}, []
    for name, value in (given | {"input_ids": given["input_ids"].long()}).items():
        is_by_token = name in ("input_ids", "position_ids") or name.endswith("token_type_ids")
        if name in (cache, "attention_mask"):
            continue
        if is_by_token and isinstance(value, Tensor) and value.shape[-2:] in ((rows, 1), (1, 1)):
            by_row[name] = value.expand(*value.shape[:-2], rows, 1)
        elif isinstance(value, source.PLAIN):
            constants[name] = value
        else:
            unread.append(name)
    return Arguments(by_row, constants, tuple(unread), cache, windows)


def _prepared(model: Any, ids: Tensor, later: dict[str, Any], cache: str) -> dict[str, Any]:
    """Returns the arguments of the step that follows these tokens, or raises `Unfit`."""
    given = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **later)
    if given.get("attention_mask") is not later.get("attention_mask") or given.get(cache) is not later[cache]:
        raise Unfit("it prepares a mask or a cache of its own for each step")
    if given.get("input_ids") is None or given["input_ids"].shape != (len(ids), 1):
        raise Unfit("its steps take more than the last token")
    if given["input_ids"].device != ids.device:
        raise Unfit("its prompts are on another device than its weights")
    return given


def of_first_step(model: Any, call: Call, kwargs: dict[str, Any]) -> Arguments:
    """Asks stock's code what it would give the model after the prefill, or raises `Unfit`."""
    _check_call(call, kwargs.get("attention_mask"))
    _check_methods(model)
    fitness.check_modes()
    ids, name = call.input_ids, caches.name_in(kwargs)
    windows = _windows(kwargs.get(name), call.generation_config)
    later = model._update_model_kwargs_for_generation({}, kwargs | {name: StepCache(None, windows, {})})
    given = _prepared(model, F.pad(ids, (0, 1)), later, name)
    usual = GenerationMixin.prepare_inputs_for_generation
    if modules.own_class(model).prepare_inputs_for_generation is not usual:
        # It may change its ways at some length, as Phi-3's does, so it is asked for the last step too.
        longest = int(min(call.stopping_criteria.max_length or math.inf, _MOST_TOKENS)) - 1
        _prepared(model, given["input_ids"].expand(-1, max(longest, 1)), later, name)
    return _sorted(given, name, windows)
