"""Redraws the charts, and rewrites the tables of both pages of figures, from benchmarks/results."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks import chart, report, sweep
from benchmarks.cases import TABLES
from benchmarks.report import VARIANTS

DOCS = Path(__file__).parent.parent / "docs"
HOST_BOUND_MEGABYTES = 20  # below this a share of copy speed says nothing
RECORDED = [name for name in TABLES if (report.RESULTS / f"{name}-cuda.json").exists()]
Result = dict[str, Any]


def load(name: str) -> dict[str, Any]:
    return json.loads((report.RESULTS / f"{name}.json").read_text())


def markdown(header: str, rows: list[list[str]]) -> str:
    columns = header.split(" | ")
    return "".join(f"| {' | '.join(row)} |\n" for row in [columns, ["---"] * len(columns), *rows])


def card_of(record: dict[str, Any]) -> str:
    """Returns the GPU's short name, such as "H100"."""
    return record["hardware"].split()[1]


def spread(values: list[float], form: str = "{:.2f}") -> str:
    ends = [min(values), max(values)] if values else []
    return " to ".join(dict.fromkeys(map(form.format, ends)))


def family(name: str) -> str:
    gpu, cpu = load(f"{name}-cuda"), load(f"{name}-cpu")
    rows = []
    for result, on_cpu in zip(gpu["cases"], cpu["cases"], strict=True):
        megabytes, call, inductor = result["megabytes"], result["call_us"], result["inductor_us"]
        is_small, replayed = megabytes < HOST_BOUND_MEGABYTES, result.get("replayed_speedup")
        rows.append(
            [
                result["name"],
                "<1" if megabytes < 1 else f"{megabytes:.0f}",
                f"{call:.{int(is_small)}f}",
                "" if is_small else f"{result['share']:.1f}%",
                f"{result['speedup']:.2f}" + (f" ({replayed:.2f} replayed)" if replayed else ""),
                f"{inductor / call:.2f}" if inductor else "",
                f"{on_cpu['speedup']:.2f}",
            ]
        )
    rows.append(["geometric mean", *[""] * 3, f"{gpu['mean_speedup']:.2f}", "", f"{cpu['mean_speedup']:.2f}"])
    columns = "MB | call, µs | of copy | x eager | x Inductor | CPU, x eager"
    return markdown(f"case, on an {card_of(gpu)} | {columns}", rows)


def family_by_op(name: str) -> str:
    gpu, cpu = load(f"{name}-cuda"), load(f"{name}-cpu")
    by_op: dict[str, list[Result]] = {}
    for result, on_cpu in zip(gpu["cases"], cpu["cases"], strict=True):
        by_op.setdefault(result["name"].split()[0].strip(","), []).append(result | {"cpu": on_cpu["speedup"]})
    rows = [
        [
            f"`{op}`",
            str(len(cases)),
            spread([case["share"] for case in cases if case["megabytes"] >= HOST_BOUND_MEGABYTES], "{:.0f}%"),
            spread([case["speedup"] for case in cases]),
            spread([case["inductor_us"] / case["call_us"] for case in cases if case["inductor_us"]]),
            spread([case["cpu"] for case in cases]),
        ]
        for op, cases in by_op.items()
    ]
    columns = "cases | of copy | x eager | x Inductor | CPU, x eager"
    return markdown(f"op, on an {card_of(gpu)} | {columns}", rows)


def time_of(variant: Result) -> str:
    """A star marks a peer whose record is from another run than stock's and ours."""
    return f"{variant['ms']:.1f}" + "\\*" * variant.get("is_apart", False)


def mark_of(result: Result) -> str:
    """A dagger marks a row from another card than the rest of its record."""
    return "†" * ("hardware" in result)


def steps() -> str:
    rows, results = [], load("models-cuda")["cases"]
    timed = [name for name in VARIANTS if any(name in result["variants"] for result in results)]
    for result in results:
        variants = result["variants"]
        stock, ours = variants["stock"], variants["ours"]
        rows.append(
            [
                result["model"] + mark_of(result),
                result["job"],
                *(time_of(variants[name]) if name in variants else "" for name in timed),
                f"{ours['speedup']:.2f}x",
                f"{stock['peak_gb']:.1f}, {ours['peak_gb']:.1f}" if "peak_gb" in ours else "",
            ]
        )
    times = " | ".join(f"{VARIANTS[name]}, ms" for name in timed)
    return markdown(f"model | job | {times} | speedup | peak GB: stock, with options", rows)


