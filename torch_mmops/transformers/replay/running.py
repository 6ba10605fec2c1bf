"""Replaying a layer's graphs for one call, as a node of autograd.

Nothing that the caller gets is a graph's own memory: results and gradients are copies.

Note [What backward needs]
All graphs share one pool and one set of inputs, so other layers have overwritten both by the time of a
backward. The inputs are copied in again. With checkpointing, the backward graph begins by recomputing from
those, under forward's random state. Otherwise the call keeps a copy of what the forward graph has left in the
pool, and puts that back. Like any saved tensor, the copy is freed as backward goes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_mmops.transformers.replay import calls, effects
from torch_mmops.transformers.replay.calls import Call
from torch_mmops.transformers.replay.frozen import Snapshot
from torch_mmops.transformers.replay.recording import Recording
from torch_mmops.transformers.replay.slots import Sort


def run(recording: Recording, call: Call, snapshot: Snapshot) -> Any:
    """Returns the layer's result."""
    if backward := recording.backward:
        weights = [snapshot.tensors[place] for place in backward.weights]
        results = _Replay.apply((recording, call, snapshot), *call.tensors, *weights)
    else:
        results = _without_gradients(recording, call)
    out, updates, collected = calls.filled_in(recording.form, iter(results))
    effects.fill(call.cache, call.mask, updates)
    effects.hand_over(collected)
    return out


def _without_gradients(recording: Recording, call: Call) -> list[Tensor]:
    """A cache copies what it is given, so its keys and values need no copy here."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return _without_gradients(recording, call)
    recording.load(call.tensors, call.layout)
    recording.graph.replay()
    pairs = zip(recording.slots, recording.real_results(call.layout), strict=True)
    return [result if slot.sort is Sort.BY_HEAD else slot.copy_of(result) for slot, result in pairs]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, facts: tuple[Recording, Call, Snapshot], *_: Tensor) -> Any:
        recording, call, snapshot = facts
        assert recording.backward
        ctx.recording, ctx.layout, ctx.slots, ctx.snapshot = recording, call.layout, call.form.slots, snapshot
        generator = recording.buffers.lane.generator
        may_be_random = recording.recomputes and recording.is_random is not False
        ctx.random_state = generator.get_state() if may_be_random else None
        ctx.set_materialize_grads(False)

        recording.load(call.tensors, call.layout)
        recording.graph.replay()
        if may_be_random and recording.is_random is None:
            recording.is_random = not torch.equal(generator.get_state(), ctx.random_state)
        held = map(snapshot.tensors.__getitem__, recording.held)  # so that a write to them raises an error
        ctx.save_for_backward(*call.tensors, *held, *_copies(recording.backward.saved))
        pairs = zip(recording.slots, recording.real_results(call.layout), strict=True)
        results = [slot.copy_of(result) for slot, result in pairs]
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
        saved, recording, layout = ctx.saved_tensors, ctx.recording, ctx.layout
        if ctx.snapshot.has_moved():
            raise RuntimeError("a replayed layer's weights have moved between its forward and its backward")
        backward, lane = recording.backward, recording.buffers.lane
        with lane:
            recording.load(saved, layout)
            if backward.saved:
                torch._foreach_copy_(backward.saved, saved[-len(backward.saved) :])
            for seed, gradient in zip(backward.seeds, gradients, strict=True):
                if seed:
                    seed.forget()
                    seed.load(gradient, layout)
            _replay_backward(recording, ctx.random_state)
            of_inputs = [
                None if gradient is None else slot.copy_of(slot.real_part(gradient, layout, recording.bucket))
                for slot, gradient in zip(ctx.slots, backward.of_inputs, strict=True)
            ]
            of_weights = _copies(backward.of_weights)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.recording = ctx.snapshot = None  # the user may keep the loss, and so this node
        return None, *_if_reached([*of_inputs, *of_weights], backward.reached, gradients)


def _if_reached(found: list[Any], reached: list[set[int]], gradients: Sequence[Tensor | None]) -> list[Any]:
    """Puts None for the zeros that come only from unused results, as when a router's loss alone is used."""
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
