"""Capturing one layer at one bucket, as a graph for its forward and one for its backward."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from torch_mmops._calls import Input, Port, load
from torch_mmops.transformers.core import source
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.layers import projections
from torch_mmops.transformers.replay import calls, capture, effects, slots
from torch_mmops.transformers.replay.buffers import Buffers
from torch_mmops.transformers.replay.calls import Call, Form
from torch_mmops.transformers.replay.capture import Graph
from torch_mmops.transformers.replay.copies import LayerCopy
from torch_mmops.transformers.replay.slots import Layout, Slot, Sort

_IS_FILLER = Slot(Sort.FLAT, torch.bool, after=(1,), filler=True)


class Backward(NamedTuple):
    graph: Graph
    saved: list[Tensor]
    """The memory in which the forward graph leaves what this one reads."""
    seeds: list[Input | None]
    """For each result, where its gradient goes, if it has one."""
    of_inputs: list[Port | None]
    of_weights: list[Tensor]
    weights: list[int]
    """The places of those weights among the snapshot's tensors."""
    reached: list[set[int]]
    """For each result, the places among the inputs and then those weights to which its gradient goes."""


class Recording:
    """A layer's graphs. Their results are borrowed, so they must be copied before another graph runs."""

    def __init__(
        self,
        copy: LayerCopy,
        call: Call,
        wanted: tuple[str, ...],
        bucket: int,
        buffers: Buffers,
        recomputes: bool,
        rehearses: bool,
    ) -> None:
        """Captures the layer.

        Args:
            copy: of the layer as it is now.
            call: any call of the form that the graphs are to serve.
            wanted: the names of the outputs that are collected from inside the layer.
            bucket: the size at which they run.
            buffers: of the layer's device.
            recomputes: whether backward computes again what forward would save, as under checkpointing.
            rehearses: whether its kernels must run once before they are captured.
        """
        self.buffers, self.bucket, self.recomputes = buffers, bucket, recomputes
        lane, layout = buffers.lane, call.layout
        # A loop may refill one tensor of embeddings in a way that counts no write.
        made = [buffers.input(i, slot, layout, bucket, i > 0) for i, slot in enumerate(call.form.slots)]
        with torch.inference_mode(False):
            pairs = zip(made, call.form.slots, strict=True)
            given = [tensor.detach().requires_grad_(slot.requires_grad) for (_, tensor), slot in pairs]
        if copy.experts:
            made.append(buffers.input("filler", _IS_FILLER, layout, bucket))
            copy.skip_filler(made[-1][1])
        self.inputs = [each for each, _ in made]
        """One for each of a call's tensors, and perhaps one for the marks of filler, which is given none."""
        load(self.inputs, call.tensors, *layout.tokens)  # for whatever does run during a capture
        run = partial(_run, copy.module, call.form, wanted, bucket)
        if rehearses:
            _rehearse(run, given, copy.weights)
        versions, holders = _versions(given + copy.weights), _holders(copy.weights)

        if recomputes and torch.is_grad_enabled():  # `running.py` restores the random state
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        self.slots: list[Slot] = []
        results: list[Tensor] = []

        def forward() -> Any:
            out, updates, collected, shared = run(*given)
            form_of = partial(self._form_of, layout=layout, tensors=results)
            by_head = partial(form_of, is_by_head=True)
            return form_of(out), by_head(updates), form_of(collected), by_head(shared)

        self.graph, form = lane.capture(forward, buffers.pool)
        self.assemble = _assembler(form, count())
        """Makes what `_run` returns from the graph's results."""
        if _versions(given + copy.weights) != versions:
            raise Unfit("it writes to its arguments, its weights or its buffers")
        self.held = [place for place, now in enumerate(_holders(copy.weights)) if now != holders[place]]
        """The places of the snapshot's tensors that autograd holds. The others may change before backward."""
        self.is_random: bool | None = None
        """Whether backward must draw forward's random numbers again, once a replay has shown that."""
        roots = [get_gradient_edge(result) if result.requires_grad else None for result in results]
        may_lend = not any(roots) and call.shared is None  # a cache makes copies, and a dict does not
        self.results = [
            slot.port(lane.borrow(result), layout, bucket, is_lent=may_lend and slot.sort is Sort.BY_HEAD)
            for slot, result in zip(self.slots, results, strict=True)
        ]
        results.clear()  # so that the pool holds only what backward needs
        self.backward = self._capture_backward(roots, given, copy.weights, call) if any(roots) else None

    def _form_of(self, value: Any, layout: Layout, tensors: list[Tensor], is_by_head: bool = False) -> Any:
        """Returns results with a slot in place of each tensor, which is appended to `tensors`."""
        if type(value) is tuple:
            return tuple([self._form_of(item, layout, tensors, is_by_head) for item in value])
        if isinstance(value, source.PLAIN):
            return value
        tokens = layout.filled(self.bucket)
        if is_by_head:
            if (slot := slots.by_head(value, tokens)) is None:
                raise Unfit("what it gives its cache or its dict is not `[batch, heads, tokens, width]`")
        elif type(value) is Tensor and value.shape[: len(tokens)] == tokens:
            slot = Slot(Sort.BY_TOKEN, value.dtype, after=tuple(value.shape[len(tokens) :]))
        elif type(value) is Tensor and value.shape[:1] == (math.prod(tokens),):
            slot = Slot(Sort.FLAT, value.dtype, after=tuple(value.shape[1:]))
        else:
            raise Unfit("one of its results does not have a row for each token")
        self.slots.append(slot)
        tensors.append(value)
        return slot

    def _capture_backward(
        self, roots: list[GradientEdge | None], given: list[Tensor], weights: list[Tensor], call: Call
    ) -> Backward:
        lane, pool, layout = self.buffers.lane, self.buffers.pool, call.layout
        leaves = [tensor for tensor in given + weights if tensor.requires_grad]
        under = [_leaves_under(root) if root else set() for root in roots]
        if not all(map(set(map(id, leaves)).issuperset, under)):
            raise Unfit("it uses a trainable tensor that is not one of its parameters")
        saved = lane.borrow_all(pool)
        seeds = [
            self.buffers.input(("seed", place), slot, layout, self.bucket, False) if root else (None, None)
            for place, (root, slot) in enumerate(zip(roots, self.slots, strict=True))
        ]
        given_seeds = [tensor for _, tensor in seeds if tensor is not None]
        graph, gradients = lane.capture(
            partial(_gradients, [*filter(None, roots)], leaves, given_seeds), pool
        )
        if any(gradient.is_sparse for gradient in gradients if gradient is not None):
            raise Unfit("it has a sparse gradient")
        of = {id(leaf): lane.borrow(g) for leaf, g in zip(leaves, gradients, strict=True) if g is not None}
        used = [place for place, weight in enumerate(weights) if id(weight) in of]
        of_inputs = [
            slot.port(of[id(x)], layout, self.bucket) if id(x) in of else None
            for x, slot in zip(given, call.form.slots, strict=True)
        ]
        of_weights = [of[id(weights[i])] for i in used]
        sources = [*given, *(weights[i] for i in used)]
        reached = [{place for place, x in enumerate(sources) if id(x) in ids} for ids in under]
        return Backward(graph, saved, [seed for seed, _ in seeds], of_inputs, of_weights, used, reached)


