"""Milliseconds a token through `generate()` under plain `patch(model)`, in bfloat16.

A token's time is that of 264 new tokens less that of 8, over 256. Each prompt has an image, about 500 tokens
and padding on the left. The variant "unfused" replays the model's own layers.
"""

import gc
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import torch_mmops as mm
from benchmarks import report
from benchmarks.measure import NOISE, check_near
from benchmarks.models import variants
from benchmarks.models.configs import PAD, QWEN3, QWEN3_8B, QWEN3_MOE
from benchmarks.models.steps import timed
from benchmarks.models.workloads import draw_batch
from benchmarks.timing import call_times, copy_time, device_time
from torch_mmops import transformers as patching
from torch_mmops.transformers.generation import fused_layers
from torch_mmops.transformers.generation.arguments import ONE_TOKEN

FEW, MORE, STOCK_MORE = 8, 256, 16  # new tokens. Stock's time does not depend on their number, and is long.
MOST_MS = {QWEN3: {1: 1.6, 8: 2.0, 64: 3.4}, QWEN3_8B: {4: 6.0}, QWEN3_MOE: {1: 1.2}}
ON_AN_H200 = 0.8  # of those times, since its memory is faster
MOST_UNFUSED_MS = {(QWEN3, 1): 3.0, (QWEN3, 8): 3.3, (QWEN3, 64): 5.0}
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
AT_RANDOM = {"do_sample": True, "temperature": 100.0, "top_k": 0}
MOST_FOR_SAMPLING, MOST_FOR_LORA, MOST_WITH_ENDED_ROWS, MOST_CAPTURE_SECONDS = 1.1, 1.3, 1.2, 0.3
CONTEXT, LEAST_SHARE = 16_384, 85  # of `paged_attention`: tokens, and percent of copy speed


def prompts_for(model: Any, rows: int) -> dict[str, Any]:
    return draw_batch(model.config, "chat", 0, model.device.type, rows) | {"pad_token_id": PAD}


def generate(model: Any, prompts: dict[str, Any], tokens: int, **options: Any) -> Tensor:
    torch.manual_seed(0)
    return model.generate(**prompts, max_new_tokens=tokens, **options)


def seconds(model: Any, prompts: dict[str, Any], tokens: int, **options: Any) -> float:
    return timed(partial(generate, model, prompts, tokens, **options))[1]


def ms_a_token(model: Any, prompts: dict[str, Any], more: int = MORE, runs: int = 2, **options: Any) -> float:
    seconds(model, prompts, FEW, **options)
    few, many = (min(seconds(model, prompts, n, **options) for _ in range(runs)) for n in (FEW, FEW + more))
    return 1e3 * (many - few) / more


