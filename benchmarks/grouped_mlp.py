"""One layer's routed experts in bfloat16, from tokens and the router's choices to the combined output."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import Qwen3VLMoeTextConfig
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextExperts

import torch_mmops as mm
from benchmarks import report
from benchmarks.measure import check_near
from benchmarks.timing import call_times, device_time


class Layer(NamedTuple):
    name: str
    hidden: int
    inner: int
    choices: int
    experts: int
    bars_ms: dict[int, tuple[float, float]]  # by tokens: forward, and with backward
    kept_gb: float  # at the most tokens
    decoding_us: dict[int, float]


LAYERS = [
    Layer(
        "Qwen3-VL-30B",
        2048,
        768,
        8,
        128,
        {16384: (2.30, 7.6), 2048: (0.59, 2.2)},
        0.45,
        {1: 39, 8: 176, 64: 409},
    ),
    Layer(
        "ERNIE-4.5-VL",
        2560,
        1536,
        6,
        64,
        {16384: (3.95, 12.5), 2048: (0.79, 2.6)},
        0.65,
        {1: 61, 8: 288, 64: 515},
    ),
]
KERNELS = {"ours": "", "portable": "portable", "on torch's": "torch"}  # values of MMOPS_GROUPED_GEMM


def stock_experts(layer: Layer) -> Any:
    widths = {"hidden_size": layer.hidden, "moe_intermediate_size": layer.inner, "num_experts": layer.experts}
    with torch.device("cuda"):
        experts = Qwen3VLMoeTextExperts(Qwen3VLMoeTextConfig(**widths)).bfloat16()
    experts.config._experts_implementation = "grouped_mm"
    for parameter in experts.parameters():
        parameter.detach().normal_(std=0.02)
    return experts


def draw(layer: Layer, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(tokens, layer.hidden, device="cuda", dtype=torch.bfloat16)
    weights, keys = torch.randn(tokens, layer.experts, device="cuda").softmax(1).topk(layer.choices)
    return x.requires_grad_(), keys, weights.bfloat16().requires_grad_()


def ours(experts: Any, x: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    return mm.grouped_mlp(
        x, mm.route_plan(keys, experts.num_experts), weights, experts.gate_up_proj, experts.down_proj
    )


def with_kernel(kernel: str) -> Any:
    return mock.patch.dict(os.environ, MMOPS_GROUPED_GEMM=kernel)


def kept_gb(call: Callable[[], Tensor]) -> float:
    before = torch.cuda.memory_allocated()
    out = call()
    return (torch.cuda.memory_allocated() - before - out.nbytes) / 1e9


def dense_products(experts: Any, rows: int, backward: bool) -> Callable[[], Any]:
    """The same products with as many rows for each expert, and nothing between them."""
    matrices = list(experts.parameters())
    inputs = [w.new_empty(len(w), rows // len(w), w.shape[2]).normal_().requires_grad_() for w in matrices]
    upstream = [w.new_empty(len(w), rows // len(w), w.shape[1]).normal_() for w in matrices]

    def step() -> Any:
        with torch.set_grad_enabled(backward):
            outs = [x @ w.mT for x, w in zip(inputs, matrices, strict=True)]
        return torch.autograd.grad(outs, inputs + matrices, upstream) if backward else outs

    return step


def measure(layer: Layer, experts: Any, tokens: int, backward: bool) -> dict[str, Any]:
    x, keys, weights = inputs = draw(layer, tokens)
    leaves, upstream = [x, weights, *experts.parameters()], torch.randn_like(x)

    def step(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(backward):
            out = function(*inputs)
        return (out.detach(), *(torch.autograd.grad(out, leaves, upstream) if backward else ()))

    expected, own = step(experts), partial(step, partial(ours, experts))
    us = {}
    for name, kernel in KERNELS.items():
        with with_kernel(kernel):
            check_near(own(), expected, 0.03, name)
            peers = (
                {}
                if kernel
                else {
                    "stock": partial(step, experts),
                    "dense": dense_products(experts, keys.numel(), backward),
                }
            )
            us |= call_times({name: own} | peers, "cuda")
    kept = {"stock": kept_gb(lambda: experts(*inputs)), "ours": kept_gb(lambda: ours(experts, *inputs))}
    bar = layer.bars_ms[tokens][backward]
    bars = {f"{bar} ms": us["ours"] > 1e3 * bar, f"{layer.kept_gb} GB": kept["ours"] > layer.kept_gb}
    return {
        "name": f"{layer.name}, {tokens} tokens{' fwd+bwd' * backward}",
        "ms": {name: time / 1e3 for name, time in us.items()},
        "kept_gb": kept,
        "missed": [name for name, is_missed in bars.items() if is_missed],
    }


@torch.no_grad()
def measure_decoding(layer: Layer, experts: Any, tokens: int) -> dict[str, Any]:
    inputs = draw(layer, tokens)
    us = {"stock": device_time(partial(experts, *inputs))}
    for name, kernel in KERNELS.items():
        with with_kernel(kernel):
            check_near([ours(experts, *inputs)], [experts(*inputs)], 0.03, name)
            us[name] = device_time(partial(ours, experts, *inputs))
    bar, used = layer.decoding_us[tokens], len(inputs[1].unique())
    return {
        "name": f"{layer.name}, decoding {tokens}",
        "us": us,
        "weights_mb": used * sum(w[0].nbytes for w in experts.parameters()) / 1e6,
        "missed": [f"{bar} µs"] * (us["ours"] > bar),
    }


def run(inductor: bool) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    results = []
    for layer in LAYERS:
        experts = stock_experts(layer)
        results += [measure_decoding(layer, experts, tokens) for tokens in layer.decoding_us]
        results += [
            measure(layer, experts, tokens, backward)
            for tokens in layer.bars_ms
            for backward in (False, True)
        ]
    for result in results:
        unit = "ms" if "ms" in result else "us"
        print(f"{result['name']}: {report.figures(result[unit])} {unit}: {report.verdict(result['missed'])}")
    return results
