"""Strided copies. Inputs may have any strides and dtype, and results are always fresh and contiguous."""

import torch
from torch import Tensor

_stack = torch.ops.mmops.stack  # looked up once: a small stack is bound by the host


def permute(x: Tensor, dims: list[int]) -> Tensor:
    """Returns `x.permute(dims)`, copied to contiguous memory. `x` may have up to 64 dimensions."""
    return torch.ops.mmops.permute(x, dims)


def stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Joins any number of tensors of one shape along a new dimension `dim`.

    This is `torch.stack`, type promotion included, except that the result is never channels-last.
    """
    return _stack(tensors, dim)


def unstack(x: Tensor, dim: int = 0) -> list[Tensor]:
    """Returns a copy of each slice of `x` along `dim`, as `torch.unbind_copy` does.

    Each has memory of its own. Those that go unused count as zero in the gradient.
    """
    return torch.ops.mmops.unstack(x, dim)
