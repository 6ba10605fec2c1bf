"""Raising the faults that CUDA kernels have recorded."""

import torch


def check_errors(device: torch.device | str | int | None = None) -> None:
    """Waits for `device`, and raises `IndexError` if one of our kernels has met a bad value there.

    A CUDA kernel cannot raise, so it records its fault for the next `mmops` call on that device. Call this
    where a fault must not outlive its request. It does nothing for the CPU, where the faulty call itself
    raises, or during a graph capture.

    Args:
        device: a CUDA device; the current one by default.
    """
    if not torch.cuda.is_initialized():
        return
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            return
    with torch.cuda.device(device):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
            torch.ops.mmops._raise_fault(torch.cuda.current_device())
