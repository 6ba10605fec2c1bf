"""Attention within each of many sequences that lie end to end, in one call of torch's own FlashAttention."""

from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.integrations import flash_attention
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch_mmops.transformers import caches, source
from torch_mmops.transformers.patches import Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import by_name, is_in_force, own_class
from torch_mmops.transformers.wrappers import has_pre_hooks, is_traced

REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_flash_forward = torch.ops.aten._flash_attention_forward.default
# The same kernel on `[B, heads, S, D]`. It costs the host less, but Dynamo cannot trace it.
_flash_on_rows = torch._scaled_dot_product_flash_attention


class Sequences(NamedTuple):
    """Where sequences start among a batch's tokens, in flat order. Attention gets it as its mask."""

    offsets: Tensor
    """int32, `[sequences + 1]`."""
    longest: int
    """At least the longest one's length."""
    slots: Tensor | None = None
    """If padding was dropped: `[B, S]`, the token at each place of the padded batch, or -1."""
    is_causal: bool = True
    lengths: list[int] | None = None
    """If the host knows them."""

    @classmethod
    def of_lengths(cls, lengths: list[int], device: torch.device, **fields: Any) -> "Sequences":
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        return cls(offsets.to(device, non_blocking=True), max(lengths), lengths=lengths, **fields)

    def are_rows(self, rows: int, length: int) -> bool:
        """Whether each row of a batch is one of them."""
        return self.offsets.numel() == rows + 1 and (rows == 1 or self.longest <= length)


def needs_static_shapes() -> bool:
    return is_traced() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _calls_torchs(function: Method | None) -> bool:
    """Context parallelism and other kernels put themselves in the place of torch's function."""
    is_torchs = F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    return is_torchs and function is sdpa_attention_forward


def is_sdpa(config: Any) -> bool:
    """Whether it leaves the choice of a kernel to torch, and so to us. Users ask for "eager" to get none."""
    return config._attn_implementation == "sdpa" and _calls_torchs(ALL_ATTENTION_FUNCTIONS["sdpa"])


def is_ordinary(config: Any) -> bool:
    """Whether it is plain attention under a plain mask. What another tool has put there may do anything."""
    name = config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    if function is flash_attention.flash_attention_forward:
        kernel = getattr(flash_attention, "_flash_attention_forward", None)
        is_plain = source.is_trusted(function) and source.is_trusted(kernel)
    else:
        is_plain = function in (None, flex_attention_forward) or _calls_torchs(function)
    return is_plain and source.is_trusted(ALL_MASK_ATTENTION_FUNCTIONS.get(name))


@cache
def _can_run_flash(device: torch.device) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_properties(device).major >= 8


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_flash(device: torch.device) -> bool:
    return _can_run_flash(device) and torch.backends.cuda.flash_sdp_enabled()


def _fits_flash(q: Tensor, v: Tensor) -> bool:
    width = q.shape[-1]
    is_supported = q.is_cuda and q.element_size() == 2 and width % 8 == 0 and width <= 192
    return is_supported and width == v.shape[-1] and q.numel() > 0 and _has_flash(q.device)


