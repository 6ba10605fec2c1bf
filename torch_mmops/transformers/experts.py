"""A bank of experts, run as plan, dispatch, grouped products and combine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _grouped_mm

import torch_mmops as mm
from torch_mmops.transformers.patching import Patch


def _multiply(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each group of `rows` by its own matrix. Rows past the last group come out as garbage."""
    is_aligned = all(size * weights.element_size() % 16 == 0 for size in weights.shape[1:])
    if is_aligned and weights.dtype != torch.float64:
        return _grouped_mm(rows, weights, ends)
    return torch.ops.transformers.grouped_mm_fallback(rows.to(weights.dtype), weights, ends)


def _project(experts: Any, name: str, rows: Tensor, ends: Tensor, owners: Tensor) -> Tensor:
    weights = getattr(experts, name)
    out = _multiply(rows, weights if experts.is_transposed else weights.mT, ends)
    return out.add_(mm.gather_rows(getattr(experts, f"{name}_bias"), owners)) if experts.has_bias else out


def _by_row(experts: Any, function: Callable[[Tensor], Tensor], rows: Tensor, plan: mm.RoutePlan) -> Tensor:
    if all(name.endswith(("_proj", "_proj_bias")) for name, _ in experts.named_parameters()):
        return function(rows)
    # The gradient of a learned function sums over all rows, so it must meet no garbage from either side.
    zero_rows, is_unused = torch.ops.mmops._masked_zero_rows, plan.source < 0
    return zero_rows(function(zero_rows(rows, is_unused)), is_unused)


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
    owners: Any = None  # each packed row's expert; -1 keeps the unused ones out of the biases' gradients
    has_norm = getattr(experts, "has_post_expert_norm", False)  # transformers 5.17 has no such option
    if experts.has_bias or has_norm:
        owners = torch.ops.mmops._segment_ids(plan.offsets, keys.numel())
    rows = _project(
        experts, "gate_up_proj" if experts.has_gate else "up_proj", mm.dispatch(x, plan), ends, owners
    )
    rows = _by_row(experts, experts._apply_gate if experts.has_gate else experts.act_fn, rows, plan)
    rows = _project(experts, "down_proj", rows, ends, owners)
    if has_norm:
        ids = owners.clamp(min=0).long()
        rows = _by_row(experts, lambda out: experts._apply_post_expert_norm(out, ids), rows, plan)

    # Under autocast the dtypes may differ.
    weights = weights if weights.dtype == rows.dtype else weights.float()
    if base is None or base.dtype == rows.dtype == x.dtype:
        return mm.combine(rows, plan, weights, base).to(x.dtype)
    return mm.combine(rows, plan, weights).to(x.dtype) + base


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    # Expert parallelism names the experts of other ranks by ids past the last local one.
    keys = top_k_index.masked_fill(top_k_index >= experts.num_experts, -1)
    return run_experts(experts, hidden_states, keys, top_k_weights)


ALL_EXPERTS_FUNCTIONS.register("mmops", _forward)
EXPERTS = Patch({"forward": _forward})