def steps_in_full() -> str:
    rows = [
        [
            result["name"] + mark_of(result),
            VARIANTS[name],
            time_of(variant),
            f"{variant['new_shapes_ms']:.1f}",
            ", ".join(
                f"{variant['device_ms'][part]:.0f}"
                for part in ("products", "attention", "rest")
                if "device_ms" in variant
            ),
            f"{variant['peak_gb']:.1f}" if "peak_gb" in variant else "",
            str(variant.get("syncs", "")),
        ]
        for result in load("models-cuda")["cases"]
        for name, variant in result["variants"].items()
    ]
    return markdown("step | variant | ms | on new shapes | device ms | peak GB | syncs", rows)


def replay() -> str:
    def cell(figures: Result, key: str, form: str = "{:.1f}") -> str:
        return form.format(figures[key]) if key in figures else ""

    rows = []
    for result in load("replay-cuda")["cases"]:
        stock, eager, ours = (result["variants"].get(name, {}) for name in ("stock", "ours", "graphs"))
        rows.append(
            [
                result["model"],
                result["job"],
                *(cell(figures, "seen_ms") for figures in (stock, eager, ours)),
                f"{sum(ours['device_ms'].values()):.1f}",
                f"{stock['seen_ms'] / ours['seen_ms']:.1f}x",
                cell(eager, "new_ms"),
                *(cell(ours, key) for key in ("new_ms", "median_ms")),
                *(cell(figures, "long_run_ms") for figures in (eager, ours)),
                f"{eager['reserved_gb']:.1f}, {ours['reserved_gb']:.1f}" if eager else "",
            ]
        )
    seen = "stock | eager | replayed | its kernels | speedup"
    new = "new shapes: eager | replayed | its median | first 200: eager | replayed"
    return markdown(f"model | job | {seen} | {new} | reserved GB: eager, replayed", rows)


def generation() -> str:
    columns = "stock", "static cache", "unfused", "ours", "reading the bytes"
    rows = [
        [
            result["name"],
            *(f"{result['ms'][name]:.2f}" if name in result["ms"] else "" for name in columns),
            f"{result['capture_s']:.2f}",
        ]
        for result in load("generation-cuda")["cases"]
        if "capture_s" in result
    ]
    return markdown(" | ".join(["case", *columns, "capture, s"]), rows)


def generation_otherwise() -> str:
    rows = [
        [result["name"], *(f"{result['ms'][name]:.2f}" for name in ("ours", "base"))]
        for result in load("generation-cuda")["cases"]
        if "base" in result["ms"]
    ]
    return markdown("case | ms | its base", rows)


def long_context() -> str:
    results = [result for result in load("generation-cuda")["cases"] if "share" in result]
    return markdown("case | of copy", [[result["name"], f"{result['share']:.0f}%"] for result in results])


def exported() -> str:
    results = load("exported-cuda")["cases"]
    rows = [[result["name"], *(f"{ms:.1f}" for ms in result["ms"].values())] for result in results]
    return markdown(" | ".join(["case", *results[0]["ms"]]), rows)


def loss() -> str:
    rows = [
        [
            result["name"],
            f"{result['ms']['products']:.1f} ms",
            *(
                f"{result['ms'][name]:.1f} ms, {result['peak_gb'][name]:.1f} GB"
                if name in result["ms"]
                else ""
                for name in ("stock", "Liger-Kernel", "ours")
            ),
        ]
        for result in load("loss-cuda")["cases"]
    ]
    return markdown("case | its products alone | stock | Liger-Kernel | ours", rows)


def ernie() -> str:
    results = load("ernie-cuda")["cases"]
    labels = {"eager": "patched", "graph": "as a CUDA graph", "compiled_pytorch": "compiled PyTorch routing"}
    rows = [
        [
            result["name"],
            *(f"{ms:.2f}" for ms in result["ms"].values()),
            f"{result['speedup']:.2f}x {result['mode']}",
            f"{result['peak_gb']['stock']:.2f}, {result['peak_gb']['eager']:.2f}",
        ]
        for result in results
    ]
    versions = " | ".join(labels.get(version, version) for version in results[0]["ms"])
    return markdown(f"case | {versions} | speedup | peak GB: stock, patched", rows)


