"""Compiles the kernels for each architecture, and fails if one spills registers or passes a limit."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

CSRC = Path(__file__).parent.parent / "csrc"
NVCC = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
ARCHITECTURES = 75, 80, 86, 89, 100, 120  # on sm_90 a few spills were measured to pay
FLAGS = "-cubin -O3 -std=c++17 --expt-relaxed-constexpr -Xptxas=--warn-on-spills,--verbose -o /dev/null"


def check(source: Path, architecture: int) -> tuple[int, list[str]]:
    """Returns its number of kernels and its problems. ptxas warns of launch bounds that an SM cannot meet."""
    command = [NVCC, *FLAGS.split(), f"-arch=sm_{architecture}", f"-I{CSRC}", source]
    done = subprocess.run(command, capture_output=True, text=True)
    problems = [line for line in done.stderr.splitlines() if re.search(r"\b(warning|error|fatal)\b", line)]
    return done.stderr.count("Compiling entry function"), problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", type=int, default=ARCHITECTURES, metavar="SM")
    failed = False
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for architecture in parser.parse_args().architectures:
            results = list(pool.map(partial(check, architecture=architecture), sorted(CSRC.rglob("*.cu"))))
            kernels, problems = sum(count for count, _ in results), [p for _, found in results for p in found]
            print(
                f"sm_{architecture}: {kernels} kernels, {len(problems)} problems",
                *problems,
                sep="\n",
                flush=True,
            )
            failed |= bool(problems)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
