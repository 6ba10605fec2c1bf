"""Indexed writes: `aten.index_put` in full, with no host sync and reproducible sums."""

import torch
from torch import Tensor

# A decode step is bound by the host, where looking an op up, or parsing a flag, takes 2% of the call.
_index_put_ = torch.ops.mmops.index_put_


def index_put(
    x: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    allow_atomics: bool = False,
) -> Tensor:
    """Returns `x` with `x[indices] = values`.

    Args:
        x: any strides. The result keeps those of a dense `x`.
        indices: for each leading dimension None, which takes all of it, or an int32 or int64 tensor, in which
            negative values count from the end; or a bool mask over as many dimensions as it has. They
            broadcast together, a mask as its `nonzero()` would. An index out of range, or a mask with the
            wrong number of true entries, is a fault.
        values: in the dtype of `x`, and broadcast to the shape of `x[indices]`.
        accumulate: add the values, duplicates included, with the same bits on every run. Without it one of
            several writes to an element wins; under deterministic algorithms, the last.
        allow_atomics: let `accumulate` trade that for speed, except under deterministic algorithms.
    """
    return torch.ops.mmops.index_put(x, indices, values, accumulate, allow_atomics)


def index_put_(
    x: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    allow_atomics: bool = False,
) -> Tensor:
    """`index_put` in place. Returns `x`."""
    if accumulate:
        _index_put_(x, indices, values, accumulate, allow_atomics)
    else:
        _index_put_(x, indices, values)
    return x
