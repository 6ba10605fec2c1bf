"""Routing tokens by expert or by modality.

A *row* is `x[i]`, of any trailing shape. T counts tokens, K the choices of each, and G groups.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree


class RoutePlan(NamedTuple):
    """A stable sort of keys into groups. All three are int32, and no shape depends on a value."""

    slot: Tensor
    """Shaped like the keys: the packed row of each, or -1 for padding."""
    source: Tensor
    """`[T * K]`: the flat position of the key that fills each packed row, or -1 past the last one used."""
    offsets: Tensor
    """`[G + 1]`: group g owns rows `offsets[g]:offsets[g + 1]`. `offsets[1:]` is `grouped_mm`'s `offs`."""


# Saved programs that take or return a plan hold this name, and their example inputs hold the class.
_pytree._register_namedtuple(RoutePlan, serialized_type_name="torch_mmops.RoutePlan")
torch.serialization.add_safe_globals([RoutePlan])


def route_plan(keys: Tensor, num_groups: int, capacity: int | None = None) -> RoutePlan:
    """Sorts `keys` into groups: modalities, experts, voxels.

    Args:
        keys: `[T]` or `[T, K]`, bool or any integer type. A negative key is padding and goes nowhere; one of
            `num_groups` or more is a fault.
        num_groups: G, from 1 to millions.
        capacity: each group keeps only this many keys, the first in flat order, and the rest become padding.
            Packed rows stay dense.
    """
    slot, source, offsets = torch.ops.mmops.route_plan(keys, num_groups, capacity)
    return RoutePlan(slot, source, offsets)


def dispatch(x: Tensor, plan: RoutePlan) -> Tensor:
    """Packs `x`, `[T, ...]`, into `[T * K, ...]`: row `slot[t, k]` is `x[t]`, and unused rows are zero."""
    return torch.ops.mmops.dispatch(x, plan.slot, plan.source)


def combine(
    rows: Tensor, plan: RoutePlan, weights: Tensor | None = None, base: Tensor | None = None
) -> Tensor:
    """Returns `base[t] + sum over k of weights[t, k] * rows[slot[t, k]]`, skipping padding.

    With K = 1 and neither option it is an exact copy, of any dtype.

    Args:
        rows: packed rows, of any length that covers the used slots. The others are never read.
        plan: the plan that packed them.
        weights: shaped like `plan.slot`, in the dtype of `rows` or float32.
        base: `[T, ...]`, in the dtype of `rows`. Under autocast it may have other floats, which the
            result then has.
    """
    return torch.ops.mmops.combine(rows, plan.slot, plan.source, weights, base)


def split_rows(x: Tensor, plan: RoutePlan, sizes: list[int] | None = None) -> list[Tensor]:
    """Returns the rows of `x` as one tensor for each group of a plan of 1-d keys.

    Args:
        x: `[T, ...]`.
        plan: the plan.
        sizes: each part's length. Rows past the group's count are zero, so one capacity serves every mix;
            less than the count is a fault. None reads the exact sizes from the device, in one host sync.
    """
    if sizes is None:
        counts: list[int] = plan.offsets.diff().long().tolist()
        sizes = counts
    return torch.ops.mmops.split_rows(x, plan.slot, plan.source, plan.offsets, sizes)


def join_rows(parts: list[Tensor], plan: RoutePlan) -> Tensor:
    """The inverse of `split_rows`: `[T, ...]`, zero at padding. A part shorter than its group is a fault."""
    return torch.ops.mmops.join_rows(parts, plan.slot, plan.source, plan.offsets)
