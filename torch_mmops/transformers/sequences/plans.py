"""Planning which tokens of a padded batch to compute, from one read of its mask.

Note [Pads that are computed]
No token attends to a pad, so a pad matters only if something reads its own hidden state. A pad before its
row's first token attends to nothing, and stock's attention gives it zeros. It is therefore cheap to compute
as a sequence of its own. The last such pad of each row is computed unasked, because it predicts the first
token, and the usual collator labels that. A pad after a token attends to that token but not to itself, which
our kernels cannot do. If such a pad is read, the call keeps its padding.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_mmops.transformers.core.callers import Caller
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.sequences import readers


class Plan(NamedTuple):
    """Its tensors are on the host. With none of them, the batch has no padding."""

    lengths: list[int]
    """Those of the sequences that are computed."""
    is_computed: Tensor | None = None
    """bool, `[B, S]`."""
    is_pad: Tensor | None = None
    """bool, for each computed token, unless none of them is a pad."""


class Request(NamedTuple):
    """What must be read from the device to make a plan. A caller may join that to other reads of its own."""

    flags: Tensor
    """bool, `[N, B, S]`: the mask, the features and the places that are read, as far as there are any."""
    has_features: bool
    is_only_the_end: bool
    obstacle: str | None
    """A reason to keep the padding, if there should be any."""

    @classmethod
    def of(cls, mask: Tensor, is_feature: Tensor | None, callers: Iterable[Caller]) -> "Request":
        """`is_feature` marks the tokens of images and videos, if they must all be computed."""
        try:
            reads, obstacle = readers.of(callers, mask), None
        except Unfit as unfit:
            reads, obstacle = readers.Reads(None, False), str(unfit)
        flags = [flag for flag in (mask, is_feature, reads.places) if flag is not None]
        return cls(torch.stack(flags), is_feature is not None, reads.is_only_the_end, obstacle)

    def plan(self, flags: Tensor) -> Plan | str:
        """Given `self.flags` on the host, returns the plan, or the reason why the padding must be kept."""
        mask, *others = flags.bool()
        lengths = mask.sum(1).tolist()
        if sum(lengths) == mask.numel():
            return Plan(lengths)
        if self.obstacle or not any(lengths):
            return self.obstacle or "it has nothing but padding"
        if self.has_features and (others.pop(0) > mask).any():
            return "its mask hides a token of an image or a video"

        is_leading = mask.cumsum(1) == 0
        is_kept = (
            torch.zeros_like(mask) if self.is_only_the_end else is_leading > F.pad(is_leading[:, 1:], (0, 1))
        )
        if others:
            is_kept |= others[0] > mask
            if (is_kept > is_leading).any():
                advice = (
                    "pad on the left"
                    if self.is_only_the_end
                    else "label the padding -100, or pad on the left"
                )
                return f"the model reads its result at a pad that follows a token: {advice}"
        pads = is_kept.sum(1).tolist()
        is_computed = mask | is_kept
        lengths = [
            length for count, real in zip(pads, lengths, strict=True) for length in (*[1] * count, real)
        ]
        return Plan(lengths, is_computed, is_kept[is_computed] if any(pads) else None)
