"""Attention on packed sequences, in bfloat16. It must keep up with the libraries that it calls."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mmops as mm
from benchmarks import attention_peers
from benchmarks.case import Case, Setting, Work, size_of

IMAGES = [1024, 2304, 1200, 1564, 784, 3072, 1408, 1024, 1920, 900, 1600, 1344]
CHATS = [812, 1430, 655, 1187]
IMAGE_TOKENS = 256
WITHIN = dict.fromkeys(["FlashAttention-2", *["cuDNN"] * attention_peers.HAS_CUDNN], 1.05)


class Batch(NamedTuple):
    lengths: list[int]
    heads: int
    kv_heads: int
    width: int
    causal: bool = False
    window: int | None = None
    has_images: bool = False  # one in each sequence, as a span


BATCHES = {
    "tower, heads of 64": Batch(IMAGES, 16, 16, 64),
    "tower, heads of 72": Batch(IMAGES, 16, 16, 72),
    "tower, heads of 80": Batch(IMAGES, 16, 16, 80),
    "text": Batch(CHATS, 16, 8, 128, True),
    "one long sequence": Batch([14336], 16, 8, 128, True),
    "fixed images": Batch([1024] * 64, 16, 16, 72),
    "windows of 64": Batch([64] * 256, 16, 16, 80),
    "Gemma 3": Batch(CHATS, 8, 4, 256, True, 1024, True),
}


def each_sequence(batch: Batch, lengths: list[int], spans: Tensor | None) -> Callable[..., Tensor]:
    """`scaled_dot_product_attention`, on a batch if the lengths are all one."""

    def mask_of(spans: Tensor) -> Tensor:
        near = (
            torch.ones(len(spans), len(spans), dtype=torch.bool, device=spans.device)
            .tril()
            .triu(1 - batch.window)
        )
        return near | ((spans[:, None] == spans) & (spans >= 0))

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, count: int = 1) -> Tensor:
        heads = (tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in (q, k, v))
        out = F.scaled_dot_product_attention(
            *heads, mask, is_causal=batch.causal and mask is None, enable_gqa=True
        )
        return out.transpose(1, 2).flatten(0, 1)

    if spans is None and len(set(lengths)) == 1:
        return partial(attend, mask=None, count=len(lengths))
    masks = [None] * len(lengths) if spans is None else list(map(mask_of, spans.split(lengths)))
    return lambda *tensors: torch.cat(
        list(map(attend, *(tensor.split(lengths) for tensor in tensors), masks))
    )


def attention(batch: Batch, backward: bool, setting: Setting) -> Work:
    lengths = [setting.scaled(length) for length in batch.lengths]
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=setting.device)
    q, k, v = (
        setting.randn(sum(lengths), heads, batch.width) for heads in (batch.heads, *[batch.kv_heads] * 2)
    )
    spans, others = None, dict[str, Callable[..., Any]]()
    if batch.has_images:
        places = torch.cat(
            [torch.arange(length, device=setting.device) for length in lengths]
        ) - setting.scaled(20)
        spans = torch.where((places >= 0) & (places < setting.scaled(IMAGE_TOKENS)), 0, -1)
    elif setting.device == "cuda":
        others["FlashAttention-2"] = attention_peers.flash(offsets, max(lengths), batch.causal)
        if attention_peers.HAS_CUDNN:
            others["cuDNN"] = attention_peers.cudnn(lengths, q, k, batch.causal, backward)
    options = offsets, max(lengths), batch.causal, None, batch.window, spans
    return Work(
        (q, k, v),
        lambda q, k, v: mm.varlen_attention(q, k, v, *options),
        {"sdpa": each_sequence(batch, lengths, spans)},
        size_of(q, k, v, q) * (3 if backward else 1),
        others,
        backward=backward,
        tolerance=0.01,
    )


CASES = [
    Case(
        f"varlen_attention{' fwd+bwd' * backward} {name}",
        partial(attention, batch, backward),
        compiles=False,
        within={} if batch.has_images else WITHIN,
    )
    for name, batch in BATCHES.items()
    for backward in (False, True)
]
