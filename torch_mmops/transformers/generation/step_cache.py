"""What a model's layers are given as their cache in a step of decoding, and the buffers behind it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.generation import states
from torch_mmops.transformers.generation.states import States
from torch_mmops.transformers.sequences.layout import Pattern
from torch_mmops.transformers.sequences.stand_ins import Growing, Unread

PAGE_SIZE = 32
ENDED = 2**63 - 1
"""As the first token of a row, this leaves it none. Attention then skips the row, and touches no page."""

Windows = tuple[tuple[int, int | None], ...]
"""The index of each layer of stock's cache that has keys, and the window behind which it forgets them."""


class Buffers:
    """All that changes from step to step, for a bucket of rows. A graph reads it, and moves it on by a token.

    Note [Rows end together]
    As in stock's cache, the rows are padded on the left, and so share the place of their last token. The
    padding also makes the prompts end with a page. So all rows need a new page at the same step, and the
    samples of one prompt share whole pages only.
    """

    def __init__(
        self, inputs: dict[str, Tensor], recurrent: States, layers: int, rows: int, columns: int
    ) -> None:
        """Takes the formats of `inputs`, the model's arguments that are `[..., rows, 1]`, and of states."""
        device = inputs["input_ids"].device
        with torch.inference_mode(False):  # a later call may be outside it
            self.inputs = {
                name: torch.zeros(*x.shape[:-2], rows, 1, dtype=x.dtype, device=device)
                for name, x in inputs.items()
            }
            self.states = states.mapped(recurrent, lambda x: x.new_zeros(rows, *x.shape[1:]))
            self.table = torch.zeros(layers, rows, columns, dtype=torch.long, device=device)
            """The address of each page."""
            self.firsts = torch.full((rows,), ENDED, device=device)
            self.sequences = torch.zeros_like(self.firsts)
            """The row of `generate`'s batch that each row continues."""
            self.counts = torch.zeros(2, dtype=torch.long, device=device)
            """Where the rows end, with the step's own token; and the length of stock's cache, without it."""

    def advance(self) -> None:
        self.counts += 1
        if "position_ids" in self.inputs:
            self.inputs["position_ids"] += 1


class Layout(NamedTuple):
    """What a layer keeps in its pages."""

    heads: int
    width: int
    dtype: torch.dtype
    pattern: Pattern


class _Stored(Unread):
    """What `update` returns. Only attention may take it."""

    def __init__(self, what: str, tensor: Tensor, layer: int) -> None:
        self.tensor, self.layer = tensor, layer

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A layer that shares another's keys first moves them to its device, where they already are."""
        is_in_place = not kwargs and len(args) == 1 and args[0] == self.tensor.device
        return self if is_in_place else super().to(*args, **kwargs)


class _Length(Growing):
    """The length of the cache. Added to a tensor, it is read on the device, as a static cache's is."""

    def __init__(self, buffers: Buffers, added: int) -> None:
        super().__init__("cache's length")
        self.buffers, self.added = buffers, added

    def __add__(self, other: Any) -> Any:
        return other + (self.buffers.counts[1] + self.added) if type(other) is Tensor else self.__index__()

    __radd__ = __add__


class StepCache(Cache):
    """Serves one call of the model. `update` only notes the new token, and attention then stores it."""

    is_compileable, is_initialized, offloading = False, True, False

    def __init__(self, buffers: Any, windows: Windows, fused: dict[int, Any]) -> None:
        self.buffers, self.windows = buffers, dict(windows)
        self.fused = fused
        """For each layer that has fused kernels, by its id, what runs in its place."""
        self.layouts: dict[int, Layout] = {}
        self._updated: set[int] = set()
        self.indices: dict[int, int] = {}
        """The index under which each attention, by its id, has used the cache."""
        self.offer: Callable[[nn.Module, dict[str, Any]], None] = lambda layer, arguments: None
        """Is given each other layer that is called, with its arguments."""

    @property
    def layers(self) -> Any:  # type: ignore[override]
        """Only the recurrent ones can be used."""
        if self.buffers is None or not (recurrent := self.buffers.states):
            raise Unfit("a step of its decoding looks into its cache")
        return [recurrent.get(index) for index in self._layer_indices()]

    def _layer_indices(self) -> range:
        recurrent = () if self.buffers is None else self.buffers.states
        return range(max((*self.windows, *recurrent)) + 1)

    # transformers' mask functions ask for these three.

    @property
    def is_sliding(self) -> list[bool]:
        return [self.windows.get(index) is not None for index in self._layer_indices()]

    @property
    def is_linear(self) -> list[bool]:
        return [index not in self.windows for index in self._layer_indices()]

    @property
    def is_dummy(self) -> list[bool]:
        return [False for _ in self._layer_indices()]

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return _Length(self.buffers, added=layer_idx in self._updated)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if layer_idx in self._updated or layer_idx not in self.windows:
            raise Unfit("its layers do not each have a layer of the cache")
        self._updated.add(layer_idx)
        return _Stored("cached keys", key_states, layer_idx), _Stored(
            "cached values", value_states, layer_idx
        )

    def attend(
        self, module: nn.Module, q: Tensor, k: Any, v: Any, scale: float | None, pattern: Pattern
    ) -> Tensor:
        """Stands in for transformers' attention function. A layer that shares keys stores them again."""
        if not (isinstance(k, _Stored) and isinstance(v, _Stored)) or k.layer != v.layer:
            raise Unfit("its attention is not given what its cache returns, as under gradient checkpointing")
        index, k, v = k.layer, k.tensor, v.tensor
        if k.shape != v.shape or k.shape[2] != 1 or q.shape[2] != 1:
            raise Unfit("its keys and values are not of one token and one width")
        self.indices[id(module)] = index
        if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
            q = q.to(torch.get_autocast_dtype(q.device.type))
        q, k, v = (x[:, :, 0].to(q.dtype) for x in (q, k, v))
        return self.add_and_attend(index, q, k, v, scale, pattern)[:, None]

    def add_and_attend(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, pattern: Pattern, *fused: Any
    ) -> Tensor:
        """Takes `[rows, heads, D]`. `fused` are the op's arguments for the heads' norms and rotation."""
        window = min(filter(None, (pattern.window, self.windows[index])), default=None)
        pattern = pattern._replace(window=window)
        layout = Layout(k.shape[1], k.shape[2], q.dtype, pattern)
        if self.layouts.setdefault(index, layout) != layout:
            raise Unfit("its layers share a cache, and see it in different ways")
        buffers = self.buffers
        rows = buffers.table[[*self.windows].index(index)], buffers.firsts, buffers.counts[:1].expand(len(q))
        return torch.ops.mmops._attend_step(q, k, v, *rows, PAGE_SIZE, scale, window, pattern.chunk, *fused)
