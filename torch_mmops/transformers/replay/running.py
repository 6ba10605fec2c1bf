"""Replaying a layer's graphs for one call, as a node of autograd.

Nothing that the caller gets is a graph's own memory: results and gradients are copies.

Note [What backward needs]
All graphs share one pool and one set of inputs, so other layers have overwritten both by the time of a
backward. The inputs are copied in again. The call also keeps a copy of what the forward graph has left in the
pool, and puts that back. Like any saved tensor, the copy is freed as backward goes. With checkpointing, the
backward graph begins by recomputing from the inputs, under forward's random state. All that is left in the
pool is then what a checkpoint does not see, such as a tensor that a gradient's hook holds.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_mmops._calls import load, read
from torch_mmops.transformers.replay import effects
from torch_mmops.transformers.replay.calls import Call
from torch_mmops.transformers.replay.frozen import Snapshot
from torch_mmops.transformers.replay.recording import Recording


def run(recording: Recording, call: Call, snapshot: Snapshot) -> Any:
    """Returns the layer's result."""
    if backward := recording.backward:
        weights = map(snapshot.tensors.__getitem__, backward.weights)
        results = _apply((recording, call, snapshot), *call.tensors, *weights)
    else:
        results = _forward(recording, call.tensors, call.layout.tokens)
    out, updates, collected, shared = recording.assemble(results)
    if updates:
        effects.fill(call.cache, call.mask, updates)
    if collected:
        effects.hand_over(collected)
    if shared:
        call.shared.update(shared)
    return out


def _forward(recording: Recording, tensors: list[Tensor], tokens: tuple[int, int]) -> list[Tensor]:
    load(recording.inputs, tensors, *tokens)
    recording.graph.replay()
    return read(recording.results, *tokens)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, facts: tuple[Recording, Call, Snapshot], *_: Tensor) -> Any:
        recording, call, snapshot = facts
        assert recording.backward
        tokens, generator = call.layout.tokens, recording.buffers.lane.generator
        may_be_random = recording.recomputes and recording.is_random is not False
        random_state = generator.get_state() if may_be_random else None
        results = _forward(recording, call.tensors, tokens)
        if random_state is not None and recording.is_random is None:
            recording.is_random = not torch.equal(generator.get_state(), random_state)

        ctx.facts = recording, snapshot, tokens, random_state
        held = map(snapshot.tensors.__getitem__, recording.held)  # so that a write to them raises an error
        ctx.save_for_backward(*call.tensors, *held, *_copies(recording.backward.saved))
        ctx.set_materialize_grads(False)
        if None in (seeds := recording.backward.seeds):
            ctx.mark_non_differentiable(*(r for r, seed in zip(results, seeds, strict=True) if seed is None))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a layer that was replayed as a CUDA graph has no higher derivatives: "
                "for `create_graph=True`, patch the model without `cuda_graphs`"
            )
        saved, (recording, snapshot, tokens, random_state) = ctx.saved_tensors, ctx.facts
        if snapshot.has_moved():
            raise RuntimeError("a replayed layer's weights have moved between its forward and its backward")
        backward = recording.backward
        with recording.buffers.lane:
            load(recording.inputs, saved[: len(backward.of_inputs)], *tokens)
            load(backward.seeds, gradients, *tokens)
            if backward.saved:
                torch._foreach_copy_(backward.saved, saved[-len(backward.saved) :])
            _replay_backward(recording, random_state)
            found = [*read(backward.of_inputs, *tokens), *_copies(backward.of_weights)]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.facts = None  # the user may keep the loss, and so this node
        return None, *_if_reached(found, backward.reached, gradients)


# `Function.apply` first looks through its arguments for `torch.func`'s tensors, which no replayed call has.
_apply = super(torch.autograd.Function, _Replay).apply


def _if_reached(found: list[Any], reached: list[set[int]], gradients: Sequence[Tensor | None]) -> list[Any]:
    """Puts None for the zeros that come only from unused results, as when a router's loss alone is used."""
    if all(gradient is not None for gradient in gradients):
        return found
    places = set[int]().union(*(each for each, g in zip(reached, gradients, strict=True) if g is not None))
    return [gradient if place in places else None for place, gradient in enumerate(found)]


def _replay_backward(recording: Recording, random_state: Tensor) -> None:
    assert recording.backward
    if not recording.is_random:
        return recording.backward.graph.replay()
    generator = recording.buffers.lane.generator
    present = generator.get_state()
    generator.set_state(random_state)
    try:
        recording.backward.graph.replay()
    finally:
        generator.set_state(present)


def _copies(tensors: list[Tensor]) -> Sequence[Tensor]:
    """One kernel copies them all. torch 2.11 has no `_foreach_clone`."""
    return torch._foreach_mul(tensors, 1) if tensors else ()