def experts() -> str:
    rows = [
        [
            result["name"],
            *(", ".join(f"{value:.3g}" for value in result[key].values()) for key in ("ms", "peak_gb")),
            f"{result['speedup']:.2f}x",
        ]
        for result in load("experts-cuda")["cases"]
    ]
    return markdown("case | ms: stock, ours | peak GB: stock, ours | speedup", rows)


def _grouped_mlp(unit: str, own: list[str], peers: list[str]) -> str:
    apart = load("grouped_mlp-peers")["cases"]
    rows = []
    for result in filter(lambda result: unit in result, load("grouped_mlp-cuda")["cases"]):
        times = result[unit] | apart[result["name"]]
        cells = [f"{times[name]:.{2 * (unit == 'ms')}f}" if name in times else "" for name in own + peers]
        rows.append([result["name"], *cells])
    return markdown(" | ".join(["case", *own, *(f"{name}\\*" for name in peers)]), rows)


def grouped_mlp() -> str:
    own = ["ours", "portable", "on torch's", "stock", "dense"]
    return _grouped_mlp("ms", own, ["SonicMoE", "Liger next", "SGLang"])


def decoding() -> str:
    return _grouped_mlp("us", ["ours", "portable", "on torch's", "stock"], ["SGLang"])


def sweep_by_op() -> str:
    results = load("sweep-cuda")["cases"]
    by_op: dict[str, list[Result]] = {}
    for result in results:
        by_op.setdefault(result["name"].split()[0], []).append(result)
    rows = []
    for op, cases in (by_op | {"all": results}).items():
        shares, speedups = ([case[key] for case in cases] for key in ("share", "speedup"))
        under = sum(share < sweep.LEAST_SHARE for share in shares)
        rows.append(
            [
                op,
                str(len(cases)),
                f"{statistics.median(shares):.0f}%",
                f"{min(shares):.0f}%",
                str(under),
                f"{statistics.median(speedups):.2f}",
                f"{min(speedups):.2f}",
            ]
        )
    least = f"under {sweep.LEAST_SHARE}%"
    return markdown(f"op | cases | of copy: median | worst | {least} | x eager: median | worst", rows)


def scaling() -> str:
    rows = [
        [
            result["name"],
            ", ".join(f"{size['device_us']:.0f}" for size in result["sizes"]),
            ", ".join(f"{size['share']:.0f}%" for size in result["sizes"]),
            ", ".join(f"{size['scratch_kb']:.0f}" for size in result["sizes"]),
        ]
        for result in load("scaling-cuda")["cases"]
    ]
    return markdown("case | device time, µs | of copy | scratch, kB", rows)


def main() -> None:
    tables = {name: family(name) for name in RECORDED} | {
        f"{name}_by_op": family_by_op(name) for name in RECORDED
    }
    tables |= {
        table.__name__: table()
        for table in (
            steps,
            steps_in_full,
            replay,
            generation,
            generation_otherwise,
            long_context,
            exported,
            loss,
            ernie,
            experts,
            grouped_mlp,
            decoding,
            sweep_by_op,
            scaling,
        )
    }
    marked_table = re.compile(r"(<!-- table: (\w+) -->\n)\n?(?:\|.*\n)*\n?")
    for page in DOCS / "performance.md", report.RESULTS / "README.md":
        page.write_text(marked_table.sub(lambda match: f"{match[1]}\n{tables[match[2]]}\n", page.read_text()))
    card, models = card_of(load("routing-cuda")), load("models-cuda")
    records = [record for name in RECORDED if card_of(record := load(f"{name}-cuda")) == card]
    results = {result["name"]: result for record in records for result in record["cases"]}
    chart.draw_ops(results, card, DOCS / "speed.svg")
    cards = {card_of(models | result) for result in models["cases"]}
    chart.draw_steps(models["cases"], " or an ".join(sorted(cards)), DOCS / "steps.svg")


if __name__ == "__main__":
    main()
