"""A layer of experts, from its tokens to their combined outputs."""

import torch
from torch import Tensor

from torch_mmops import _batching
from torch_mmops.routing import RoutePlan


def grouped_mlp(
    x: Tensor,
    plan: RoutePlan,
    weights: Tensor | None,
    gate_up: Tensor,
    down: Tensor,
    activation: str = "silu",
    base: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float | None = None,
) -> Tensor:
    """Returns `base[t] + sum over k of weights[t, k] * down[g] @ gated_activation(gate_up[g] @ x[t])`.

    g is the group of key `(t, k)`, and padding keys are skipped. Beside its inputs, it keeps only the first
    product for backward. An expert with no token gets a gradient of zero. Under autocast, all but `weights`
    are cast as for `F.linear`.

    Args:
        x: `[T, H]`.
        plan: of each token's choices of G experts.
        weights: shaped like `plan.slot`, in the dtype of `x` or float32. None means 1.
        gate_up: `[G, 2 * I, H]`, with the gate first. A transposed view is not copied.
        down: `[G, H, I]`, likewise.
        activation: as in `gated_activation`.
        base: `[T, H]`.
        gate_up_bias: `[G, 2 * I]`. With a bias or a limit the gate is not fused, and autograd keeps more.
        down_bias: `[G, H]`.
        limit: the gate is clamped to at most this, and `up` to within this of 0, before the activation.
    """
    return torch.ops.mmops.grouped_mlp(
        x,
        plan.slot,
        plan.source,
        plan.offsets,
        weights,
        gate_up,
        down,
        activation,
        base,
        gate_up_bias,
        down_bias,
        limit,
    )


_batching.register("_experts", "_experts_backward", "_grouped_product", "_grouped_outer", "_checked_offsets")
