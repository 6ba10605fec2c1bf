"""The tensors into which a call's arguments are copied, since a graph reads fixed addresses.

All layers and buckets on a device share them, so what the layers of a step have in common, such as the rotary
tables, is copied once.
"""

import math
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from torch_mmops._calls import Input, Memory
from torch_mmops.transformers.replay.calls import Chain
from torch_mmops.transformers.replay.capture import Lane, Pool
from torch_mmops.transformers.replay.slots import Layout, Slot, Sort


class Buffers:
    """The inputs and the working memory of a device's layers. It is freed with the last of those."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.pool = Pool()
        """For all the graphs, which keep nothing from one layer's call to the next."""
        self.chain = Chain()
        self._memories: weakref.WeakValueDictionary[Hashable, Memory] = weakref.WeakValueDictionary()

    def input(
        self, role: Hashable, slot: Slot, layout: Layout, bucket: int, trusts_versions: bool = True
    ) -> tuple[Input, Tensor]:
        """Returns an input that shares its memory with the others of that `role`, and its tensor."""
        shape, key = slot.shape(layout, bucket), (role, slot.dtype)
        memory, size = self._memories.get(key), math.prod(shape)
        with torch.inference_mode(False):
            if memory is None or len(memory.flat) < size:
                flat = torch.empty(2 ** size.bit_length(), dtype=slot.dtype, device=self.lane.device)
                memory = self._memories[key] = Memory(flat)
            tensor = memory.flat[:size].view(shape)
            port = slot.port(tensor, layout, bucket)
        filler = None if slot.sort is Sort.OFFSETS else int(slot.filler)
        return Input(memory, port, filler, trusts_versions), tensor


_BUFFERS: weakref.WeakValueDictionary[Lane, Buffers] = weakref.WeakValueDictionary()


def of(lane: Lane) -> Buffers:
    return _BUFFERS.get(lane) or _BUFFERS.setdefault(lane, Buffers(lane))
