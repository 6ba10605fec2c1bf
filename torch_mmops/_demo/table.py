"""The demo's tables, in which each row times ours beside what it replaces."""

import math
import statistics
import time
from collections.abc import Callable

import torch

TURNS, MS_A_TURN = 5, 50
LABEL_WIDTH = 66
Call = Callable[[], object]


def _clock() -> float:
    """Returns the time in seconds, once the GPU has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _milliseconds(call: Call, repeats: int) -> float:
    start = _clock()
    for _ in range(repeats):
        call()
    return 1e3 * (_clock() - start) / repeats


def print_heading(title: str, theirs: str, ours: str) -> None:
    print(f"\n{title:{LABEL_WIDTH}}{theirs:>11}{ours:>13}{'speedup':>9}", flush=True)


def print_times(label: str, theirs: Call, ours: Call) -> None:
    """Times both calls and prints their row. They take turns, so that a drift touches both alike."""
    repeats = {call: math.ceil(MS_A_TURN / _milliseconds(call, 1)) for call in (theirs, ours)}
    turns = [[_milliseconds(call, repeats[call]) for call in (theirs, ours)] for _ in range(TURNS)]
    before, after = map(statistics.median, zip(*turns, strict=True))
    print(f"{'  ' + label:{LABEL_WIDTH}}{before:8.2f} ms{after:10.2f} ms{before / after:8.1f}x", flush=True)
