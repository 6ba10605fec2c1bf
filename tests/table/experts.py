import torch
import torch.nn.functional as F

import torch_mmops as mm

from table.entry import take
from table.layers import computes, gate_reference, wider, width
from table.routing import GROUPS, choices_of, combine_reference, plan

INNER = 8
OPTIONS = {"multiplies": True, "dtype_without_sync": torch.bfloat16}


def mlp_reference(
    x,
    plan,
    weights,
    gate_up,
    down,
    activation="silu",
    base=None,
    first_bias=None,
    second_bias=None,
    limit=None,
):
    def project(rows, matrices, biases):
        parts = zip(
            rows.split(plan.offsets.diff().tolist()),
            matrices,
            [None] * len(matrices) if biases is None else biases,
            strict=True,
        )
        return torch.cat([F.linear(*part) for part in parts])

    rows = take(x, plan.source[: plan.offsets[-1]] // choices_of(plan))
    gate, up = project(rows, gate_up, first_bias).unflatten(1, (2, down.shape[2])).unbind(1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return combine_reference(
        project(gate_reference(gate, up, activation), down, second_bias), plan, weights, base
    )


def as_stock(x, plan, weights, *rest):
    """As transformers' experts round: after each op, in the dtype of `x`."""
    return mlp_reference(x, plan, weights.to(x.dtype), *rest)


def sample(choices, is_weighted, activation, has_base, has_biases=False):
    def draw(m):
        # Small enough for the products and their gradients to be about 1, since they are rounded to the dtype.
        scaled = lambda scale, *shape: m.place(m.data(*shape).cpu() * scale)  # noqa: E731
        hidden = width(m)
        scale = max(hidden, INNER) ** -0.5
        return (
            m.data(m.n, hidden),
            plan(m, *choices),
            m.data(m.n, *choices, dtype=wider(m)) if is_weighted else None,
            scaled(scale, GROUPS, 2 * INNER, hidden),
            scaled(scale / 4, GROUPS, hidden, INNER),
            activation,
            m.data(m.n, hidden) if has_base else None,
            *([scaled(0.25, GROUPS, 2 * INNER), scaled(0.25, GROUPS, hidden)] if has_biases else []),
        )

    return draw


ENTRIES = [
    computes(mm.grouped_mlp, sample((2,), True, "silu", True), mlp_reference, "top2", **OPTIONS),
    computes(mm.grouped_mlp, sample((), False, "gelu_tanh", False), mlp_reference, "bare", **OPTIONS),
    computes(mm.grouped_mlp, sample((2,), True, "silu", False, True), mlp_reference, "biased", **OPTIONS),
]
