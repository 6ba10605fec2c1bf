"""ERNIE-4.5-VL-28B's mixture-of-experts block, stock and patched, in bfloat16 with random weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.ernie4_5_vl_moe.configuration_ernie4_5_vl_moe import Ernie4_5_VLMoeTextConfig
from transformers.models.ernie4_5_vl_moe.modeling_ernie4_5_vl_moe import Ernie4_5_VLMoeMoeBlock

from benchmarks import report
from benchmarks.measure import NOISE, check_near
from benchmarks.memory import peak_bytes
from benchmarks.timing import call_times, device_time
from torch_mmops.transformers import patch

# For each token count: the least speedup over stock, forward and with backward, and how ours is run for it.
BARS = {16384: ("eager", 2.0, 2.7), 2048: ("eager", 1.7, 2.0), 256: ("graph", 2.0, None)}
Forward = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def make_block() -> nn.Module:
    config = Ernie4_5_VLMoeTextConfig()
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        block = Ernie4_5_VLMoeMoeBlock(config).bfloat16()
    block.to_empty(device="cuda")
    for parameter in block.parameters():
        parameter.detach().normal_(std=0.02 * parameter.requires_grad)
    return block


def in_plain_pytorch(block: Any) -> Forward:
    """The block with no shape that depends on the mix, from PyTorch's own ops: the peer for Inductor."""

    def rows_at(rows: Tensor, index: Tensor) -> Tensor:
        return torch.where(index.unsqueeze(-1) < 0, 0, rows[index.clamp(min=0)])

    def side(bank: Any, x: Tensor, is_mine: Tensor) -> tuple[Tensor, Tensor]:
        logits, weights, keys = bank.gate(x)
        experts, count = bank.experts, bank.num_experts
        groups, order = torch.where(is_mine, keys, count).flatten().sort(stable=True)
        ends = torch.searchsorted(groups, torch.arange(1, count + 1, device=x.device), out_int32=True)
        slot = order.scatter(0, order, torch.arange(len(order), device=x.device)).view_as(keys)
        packed = rows_at(x, torch.where(groups == count, -1, order // keys.shape[1]))
        hidden = experts._apply_gate(F.grouped_mm(packed, experts.gate_up_proj.mT, offs=ends))
        rows = rows_at(F.grouped_mm(hidden, experts.down_proj.mT, offs=ends), torch.where(is_mine, slot, -1))
        return (rows * weights.unsqueeze(-1)).sum(1), logits

    def forward(hidden_states: Tensor, types: Tensor) -> tuple[Tensor, Tensor]:
        x, is_text = hidden_states.flatten(0, 1), types.view(-1, 1) == 0
        (text, text_logits), (vision, vision_logits) = (
            side(block.text_moe, x, is_text),
            side(block.vision_moe, x, ~is_text),
        )
        out = (text + vision).view_as(hidden_states) + block.shared_experts(hidden_states)
        return out, torch.where(is_text, text_logits, vision_logits)

    return forward


def steps(stock: Any, tokens: int, backward: bool) -> dict[str, Callable[[], tuple[Tensor, ...]]]:
    """One step of each version of the block, all on the same weights and inputs."""
    patched = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    patch(patched)
    x = torch.randn(
        1, tokens, stock.text_moe.hidden_dim, device="cuda", dtype=torch.bfloat16, requires_grad=True
    )
    period = min(tokens, 1024)  # a quarter of the tokens are text
    types = (torch.arange(tokens, device="cuda")[None] % period >= period // 4).int()
    upstream, inputs = torch.randn_like(x), [x, *(p for p in stock.parameters() if p.requires_grad)]

    def bind(forward: Forward) -> Callable[[], tuple[Tensor, ...]]:
        def step() -> tuple[Tensor, ...]:
            with torch.set_grad_enabled(backward):
                out, _ = forward(x, types)
            return (out.detach(), *(torch.autograd.grad(out, inputs, upstream) if backward else ()))

        return step

    torch.compiler.reset()
    return {
        "stock": bind(stock),
        "eager": bind(patched),
        "compiled": bind(torch.compile(patched, fullgraph=True, dynamic=False)),
        "compiled_pytorch": bind(torch.compile(in_plain_pytorch(stock), fullgraph=True, dynamic=False)),
    }


def measure(stock: nn.Module, tokens: int, backward: bool, inductor: bool) -> dict[str, Any]:
    versions = {
        name: step
        for name, step in steps(stock, tokens, backward).items()
        if inductor or "compiled" not in name
    }
    expected = versions["stock"]()
    for name, step in versions.items():
        check_near(step(), expected, 0.03, name)
    del expected

    ms = {name: us / 1e3 for name, us in call_times(versions, "cuda").items()}
    ms["graph"] = device_time(versions["eager"], calls=1) / 1e3
    peak = {name: peak_bytes(step) / 1e9 for name, step in versions.items()}
    mode, bar = BARS[tokens][0], BARS[tokens][1 + backward]
    bars = {
        f"{bar}x stock": bar and ms["stock"] / ms[mode] < bar,
        "stock's memory": tokens == max(BARS) and peak["eager"] > peak["stock"],
        "compiled PyTorch": inductor and ms["compiled"] > NOISE["cuda"] * ms["compiled_pytorch"],
    }
    return {
        "name": f"{tokens} tokens{' fwd+bwd' * backward}",
        "ms": ms,
        "peak_gb": peak,
        "mode": mode,
        "speedup": ms["stock"] / ms[mode],
        "bar": bar,
        "missed": [name for name, is_missed in bars.items() if is_missed],
    }


def compile_versions(tokens: int, backward: bool) -> None:
    for name, step in steps(make_block(), tokens, backward).items():
        if "compiled" in name:
            step()


COMPILES = [partial(compile_versions, tokens, backward) for tokens in BARS for backward in (False, True)]


def run(inductor: bool) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    stock, results = make_block(), []
    for tokens in BARS:
        for backward in False, True:
            results.append(result := measure(stock, tokens, backward, inductor))
            times = report.figures(result["ms"])
            memory = f"{result['peak_gb']['eager']:.2f} GB against {result['peak_gb']['stock']:.2f}"
            speedup = f"{result['mode']} is {result['speedup']:.2f}x stock"
            print(f"{result['name']}: {times} ms; {memory}; {speedup}: {report.verdict(result['missed'])}")
    return results
