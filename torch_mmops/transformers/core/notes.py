"""Sending what the host knows of a tensor's values along with it, through code that is not ours.

That spares a later module its own sync. A note is void once the tensor has been written to.

A compiled graph would keep the first such note that it met. So it has notes of its own, which hold whatever
the tensor's values are, and may be symbolic.
"""

from typing import Any

import torch
from torch import Tensor

from torch_mmops.transformers.core import modes

_NOTE, _NOTE_IN_GRAPH = "_mmops_note", "_mmops_note_in_graph"


def attach(tensor: Tensor, note: Any) -> Tensor:
    """Returns a tensor with the same values that carries `note`. The given one is left as it is."""
    if tensor.is_inference():  # it counts no writes
        with torch.inference_mode(False):
            carrier = tensor.clone()
    else:
        carrier = tensor.view_as(tensor)
    setattr(carrier, _NOTE, (carrier._version, note))
    return carrier


def attach_in_graph(tensor: Tensor, note: Any) -> Tensor:
    """Like `attach`, under a compiler."""
    carrier = tensor.view_as(tensor)
    setattr(carrier, _NOTE_IN_GRAPH, note)
    return carrier


def read(tensor: Tensor) -> Any:
    """Returns the tensor's note, or None if it has none that still holds."""
    if modes.is_compiled():
        return getattr(tensor, _NOTE_IN_GRAPH, None)
    version, note = getattr(tensor, _NOTE, (None, None))
    return note if note is not None and version == tensor._version else None
