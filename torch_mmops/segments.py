"""Gathers and segment reductions. Their sums and gradients are reproducible, and balanced for any skew."""

import torch
from torch import Tensor

from torch_mmops.routing import RoutePlan


def gather_rows(x: Tensor, index: Tensor, batch_dims: int = 0, plan: RoutePlan | None = None) -> Tensor:
    """Returns `x[index]` for an index of any shape. A negative index gives a row of zeros.

    Args:
        x: `[N, ...]`, after any batch dimensions.
        index: one of N or more is a fault.
        batch_dims: `x` and `index` share this many leading dimensions, and each index selects within its own
            batch entry. For 1, `out[i, j] = x[i, index[i, j]]`.
        plan: `route_plan(index.flatten(), N)` with no capacity, which spares backward its sort. Any other
            plan is a fault. It needs `batch_dims=0`.
    """
    if plan is None:
        return torch.ops.mmops.gather_rows(x, index, batch_dims)
    return torch.ops.mmops.gather_rows(x, index, batch_dims, plan.source, plan.offsets)


def segment_reduce(
    x: Tensor,
    offsets: Tensor,
    index: Tensor | None = None,
    weights: Tensor | None = None,
    reduce: str = "sum",
    plan: RoutePlan | None = None,
) -> Tensor:
    """Row m of the result reduces `weights[j] * x[index[j]]` over `j` in `offsets[m]:offsets[m + 1]`.

    An empty segment gives 0, and NaN propagates. `segment_reduce(x, plan.offsets, plan.source)` is a
    scatter-add by unsorted keys.

    Args:
        x: `[N, ...]`.
        offsets: `[M + 1]`. They need not start at 0 or reach the end, and entries outside them are not
            looked at. Offsets that decrease or are out of range are a fault.
        index: 1-d; None means `j` itself. An index outside `x` is a fault, negative too.
        weights: one for each `j`, or for each of its heads: `[J, heads]` for `x` `[N, heads, D]`. They have
            the dtype of `x` or float32. With "mean" they give `sum(w * x) / sum(w)`, or 0 if `sum(w)` is 0.
        reduce: "sum", "mean" (no integers), "max" or "min" (no complex, no weights). Ties share the gradient
            evenly.
        plan: the one whose `source` is `index`, which spares the backward of a sum or a mean its sort. Any
            other plan is a fault.
    """
    if plan is None:
        return torch.ops.mmops.segment_reduce(x, offsets, index, weights, reduce)
    return torch.ops.mmops.segment_reduce(x, offsets, index, weights, reduce, plan.slot)


def segment_softmax(x: Tensor, offsets: Tensor) -> Tensor:
    """Returns the softmax down each column of each segment of `x`. Rows outside every segment give 0.

    It computes in at least float32, and is stable for large values.

    Args:
        x: `[N, ...]`, of real floats.
        offsets: as in `segment_reduce`.
    """
    return torch.ops.mmops.segment_softmax(x, offsets)


def segment_ids(offsets: Tensor, size: int) -> Tensor:
    """Returns the segment of each of `size` rows, in int32, or -1 for a row outside every segment.

    Offsets that decrease, or pass `size`, are a fault.
    """
    return torch.ops.mmops.segment_ids(offsets, size)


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
