"""Runs the CUDA tests under compute-sanitizer, and fails on any report.

Other arguments go to pytest: `tests/generic/test_garbage.py` chooses tests, and `-n 8` spreads them over
processes.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
ONLY_OURS = ["--kernel-name", "kernel_substring=mmops"]
TOOLS = {
    # PyTorch and we check every API call, and some fail by design.
    "memcheck": [*ONLY_OURS, "--padding", "256", "--report-api-errors", "no"],
    "racecheck": ONLY_OURS,
    "initcheck": [],  # it must see PyTorch's kernels too, which write our inputs and read our results
}
MARKS = "cuda and not (caching_allocator or slow or large)"
PYTEST = [sys.executable, "-m", "pytest"]
# These reach the same kernels in other ways. gradcheck's many calls are slow under a sanitizer, and in a
# model PyTorch reads rows that `grouped_mm` never wrote. Naming a file runs it all the same.
LEFT_OUT = (
    "generic/test_tracing.py generic/test_transforms.py generic/test_deployment.py system/test_docs.py models"
)
PYTEST += [f"--ignore=tests/{path}" for path in LEFT_OUT.split()]
PYTEST += [
    f"--deselect=tests/generic/test_autograd.py::test_{name}" for name in ("gradcheck", "func", "in_place_on")
]
# For the tools that cannot follow cuBLAS's 16-bit kernels on sm_90, or torch's grouped one.
WITHOUT_FALSE_REPORTS = [
    "-p",
    "for_sanitizers",
    "--deselect=tests/ops/test_grouped_gemm.py::test_torchs_kernel",
]


def is_clean(sanitizer: str, tool: str, pytest_args: list[str]) -> bool:
    options = ["--target-processes", "all", "--error-exitcode", "1", "--show-backtrace", "device"]
    marks = MARKS + " and not no_racecheck" * (tool == "racecheck")
    command = [sanitizer, "--tool", tool, *options, *TOOLS[tool], *PYTEST, "-m", marks, *pytest_args]
    command += WITHOUT_FALSE_REPORTS * (tool != "memcheck")
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    # The caching allocator would hide an overrun in its own blocks, and reuse memory that has been written.
    if tool != "racecheck":  # which sees only shared memory
        env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    has_reports = False  # racecheck calls some hazards warnings
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            has_reports |= bool(re.search(r"(ERROR|RACECHECK) SUMMARY: [1-9]", line))
    return process.returncode == 0 and not has_reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="may be repeated; all by default")
    options, pytest_args = parser.parse_known_args()
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(toolkit / "bin/compute-sanitizer")
    if not sanitizer:
        sys.exit(f"compute-sanitizer is neither on the PATH nor in {toolkit}/bin")

    failed = []
    for tool in options.tool or TOOLS:
        start = time.monotonic()
        if not is_clean(sanitizer, tool, pytest_args):
            failed.append(tool)
        print(
            f"{tool}: {'FAILED' if tool in failed else 'clean'}, {time.monotonic() - start:.0f} s", flush=True
        )
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
