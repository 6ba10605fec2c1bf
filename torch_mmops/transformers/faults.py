"""Bringing a fault on the GPU to the request that caused it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import torch_mmops as mm
from torch_mmops.transformers.patching import Patch


def explained(fault: IndexError) -> IndexError:
    return IndexError(f"image or video features do not match their placeholder tokens: {fault}")


def _settle(model: nn.Module) -> IndexError | None:
    """Waits for the model's devices and takes their faults, so that none is left for the next request."""
    first = None
    for device in {parameter.device for parameter in model.parameters()}:
        try:
            mm.check_errors(device)
        except IndexError as fault:
            first = first or explained(fault)
    return first


def poll(model: Any, _: Any, output: Any) -> None:
    """Raises a fault that has already been recorded. Only a forward that fails waits for the device."""
    if torch.compiler.is_compiling():
        return
    if output is None:
        if fault := _settle(model):
            raise fault  # PyTorch shows it as a warning, beside the error that is under way
    elif (device := model.get_input_embeddings().weight.device).type == "cuda":
        try:
            torch.ops.mmops._raise_fault(device.index)
        except IndexError as fault:
            _settle(model)  # kernels that are still queued may meet the same mismatch
            raise explained(fault) from None


def _generate(model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return generate(*args, **kwargs)
    finally:
        if fault := _settle(model):
            raise fault


GENERATE = Patch(wraps={"generate": _generate})
