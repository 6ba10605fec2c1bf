"""Bringing a fault on the GPU to the request that caused it."""

from typing import Any

import torch
from torch import nn
from transformers.utils.generic import ModelOutput

import torch_mmops as mm
from torch_mmops.transformers.patches import Method, Patch, recipe


def explained(fault: IndexError) -> IndexError:
    return IndexError(f"image or video features do not match their placeholder tokens: {fault}")


def _settle(model: nn.Module) -> IndexError | None:
    """Waits for the model's devices and takes their faults, so that none is left for the next request."""
    first = None
    for device in {_device_of(parameter) for parameter in model.parameters()} or {None}:
        try:
            mm.check_errors(device)
        except IndexError as fault:
            first = first or explained(fault)
    return first


def _device_of(weight: torch.Tensor) -> torch.device | None:
    """None, the current device, for a weight that is offloaded."""
    return None if weight.is_meta else weight.device


def _forward(stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Raises a fault that has already been recorded. Only a forward that fails waits for the device."""
    if torch.compiler.is_compiling():
        return stock(model, *args, **kwargs)
    try:
        output = stock(model, *args, **kwargs)
    except Exception as error:
        if fault := _settle(model):
            raise fault from error
        raise
    # The ids are where the features are merged, unless the model is offloaded.
    places = [
        kwargs.get("input_ids"),
        *args[:1],
        output[0] if isinstance(output, (tuple, ModelOutput)) else output,
    ]
    if devices := [place.device for place in places if isinstance(place, torch.Tensor) and place.is_cuda]:
        try:
            torch.ops.mmops._raise_fault(devices[0].index)
        except IndexError as fault:
            _settle(model)  # kernels that are still queued may meet the same mismatch
            raise explained(fault) from None
    return output


def _generate(stock: Method, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(model, *args, **kwargs)
    finally:
        if fault := _settle(model):
            raise fault


@recipe
def poll() -> Patch:
    return Patch(("merge", "positions"), {"forward": _forward})


@recipe
def wait() -> Patch:
    return Patch(("merge", "positions"), {"generate": _generate})
