"""Attention within each of many sequences, on torch's own kernels: FlashAttention where it runs."""

from functools import cache
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mmops as mm
from torch_mmops.transformers.core import modes
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.sequences.layout import Sequences

_flash = torch.ops.aten._flash_attention_forward.default
# The same kernel on `[B, heads, S, D]`. It costs the host less, but Dynamo cannot trace it.
_flash_on_rows = torch._scaled_dot_product_flash_attention

_MOST_SEQUENCES = 65_535  # a dimension of the kernels' grids
# FlashAttention's backward allocates 128 rows for each sequence, so very short ones go this many at a time.
_MOST_SHORT_SEQUENCES, _SHORT = 1024, 16


@cache
def _can_run_flash(device: torch.device) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_properties(device).major >= 8


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_flash(device: torch.device) -> bool:
    return _can_run_flash(device) and torch.backends.cuda.flash_sdp_enabled()


def fits_flash(q: Tensor, v: Tensor) -> bool:
    width = q.shape[-1]
    is_supported = q.is_cuda and q.element_size() == 2 and width % 8 == 0 and width <= 192
    return is_supported and width == v.shape[-1] and q.numel() > 0 and _has_flash(q.device)


def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, options: dict[str, Any]) -> Tensor:
    """Returns attention within `sequences`, as `[B, S, heads, D]`.

    Args:
        q: `[B, heads, S, D]`, as transformers' attention functions take it.
        k: like `q`, but it may have fewer heads.
        v: like `k`.
        sequences: over the `B * S` tokens.
        options: the keyword arguments of transformers' attention functions.
    """
    for name in "sliding_window", "softcap", "s_aux", "position_bias":
        if options.get(name) is not None:
            raise Unfit(f"its attention has a {name}")
    if q.dtype != v.dtype:  # under autocast, which would cast them for `scaled_dot_product_attention`
        q, k = q.to(v.dtype), k.to(v.dtype)
    scale, (rows, _, length, _) = options.get("scaling"), q.shape
    is_dense = not (modes.is_compiled() or sequences.is_eager) and sequences.is_pad is None
    if is_dense and rows <= _MOST_SEQUENCES and sequences.are_rows(rows, length) and fits_flash(q, v):
        return _flash_on_rows(q, k, v, 0.0, sequences.is_causal, scale=scale)[0].transpose(1, 2)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))
    out = _attend(q, k, v, sequences, scale)
    if sequences.is_pad is not None:
        out = mm.masked_zero_rows(out, sequences.is_pad)
    return out.unflatten(0, (rows, length))


def attend_one_token(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Returns FlashAttention of each row's one query over all of that row's keys, in `attend`'s layouts."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return _flash(q, k, v, None, None, 1, k.shape[1], 0.0, False, False, scale=scale)[0]


def _attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float | None) -> Tensor:
    """All of the tensors are `[tokens, heads, D]`."""
    offsets, count = sequences.offsets, sequences.offsets.numel() - 1
    if not modes.is_compiled() and count > _MOST_SHORT_SEQUENCES:
        most = _MOST_SHORT_SEQUENCES if q.shape[0] < _SHORT * count else _MOST_SEQUENCES
        if count > most:
            return _attend_in_parts(q, k, v, sequences, scale, most)
    if fits_flash(q, v) and not sequences.is_eager:
        # Told of a longest length of 1, it takes grouped heads for tokens, and expects one token a sequence.
        longest = max(sequences.longest, 2)
        return _flash(
            q, k, v, offsets, offsets, longest, longest, 0.0, sequences.is_causal, False, scale=scale
        )[0]

    if q.is_cuda and (groups := q.shape[1] // k.shape[1]) > 1:
        # Given grouped heads, torch would choose the kernel that holds every score.
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    if modes.is_compiled():  # the offsets cannot be read, so they become a mask
        owners = torch.ops.mmops._segment_ids(offsets, q.shape[0])
        mask = owners[:, None] == owners
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
        mask = mask.tril() if sequences.is_causal else mask
        return F.scaled_dot_product_attention(q, k, v, mask, **options)[0].transpose(0, 1)

    # Neighbours of one length make a batch.
    runs = [(len(list(run)), length) for length, run in groupby(filter(None, _lengths(sequences)))]
    parts = zip(
        runs, *(tensor.split([n * length for n, length in runs]) for tensor in (q, k, v)), strict=True
    )
    attention: Any = _eager_attention if sequences.is_eager else F.scaled_dot_product_attention
    outs = []
    for shape, *tensors in parts:
        batch = (tensor.unflatten(0, shape).transpose(1, 2) for tensor in tensors)
        outs.append(attention(*batch, is_causal=sequences.is_causal, **options).transpose(1, 2).flatten(0, 1))
    return outs[0] if len(outs) == 1 else torch.cat(outs) if outs else torch.zeros_like(v)


def _lengths(sequences: Sequences) -> list[int]:
    return sequences.lengths or sequences.offsets.diff().tolist()


def _eager_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return torch._scaled_dot_product_attention_math(q, k, v, **options)[0]


def _attend_in_parts(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float | None, most: int
) -> Tensor:
    lengths = _lengths(sequences)
    parts = [lengths[start : start + most] for start in range(0, len(lengths), most)]
    fields = {"is_causal": sequences.is_causal, "is_eager": sequences.is_eager}
    tensors = zip(*(tensor.split(list(map(sum, parts))) for tensor in (q, k, v)), strict=True)
    layouts = (Sequences.of_lengths(part, q.device, **fields) for part in parts)
    return torch.cat(
        [_attend(a, b, c, layout, scale) for (a, b, c), layout in zip(tensors, layouts, strict=True)]
    )
