"""Redraws the README's chart, and rewrites the tables of docs/performance.md, from benchmarks/results."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks import chart, report, sweep
from benchmarks.cases import TABLES

DOCS = Path(__file__).parent.parent / "docs"
HOST_BOUND_MEGABYTES = 20  # below this a share of copy speed says nothing
Result = dict[str, Any]


def load(name: str) -> dict[str, Any]:
    return json.loads((report.RESULTS / f"{name}.json").read_text())


def markdown(header: str, rows: list[list[str]]) -> str:
    columns = header.split(" | ")
    return "".join(f"| {' | '.join(row)} |\n" for row in [columns, ["---"] * len(columns), *rows])


def bold(text: str, result: Result, bar: str = "") -> str:
    return f"**{text}**" if any(bar in missed for missed in result["missed"]) else text


def family(name: str) -> str:
    gpu, cpu = load(f"{name}-cuda"), load(f"{name}-cpu")
    rows = []
    for case, result, on_cpu in zip(TABLES[name], gpu["cases"], cpu["cases"], strict=True):
        megabytes, call, inductor = result["megabytes"], result["call_us"], result["inductor_us"]
        is_small = megabytes < HOST_BOUND_MEGABYTES
        other_bar = f"{case.speedup}x eager" if case.speedup > 1 else "Inductor" * case.match_inductor
        rows.append(
            [
                case.name,
                "<1" if megabytes < 1 else f"{megabytes:.0f}",
                f"{call:.{int(is_small)}f}",
                "" if is_small else bold(f"{result['share']:.1f}%", result, "copy"),
                f"{case.bar}%" if case.bar else other_bar,
                bold(f"{result['speedup']:.2f}", result, "eager"),
                bold(f"{inductor / call:.2f}", result, "Inductor") if inductor else "",
                bold(f"{on_cpu['speedup']:.2f}", on_cpu),
            ]
        )
    rows.append(["geometric mean", *[""] * 4, f"{gpu['mean_speedup']:.2f}", "", f"{cpu['mean_speedup']:.2f}"])
    return markdown("case | MB | call, µs | of copy | bar | x eager | x Inductor | CPU, x eager", rows)


def ernie() -> str:
    rows = [
        [
            result["name"],
            *(f"{result['ms'][version]:.2f}" for version in ("stock", "eager", "graph")),
            bold(f"{result['ms']['compiled']:.2f}", result, "compiled"),
            f"{result['ms']['compiled_pytorch']:.2f}",
            f"{bold(format(result['speedup'], '.2f') + 'x', result, 'x stock')} {result['mode']}",
            f"{result['bar']}x" if result["bar"] else "",
            bold(f"{result['peak_gb']['stock']:.2f}, {result['peak_gb']['eager']:.2f}", result, "memory"),
        ]
        for result in load("ernie-cuda")["cases"]
    ]
    versions = "stock | patched | as a CUDA graph | compiled | compiled PyTorch routing"
    return markdown(f"case | {versions} | speedup | bar | peak GB: stock, patched", rows)


def swept() -> str:
    results = load("sweep-cuda")["cases"]
    by_op: dict[str, list[Result]] = {}
    for result in results:
        by_op.setdefault(result["name"].split()[0], []).append(result)
    rows = []
    for op, cases in (by_op | {"all": results}).items():
        shares, speedups = ([case[key] for case in cases] for key in ("share", "speedup"))
        under = sum(share < sweep.LEAST_SHARE for share in shares)
        slowest = min(cases, key=lambda case: case["speedup"])
        rows.append(
            [
                op,
                str(len(cases)),
                f"{statistics.median(shares):.0f}%",
                f"**{min(shares):.0f}%**" if under else f"{min(shares):.0f}%",
                str(under),
                f"{statistics.median(speedups):.2f}",
                bold(f"{slowest['speedup']:.2f}", slowest, "eager"),
            ]
        )
    least = f"under {sweep.LEAST_SHARE}%"
    return markdown(f"op | cases | of copy: median | worst | {least} | x eager: median | worst", rows)


def scaling() -> str:
    rows = [
        [
            result["name"],
            bold(", ".join(f"{size['device_us']:.0f}" for size in result["sizes"]), result, "time"),
            ", ".join(f"{size['share']:.0f}%" for size in result["sizes"]),
            bold(", ".join(f"{size['scratch_kb']:.0f}" for size in result["sizes"]), result, "scratch"),
        ]
        for result in load("scaling-cuda")["cases"]
    ]
    return markdown("case | device time, µs | of copy | scratch, kB", rows)


def main() -> None:
    tables = {name: family(name) for name in TABLES} | {
        "ernie": ernie(),
        "sweep": swept(),
        "scaling": scaling(),
    }
    page = DOCS / "performance.md"
    marked_table = re.compile(r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*\n*")
    page.write_text(marked_table.sub(lambda match: f"{match[1]}{tables[match[2]]}\n", page.read_text()))
    records = [load(f"{name}-cuda") for name in TABLES]
    results = {result["name"]: result for record in records for result in record["cases"]}
    chart.draw(results, records[0]["hardware"], DOCS / "speed.svg")


if __name__ == "__main__":
    main()
