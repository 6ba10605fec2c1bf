"""Segment sums. Rows belong to segments at random: uniformly, or by Zipf's law."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mmops as mm
from benchmarks.case import Case, Setting, Work, name_of, size_of


def draw_keys(skew: str, count: int, segments: int, device: str) -> Tensor:
    """Uniform, or with weight 1/m for segment m, or with three quarters of them in the first."""
    if skew == "zipf":
        return torch.multinomial(1 / torch.arange(1, segments + 1, device=device), count, replacement=True)
    keys = torch.randint(segments, (count,), device=device)
    return keys * (torch.rand(count, device=device) >= 0.75) if skew == "hot row" else keys


def index_add(x: Tensor, keys: Tensor, segments: int) -> Tensor:
    return x.new_zeros(segments, *x.shape[1:]).index_add_(0, keys, x)


def segment_sum(
    mode: str, skew: str, count: int, segments: int, width: int, dtype: torch.dtype, setting: Setting
) -> Work:
    x, segments = setting.randn(setting.scaled(count), width, dtype=dtype), setting.scaled(segments)
    keys = draw_keys(skew, len(x), segments, setting.device)
    _, source, offsets = mm.route_plan(keys, segments)
    atomic = {"index_add_": lambda x: index_add(x, keys, segments)}
    bag = {
        "embedding_bag": lambda x: F.embedding_bag(source, x, offsets, mode="sum", include_last_offset=True)
    }

    def planned(x: Tensor) -> Tensor:
        plan = mm.route_plan(keys, segments)
        return mm.segment_reduce(x, plan.offsets, plan.source)

    # embedding_bag needs its plan ready. On the CPU its forward alone is reported without a bar.
    forward = atomic | bag if setting.device == "cuda" else atomic
    eager = {"": forward, "planned": atomic, "fwd+bwd": bag}[mode]
    return Work(
        (x,),
        planned if mode == "planned" else lambda x: mm.segment_reduce(x, offsets, source),
        eager,
        (1 + (mode == "fwd+bwd")) * (size_of(x, source) + segments * size_of(x[0])),
        others={name: peer for name, peer in (atomic | bag).items() if name not in eager},
        expected=lambda x: index_add(x.double(), keys, segments),
        backward=mode == "fwd+bwd",
        tolerance=0.005,
    )


def gather(skew: str, count: int, rows: int, width: int, dtype: torch.dtype, setting: Setting) -> Work:
    x = setting.randn(setting.scaled(rows), width, dtype=dtype)
    index = draw_keys(skew, setting.scaled(count), len(x), setting.device)
    return Work(
        (x,),
        lambda x: mm.gather_rows(x, index),
        {"index_select": lambda x: x.index_select(0, index)},
        2 * (size_of(x, index) + len(index) * size_of(x[0])),
        expected=lambda x: x.double().index_select(0, index),
        backward=True,
        tolerance=0.005,
    )


def draw_bins(counts: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Deals rows at random to bins of these counts. Returns the bins, and each row's segment."""
    device = counts.device
    used = torch.arange(capacity, device=device) < counts[..., None]
    groups = torch.zeros(used.shape, device=device, dtype=torch.int32)
    groups[used] = torch.randperm(int(counts.sum()), device=device, dtype=torch.int32)
    return groups, used.nonzero()[:, 1][groups[used].argsort()]


def grouped(setting: Setting) -> Work:
    segments = setting.scaled(200_000)
    counts = torch.randint(11, (2, segments), device=setting.device, dtype=torch.int32)
    groups, keys = draw_bins(counts, capacity=27)
    base, x = setting.randn(segments, 64), setting.randn(len(keys), 64)
    return Work(
        (base, x),
        lambda base, x: mm.grouped_scatter_add(base, x, counts, groups),
        {"index_add": lambda base, x: base.index_add(0, keys, x)},
        size_of(x, counts) + 2 * size_of(base) + 4 * len(x),
        expected=lambda base, x: base.double().index_add(0, keys, x.double()),
        tolerance=0.005,
    )


WORKLOADS = {
    ("uniform", 2_000_000, 200_000, 64, torch.bfloat16): 90,
    ("uniform", 2_000_000, 200_000, 32, torch.float32): 92,
    ("uniform", 4_000_000, 400_000, 16, torch.bfloat16): 48,
    ("zipf", 1_000_000, 32_400, 80, torch.float32): 75,
    ("one segment", 1_000_000, 1, 128, torch.bfloat16): 80,
}


def label(skew: str, count: int, segments: int, width: int, dtype: torch.dtype) -> str:
    return f"{skew} {count} into {segments} x {width} {name_of(dtype)}"


def backward_bar(
    skew: str, count: int, segments: int, width: int, dtype: torch.dtype, has_plan: bool = False
) -> int | None:
    if width * dtype.itemsize > 32:
        return 65
    return 35 if has_plan else None


CASES = [
    *(Case(f"segment_reduce {label(*w)}", partial(segment_sum, "", *w), bar) for w, bar in WORKLOADS.items()),
    Case("grouped_scatter_add", grouped, 80),
    *(Case(f"segment_reduce planned {label(*w)}", partial(segment_sum, "planned", *w)) for w in WORKLOADS),
    *(
        Case(f"segment_reduce fwd+bwd {label(*w)}", partial(segment_sum, "fwd+bwd", *w), backward_bar(*w))
        for w in WORKLOADS
    ),
    *(Case(f"gather_rows fwd+bwd {label(*w)}", partial(gather, *w)) for w in WORKLOADS),
]
