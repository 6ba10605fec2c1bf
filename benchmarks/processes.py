"""Runs a measurement in a process of its own.

Liger-Kernel changes transformers for good, and after torch's profiler has run every launch is slower.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.models.steps"])  # not PEFT, whose bitsandbytes starts CUDA
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *args).result()
