"""Dropping a batch's padding, and putting it back."""

import torch
from torch import Tensor

from torch_mmops._sizes import read_total


def unpad(x: Tensor, mask: Tensor, size: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns the rows `x[mask]`, padded with zeros to `size`, and where each sequence starts among them.

    The offsets are int32, `[B + 1]`: FlashAttention's `cu_seqlens`.

    Args:
        x: `[B, S, ...]`.
        mask: bool, `[B, S]`; true at real tokens.
        size: more true entries than this is a fault. None reads their number from the device, in one host
            sync.
    """
    if size is None:
        size = read_total(mask)
    return torch.ops.mmops.unpad(x, mask, size)


def repad(rows: Tensor, mask: Tensor) -> Tensor:
    """The inverse of `unpad`: `[B, S, ...]`, with zeros where `mask` is false.

    Args:
        rows: `[N, ...]`. Fewer rows than true entries is a fault; more are allowed.
        mask: bool, `[B, S]`.
    """
    return torch.ops.mmops.repad(rows, mask)
