"""Fills Inductor's cache from several processes, so that the serial, timed run only loads from it."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch._inductor.config

# Choices timed while other processes share the GPU must not be kept: they would handicap the peer.
torch._inductor.config.autotune_local_cache = False


def _run(job: Callable[[], None]) -> None:
    with torch._inductor.config.patch(compile_threads=1):
        job()
    torch.cuda.empty_cache()


def precompile(jobs: list[Callable[[], None]], processes: int) -> None:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for done, _ in enumerate(pool.map(_run, jobs), 1):
            print(f"\rcompiled {done}/{len(jobs)}", end="", flush=True)
    print()
