"""A bank of experts, run as plan, dispatch, grouped products and combine."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import _grouped_mm

import torch_mmops as mm


def _multiply(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each group of `rows` by its own matrix. Rows past the last group come out as garbage."""
    is_aligned = all(size * weights.element_size() % 16 == 0 for size in weights.shape[1:])
    if is_aligned and weights.dtype != torch.float64:
        return _grouped_mm(rows, weights, ends)
    return torch.ops.transformers.grouped_mm_fallback(rows.to(weights.dtype), weights, ends)


def run_experts(experts: Any, x: Tensor, keys: Tensor, weights: Tensor, base: Tensor | None = None) -> Tensor:
    """Returns `base` plus each token's weighted sum of the experts that its keys name.

    Args:
        experts: a module that transformers' `use_experts_implementation` has decorated.
        x: `[T, H]`.
        keys: `[T, K]`; a negative key names no expert.
        weights: `[T, K]`.
        base: `[T, H]`, or None for zero.
    """
    plan = mm.route_plan(keys, experts.num_experts)
    ends = plan.offsets[1:]
    hidden = experts._apply_gate(_multiply(mm.dispatch(x, plan), experts.gate_up_proj.mT, ends))
    rows = _multiply(hidden, experts.down_proj.mT, ends)

    # Under autocast the dtypes may differ.
    weights = weights if weights.dtype == rows.dtype else weights.float()
    if base is None or base.dtype == rows.dtype == x.dtype:
        return mm.combine(rows, plan, weights, base).to(x.dtype)
    return mm.combine(rows, plan, weights).to(x.dtype) + base
