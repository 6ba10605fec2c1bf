"""Steps under `cuda_graphs`, on batches whose shapes are all new, as a data loader's are.

Each job has a process of its own, and each variant a new model. A step is timed from an idle device to an
idle device.
"""

import gc
import importlib.util
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import report
from benchmarks.models import steps, variants
from benchmarks.models.configs import GEMMA3, QWEN2_5, QWEN3, QWEN3_5, QWEN3_MOE
from benchmarks.models.workloads import draw_batch
from benchmarks.processes import in_new_process

WARM_UP, TIMED, LONG_RUN = 30, 40, 200
FEW = 4  # the first of the timed batches, which are run again
# Without graphs a step of LoRA waits for Python whatever its size, so a few steps stand for the long run.
EAGER_WARM_UP, EAGER_TIMED = 4, 8
LORA_GAIN, KERNELS_SLACK, DROPOUT_SLACK = 2, 1.15, 1.15
MEMORY_SLACK, MEMORY_SLACK_GB = 1.25, 1


class Job(NamedTuple):
    model: str
    name: str
    batch: str
    lora: dict[str, Any] | None = None
    most_ms: float | None = None

    @property
    def title(self) -> str:
        return f"{self.model} {self.name}"


ONE_SAMPLE = Job(QWEN3, "LoRA, one sample", "sample", {}, 52)
DROPOUT = Job(QWEN3, "LoRA, one sample, dropout 0.05", "sample", {"lora_dropout": 0.05})
JOBS = [
    Job(QWEN3, "LoRA, 4 samples", "sft", {}, 145),
    ONE_SAMPLE,
    Job(QWEN3, "sft, 4 samples", "sft", most_ms=102),
    Job(QWEN3, "sft, one sample", "sample", most_ms=35),
    Job(QWEN3, "chat", "chat", most_ms=12),
    DROPOUT,
    Job(QWEN3, "LoRA, one sample, rank 64", "sample", {"r": 64}),
    Job(QWEN3, "QLoRA, one sample", "sample", {"is_4_bit": True}),
    *(
        job
        for model in (QWEN2_5, QWEN3_MOE, GEMMA3)
        for job in (Job(model, "LoRA, one sample", "sample", {}), Job(model, "chat", "chat"))
    ),
    Job(QWEN3_5, "LoRA, one sample", "sample", {}),
]


def stepper(job: Job, variant: str) -> tuple[Any, Callable[[dict[str, Any]], Tensor]]:
    """Returns a new model, and the function that runs it on a batch."""
    variant = variants.WITH_FLA if (job.model, variant) == (QWEN3_5, "stock") else variant
    model = variants.build(job.model, variant).train(job.batch != "chat")
    if job.lora is None:
        return model, partial(steps.forward, model)
    model = variants.with_lora(model, **job.lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)

    def step(batch: dict[str, Any]) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, step


def seeds_of(job: Job, variant: str) -> tuple[range, range]:
    """Returns the batches to run, and those of them that are timed. A job with no bar has a shorter run."""
    if variant == "graphs" or (variant == "ours" and job.lora is None):
        timed = range(WARM_UP, WARM_UP + (TIMED if job.most_ms else FEW))
        return range(LONG_RUN if job.most_ms else timed.stop), timed
    timed = range(WARM_UP, WARM_UP + (FEW if variant == "stock" else EAGER_TIMED))
    return range(WARM_UP - EAGER_WARM_UP * (variant != "stock"), timed.stop), timed


def largest_batches(model: Any, job: Job) -> Iterator[dict[str, Any]]:
    """Returns those of the long run that have the most tokens, in their order."""
    draw = partial(draw_batch, model.config, job.batch)
    by_size = sorted(range(LONG_RUN), key=lambda seed: int(draw(seed)["attention_mask"].sum()))
    return map(draw, sorted(by_size[-EAGER_TIMED:]))


