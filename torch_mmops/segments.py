"""Gathers and segment reductions. Their sums and gradients are reproducible, and balanced for any skew."""

import torch
from torch import Tensor


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """Returns `x[index]` for an index of any shape. A negative index gives a row of zeros."""
    return torch.ops.mmops.gather_rows(x, index)


def segment_reduce(
    x: Tensor,
    offsets: Tensor,
    index: Tensor | None = None,
    weights: Tensor | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Row m of the result reduces `weights[j] * x[index[j]]` over `j` in `offsets[m]:offsets[m + 1]`.

    An empty segment gives 0, and NaN propagates. `segment_reduce(x, plan.offsets, plan.source)` is a
    scatter-add by unsorted keys.

    Args:
        x: `[N, ...]`.
        offsets: `[M + 1]`. They need not start at 0 or reach the end, and entries outside them are not
            looked at. Offsets that decrease or are out of range are a fault.
        index: 1-d; None means `j` itself. An index outside `x` is a fault, negative too.
        weights: one for each `j`, in the dtype of `x` or float32. They go with "sum" only.
        reduce: "sum", "mean" (no integers), "max" or "min" (no complex). Ties share the gradient evenly.
    """
    return torch.ops.mmops.segment_reduce(x, offsets, index, weights, reduce)


def grouped_scatter_add(base: Tensor, x: Tensor, counts: Tensor, groups: Tensor) -> Tensor:
    """Returns `base[m] + sum of x[groups[b, m, j]]` over all `b` and `j < counts[b, m]`.

    This is the last step of a sparse convolution, with the indices already binned into B buffers.

    Args:
        base: `[M, ...]`.
        x: `[N, ...]`.
        counts: `[B, M]`. One outside `0..capacity` is a fault.
        groups: `[B, M, capacity]`. Entries past a count are not looked at.
    """
    return torch.ops.mmops.grouped_scatter_add(base, x, counts, groups)


def grouped_scatter_add_(base: Tensor, x: Tensor, counts: Tensor, groups: Tensor) -> Tensor:
    """`grouped_scatter_add` in place. Returns `base`."""
    torch.ops.mmops.grouped_scatter_add_(base, x, counts, groups)
    return base
