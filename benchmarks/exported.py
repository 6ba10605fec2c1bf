"""Qwen3-VL-2B's prefill, exported once and run by AOTInductor, beside the patched model's eager call.

A program keeps its padding, so the bar is the patch with no options. Compiling takes several minutes.
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from benchmarks import report
from benchmarks.measure import check_near
from benchmarks.models import steps, variants
from benchmarks.models.configs import QWEN3
from benchmarks.models.workloads import draw_batch

EAGER, PROGRAM = "patched", "AOTInductor"
Batch = dict[str, Tensor]


class Prefill(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, batch: Batch) -> Tensor:
        return self.model(**batch, use_cache=False, logits_to_keep=1).logits


def prompts(prefill: Prefill, seed: int, rows: int = 0) -> Batch:
    batch = draw_batch(prefill.model.config, "prefill", seed, prefill.model.device.type, rows)
    return {name: value for name, value in batch.items() if isinstance(value, Tensor)}


def compiled(prefill: Prefill) -> Callable[[Batch], Tensor]:
    """The example is none of the batches that are timed."""
    example = prompts(prefill, steps.WARM_UP_SEEDS[0])
    shapes = {name: [Dim.AUTO] * 2 if name.endswith(("_ids", "_mask")) else {0: Dim.AUTO} for name in example}
    program = torch.export.export(prefill, (example,), dynamic_shapes=[shapes])
    with tempfile.NamedTemporaryFile(suffix=".pt2") as package:
        torch._inductor.aoti_compile_and_package(program, package_path=package.name)
        return torch._inductor.aoti_load_package(package.name)


def measure(calls: dict[str, Callable[[Batch], Tensor]], batches: list[Batch]) -> dict[str, Any]:
    for batch in batches:
        logits = {name: call(batch) for name, call in calls.items()}
        for name in EAGER, PROGRAM:
            check_near((logits[name],), (logits["stock"],), 0.2, name)
    runs = [
        {
            name: statistics.mean(steps.timed(partial(call, b))[1] for b in batches)
            for name, call in calls.items()
        }
        for _ in range(steps.RUNS)
    ]
    ms = {name: 1e3 * statistics.median(run[name] for run in runs) for name in calls}
    name, missed = f"{len(batches[0]['input_ids'])} prompts", [EAGER] * (ms[PROGRAM] > ms[EAGER])
    print(f"{name}: {report.figures(ms)} ms: {report.verdict(missed)}", flush=True)
    return {"name": name, "ms": ms, "missed": missed}


@torch.no_grad()
def run(inductor: bool) -> list[dict[str, Any]]:
    if not inductor:
        return []
    stock, patched = (Prefill(variants.build(QWEN3, variant)) for variant in ("stock", "no options"))
    calls = {"stock": stock, EAGER: patched, PROGRAM: compiled(patched)}
    return [measure(calls, [prompts(stock, seed, rows) for seed in steps.SEEDS]) for rows in (8, 2)]
