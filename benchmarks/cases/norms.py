"""LayerNorm, and the norms that add a residual, in bfloat16. The peers are torch's own ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import torch_mmops as mm
from benchmarks.case import Case, Setting, Work
from benchmarks.cases.layers import TOLERANCE, both_ways, native_norm

ROWS, WIDTHS = 16384, (1024, 1152, 1280, 2048, 5120)


def native_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def adding(
    norm: Callable[..., Tensor], x: Tensor, residual: Tensor, *parameters: Tensor
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return norm(total, *parameters), total


# Each op's peer, and how many summands and parameters it takes.
NORMS: dict[str, tuple[Callable[..., Any], int, int]] = {
    "layer_norm": (native_layer_norm, 1, 2),
    "add_layer_norm": (partial(adding, native_layer_norm), 2, 2),
    "add_rms_norm": (partial(adding, native_norm), 2, 1),
}


def norm(op: str, rows: int, width: int, backward: bool, setting: Setting) -> Work:
    peer, summands, parameters = NORMS[op]
    args = [setting.randn(setting.scaled(rows), width) for _ in range(summands)]
    args += [setting.randn(width) for _ in range(parameters)]
    # Backward reads the normalized input and each result's gradient, and writes one gradient.
    passes = 2 * summands + backward * (2 + summands)
    return Work(
        tuple(args),
        getattr(mm, op),
        {"torch": peer},
        passes * args[0].nbytes,
        expected=lambda *args: peer(*(arg.float() for arg in args)),  # on the CPU, torch sums in bfloat16
        backward=backward,
        tolerance=TOLERANCE,
    )


CASES = [
    *(
        case
        for op in NORMS
        for width in WIDTHS
        for case in both_ways(op, f"{ROWS}x{width}", partial(norm, op, ROWS, width), (93, 85))
    ),
    *(Case(f"{op} one token", partial(norm, op, 1, 2048, False), compiles=False) for op in NORMS),
]
