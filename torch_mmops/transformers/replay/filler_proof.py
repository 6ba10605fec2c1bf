"""Proving that filler changes none of a layer's results or gradients, and stays finite itself."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_mmops.transformers.core import modules
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.core.subclasses import patches_of
from torch_mmops.transformers.proof import probe, runner, signatures, stubs, tokenwise, twins
from torch_mmops.transformers.replay import calls, effects
from torch_mmops.transformers.replay.calls import Call
from torch_mmops.transformers.replay.slots import Filling, Layout, Slot, Sort
from torch_mmops.transformers.replay.traits import mixers_in
from torch_mmops.transformers.sequences import attention, delta_rule, places

_TOKENS, _BUCKET = 10, 13
_OFFSETS = 0, 2, _TOKENS // 2, _TOKENS
_TAKE_SEQUENCES = places.padded_columns, delta_rule.over_sequences


class _WithoutRandomChoices(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in op.tags and isinstance(out, Tensor) and out.numel() == 1:
            raise Unfit("it draws a single random number, as for a choice that a graph would freeze")
        return out


def _small(layout: Layout) -> Layout:
    if layout.filling is Filling.AFTER_SEQUENCES:
        return Layout((2, _TOKENS // 2) if layout.joins_rows else layout.filled(_TOKENS), layout.filling)
    return Layout((2, _TOKENS) if layout.filling is Filling.COLUMNS else (_TOKENS, 3), layout.filling)


def _real_part(slot: Slot, tensor: Tensor, layout: Layout) -> Tensor:
    return slot.port(tensor, layout, _BUCKET).real_part(*layout.tokens)


def _draw(slot: Slot, layout: Layout) -> Tensor:
    """Returns a tensor for the slot, with its filler."""
    if slot.sort is Sort.OFFSETS:
        return torch.tensor([*_OFFSETS, _TOKENS], dtype=slot.dtype)
    slot = slot._replace(before=(2, 1)) if slot.sort is Sort.MASK else slot
    dtype = torch.complex64 if slot.dtype.is_complex else torch.float32
    is_real = slot.dtype.is_floating_point or slot.dtype.is_complex
    tensor = torch.full(slot.shape(layout, _BUCKET), slot.filler, dtype=dtype if is_real else slot.dtype)
    real_part = _real_part(slot, tensor, layout)
    if slot.sort is Sort.MASK:
        real_part.copy_(torch.ones_like(real_part).tril())
    elif is_real:
        real_part.copy_(stubs.draw(*real_part.shape))
    return tensor


def _without_filler(slot: Slot, tensor: Tensor, layout: Layout) -> Tensor:
    if slot.sort is Sort.OFFSETS:
        return tensor[: len(_OFFSETS)]
    real_part = _real_part(slot, tensor, layout)
    return real_part.flatten(0, len(layout.shape) - 1) if slot.sort is Sort.FLAT else real_part


def _prove(layer: nn.Module, call: Call) -> None:
    tokenwise.check_parts_without_a_twin(modules.parts_of(layer))
    twin, layout = twins.twin(layer).train(layer.training), _small(call.layout)

    def hidden_states(size: int, *tensors: Tensor) -> Tensor:
        arguments = calls.filled_in(call.form.arguments, iter(tensors), size, effects.CacheStandIn())
        return tree_leaves(twin(**dict(arguments)))[0]

    def with_filler(*tensors: Tensor) -> Tensor:
        out = hidden_states(_BUCKET, *tensors)
        return _real_part(call.form.slots[0], out, layout) + 0 * out.detach().sum()

    def without(*tensors: Tensor) -> Tensor:
        return hidden_states(_TOKENS, *map(partial(_without_filler, layout=layout), call.form.slots, tensors))

    # The twin's mixers must take `Sequences`, or offsets, as the layer's do.
    needed = [
        (of_twin, patch)
        for of_twin, own in zip(mixers_in(twin), mixers_in(layer), strict=True)
        for patch in patches_of(own)
        if attention.REGISTRY in patch.calls or patch.recipe in _TAKE_SEQUENCES
    ]
    tensors = [_draw(slot, layout) for slot in call.form.slots]
    with probe.patched(needed), probe.WithoutNoise(), _WithoutRandomChoices():
        ours, expected = (
            probe.observe(f, *tensors, weights=twin.parameters()) for f in (with_filler, without)
        )
    if not probe.agree(ours, expected, probe.LOOSE):
        raise Unfit("filler would change its results: it mixes tokens, counts them, or divides by zero")


def check(layer: nn.Module, call: Call) -> None:
    """Raises `Unfit` unless calls of this form may be given filler."""
    parts = [layer, *modules.parts_of(layer)]
    key = _prove, signatures.of(parts), layer.training, call.form.arguments, _small(call.layout)
    runner.once(key, partial(_prove, layer, call))
