"""Where a call's tokens lie in the larger tensors that a graph reads and writes."""

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mmops._calls import Port


class Filling(enum.Enum):
    """Where the filler goes, so that no real token attends to it."""

    AFTER_SEQUENCES = enum.auto()
    """All the tokens lie end to end in one row, and the filler is outside every sequence."""
    COLUMNS = enum.auto()
    """Each row grows on the right, where a mask or causality hides it."""
    ROWS = enum.auto()
    """There are more rows, as of images in a tower of fixed resolution."""


class Layout(NamedTuple):
    """The tokens of one call."""

    shape: tuple[int, ...]
    """That of the hidden states, less their width: `[B, S]`, or `[T]`."""
    filling: Filling

    @property
    def size(self) -> int:
        """The number that a bucket rounds up."""
        if self.filling is Filling.AFTER_SEQUENCES:
            return math.prod(self.shape)
        return self.shape[self.filling is Filling.COLUMNS]

    @property
    def joins_rows(self) -> bool:
        """Whether the graph has as one row what the caller has as several."""
        return self.filling is Filling.AFTER_SEQUENCES and len(self.shape) == 2 and self.shape[0] > 1

    def filled(self, bucket: int) -> tuple[int, ...]:
        """Returns the shape of the tokens with their filler."""
        if self.filling is Filling.AFTER_SEQUENCES:
            return (1, bucket)[-len(self.shape) :]
        return (self.shape[0], bucket) if self.filling is Filling.COLUMNS else (bucket, self.shape[1])

    @property
    def tokens(self) -> tuple[int, int]:
        """The rows and the columns."""
        return (1, *self.shape)[-2:]  # type: ignore[return-value]


class Sort(enum.Enum):
    """How a tensor's shape follows the tokens'."""

    BY_TOKEN = enum.auto()
    """`[*before, B, S, *after]`"""
    BY_HEAD = enum.auto()
    """`[B, *before, S, *after]`, as a cache takes keys and values."""
    FLAT = enum.auto()
    """`[B * S, *after]`"""
    MASK = enum.auto()
    """`[*before, S, S]`"""
    OFFSETS = enum.auto()
    """Those of the sequences. More are added, which are empty."""
    SCALAR = enum.auto()


FEW_SEQUENCES, MORE_SEQUENCES = 16, 64  # cuDNN's plans hold these many
TOKENS_IN_A_WINDOW = 32  # on average, at least


class Slot(NamedTuple):
    """One tensor of a graph, less whatever differs between the calls that the graph serves."""

    sort: Sort
    dtype: torch.dtype
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    requires_grad: bool = False
    filler: int = 0
    sequences: int | None = None
    """The most that offsets describe. None means that it grows with the tokens, as windows do."""

    def shape(self, layout: Layout, bucket: int) -> tuple[int, ...]:
        match self.sort:
            case Sort.BY_TOKEN:
                return *self.before, *layout.filled(bucket), *self.after
            case Sort.BY_HEAD:
                rows, columns = layout.filled(bucket)
                return rows, *self.before, columns, *self.after
            case Sort.FLAT:
                return math.prod(layout.filled(bucket)), *self.after
            case Sort.MASK:
                return *self.before, bucket, bucket
            case Sort.OFFSETS:
                return ((self.sequences or most_windows(bucket)) + 1,)
        return ()

    def port(self, filled: Tensor, layout: Layout, bucket: int, is_lent: bool = False) -> Port:
        """Returns the way to what is not filler, in a graph's tensor of this slot."""
        before, tokens = "." * len(self.before), "rc"[-len(layout.shape) :]
        axes = {Sort.BY_HEAD: f"r{before}c", Sort.MASK: f"{before}cc", Sort.OFFSETS: "", Sort.SCALAR: ""}
        is_flat = self.sort is Sort.FLAT and len(layout.shape) == 2
        filled = filled.unflatten(0, layout.filled(bucket)) if is_flat else filled
        return Port(filled, axes.get(self.sort, before + tokens), is_flat, is_lent)


def by_head(value: Any, tokens: tuple[int, ...]) -> Slot | None:
    """Returns the slot of these tokens' keys or values, or None if `value` is anything else."""
    if type(value) is not Tensor or value.dim() != 4 or value.shape[::2] != tokens:
        return None
    return Slot(Sort.BY_HEAD, value.dtype, (value.shape[1],), (value.shape[3],))


def most_windows(tokens: int) -> int:
    return FEW_SEQUENCES + tokens // TOKENS_IN_A_WINDOW
