"""Lets one compiled graph of masked attention serve every length.

On a GPU, Inductor asks whether the rows of a mask are multiples of 8 elements, and compiles again when the
answer changes. Keys that no query sees make it always yes. An exported program keeps no such guard.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

ALIGNMENT = 8


def _is_guarded(q: Tensor) -> bool:
    return q.is_cuda


def for_any_length(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> tuple[Tensor, Tensor, Any]:
    """Returns the keys, values and mask for "sdpa", which are filled up if their length is dynamic."""
    if not torch.compiler.is_dynamo_compiling() or not _is_guarded(q):
        return k, v, mask
    length = k.shape[2]
    is_dynamic = not has_static_value(q.shape[2]) and not has_static_value(length)
    if not is_dynamic or not isinstance(mask, Tensor) or mask.shape[-1] != length:
        return k, v, mask
    more = (length // ALIGNMENT + 1) * ALIGNMENT - length  # never 0, which would be a guard of its own
    unseen = -math.inf if mask.is_floating_point() else False
    return F.pad(k, (0, 0, 0, more)), F.pad(v, (0, 0, 0, more)), F.pad(mask, (0, more), value=unseen)
