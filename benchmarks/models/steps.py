"""Running and measuring the steps of one variant of one model."""

import re
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.memory import peak_bytes
from benchmarks.models import variants
from benchmarks.models.workloads import draw_batch
from benchmarks.timing import count_syncs

SEEDS, WARM_UP_SEEDS, RUNS = range(4), (100, 101), 3
# By the kernel's name. cuDNN's attention is built from its matrix products, so that comes first.
KERNELS = {
    "attention": "flash|fmha|sdpa|attention",
    "products": "gemm|gemv|nvjet|cutlass|xmma|conv|splitK|_moe_|_proj",
}
Step = Callable[[], tuple[Tensor, float]]  # returns a result to check, and its seconds


def forward(model: Any, batch: dict[str, Any]) -> Tensor:
    if "labels" not in batch:
        with torch.no_grad():
            return model(**batch).logits[:, -1]
    loss = model(**batch).loss
    loss.backward()
    model.zero_grad()
    return loss.detach()


def timed(call: Callable[[], Tensor]) -> tuple[Tensor, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def step_of(model: Any, job: str, seed: int) -> Step:
    return partial(timed, partial(forward, model.train(job == "sft"), draw_batch(model.config, job, seed)))


def kernel_times(call: Callable[[], Any]) -> Counter[str]:
    """Milliseconds by kernel. One that starts before the last has ended is counted from that end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [
        e
        for e in profile.profiler.kineto_results.events()
        if e.device_type() == torch.autograd.DeviceType.CUDA
    ]
    times: Counter[str] = Counter()
    last_end = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        times[event.name()] += max(event.end_ns() - max(event.start_ns(), last_end), 0) / 1e6
        last_end = max(last_end, event.end_ns())
    return times


def part_of(kernel: str) -> str:
    if "narrow_attention" in kernel:
        return "attention"
    if "mmops" in kernel or "elementwise" in kernel:  # their template arguments may match anything
        return "products" if "_gemm_kernel" in kernel else "rest"
    return next((part for part, pattern in KERNELS.items() if re.search(pattern, kernel)), "rest")


def split_of(calls: list[Callable[[], Any]]) -> dict[str, float]:
    """Returns the mean milliseconds that these calls spend in products, in attention and in other kernels."""
    split = dict.fromkeys([*KERNELS, "rest"], 0.0)
    for kernel, ms in kernel_times(lambda: [call() for call in calls]).items():
        split[part_of(kernel)] += ms / len(calls)
    return split


def check_results(step: str, by_variant: dict[str, dict[str, Any]]) -> None:
    """Replaces each variant's loss or logits with their distance from stock's, which must be small."""
    expected = by_variant["stock"]["result"]
    for variant, measured in by_variant.items():
        error = measured["error"] = float((measured.pop("result") - expected).norm() / expected.norm())
        assert error < (0.01 if expected.dim() == 0 else 0.2), f"{step}, {variant}: wrong result"


def time_job(model: Any, job: str) -> dict[str, Any]:
    for seed in WARM_UP_SEEDS:
        step_of(model, job, seed)()
    steps = [step_of(model, job, seed) for seed in SEEDS]
    first = [step() for step in steps]
    return {
        "result": first[0][0].float().cpu(),
        "new_shapes_ms": 1e3 * statistics.mean(seconds for _, seconds in first),
        "runs_ms": [1e3 * statistics.mean(step()[1] for step in steps) for _ in range(RUNS)],
    }


def profile_job(model: Any, job: str) -> dict[str, Any]:
    calls = [
        partial(forward, model.train(job == "sft"), draw_batch(model.config, job, seed)) for seed in SEEDS
    ]
    peaks: list[float] = []
    split = split_of([lambda call=call: peaks.append(peak_bytes(call) / 1e9) for call in calls])
    return {
        "peak_gb": peaks[-1],  # the limits were set on this batch
        "peaks_gb": peaks,
        "syncs": count_syncs(calls[0]),
        "device_ms": split,
    }


def measure(name: str, variant: str, jobs: list[str]) -> dict[str, dict[str, Any]]:
    model = variants.build(name, variant)
    times = {job: time_job(model, job) for job in jobs}  # before any profile, which slows later launches
    return {job: times[job] | profile_job(model, job) for job in jobs}


def warm_up(name: str, variant: str, job: str) -> None:
    step_of(variants.build(name, variant), job, WARM_UP_SEEDS[0])()
