"""The patch that lets an attention module take `Sequences` as its mask, and when it may be given one."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.integrations import flash_attention
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch_mmops.transformers.core import guards, modes, modules, source
from torch_mmops.transformers.core.patch import Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import by_name
from torch_mmops.transformers.sequences import alignment, caches, kernels
from torch_mmops.transformers.sequences.layout import Sequences
from torch_mmops.transformers.sequences.stand_ins import StepMask

REGISTRY = "ALL_ATTENTION_FUNCTIONS"
NOT_SDPA = 'its attention is not "sdpa", or another tool has replaced that'
REPLACED = "another tool has replaced its attention or its mask function"


def _calls_torchs(function: Method | None) -> bool:
    """Whether it is transformers' "sdpa" on torch's own function, which context parallelism replaces."""
    is_torchs = F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    return is_torchs and function is sdpa_attention_forward


def is_sdpa(config: Any) -> bool:
    """Whether the config leaves the choice of a kernel to torch, and so to us."""
    return config._attn_implementation == "sdpa" and _calls_torchs(ALL_ATTENTION_FUNCTIONS["sdpa"])


def is_ordinary(config: Any) -> bool:
    """Whether the config names one of transformers' own attentions and masks.

    Another tool's may do anything.
    """
    name = config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    if function is flash_attention.flash_attention_forward:
        kernel = getattr(flash_attention, "_flash_attention_forward", None)
        is_plain = guards.is_stock(function) and guards.is_stock(kernel)
    else:
        is_plain = function in (None, flex_attention_forward) or _calls_torchs(function)
    return is_plain and guards.is_stock(ALL_MASK_ATTENTION_FUNCTIONS.get(name))


class Registry:
    """Stands in for transformers' registry of attention functions.

    Looking up a function `f` gives one that calls `wrapper(f, *args, **kwargs)`.
    """

    def __init__(self, wrapper: Method, stock: Any) -> None:
        self.wrapper, self.stock = wrapper, stock

    def get_interface(self, name: str, default: Method) -> Method:
        return partial(self.wrapper, self.stock.get_interface(name, default))

    def __getitem__(self, name: str) -> Method:
        return partial(self.wrapper, self.stock[name])


def _check_options(options: dict[str, Any], is_sdpa: bool) -> None:
    """Raises `Unfit` if stock's attention would do more than ours. "sdpa" ignores most options."""
    if options.get("dropout"):
        raise Unfit("its attention has dropout")
    for name in ("position_bias",) if is_sdpa else ("position_bias", "sliding_window", "softcap", "s_aux"):
        if options.get(name) is not None:
            advice = ', which we serve only under "sdpa"' if name == "sliding_window" else ""
            raise Unfit(f"its attention has a {name}{advice}")


def _sees_whole_rows(module: Any, q: Tensor, k: Tensor, options: dict[str, Any]) -> bool:
    """Whether a call with no mask is bidirectional self-attention, in a dtype for which our op is quick."""
    is_causal = options.get("is_causal")
    if (getattr(module, "is_causal", True) if is_causal is None else is_causal) or q.shape[2] != k.shape[2]:
        return False
    is_quick = q.numel() > 0 and (q.is_cpu or (q.element_size() == 2 and q.shape[-1] <= 256))
    return is_quick and q.shape[0] == k.shape[0] and modes.is_eager()


def _attend(
    stock: Method, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if isinstance(attention_mask, Sequences):
        _check_options(options, is_sdpa=stock is sdpa_attention_forward)
        return kernels.attend(q, k, v, attention_mask, options.get("scaling")), None
    if isinstance(attention_mask, StepMask):
        _check_options(options, is_sdpa=stock is sdpa_attention_forward)
        return attention_mask.attend(module, q, k, v, options.get("scaling")), None
    # For each new shape, as at each step of decoding, torch would plan its default kernel anew.
    is_plain = attention_mask is None and not options.get("dropout") and options.get("position_bias") is None
    if is_plain and _calls_torchs(stock) and q.dtype == v.dtype:
        if q.shape[2] == 1 and kernels.fits_flash(q, v):
            return kernels.attend_by_flash(q, k, v, options.get("scaling")), None
        if _sees_whole_rows(module, q, k, options):
            return kernels.attend_within_rows(q, k, v, options.get("scaling")), None
    if _calls_torchs(stock) and options.get("position_bias") is None:
        k, v, attention_mask = alignment.for_any_length(q, k, v, attention_mask)
    return stock(module, q, k, v, attention_mask, **options)


def _forward(stock: Method, attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Puts a `caches.Prefill` in the place of a cache that is to be filled from sequences."""
    mask = by_name(attention, args, kwargs).get("attention_mask")
    if not isinstance(mask, Sequences):
        return stock(attention, *args, **kwargs)

    def given(value: Any) -> Any:
        return (
            caches.Prefill(value, mask.padding and mask.padding.slots) if isinstance(value, Cache) else value
        )

    return stock(attention, *map(given, args), **{name: given(value) for name, value in kwargs.items()})


@recipe
def over_sequences(kind: str, *needed_by: str) -> Patch:
    calls = {REGISTRY: partial(Registry, _attend)}
    return Patch(kind, wraps={"forward": _forward}, calls=calls, needed_by=needed_by)


def is_attention(module: nn.Module) -> bool:
    return REGISTRY in source.reach(modules.own_class(module)).names


def drops_out(attention: Any) -> bool:
    state = attention.__dict__
    rate = state.get("attention_dropout") or state.get("dropout")
    if isinstance(module := attention._modules.get("dropout"), nn.Dropout):
        rate = rate or module.p
    return attention.training and isinstance(rate, float) and rate > 0
