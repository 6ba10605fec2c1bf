"""`linear_cross_entropy`, forward and backward in bfloat16, on Qwen's vocabulary."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mmops as mm
from benchmarks import report
from benchmarks.measure import check_near
from benchmarks.memory import peak_bytes
from benchmarks.timing import call_times

WIDTH, CLASSES = 2048, 151_936
MOST_TIME = 1.3  # times that of the three products alone
MOST_GB = {1024: 1.3, 8192: 2.6}


def losses() -> dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]]:
    found = {
        "ours": mm.linear_cross_entropy,
        "stock": lambda x, w, y: F.cross_entropy(F.linear(x, w).float(), y),
    }
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        found["Liger-Kernel"] = liger_fused_linear_cross_entropy
    return found


def measure(rows: int) -> dict[str, Any]:
    x, weight = (torch.randn(n, WIDTH, device="cuda", dtype=torch.bfloat16) for n in (rows, CLASSES))
    inputs, target = (
        (x.requires_grad_(), (weight * 0.02).requires_grad_()),
        torch.randint(CLASSES, (rows,), device="cuda"),
    )

    def step(loss: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        out = loss(*inputs, target)
        return out.detach(), *torch.autograd.grad(out, inputs)

    @torch.no_grad()
    def products() -> Any:
        logits = inputs[0] @ inputs[1].T
        return logits @ inputs[1], logits.T @ inputs[0]

    steps = {name: partial(step, loss) for name, loss in losses().items()}
    check_near(steps["ours"](), steps["stock"](), 0.02)
    ms = {name: us / 1e3 for name, us in call_times({"products": products} | steps, "cuda").items()}
    peak = {name: peak_bytes(call) / 1e9 for name, call in steps.items()}
    bars = {
        f"{MOST_TIME}x the products": ms["ours"] > MOST_TIME * ms["products"],
        f"{MOST_GB[rows]} GB": peak["ours"] > MOST_GB[rows],
    }
    return {
        "name": f"{rows} rows",
        "ms": ms,
        "peak_gb": peak,
        "missed": [bar for bar, is_missed in bars.items() if is_missed],
    }


def run(inductor: bool) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    results = list(map(measure, MOST_GB))
    for result in results:
        ms, gb = report.figures(result["ms"]), report.figures(result["peak_gb"])
        print(f"{result['name']}: {ms} ms; {gb} GB: {report.verdict(result['missed'])}")
    return results
