"""Describing how sequences lie end to end among a batch's tokens."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

_IN_STOCK_CODE = (
    "stock code was given torch_mmops' attention mask. The model was patched, unpatched or changed while "
    "a call of it was running, or between a checkpointed forward and its backward."
)


class Sequences(NamedTuple):
    """Where each sequence starts among a batch's tokens, in flat order. Attention gets this as its mask.

    It is a tuple, so that checkpointing, accelerate and FSDP pass it on as they do a model's own arguments.
    """

    offsets: Tensor
    """int32, `[sequences + 1]`."""
    longest: int
    """At least the longest one's length."""
    slots: Tensor | None = None
    """If padding was dropped: `[B, S]`, the token at each place of the padded batch, or -1."""
    is_causal: bool = True
    lengths: list[int] | None = None
    """Their lengths, if the host knows them."""
    is_pad: Tensor | None = None
    """bool, `[tokens]`: the pads that were kept. Each is a sequence of its own, and attends to nothing."""
    is_eager: bool = False
    """Whether the user asked for "eager" attention, which has a double backward."""

    @classmethod
    def of_lengths(cls, lengths: list[int], device: torch.device, **fields: Any) -> "Sequences":
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        return cls(offsets.to(device, non_blocking=True), max(lengths), lengths=lengths, **fields)

    def are_rows(self, rows: int, length: int) -> bool:
        """Whether each row of a batch of this shape is one of them."""
        return self.offsets.numel() == rows + 1 and (rows == 1 or self.longest <= length)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise MisplacedSequences(_IN_STOCK_CODE)


class MisplacedSequences(RuntimeError):
    """`Sequences` reached code that takes it for a tensor."""
