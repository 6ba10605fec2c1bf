"""The tensors into which a call's arguments are copied, since a graph reads fixed addresses.

All layers and buckets on a device share them, so what the layers of a step have in common, such as the rotary
tables, is copied once.
"""

import math
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torch_mmops.transformers.replay.calls import Chain
from torch_mmops.transformers.replay.capture import Lane, Pool
from torch_mmops.transformers.replay.slots import Layout, Slot, Sort


class _Memory:
    """What some inputs share, and what was last put there."""

    def __init__(self, elements: int, dtype: torch.dtype, device: torch.device) -> None:
        self.flat = torch.empty(elements, dtype=dtype, device=device)
        self.arrangement: Any = None
        self.real_part = self.flat
        self.source: Any = None
        self.version = -1


class Input:
    """One input of a graph."""

    def __init__(self, memory: _Memory, slot: Slot, shape: tuple[int, ...], bucket: int) -> None:
        self._memory, self._slot, self._bucket = memory, slot, bucket
        self.tensor = memory.flat[: math.prod(shape)].view(shape)

    def load(self, source: Tensor | None, layout: Layout) -> None:
        """Copies `source` in, or zeros for None, and sets the filler whatever an earlier call left there."""
        memory, slot = self._memory, self._slot
        count = len(source) if slot.sort is Sort.OFFSETS and source is not None else None
        if memory.arrangement != (arrangement := (slot, self._bucket, layout, count)):
            self.tensor.fill_(slot.filler if count is None else layout.size)
            real_part = slot.real_part(self.tensor, layout, self._bucket)
            memory.real_part = real_part if count is None else real_part[:count]
            memory.arrangement, memory.source, memory.version = arrangement, None, -1

        if source is None:
            if memory.source is not _ZEROS:
                memory.real_part.zero_()
            memory.source = _ZEROS
            return
        version = -1 if source.is_inference() else source._version  # an inference tensor counts no writes
        if version < 0 or version != memory.version or memory.source() is not source:
            memory.real_part.copy_(source.reshape_as(memory.real_part) if slot.sort is Sort.FLAT else source)
            memory.source, memory.version = weakref.ref(source), version

    def forget(self) -> None:
        """Makes the next `load` copy, whatever it is given."""
        self._memory.version = -1


def _ZEROS() -> None:
    """Stands in for the weak reference to a source, after zeros were loaded."""


class Buffers:
    """The inputs and the working memory of a device's layers. It is freed with the last of those."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.pool = Pool()
        """For all the graphs, which keep nothing from one layer's call to the next."""
        self.chain = Chain()
        self._memories: weakref.WeakValueDictionary[Hashable, _Memory] = weakref.WeakValueDictionary()

    def input(self, role: Hashable, slot: Slot, layout: Layout, bucket: int) -> Input:
        """Returns an input that shares its memory with the others of that `role`."""
        shape, key = slot.shape(layout, bucket), (role, slot.dtype)
        memory = self._memories.get(key)
        with torch.inference_mode(False):
            if memory is None or len(memory.flat) < math.prod(shape):
                memory = _Memory(2 ** math.prod(shape).bit_length(), slot.dtype, self.lane.device)
                self._memories[key] = memory
            return Input(memory, slot, shape, bucket)


_BUFFERS: weakref.WeakValueDictionary[Lane, Buffers] = weakref.WeakValueDictionary()


def of(lane: Lane) -> Buffers:
    return _BUFFERS.get(lane) or _BUFFERS.setdefault(lane, Buffers(lane))