def _run(layer: nn.Module, form: Form, wanted: tuple[str, ...], bucket: int, *tensors: Tensor) -> Any:
    """Returns the layer's result, its cache's updates, its collected outputs and what it leaves in a dict."""
    cache = effects.CacheStandIn()
    arguments = dict(calls.filled_in(form.arguments, iter(tensors), bucket, cache))
    shared = next((value for value in arguments.values() if type(value) is dict), {})
    before = dict(shared)
    with effects.collecting(wanted) as collected:
        out = layer.forward(**arguments)
    return (
        out,
        tuple(cache.updates),
        tuple((name, tuple(found)) for name, found in collected.items() if found),
        effects.new_items(before, shared),
    )


def _rehearse(run: Callable[..., Any], given: list[Tensor], weights: list[Tensor]) -> None:
    """Runs forward and backward outside a graph. Triton tunes a kernel at its first call, which syncs."""
    with capture.for_a_capture():
        if roots := [x for x in tree_leaves(run(*given)) if isinstance(x, Tensor) and x.requires_grad]:
            leaves = [tensor for tensor in given + weights if tensor.requires_grad]
            _gradients(roots, leaves, [*map(torch.zeros_like, roots)])


def _gradients(roots: list[Any], leaves: list[Tensor], seeds: list[Tensor]) -> Sequence[Tensor | None]:
    """Runs backward outside autocast, as a user's own runs."""
    with torch.autocast(seeds[0].device.type, enabled=False):
        return torch.autograd.grad(roots, leaves, seeds, allow_unused=True)


def _assembler(form: Any, places: Iterator[int]) -> Callable[[Sequence[Tensor]], Any]:
    """Returns a function that puts a list's tensors in the slots of this form, in order."""
    if isinstance(form, Slot):
        return itemgetter(next(places))
    if not (form and isinstance(form, tuple)):
        return lambda tensors: form
    parts = [_assembler(item, places) for item in form]
    return lambda tensors: tuple([part(tensors) for part in parts])


def _versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _holders(tensors: list[Tensor]) -> list[int]:
    """Counts the references to each from C++. Autograd adds one if it saves the tensor, or a view of it."""
    bases: list[Any] = [tensor if tensor._base is None else tensor._base for tensor in tensors]
    return [base._use_count() for base in bases]


def _leaves_under(root: GradientEdge) -> set[int]:
    """Returns the ids of the tensors to which a backward from `root` would give gradients."""
    edges: list[Any] = [(root.node, root.output_nr)]
    seen = set(edges)
    for node, output in edges:  # the list grows as the loop finds more
        for edge in projections.edges_from(node, output):
            if edge[0] is not None and edge not in seen:
                seen.add(edge)
                edges.append(edge)
    return {id(node.variable) for node, _ in edges if hasattr(node, "variable")}
