"""Proving that a graph can stand in for a model's step of decoding.

Note [The trial]
A step is the model's own `forward`, on buffers of ours. Whatever else would change from step to step is a
stand-in that refuses to be read: the mask, the cache, and the prompt's other tensors. So a step that runs to
its end is a function of the buffers and the model alone, as a graph is. The trial, and each capture, run on
rows that have all ended, and so need no page and leave no trace.
"""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_mmops.transformers.core import counts, modules
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.core.subclasses import is_in_force
from torch_mmops.transformers.generation import fused_layers, states
from torch_mmops.transformers.generation.arguments import Arguments
from torch_mmops.transformers.generation.step_cache import Buffers, Layout, StepCache
from torch_mmops.transformers.generation.watching import Watch
from torch_mmops.transformers.sequences import attention, decoders, masks, packing, stacks
from torch_mmops.transformers.sequences.layout import Pattern
from torch_mmops.transformers.sequences.stand_ins import StepMask, Unread

_DRAWS = "a step of its decoding draws random numbers, as dropout does: call `eval()`"
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Program(NamedTuple):
    """How to run a model's step, on buffers of any size."""

    arguments: Arguments
    """Of one row, for their formats."""
    patterns: dict[str, Pattern | None]
    """Of the mask for each sort of layer, if the config has sorts."""
    recurrent: states.States
    """Of one row, likewise."""
    layouts: dict[int, Layout]
    """By the index of each layer of the cache that has keys."""
    fused: dict[int, Any]
    """As in `StepCache`."""

    def buffers(self, rows: int, columns: int) -> Buffers:
        return Buffers(self.arguments.by_row, self.recurrent, len(self.arguments.windows), rows, columns)

    def cache(self, buffers: Buffers) -> StepCache:
        return StepCache(buffers, self.arguments.windows, self.fused)

    def forward(self, model: Any, cache: StepCache) -> Tensor:
        """Runs a step, and returns its logits as `[rows, classes]`."""
        arguments, mask = self.arguments, StepMask("mask", cache.attend)
        # A mask for each sort of layer is what `generate` passes with a static cache.
        by_sort = {sort: pattern and mask.under(pattern) for sort, pattern in self.patterns.items()}
        given = arguments.constants | {name: Unread(name) for name in arguments.unread} | cache.buffers.inputs
        outputs = model(**given, **{arguments.cache: cache}, attention_mask=by_sort or mask, return_dict=True)
        cache.buffers.advance()
        return outputs.logits[:, -1]

    def run(self, model: Any, buffers: Buffers) -> Tensor:
        with counts.paused():  # the trial has counted what a step leaves to stock
            return self.forward(model, self.cache(buffers))


class _WithoutDraws(TorchDispatchMode):
    """Raises `Unfit` before an op would move the generator."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attention has that tag whatever its dropout, which `stacks.obstacle` has found to be off.
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
            raise Unfit(_DRAWS)
        return op(*args, **(kwargs or {}))


class _Replayable(TorchDispatchMode):
    """Raises `Unfit` at an op that a replay would not repeat as stock does."""

    def __init__(self, device: torch.device, unwatched: Iterable[Tensor]) -> None:
        super().__init__()
        self.device, self.unwatched = device, set(map(id, unwatched))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unfit(_DRAWS)
        if op.namespace not in ("aten", "prim", "mmops"):  # its kernel may sync, or take another stream
            raise Unfit(f"a step of its decoding runs {op.name()}, which we do not know to be captured")
        is_gather = op is torch.ops.aten.index.Tensor and all(x.dtype != torch.bool for x in tensors[1:])
        has_sync = not (is_gather or _READS_VALUES.isdisjoint(op.tags))
        is_upload = op is torch.ops.aten.lift_fresh.default and not tensors[0].is_cpu
        if has_sync or is_upload or any(x.dim() and x.device != self.device for x in tensors):
            raise Unfit(f"a step of its decoding waits for the host, in {op.overloadpacket.__name__}")
        if not self.unwatched.isdisjoint(map(id, tensors)):
            raise Unfit("a step of its decoding reads what the prompt has left on the model")
        return op(*args, **(kwargs or {}))


def _check_language_model(model: Any) -> None:
    if not is_in_force(model, packing.packed):
        raise Unfit("its language model is not patched, or its code has changed: call `patch` again")
    if not attention.is_ordinary(model.config):
        raise Unfit(attention.REPLACED)
    if reason := stacks.obstacle(filter(attention.is_attention, model.modules()), None):
        raise Unfit(reason)
    decoders.prove(model, modules.parts_of(model, leaving_out=model.get_input_embeddings()))


def _check_rows_are_apart(program: Program, model: Any) -> None:
    """A graph has filler rows, and drops those that end. The language model's proof covers only itself."""
    logits = []
    for ids in [0, 1], [0, 0], [1, 1]:
        buffers = program.buffers(2, 1)
        buffers.inputs["input_ids"].copy_(torch.tensor(ids, device="cpu")[:, None])
        logits.append(program.run(model, buffers).float())
    beside_its_like = torch.stack([logits[1][0], logits[2][1]])
    if not torch.allclose(logits[0], beside_its_like, rtol=1e-3, atol=1e-5, equal_nan=True):
        raise Unfit("the logits of one row depend on the others")


def prove(model: Any, language_model: Any, arguments: Arguments, watch: Watch) -> Program:
    """Returns the program of the model's step for such arguments, or raises `Unfit`."""
    has_users_code = watch.check(model, arguments.device)
    _check_language_model(language_model)
    one_row = arguments._replace(by_row={name: x[..., :1, :].clone() for name, x in arguments.by_row.items()})
    with counts.paused(), _WithoutDraws():
        recurrent = states.of_one_row(language_model, arguments.cache, arguments.device)
    program = Program(one_row, masks.patterns_by_sort(language_model.config), recurrent, {}, {})

    cache, offered = program.cache(program.buffers(2, 1)), []  # a size of one would broadcast
    written = states.tensors(cache.buffers.states)
    cache.offer = lambda *call: offered.append(call)
    try:
        with _Replayable(arguments.device, watch.unwatched(model)):
            program.forward(model, cache)
    finally:
        del cache.offer  # the calls hold the cache, and a cycle would keep the model's weights
    if cache.layouts.keys() != cache.windows.keys():
        raise Unfit("its layers do not each have a layer of the cache")
    if not (watch.holds(model) and all(map(operator.is_, states.tensors(cache.buffers.states), written))):
        raise Unfit("a step of its decoding changes the model, or replaces a tensor of its cache")
    if has_users_code:
        _check_rows_are_apart(program, model)
    layouts = {index: cache.layouts[index] for index in cache.windows}
    return program._replace(layouts=layouts, fused=fused_layers.plan(cache, offered))
