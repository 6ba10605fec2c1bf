"""The charts: whole steps against stock and Liger-Kernel, and ops against the copy limit."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# A label, and the start of its case's name.
CASES = {
    "join_rows": "join_rows 16384x2560",
    "dispatch, top-6": "dispatch 16384x2560 top-6",
    "combine, top-6": "combine 16384x2560 top-6",
    "masked_scatter_rows": "masked_scatter_rows",
    "permute, video patchify": "permute video patchify",
    "permute, bytes to NCHW": "permute to NCHW",
    "stack, last dimension": "stack 16 x [2048, 2048]",
    "segment_reduce": "segment_reduce uniform 2000000 into 200000 x 64",
    "index_put_, KV cache": "index_put_ cache rows",
    "index_put_, add to a hot row": "index_put_ add hot row bfloat16",
}
SERIES = {
    "torch_mmops": ("call_us", "#0b62c4"),
    "Inductor": ("inductor_us", "#e69f00"),
    "eager PyTorch": ("eager_us", "#999999"),
}


VARIANTS = {
    "ours": ("patch(model) with skip_padding and skip_logits", "#0b62c4"),
    "liger": ("Liger-Kernel with FlashAttention", "#e69f00"),
}


def draw_steps(results: list[dict[str, Any]], hardware: str, path: Path) -> None:
    shown = [result for result in results if VARIANTS.keys() <= result["variants"].keys()]
    figure = Figure(figsize=(8, 1 + 0.35 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, (variant, (label, color)) in enumerate(VARIANTS.items()):
        speedups = [result["variants"][variant]["speedup"] for result in shown]
        bars = axes.barh(
            [row + 0.4 * place - 0.2 for row in range(len(shown))], speedups, 0.38, label=label, color=color
        )
        axes.bar_label(bars, fmt="{:.1f}x", padding=2, fontsize=8)
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="stock")
    axes.set_yticks(range(len(shown)), [f"{result['model']}, {result['job']}" for result in shown])
    axes.set(
        ylim=(len(shown) - 0.4, -0.6),
        xlabel=f"speed of a whole step over stock's, on an {hardware}",
    )
    _save(figure, path)


def draw_ops(results: dict[str, dict[str, Any]], hardware: str, path: Path) -> None:
    shown = [next(r for name, r in results.items() if name.startswith(start)) for start in CASES.values()]
    figure = Figure(figsize=(8, 5.6), layout="constrained")
    axes = figure.subplots()
    for place, (label, (key, color)) in enumerate(SERIES.items(), -1):
        shares = [100 * result["copy_us"] / result[key] for result in shown]
        bars = axes.barh(
            [row + 0.28 * place for row in range(len(shown))], shares, 0.26, label=label, color=color
        )
        axes.bar_label(bars, fmt=lambda share: f"{share:.{int(share < 1)}f}", padding=2, fontsize=8)
    axes.axvline(100, color="black", linestyle="--", linewidth=1, label="a plain copy")
    axes.set_yticks(range(len(shown)), list(CASES))
    axes.set(
        xlim=(0, 105),
        ylim=(len(shown) - 0.4, -0.6),
        xlabel=f"% of copy speed, in call time, on an {hardware}",
    )
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=4, frameon=False, fontsize=9)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mmops"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
