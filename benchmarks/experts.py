"""Qwen3-VL-30B-A3B's router and experts, under "mmops" and "grouped_mm", in bfloat16 with random weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3VLMoeTextConfig
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextSparseMoeBlock

import torch_mmops.transformers  # noqa: F401  (registers "mmops")
from benchmarks import report
from benchmarks.measure import check_near
from benchmarks.memory import peak_bytes
from benchmarks.timing import call_time

WIDTHS = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
TOKENS = 16384
BARS = 2.0, 1.9  # the least speedup, forward and with backward


def measure(block: Any, backward: bool) -> dict[str, Any]:
    parameter = block.gate.weight
    x = parameter.new_empty(TOKENS, WIDTHS["hidden_size"]).normal_().requires_grad_()
    upstream = torch.randn_like(x)
    inputs = [x, parameter, *block.experts.parameters()]

    def step(implementation: str) -> tuple[Tensor, ...]:
        block.experts.config._experts_implementation = implementation
        with torch.set_grad_enabled(backward):
            out = block(x[None]).view_as(x)
        return (out.detach(), *(torch.autograd.grad(out, inputs, upstream) if backward else ()))

    check_near(step("mmops"), step("grouped_mm"), 0.03)
    steps = {name: partial(step, name) for name in ("grouped_mm", "mmops")}
    ms = {name: call_time(call, "cuda") / 1e3 for name, call in steps.items()}
    peak = {name: peak_bytes(call) / 1e9 for name, call in steps.items()}
    speedup, bar = ms["grouped_mm"] / ms["mmops"], BARS[backward]
    bars = {f"{bar}x grouped_mm": speedup < bar, "grouped_mm's memory": peak["mmops"] >= peak["grouped_mm"]}
    return {
        "name": f"router and experts{' fwd+bwd' * backward}",
        "ms": ms,
        "peak_gb": peak,
        "speedup": speedup,
        "bar": bar,
        "missed": [name for name, is_missed in bars.items() if is_missed],
    }


def run(inductor: bool) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        block = Qwen3VLMoeTextSparseMoeBlock(Qwen3VLMoeTextConfig(**WIDTHS)).bfloat16()
    for parameter in block.parameters():
        parameter.detach().normal_(std=0.02)
    results = [measure(block, backward) for backward in (False, True)]
    for result in results:
        ms, gb = report.figures(result["ms"]), report.figures(result["peak_gb"])
        print(f"{result['name']}: {ms} ms; {gb} GB: {report.verdict(result['missed'])}")
    return results
