"""Runs the benchmark, prints each case against its bars, and exits with 1 if any is missed."""

import argparse
import importlib
import re
import statistics
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from benchmarks import report, sweep
from benchmarks.case import Case, Setting
from benchmarks.cases import TABLES, layout
from benchmarks.measure import compile_peer, measure
from benchmarks.precompile import precompile

CPU_MEAN_SPEEDUP = 1.5
# Modules with a `run`, for CUDA only.
SCRIPTS = ["scaling", "loss", "ernie", "experts", "grouped_mlp", "generation", "exported", "models", "replay"]
SELECTIVE = ["models"], ["replay"]  # alone, their rows are selected
CHOICES = [*TABLES, "transposes", "sweep", *SCRIPTS]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(CHOICES)}; default: all"
    )
    parser.add_argument(
        "-k", "--select", default="", metavar="REGEX", help="only the cases whose name matches"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--variant",
        choices=report.VARIANTS,
        help="of the whole steps: time this one alone, with no check against stock",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's cases")
    parser.add_argument("--no-inductor", action="store_true", help="skip compiling each peer, which is slow")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile the peers beforehand")
    parser.add_argument("--output", type=Path, default=report.RESULTS, metavar="FOLDER", help="for the JSON")
    parser.add_argument(
        "--transposes", type=Path, metavar="FILE", help="the JSON of HPTT's cases, which that table needs"
    )
    arguments = parser.parse_args()
    if "transposes" in arguments.tables and not arguments.transposes:
        parser.error("the transposes table needs --transposes FILE")
    if arguments.variant and arguments.tables != ["models"]:
        parser.error("--variant is for the models table alone")
    if unknown := set(arguments.tables) - set(CHOICES):
        parser.error(f"no table named {', '.join(unknown)}; there are {', '.join(CHOICES)}")
    return arguments


def run_table(table: str, cases: list[Case], arguments: argparse.Namespace) -> bool:
    device, results = arguments.device, []
    print(f"\n{table} on {report.hardware(device)}\n{'':8}{report.HEADER}")
    for done, case in enumerate(cases, 1):
        print(f"{done:3}/{len(cases):<3}", end=" ", flush=True)
        results.append(measure(case, Setting(device), device == "cuda" and not arguments.no_inductor))
        print(report.row(results[-1]), flush=True)

    mean = statistics.geometric_mean(result["speedup"] for result in results)
    missed = [f"{CPU_MEAN_SPEEDUP}x"] if device == "cpu" and mean < CPU_MEAN_SPEEDUP else []
    print(f"geometric mean: {mean:.2f}x eager: {report.verdict(missed)}")
    if table == "transposes" and device == "cuda":
        share = statistics.geometric_mean(result["share"] for result in results)
        missed = [f"{layout.TRANSPOSES_MEAN_BAR}% of copy"] if share < layout.TRANSPOSES_MEAN_BAR else []
        print(f"geometric mean: {share:.1f}% of copy: {report.verdict(missed)}")
    summary: dict[str, float] = {"mean_speedup": mean}
    if table == "sweep":
        summary |= {"seed": arguments.seed, "median_share": statistics.median(r["share"] for r in results)}
        is_missed = device == "cuda" and summary["median_share"] < sweep.MEDIAN_SHARE
        missed = [f"{sweep.MEDIAN_SHARE}% of copy"] if is_missed else []
        print(f"median: {summary['median_share']:.1f}% of copy: {report.verdict(missed)}")
    # A selection must not replace the record of a whole table.
    name = f"{table}-{device}{'-selected' if arguments.select else ''}.json"
    report.write(arguments.output / name, device, summary | {"cases": results})
    return not missed and not any(result["missed"] for result in results)


def script_module(script: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.{script}")  # late, since it may import transformers


def run_script(script: str, arguments: argparse.Namespace) -> bool:
    print(f"\n{script} on {report.hardware('cuda')}")
    given = {"select": arguments.select, "variant": arguments.variant}
    selection = {name: value for name, value in given.items() if value and arguments.tables in SELECTIVE}
    results = script_module(script).run(inductor=not arguments.no_inductor, **selection)
    report.write(
        arguments.output / f"{script}-cuda{'-selected' * bool(selection)}.json", "cuda", {"cases": results}
    )
    return not any(result["missed"] for result in results)


def main() -> int:
    arguments = parse_arguments()
    if arguments.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    tables = TABLES | {
        "transposes": layout.transposes(arguments.transposes) if arguments.transposes else [],
        "sweep": sweep.draw_cases(arguments.seed),
    }
    names = arguments.tables or CHOICES
    scripts = [name for name in names if name in SCRIPTS and arguments.device == "cuda"]
    if arguments.tables not in SELECTIVE:
        scripts = [name for name in scripts if re.search(arguments.select, name)]
    selected = {
        name: cases
        for name in names
        if (cases := [case for case in tables.get(name, []) if re.search(arguments.select, case.name)])
    }
    if not selected and not scripts:
        sys.exit(f"nothing that runs on {arguments.device} matches")
    if arguments.jobs > 1 and arguments.device == "cuda" and not arguments.no_inductor:
        jobs = [job for name in scripts for job in getattr(script_module(name), "COMPILES", [])]
        jobs += [
            partial(compile_peer, case) for cases in selected.values() for case in cases if case.compiles
        ]
        precompile(jobs, arguments.jobs)
    met = [run_table(name, cases, arguments) for name, cases in selected.items()]
    met += [run_script(name, arguments) for name in scripts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
