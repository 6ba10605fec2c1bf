"""The shallow copy of a layer that is captured in its place.

Its trainable tensors are new leaves over the same memory. Autograd then calls none of the user's hooks, and
meets no gradient accumulator that belongs to another stream, as DDP's do. Whatever the layer's code stores
goes to the copy, where it is noticed.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from torch_mmops._calls import identities
from torch_mmops.transformers.core.modules import Opaque
from torch_mmops.transformers.moe import experts
from torch_mmops.transformers.replay.capture import Lane
from torch_mmops.transformers.replay.frozen import Snapshot


class LayerCopy:
    """It serves every capture while its snapshot holds. It keeps alive no graph, and no weight's memory."""

    def __init__(self, layer: nn.Module, snapshot: Snapshot, lane: Lane) -> None:
        with torch.inference_mode(False):
            self.weights = [
                lane.borrow(t).requires_grad_() if t.requires_grad else t for t in snapshot.tensors
            ]
        """In the order of the snapshot's tensors."""
        self._made: dict[int, Any] = dict(zip(map(id, snapshot.tensors), self.weights, strict=True))
        self._dicts, self.experts = list[dict[str, Any]](), list[nn.Module]()
        self.module = self._copy(layer)
        self._identities = identities(tuple(self._dicts), ())

    def skip_filler(self, is_filler: Tensor) -> None:
        """Makes its experts skip these rows."""
        for part in self.experts:
            vars(part)[experts.IS_FILLER] = is_filler
        self._identities = identities(tuple(self._dicts), ())

    def has_changed(self) -> bool:
        """Whether an attribute, a parameter, a buffer or a part has been assigned to."""
        return identities(tuple(self._dicts), ()) != self._identities

    def _copy(self, module: Any) -> Any:
        if module is None or id(module) in self._made:
            return self._made.get(id(module))
        copy = self._made[id(module)] = object.__new__(type(module))
        state = vars(copy)
        state.update({name: None if isinstance(v, Opaque) else v for name, v in vars(module).items()})
        for name in filter(state.get, ("_parameters", "_buffers")):
            state[name] = {key: self._made.get(id(tensor)) for key, tensor in state[name].items()}
        if module._modules:
            state["_modules"] = {name: self._copy(part) for name, part in module._modules.items()}
        if isinstance(module, GradientCheckpointingLayer):  # newer releases checkpoint inside `forward`
            state["gradient_checkpointing"] = False
        if experts.is_ours(module):
            self.experts.append(copy)
        self._dicts += state, state["_parameters"], state["_buffers"], state["_modules"]
        return copy