def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, options: dict[str, Any]) -> Tensor:
    """As transformers' attention functions do, it takes `[B, heads, S, D]`. It returns `[B, S, heads, D]`."""
    for name in "sliding_window", "softcap", "s_aux", "position_bias":
        if options.get(name) is not None:
            raise Unfit(f"its attention has a {name}")
    if q.dtype != v.dtype:  # under autocast, which would cast them for `scaled_dot_product_attention`
        q, k = q.to(v.dtype), k.to(v.dtype)
    scale, dropout, (rows, _, length, _) = options.get("scaling"), options.get("dropout", 0.0), q.shape
    if not torch.compiler.is_compiling() and sequences.are_rows(rows, length) and _fits_flash(q, v):
        return _flash_on_rows(q, k, v, dropout, sequences.is_causal, scale=scale)[0].transpose(1, 2)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))
    return _attend(q, k, v, sequences, scale, dropout).unflatten(0, (rows, length))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float | None, dropout: float
) -> Tensor:
    """All are `[tokens, heads, D]`, and `k` and `v` may have fewer heads."""
    offsets, longest, is_causal = sequences.offsets, sequences.longest, sequences.is_causal
    if _fits_flash(q, v):
        return _flash_forward(
            q, k, v, offsets, offsets, longest, longest, dropout, is_causal, False, scale=scale
        )[0]

    attention: Callable[..., Tensor] = partial(
        F.scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    heads = [tensor.transpose(0, 1)[None] for tensor in (q, k, v)]
    if torch.compiler.is_compiling():  # the offsets cannot be read, so they become a mask
        owners = torch.ops.mmops._segment_ids(offsets, q.shape[0])
        mask = owners[:, None] == owners
        return attention(*heads, mask.tril() if is_causal else mask)[0].transpose(0, 1)
    lengths = sequences.lengths or offsets.diff().tolist()
    if len(set(lengths)) == 1:  # they make a batch
        batch = (tensor.unflatten(0, (len(lengths), -1)).transpose(1, 2) for tensor in (q, k, v))
        return attention(*batch, is_causal=is_causal).transpose(1, 2).flatten(0, 1)
    parts = zip(*(tensor.split(lengths, 2) for tensor in heads), strict=True)
    return torch.cat([attention(*part, is_causal=is_causal)[0].transpose(0, 1) for part in parts])


def _attend_by_mask(
    stock: Method, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if isinstance(attention_mask, Sequences):
        return attend(q, k, v, attention_mask, options), None
    # In decoding, each step has a new shape, for which the default kernel would be planned anew.
    is_decoding = attention_mask is None and q.shape[2] == 1 and not options.get("dropout")
    if is_decoding and _calls_torchs(stock) and q.dtype == v.dtype and _fits_flash(q, v):
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return _flash_forward(
            q, k, v, None, None, 1, k.shape[1], 0.0, False, False, scale=options.get("scaling")
        )[0], None
    return stock(module, q, k, v, attention_mask, **options)


class Registry:
    """Stands in for transformers' attention functions: `wrapper` gets each before its arguments."""

    def __init__(self, wrapper: Method, stock: Any) -> None:
        self.wrapper, self.stock = wrapper, stock

    def get_interface(self, name: str, default: Method) -> Method:
        return partial(self.wrapper, self.stock.get_interface(name, default))

    def __getitem__(self, name: str) -> Method:
        return partial(self.wrapper, self.stock[name])


def _forward(stock: Method, attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    mask = by_name(attention, args, kwargs).get("attention_mask")
    if not isinstance(mask, Sequences):
        return stock(attention, *args, **kwargs)

    def filled(value: Any) -> Any:
        return caches.Prefill(value, mask.slots) if isinstance(value, Cache) else value

    return stock(attention, *map(filled, args), **{name: filled(value) for name, value in kwargs.items()})


@recipe
def over_sequences(*kinds: str) -> Patch:
    """For attention that may get `Sequences` as its mask."""
    return Patch(kinds, {"forward": _forward}, calls={REGISTRY: partial(Registry, _attend_by_mask)})


def is_attention(module: nn.Module) -> bool:
    return REGISTRY in source.reach(own_class(module)).names


def drops_out(attention: Any) -> bool:
    rate = getattr(attention, "attention_dropout", None) or getattr(attention, "dropout", None)
    return attention.training and isinstance(rate, float) and rate > 0


def take_sequences(layers: Any, name: str, is_causal: bool) -> bool:
    """Whether the attention of each layer, which has that name there, can get `Sequences` now."""

    def takes(module: Any) -> bool:
        is_plain = (
            getattr(module, "sliding_window", None) is None
            and getattr(module, "is_causal", True) == is_causal
        )
        return is_in_force(module, over_sequences) and is_plain and not drops_out(module)

    return all(takes(layer._modules.get(name)) for layer in layers)


def shows_mask_to_a_hook(layers: Any, name: str) -> bool:
    return any(has_pre_hooks(layer) or has_pre_hooks(layer._modules[name]) for layer in layers)


def stack_of(model: nn.Module) -> tuple[str, str]:
    """The names of its list of layers, and of the attention in each."""
    paths = [name.split(".") for name, module in model.named_modules() if is_attention(module)]
    stacks = {(".".join(path[:-2]), path[-1]) for path in paths}
    if len(stacks) != 1 or not isinstance(layers := model.get_submodule(min(stacks)[0]), nn.ModuleList):
        raise Unfit("its layers do not each have one attention from transformers' registry")
    if len(layers) != len(paths):
        raise Unfit("some of its layers have no attention")
    return min(stacks)
