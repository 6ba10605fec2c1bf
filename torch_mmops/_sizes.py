"""Reading a result's size from the device, where the caller gave none."""

from torch import Tensor


def read_total(counts: Tensor) -> int:
    """Their sum, in one host sync."""
    total: list[int] = counts.sum().reshape(1).tolist()  # int(item()) would not export
    return total[0]
