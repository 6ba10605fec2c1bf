"""Whole steps of vision-language models at their real sizes, in bfloat16 with random weights."""

import importlib.util
import re
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.models import steps
from benchmarks.models.configs import GEMMA3, GLM4V, INTERNVL, ONEVISION, QWEN2_5, QWEN3, QWEN3_5, QWEN3_MOE
from benchmarks.models.variants import WITH_FLA
from benchmarks.processes import in_new_process

MOST_SYNCS = 2
NEW_SHAPES_SLACK = 1.15
OVER_FLA = 1.6
# Of these, only the time with the options has bars: the speedups of sft and of prefill.
OTHER_FAMILIES = {
    ONEVISION: (1.3, 1.3),
    GEMMA3: (1.8, 1.9),
    GLM4V: (1.3, 1.3),
    INTERNVL: (2.1, 1.9),
    QWEN3_5: (2.6, 2.6),
}


class Row(NamedTuple):
    model: str
    job: str
    speedup: float  # the least, over stock
    peak_gb: float | None = None
    compiles: bool = False  # whether torch.compile of each layer is a peer
    kernels_ms: tuple[float, float] | None = None  # the most, in attention and in the rest


ROWS = [
    Row(QWEN3, "sft", 1.9, 13.9, compiles=True, kernels_ms=(19, 20)),
    Row(QWEN3, "prefill", 2.5, compiles=True, kernels_ms=(11.5, 8.5)),
    Row(QWEN3, "video", 1.8, kernels_ms=(12.5, 8.5)),
    Row(QWEN3, "chat", 1.7),
    Row(QWEN2_5, "sft", 3.8, 23.0, kernels_ms=(17, 33)),
    Row(QWEN2_5, "prefill", 6.2),
    Row(QWEN3_MOE, "sft", 2.1),
    Row(QWEN3_MOE, "prefill", 2.3),
    *(
        Row(model, job, speedup)
        for model, speedups in OTHER_FAMILIES.items()
        for job, speedup in zip(("sft", "prefill"), speedups, strict=True)
    ),
]
COMPILES = [partial(steps.warm_up, row.model, "compiled", row.job) for row in ROWS if row.compiles]


def variants_of(row: Row, inductor: bool) -> list[str]:
    has_liger = (
        importlib.util.find_spec("liger_kernel") is not None and row.model != ONEVISION
    )  # it has no patch for that
    return [
        "stock",
        *[WITH_FLA] * (row.model == QWEN3_5 and importlib.util.find_spec("fla") is not None),
        *["liger"] * has_liger,
        *["compiled"] * (inductor and row.compiles),
        *["no options"] * (row.model not in OTHER_FAMILIES),
        "ours",
    ]


def record(model: str, job: str, by_variant: dict[str, dict[str, Any]], missed: list[str]) -> dict[str, Any]:
    return {"name": f"{model} {job}", "model": model, "job": job, "variants": by_variant, "missed": missed}


def compare(row: Row, by_variant: dict[str, dict[str, Any]]) -> dict[str, Any]:
    stock, ours = by_variant["stock"], by_variant["ours"]
    steps.check_results(f"{row.model} {row.job}", by_variant)
    for measured in by_variant.values():
        ratios = [theirs / own for theirs, own in zip(stock["runs_ms"], measured["runs_ms"], strict=True)]
        measured |= {"ms": statistics.median(measured["runs_ms"]), "speedup": statistics.median(ratios)}
    is_strict, liger = row.model not in OTHER_FAMILIES, by_variant.get("liger")
    slowest = max(ours["ms"], by_variant["no options"]["ms"]) if liger and is_strict else ours["ms"]
    bars = {
        f"{row.speedup:.2f}x stock": ours["speedup"] < row.speedup,
        f"{row.peak_gb} GB": row.peak_gb and ours["peak_gb"] > row.peak_gb,
        f"{MOST_SYNCS} syncs": is_strict and ours["syncs"] > MOST_SYNCS,
        "new shapes": is_strict and ours["new_shapes_ms"] > NEW_SHAPES_SLACK * ours["ms"],
        f"{OVER_FLA}x {WITH_FLA}": (fla := by_variant.get(WITH_FLA)) and OVER_FLA * ours["ms"] > fla["ms"],
        "Liger-Kernel": liger and slowest > liger["ms"],
    }
    for part, most in zip(("attention", "rest"), row.kernels_ms or (), strict=False):
        bars[f"{part} in {most} ms"] = ours["device_ms"][part] > most
    return record(row.model, row.job, by_variant, [bar for bar, is_missed in bars.items() if is_missed])


def run_model(model: str, selected: list[Row], inductor: bool) -> Iterator[dict[str, Any]]:
    rows = {
        row: variants for row in selected if row.model == model and (variants := variants_of(row, inductor))
    }
    measured = {
        variant: in_new_process(
            steps.measure, model, variant, [row.job for row in rows if variant in rows[row]]
        )
        for variant in dict.fromkeys(variant for variants in rows.values() for variant in variants)
    }
    for row, variants in rows.items():
        result = compare(row, {variant: measured[variant][row.job] for variant in variants})
        times = report.figures({variant: figures["ms"] for variant, figures in result["variants"].items()})
        print(f"{result['name']}: {times} ms: {report.verdict(result['missed'])}", flush=True)
        yield result


def run_variant(model: str, selected: list[Row], variant: str) -> Iterator[dict[str, Any]]:
    """Times one variant alone. Without stock there is no result to check, and no bar."""
    jobs = [row.job for row in selected if row.model == model]
    for job, measured in in_new_process(steps.measure, model, variant, jobs).items():
        del measured["result"]
        measured["ms"] = statistics.median(measured["runs_ms"])
        shown = {key: measured[key] for key in ("ms", "new_shapes_ms", "peak_gb", "syncs") if key in measured}
        print(f"{model} {job}, {variant}: {report.figures(shown)}", flush=True)
        yield record(model, job, {variant: measured}, missed=[])


def run(inductor: bool, select: str = "", variant: str = "") -> list[dict[str, Any]]:
    rows = [row for row in ROWS if re.search(select, f"{row.model} {row.job}")]
    if not (rows := [row for row in rows if not variant or variant in variants_of(row, inductor)]):
        sys.exit(f"no whole step matches {select!r}" + f" and has the variant {variant!r}" * bool(variant))
    return [
        result
        for model in dict.fromkeys(row.model for row in rows)
        for result in (run_variant(model, rows, variant) if variant else run_model(model, rows, inductor))
    ]
