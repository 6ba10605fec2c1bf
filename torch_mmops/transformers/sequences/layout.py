"""Describing how sequences lie end to end among a batch's tokens, and which of their tokens see which."""

from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mmops.transformers.core.patch import Unfit

FLASH_ARGUMENTS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
"""The keywords in which a collator of packed samples describes them, for kernels that take one long row."""

_IN_STOCK_CODE = (
    "stock code was given torch_mmops' attention mask. The model was patched, unpatched or changed while "
    "a call of it was running, or between a checkpointed forward and its backward."
)


class MisplacedSequences(RuntimeError):
    """`Sequences` reached code that takes it for a tensor."""


class Pattern(NamedTuple):
    """Which tokens of a sequence see which, apart from spans."""

    is_causal: bool = True
    window: int | None = None
    """A token sees only those that are fewer than this many places away."""
    chunk: int | None = None
    """A row is cut into chunks of this many places, from its first token, and no token sees past its own."""

    @property
    def counts_places(self) -> bool:
        """Whether it depends on distances, in which stock counts any pads between two tokens."""
        return self.window is not None or self.chunk is not None


BIDIRECTIONAL = Pattern(is_causal=False)


def pattern_of(mask: Any) -> Pattern:
    """Returns the pattern that a mask function chose for one of our masks, or raises `Unfit`."""
    if mask.pattern is None:
        raise Unfit("its attention is given a mask that none of transformers' functions has made")
    return mask.pattern


class Pads(NamedTuple):
    """Whether any row of a batch has a pad before its tokens, between them, and after them."""

    before: bool
    between: bool
    after: bool


class Padding(NamedTuple):
    """The padded batch from which some sequences were taken. Each tensor is `[B, S]`."""

    mask: Tensor
    """Stock's attention mask."""
    is_computed: Tensor
    """bool: the places whose tokens were taken."""
    slots: Tensor
    """The token at each place, or -1."""
    pads: Pads


class Sequences(NamedTuple):
    """Where each sequence starts among a batch's tokens, in flat order. Attention gets this as its mask.

    It is a tuple, so that checkpointing, accelerate and FSDP pass it on as they do a model's own arguments.
    """

    offsets: Tensor
    """int32, `[sequences + 1]`."""
    longest: int
    """At least the longest one's length."""
    pattern: Pattern | None = None
    """None until a mask function has chosen one."""
    lengths: list[int] | None = None
    """Their lengths, if the host knows them."""
    first_places: list[int] | None = None
    """The place of each one's first token, from which chunks are counted. None means 0."""
    spans: Tensor | None = None
    """`[tokens]`, as in `varlen_attention`."""
    padding: Padding | None = None
    """None if the tokens are still in stock's layout."""
    is_pad: Tensor | None = None
    """bool, `[tokens]`: the pads that were kept. Each is a sequence of its own, and attends to nothing."""
    is_eager: bool = False
    """Whether the user asked for "eager" attention, which has a double backward."""
    columns: Tensor | None = None
    """`[tokens]`: each one's column in stock's batch, where neither `padding` nor the shape tells that."""
    chunks: Tensor | None = None
    """int32, `[chunks, 2]`: the sequence and number of each chunk of a delta net, if `lengths` is None."""

    @classmethod
    def of_lengths(cls, lengths: list[int], device: torch.device, **fields: Any) -> "Sequences":
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        return cls(offsets.to(device, non_blocking=True), max(lengths), lengths=lengths, **fields)

    def under(self, pattern: Pattern) -> "Sequences":
        """Returns these sequences with that pattern. Each chunk becomes a sequence."""
        if pattern.chunk is None:
            return self._replace(pattern=pattern)
        lengths: list[int] = []
        for length, place in zip(self.lengths or (), self.first_places or repeat(0), strict=False):
            end = place + length
            cuts = [place, *range(place - place % pattern.chunk + pattern.chunk, end, pattern.chunk), end]
            lengths += [after - before for before, after in pairwise(cuts)]
        chunks = Sequences.of_lengths(lengths, self.offsets.device)
        return self._replace(offsets=chunks.offsets, longest=chunks.longest, lengths=lengths, pattern=pattern)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise MisplacedSequences(_IN_STOCK_CODE)
