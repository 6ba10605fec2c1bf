"""Checks that time and scratch memory grow linearly, on one swept case of each op."""

from typing import Any

from benchmarks import report
from benchmarks.case import Case, Setting
from benchmarks.measure import bind, check, prepare
from benchmarks.memory import scratch_bytes
from benchmarks.sweep import draw_cases
from benchmarks.timing import copy_time, device_time

SCALES = (0.1, 1, 10)
# From one size to the next, by how much more than the traffic they may grow. Time is taken against a copy's,
# since the smallest size fits in the cache.
SLACK = 1.15


def measure(case: Case, scale: float) -> dict[str, float]:
    work = prepare(case, Setting("cuda", scale))
    check(work)
    ours = bind(work.ours, work, work.args)
    sizes = {"megabytes": work.traffic / 1e6, "scratch_kb": scratch_bytes(ours) / 1e3}
    time = device_time(ours, calls=4)
    return sizes | {"device_us": time, "share": 100 * copy_time(work.traffic, "cuda") / time}


def missed(small: dict[str, float], large: dict[str, float]) -> list[str]:
    growth = large["megabytes"] / small["megabytes"]
    bars = {
        "linear time": large["share"] * SLACK < small["share"],
        # A sort of one tile needs none at all.
        "linear scratch": large["scratch_kb"] > SLACK * growth * max(small["scratch_kb"], 1),
    }
    return [f"{bar} at {large['megabytes']:.0f} MB" for bar, is_missed in bars.items() if is_missed]


def run(inductor: bool) -> list[dict[str, Any]]:
    results = []
    for case in {case.name.split()[0]: case for case in draw_cases(seed=0)}.values():
        sizes = [measure(case, scale) for scale in SCALES]
        results.append({"name": case.name, "sizes": sizes, "missed": missed(*sizes[:2]) + missed(*sizes[1:])})
        columns = "".join(
            f"{s['device_us']:7.1f} µs {s['share']:3.0f}% {s['scratch_kb']:6.0f} kB |" for s in sizes
        )
        print(f"{columns} {case.name}: {report.verdict(results[-1]['missed'])}", flush=True)
    return results
