"""Attention within each of many sequences that lie end to end, in one call of torch's own FlashAttention."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import torch_mmops as mm
from torch_mmops.transformers.patches import Method, Patch

_flash_forward = torch.ops.aten._flash_attention_forward.default


class Sequences(NamedTuple):
    """Where sequences start among a batch's tokens, in flat order. A language model gets it as its mask."""

    offsets: Tensor
    """int32, `[sequences + 1]`."""
    longest: int
    """At least the longest one's length."""
    slots: Tensor | None = None
    """If padding was dropped: `[B, S]`, the token at each place of the padded batch, or -1."""


def is_sdpa(config: Any) -> bool:
    """Whether it leaves the choice of a kernel to torch, and so to us. Users ask for "eager" to get none."""
    return config._attn_implementation == "sdpa" and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward


def is_ordinary(config: Any) -> bool:
    """Whether it is plain attention. One that another tool has registered may do anything."""
    function = ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)
    return function in (None, sdpa_attention_forward, flash_attention_forward, flex_attention_forward)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_flash(device: torch.device) -> bool:
    is_on = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return is_on and torch.cuda.get_device_properties(device).major >= 8


def _fits_flash(q: Tensor) -> bool:
    is_supported = q.is_cuda and q.element_size() == 2 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 192
    return is_supported and q.shape[0] > 0 and _has_flash(q.device)


def attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, is_causal: bool, scale: float | None
) -> Tensor:
    """All are `[tokens, heads, D]`, and `k` and `v` may have fewer heads."""
    if q.dtype != v.dtype:  # under autocast, which would cast them for `scaled_dot_product_attention`
        q, k = q.to(v.dtype), k.to(v.dtype)
    offsets, longest = sequences.offsets, sequences.longest
    if _fits_flash(q):
        return _flash_forward(
            q, k, v, offsets, offsets, longest, longest, 0.0, is_causal, False, scale=scale
        )[0]

    attention: Callable[..., Tensor] = partial(
        F.scaled_dot_product_attention, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    heads = [tensor.transpose(0, 1)[None] for tensor in (q, k, v)]
    if torch.compiler.is_compiling():  # the offsets cannot be read, so they become a mask
        owners = torch.ops.mmops._segment_ids(offsets, q.shape[0])
        mask = owners[:, None] == owners
        return attention(*heads, mask.tril() if is_causal else mask)[0].transpose(0, 1)
    lengths = offsets.diff().tolist()
    parts = zip(*(tensor.split(lengths, 2) for tensor in heads), strict=True)
    return torch.cat([attention(*part, is_causal=is_causal)[0].transpose(0, 1) for part in parts])


def _attend_causally(
    stock: Method, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """As transformers' attention functions do, it takes `[B, heads, S, D]` and returns `[B, S, heads, D]`."""
    if isinstance(attention_mask, Sequences):
        q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))
        return attend(q, k, v, attention_mask, True, options["scaling"]), None
    # In decoding, each step has a new shape, for which the default kernel would be planned anew.
    is_decoding = attention_mask is None and q.shape[2] == 1 and not options["dropout"]
    if is_decoding and is_sdpa(module.config) and q.dtype == v.dtype and _fits_flash(q):
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return _flash_forward(
            q, k, v, None, None, 1, k.shape[1], 0.0, False, False, scale=options["scaling"]
        )[0], None
    return stock(module, q, k, v, attention_mask, **options)


class _Functions:
    """Stands in for transformers' registry of attention functions."""

    def get_interface(self, name: str, default: Method) -> Callable[..., Any]:
        return partial(_attend_causally, ALL_ATTENTION_FUNCTIONS.get_interface(name, default))


class _PaddedCache:
    """Fills an empty cache in stock's layout from tokens that have no padding."""

    def __init__(self, cache: Any, slots: Tensor) -> None:
        self.cache, self.slots = cache, slots

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        padded = [
            mm.gather_rows(part[0].transpose(0, 1), self.slots).transpose(1, 2) for part in (keys, values)
        ]
        self.cache.update(*padded, *args, **kwargs)
        return keys, values


def _forward(stock: Method, attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    mask, cache = kwargs.get("attention_mask"), kwargs.get("past_key_values")
    if isinstance(mask, Sequences) and mask.slots is not None and cache is not None:
        kwargs["past_key_values"] = _PaddedCache(cache, mask.slots)
    return stock(attention, *args, **kwargs)


SEQUENCES = Patch(
    "attention over sequences",
    ("positions", "skip_padding"),
    wraps={"forward": _forward},
    calls={"ALL_ATTENTION_FUNCTIONS": _Functions()},
    forward_uses=("get_interface", "attention_mask", "past_key_values", "update"),
)