def ms_to_read(model: Any, prompts: dict[str, Any]) -> float:
    """Of the weights that a step uses and of its cache, on average, at the speed of a large copy."""
    decoder, config, mask = model.get_decoder(), model.config.text_config, prompts["attention_mask"]
    used = 1 - (1 - getattr(config, "num_experts_per_tok", 0) / getattr(config, "num_experts", 1)) ** len(
        mask
    )
    weights = sum(
        p.nbytes * (used if ".experts." in name else 1) for name, p in decoder.layers.named_parameters()
    )
    tokens = int(mask.sum()) + len(mask) * (FEW + MORE // 2)
    cache = tokens * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    return (weights + model.lm_head.weight.nbytes + cache) * copy_time(2**30, "cuda") / 2**30 / 1e3


def second_logits(model: Any, prompts: dict[str, Any], first: Tensor) -> Tensor:
    """Those of the first step of decoding, after these tokens."""
    force = lambda ids, scores: scores.scatter(1, first[:, None], torch.inf)  # noqa: E731
    options = {"output_logits": True, "return_dict_in_generate": True, "logits_processor": [force]}
    return model.generate(**prompts, max_new_tokens=2, **options).logits[1]


def result(name: str, ms: dict[str, float], bars: dict[str, bool], **more: Any) -> dict[str, Any]:
    missed = [bar for bar, is_met in bars.items() if not is_met]
    print(f"{name}: {report.figures(ms | more)}: {report.verdict(missed)}", flush=True)
    return {"name": name, "ms": ms, **more, "missed": missed}


def greedy(name: str, model: Any, rows: int, has_peers: bool) -> dict[str, Any]:
    prompts = prompts_for(model, rows)
    first, ms = prompts["input_ids"][:, -2], {"reading the bytes": ms_to_read(model, prompts)}
    patching.unpatch(model)
    expected = second_logits(model, prompts, first)
    if rows == 1 or has_peers:
        ms["stock"] = ms_a_token(model, prompts, STOCK_MORE)
    if rows == 1 and has_peers and name == QWEN3:
        ms["static cache"] = ms_a_token(model, prompts, cache_implementation="static", max_cache_len=2048)
    bars = {}
    if (name, rows) in MOST_UNFUSED_MS:
        patching.patch(model)
        with mock.patch.object(fused_layers, "plan", lambda *trial: {}):
            ms["unfused"] = ms_a_token(model, prompts, runs=1)
        bars[f"{MOST_UNFUSED_MS[name, rows]} ms unfused"] = ms["unfused"] <= MOST_UNFUSED_MS[name, rows]
        patching.unpatch(model)
    patching.patch(model)
    seconds(model, prompts, 1)
    capture = seconds(model, prompts, FEW) - seconds(model, prompts, FEW)
    ms["ours"] = ms_a_token(model, prompts)
    check_near((second_logits(model, prompts, first),), (expected,), 0.15)
    assert not (reasons := patching.report(model).fallbacks["generate"]).keys() - {ONE_TOKEN}, reasons
    most = MOST_MS[name][rows] * (ON_AN_H200 if "H200" in report.hardware("cuda") else 1)
    bars[f"{most:.3g} ms"] = ms["ours"] <= most
    bars[f"{MOST_CAPTURE_SECONDS} s to capture"] = capture <= MOST_CAPTURE_SECONDS
    return result(f"{name}, batch {rows}", ms, bars, capture_s=capture)


def relative(name: str, ms: float, base: float, most: float, **more: Any) -> dict[str, Any]:
    return result(
        f"{QWEN3}, {name}", {"ours": ms, "base": base}, {f"{most}x the base": ms <= most * base}, **more
    )


def one_token(model: Any) -> dict[str, Any]:
    """The base is a model with every patch but that of `generate`."""
    without = variants.build(QWEN3, "stock").eval()
    patching.patch(without, skip=["generate"])
    prompts = prompts_for(model, 1)
    calls = {"ours": partial(generate, model, prompts, 1), "base": partial(generate, without, prompts, 1)}
    us = call_times(calls, "cuda")
    return relative("a call for one new token", us["ours"] / 1e3, us["base"] / 1e3, NOISE["cuda"])


def variations(model: Any, base: dict[int, float]) -> Iterator[dict[str, Any]]:
    """`base` has the greedy times, by the batch."""
    yield one_token(model)
    for rows in 1, 8:
        ms = ms_a_token(model, prompts_for(model, rows), **SAMPLING)
        yield relative(f"batch {rows}, sampling", ms, base[rows], MOST_FOR_SAMPLING)

    # Tokens that are drawn almost at random differ from row to row, so some can end 56 rows and no others.
    prompts = prompts_for(model, 64) | AT_RANDOM
    made = generate(model, prompts, FEW + MORE)[:, -FEW - MORE :]
    stops = made[8:, :2][~torch.isin(made[8:, :2], made[:8])].tolist()
    left = int((generate(model, prompts, FEW + MORE, eos_token_id=stops)[:, -1] != PAD).sum())
    ms = ms_a_token(model, prompts, runs=1, eos_token_id=stops)
    eight = ms_a_token(model, prompts_for(model, 8) | AT_RANDOM, runs=1)
    yield relative("56 of 64 rows ended", ms, eight, MOST_WITH_ENDED_ROWS, rows_at_the_end=left)

    adapted = variants.with_lora(model).eval()
    patching.patch(adapted)
    for rows in 1, 8:
        ms = ms_a_token(adapted, prompts_for(model, rows))
        yield relative(f"batch {rows}, unmerged LoRA", ms, base[rows], MOST_FOR_LORA)


def long_context(rows: int, page_size: int = 32) -> dict[str, Any]:
    """Each call reads another cache, so that none is left in L2."""
    count = rows * CONTEXT // page_size
    shape = max(8 // rows, 1), 2, count, 8, page_size, 128
    caches = torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(3, 4)
    q, table = caches[0, 0, :rows, :2].flatten(1, 2), torch.randperm(count, device="cuda").view(rows, -1)
    lengths = torch.full((rows,), CONTEXT, device="cuda")
    us = device_time(lambda: [mm.paged_attention(q, *cache, table, lengths) for cache in caches]) / len(
        caches
    )
    copy = copy_time(2**30, "cuda") * caches[0].nbytes / 2**30
    ms, share = {"ours": us / 1e3, "reading the bytes": copy / 1e3}, 100 * copy / us
    return result(
        f"paged_attention, batch {rows}", ms, {f"{LEAST_SHARE}% of copy": share >= LEAST_SHARE}, share=share
    )


def run(inductor: bool) -> list[dict[str, Any]]:
    """With `inductor`, it also times stock at each batch, and its static cache, which compiles."""
    results = [long_context(rows) for rows in (1, 32)]
    for name, bars in MOST_MS.items():
        model = variants.build(name, "no options").eval()
        model.generation_config.eos_token_id = None
        by_batch = {rows: greedy(name, model, rows, inductor) for rows in bars}
        results += by_batch.values()
        if name == QWEN3:
            results += variations(model, {rows: each["ms"]["ours"] for rows, each in by_batch.items()})
        del model
        gc.collect()
    return results
