"""Reading what a call of transformers' mask functions asks for, so that no square mask need be made."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

from torch_mmops.transformers.core import source
from torch_mmops.transformers.core.patch import Method, Unfit
from torch_mmops.transformers.sequences.layout import BIDIRECTIONAL, Pattern

RECURRENT = "create_recurrent_attention_mask"
"""It makes the mask of linear attention and of convolutions, which is the padding mask itself."""

_PATTERNS: dict[str, Callable[[Any], Pattern]] = {
    "create_causal_mask": lambda config: Pattern(),
    "create_sliding_window_causal_mask": lambda config: Pattern(window=config.sliding_window),
    "create_chunked_causal_mask": lambda config: Pattern(chunk=config.attention_chunk_size),
    "create_bidirectional_mask": lambda config: BIDIRECTIONAL,
    "create_bidirectional_sliding_window_mask": lambda config: Pattern(False, config.sliding_window + 1),
}
SQUARE = tuple(_PATTERNS)
"""The names of the functions that make attention's masks."""
BY_SORT = {
    "full_attention": "create_causal_mask",
    "sliding_attention": "create_sliding_window_causal_mask",
    "chunked_attention": "create_chunked_causal_mask",
}
"""The one that serves each of a config's `layer_types`."""

_BIDIRECTIONAL_TWINS = {
    "create_causal_mask": "create_bidirectional_mask",
    "create_sliding_window_causal_mask": "create_bidirectional_sliding_window_mask",
}


class Wanted(NamedTuple):
    """What a mask would let each token see."""

    pattern: Pattern
    spans: Tensor | None = None
    """`[B, S]`: -1, or a number that is shared by tokens which see each other."""
    does_window_cut_spans: bool = False
    spans_on_host: Tensor | None = None
    """The same as `spans`, if the host has worked them out."""


def _overlay(function: Any, maker: str) -> Any:
    """Returns the one value from which `maker`, a function of transformers, made this overlay."""
    made = getattr(masking_utils, maker)(None)
    if getattr(function, "__code__", None) is not made.__code__:
        raise Unfit("its mask has an overlay that we do not know")
    (value,) = inspect.getclosurevars(function).nonlocals.values()
    return value


def wanted(name: str, arguments: Mapping[str, Any]) -> Wanted:
    """Returns what the mask function of that name would make of these arguments, or raises `Unfit`."""
    config = arguments["config"]
    if not getattr(config, "is_causal", True):
        name = _BIDIRECTIONAL_TWINS.get(name, name)
    if arguments.get("encoder_hidden_states") is not None:
        raise Unfit("it has cross-attention")
    pattern, spans = _PATTERNS[name](config), arguments.get("block_sequence_ids")
    either, both = arguments.get("or_mask_function"), arguments.get("and_mask_function")
    if either is None and both is None:
        return Wanted(pattern, spans if pattern.is_causal else None)
    if pattern != Pattern() or spans is not None:
        raise Unfit("its mask has an overlay that we do not know")
    window = None if both is None else _overlay(both, "sliding_window_overlay")
    spans = None if either is None else _overlay(either, "blockwise_overlay")
    return Wanted(Pattern(window=window), spans, does_window_cut_spans=window is not None)


def patterns_by_sort(config: Any) -> dict[str, Pattern | None]:
    """Returns the pattern of each of a config's `layer_types`, or None for one that is not attention."""
    sorts = set(getattr(config, "layer_types", None) or ())
    return {
        sort: wanted(BY_SORT[sort], {"config": config}).pattern if sort in BY_SORT else None for sort in sorts
    }


def stand_ins(ours: Method, names: tuple[str, ...]) -> dict[str, Method]:
    """Returns a patch's `calls`, under which each of those functions is `ours(name, stock, arguments)`."""

    def stand_in(name: str, stock: Method) -> Method:
        parameters = [*source.parameters(stock)]

        def create(*args: Any, **kwargs: Any) -> Any:
            return ours(name, stock, dict(zip(parameters, args, strict=False)) | kwargs)

        return create

    return {name: partial(stand_in, name) for name in names}


class Deferred(NamedTuple):
    """A mask that a multimodal model would have made for its language model, which may not need it."""

    wanted: Wanted
    padding_mask: Tensor
    make: Callable[[], Any]
    """Returns stock's mask."""


def _each(mask: Any) -> list[Any]:
    """Returns a language model's masks, which may be a dict with one for each sort of layer."""
    return list(mask.values()) if isinstance(mask, dict) else [mask]


def deferred_in(mask: Any) -> list[Deferred]:
    return [part for part in _each(mask) if isinstance(part, Deferred)]


def are_all(mask: Any, sorts: type | tuple[type, ...]) -> bool:
    """Whether each of a language model's masks is of one of these classes."""
    return all(isinstance(part, sorts) for part in _each(mask))


def with_each(mask: Any, function: Callable[[Deferred], Any]) -> Any:
    """Returns a language model's masks, with `function` of each that is deferred."""
    if isinstance(mask, dict):
        return {name: with_each(part, function) for name, part in mask.items()}
    return function(mask) if isinstance(mask, Deferred) else mask
