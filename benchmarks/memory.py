"""The GPU memory that a call needs."""

from collections.abc import Callable
from typing import Any

import torch


def peak_bytes(call: Callable[[], Any]) -> int:
    """Beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def scratch_bytes(call: Callable[[], Any]) -> int:
    """What it asked for at its peak, beyond its results."""
    torch.cuda.reset_peak_memory_stats()
    _results = call()
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
