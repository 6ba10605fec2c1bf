"""Qwen3-VL-30B-A3B's experts under "grouped_mm", and under "mmops" or as our op, in bfloat16."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3VLMoeTextConfig
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextSparseMoeBlock

import torch_mmops as mm
import torch_mmops.transformers
from benchmarks import report
from benchmarks.memory import peak_bytes
from benchmarks.timing import call_time

WIDTHS = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
TOKENS = 16384
BARS = 2.0, 1.9  # the least speedup, forward and with backward
OP_BARS_MS = 2.70, 8.2
MODES = "experts", "router and experts", "grouped_mlp"


def measure(block: Any, mode: str, backward: bool) -> dict[str, Any]:
    parameter, with_router, is_op = block.gate.weight, mode == MODES[1], mode == MODES[2]
    x = parameter.new_empty(TOKENS, WIDTHS["hidden_size"]).normal_().requires_grad_()
    _, weights, keys = (tensor.detach() for tensor in block.gate(x))
    upstream = torch.randn_like(x)
    inputs = [x, parameter if with_router else weights.requires_grad_(), *block.experts.parameters()]

    def step(implementation: str) -> tuple[Tensor, ...]:
        block.experts.config._experts_implementation = implementation
        with torch.set_grad_enabled(backward):
            if is_op and implementation == "mmops":
                plan = mm.route_plan(keys, WIDTHS["num_experts"])
                out = mm.grouped_mlp(x, plan, weights, block.experts.gate_up_proj, block.experts.down_proj)
            else:
                out = block(x[None]).view_as(x) if with_router else block.experts(x, keys, weights)
        return (out.detach(), *(torch.autograd.grad(out, inputs, upstream) if backward else ()))

    for got, want in zip(step("mmops"), step("grouped_mm"), strict=True):
        assert (got - want).float().norm() <= 0.03 * want.float().norm(), "wrong result"
    steps = {name: partial(step, name) for name in ("grouped_mm", "mmops")}
    ms = {name: call_time(call, "cuda") / 1e3 for name, call in steps.items()}
    peak = {name: peak_bytes(call) / 1e9 for name, call in steps.items()}
    speedup, bar = ms["grouped_mm"] / ms["mmops"], BARS[backward]
    bars = {f"{bar}x grouped_mm": speedup < bar, "grouped_mm's memory": peak["mmops"] >= peak["grouped_mm"]}
    bars[f"{OP_BARS_MS[backward]} ms"] = is_op and ms["mmops"] > OP_BARS_MS[backward]
    return {
        "name": f"{mode}{' fwd+bwd' * backward}",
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
    results = [measure(block, mode, backward) for mode in MODES for backward in (False, True)]
    for result in results:
        print(report.comparison(result))
    return results
