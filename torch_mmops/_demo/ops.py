"""One case of each family of ops, beside plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import torch_mmops as mm
from torch_mmops._demo import table

GPU_SCALE = 16  # how many times larger a case is on a GPU


class Case(NamedTuple):
    what: str
    plain: Callable[[], Tensor]
    ours: Callable[[], Tensor]
    tolerance: float = 0.0  # sums are rounded differently, and copies must be exact


def routing(scale: int) -> Case:
    """Text and image tokens each have experts of their own, as in ERNIE-4.5-VL."""
    tokens, experts, choices = 1024 * scale, 64, 6
    x = torch.randn(tokens, 2560, dtype=torch.bfloat16)
    is_image = torch.arange(tokens) % 1024 >= 256
    scores, chosen = torch.rand(tokens, experts).topk(choices)
    keys, weights = chosen + experts * is_image[:, None], scores.softmax(1).to(x.dtype)
    places = torch.arange(keys.numel())

    def plain() -> Tensor:
        source = keys.flatten().argsort(stable=True)
        slot = torch.empty_like(source).scatter_(0, source, places)
        packed = x.index_select(0, source // choices)
        return (packed.index_select(0, slot).view(tokens, choices, -1) * weights[..., None]).sum(1)

    def ours() -> Tensor:
        plan = mm.route_plan(keys, 2 * experts)
        return mm.combine(mm.dispatch(x, plan), plan, weights)

    return Case(f"{tokens:,} tokens to {choices} experts each, and back", plain, ours, tolerance=0.02)


def stack(scale: int) -> Case:
    layers = [torch.randn(128 * scale, 2048, dtype=torch.bfloat16) for _ in range(16)]
    what = f"{len(layers)} x {list(layers[0].shape)}, on the last axis"
    return Case(what, lambda: torch.stack(layers, -1), lambda: mm.stack(layers, -1))


def index_put(scale: int) -> Case:
    rows = torch.randn(4096 * scale, 8, 128, dtype=torch.bfloat16)
    cache = rows.new_zeros(4 * len(rows), *rows.shape[1:])
    our_cache, slots = cache.clone(), torch.randperm(len(cache))[: len(rows)]
    return Case(
        f"{len(rows):,} rows into a key-value cache",
        lambda: cache.index_put_((slots,), rows),
        lambda: mm.index_put_(our_cache, [slots], rows),
    )


def segment_sums(scale: int) -> Case:
    """The keys are in no order, and our time includes their sort."""
    x, segments = torch.randn(125_000 * scale, 32), 12_500 * scale
    keys = torch.randint(segments, (len(x),))

    def plain() -> Tensor:
        return x.new_zeros(segments, x.shape[1]).index_add_(0, keys, x)

    def ours() -> Tensor:
        plan = mm.route_plan(keys, segments)
        return mm.segment_reduce(x, plan.offsets, plan.source)

    return Case(f"{len(x):,} rows into {segments:,} segments", plain, ours, tolerance=1e-4)


def permute(scale: int) -> Case:
    images, dims = torch.randint(256, (4 * scale, 896, 896, 3), dtype=torch.uint8), [0, 3, 1, 2]
    what = f"{len(images)} images of bytes, to channels first"
    return Case(what, lambda: images.permute(dims).contiguous(), lambda: mm.permute(images, dims))


FAMILIES = {
    "modality routing": routing,
    "stack": stack,
    "index_put": index_put,
    "segment sums": segment_sums,
    "permute": permute,
}


def show(device: str) -> None:
    table.print_heading("The ops", "PyTorch", "torch_mmops")
    for family, make_case in FAMILIES.items():
        with torch.device(device):
            what, plain, ours, tolerance = make_case(GPU_SCALE if device == "cuda" else 1)
        torch.testing.assert_close(ours(), plain(), rtol=tolerance, atol=tolerance)
        mm.check_errors()
        table.print_times(f"{family:18}{what}", plain, ours)