def measure(job: Job, variant: str) -> dict[str, Any]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    (model, step), (seeds, timed) = stepper(job, variant), seeds_of(job, variant)
    times, results, reserved = {}, {}, {}
    for seed in seeds:
        results[seed], seconds = steps.timed(partial(step, draw_batch(model.config, job.batch, seed)))
        times[seed], reserved[seed] = 1e3 * seconds, torch.cuda.max_memory_reserved() / 1e9
    again = [partial(step, draw_batch(model.config, job.batch, seed)) for seed in timed[:FEW]]
    figures: dict[str, Any] = {
        "result": results[WARM_UP].float().cpu(),
        "seen_ms": 1e3 * statistics.mean(steps.timed(call)[1] for call in again),
        "reserved_gb": reserved[seeds[-1]],
    }
    if variant == "ours" and job.lora is not None:
        # Its memory must be that of the long run too, which its largest batches set.
        for batch in largest_batches(model, job):
            step(batch)
        figures["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    if variant != "stock" and job.most_ms:
        new = [times[seed] for seed in timed]
        figures |= {"new_ms": statistics.mean(new), "median_ms": statistics.median(new)}
    if variant == "graphs":
        figures |= {"device_ms": steps.split_of(again), "steps_ms": [round(ms) for ms in times.values()]}
    if len(seeds) == LONG_RUN:
        figures |= {"long_run_ms": statistics.mean(times.values()), "half_way_gb": reserved[LONG_RUN // 2]}
    return figures


def measure_variants(job: Job) -> dict[str, dict[str, Any]]:
    """The last is profiled, after all the times have been taken."""
    return {variant: measure(job, variant) for variant in ("stock", *["ours"] * bool(job.most_ms), "graphs")}


def compare(job: Job, by_variant: dict[str, dict[str, Any]], earlier: dict[str, Any]) -> dict[str, Any]:
    eager, ours = by_variant.get("ours", {}), by_variant["graphs"]
    steps.check_results(job.title, by_variant)
    kernels = sum(ours["device_ms"].values())
    bars = {f"{KERNELS_SLACK}x its kernels": job.model != QWEN3 and ours["seen_ms"] > KERNELS_SLACK * kernels}
    if job.most_ms:
        gain, eager_ms = (1, eager["long_run_ms"]) if job.lora is None else (LORA_GAIN, eager["new_ms"])
        bars |= {
            f"{job.most_ms} ms": ours["new_ms"] > job.most_ms,
            f"{gain}x over {LONG_RUN} steps": gain * ours["long_run_ms"] > eager_ms,
            "memory": ours["reserved_gb"] > MEMORY_SLACK * eager["reserved_gb"] + MEMORY_SLACK_GB,
        }
    if job is DROPOUT and ONE_SAMPLE.title in earlier:
        bars["dropout"] = (
            ours["seen_ms"] > DROPOUT_SLACK * earlier[ONE_SAMPLE.title]["variants"]["graphs"]["seen_ms"]
        )
    missed = [bar for bar, is_missed in bars.items() if is_missed]
    return {"name": job.title, "model": job.model, "job": job.name, "variants": by_variant, "missed": missed}


def run(inductor: bool, select: str = "") -> list[dict[str, Any]]:
    jobs = [job for job in JOBS if re.search(select, job.title)]
    if importlib.util.find_spec("bitsandbytes") is None:
        jobs = [job for job in jobs if "is_4_bit" not in (job.lora or ())]
    if importlib.util.find_spec("fla") is None:
        jobs = [job for job in jobs if job.model != QWEN3_5]
    if not jobs:
        sys.exit(f"no replayed step matches {select!r}")
    results: dict[str, Any] = {}
    for job in jobs:
        by_variant = in_new_process(measure_variants, job)
        results[job.title] = compare(job, by_variant, results)
        times = report.figures({variant: figures["seen_ms"] for variant, figures in by_variant.items()})
        print(
            f"{job.title}: {times} ms on seen shapes: {report.verdict(results[job.title]['missed'])}",
            flush=True,
        )
    return list(results.values())
