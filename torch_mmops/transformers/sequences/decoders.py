"""Recognising the language models that can run on sequences which lie end to end.

Attention and recurrences must be all that mixes their tokens, and `position_ids` all that says where a token
is.
"""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from torch_mmops.transformers.core import guards, modules, source
from torch_mmops.transformers.core.patch import Found, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import is_in_force
from torch_mmops.transformers.layers import rotary
from torch_mmops.transformers.proof import probe, purity, runner, signatures, stubs, tokenwise, twins
from torch_mmops.transformers.sequences import (
    attention,
    delta_rule,
    masks,
    packing,
    padding,
    places,
    recurrences,
    stacks,
    structure,
)
from torch_mmops.transformers.sequences.layout import Pattern, Sequences

KIND = padding.KIND

_WHAT = "a language model without its padding"
_WINDOW = 4  # of a twin
_FEW_FEATURES = 4  # such a projection needs no stub, and Gemma 3n clips its weight
# Each layer with random weights multiplies the rounding errors, and a twin of Gemma 4 needs dozens.
_MOST_LAYERS_IN_FLOAT32 = 8
_PATTERNS = "_mmops_patterns"  # an attribute of a twin
_ARGUMENTS = {
    *padding.BY_TOKEN,
    *("attention_mask", "position_ids", "past_key_values", "cache", "use_cache", "deepstack_visual_embeds"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict", packing.KEPT),
}
_OUTPUTS = {
    *padding.OUTPUTS_BY_TOKEN,
    *("past_key_values", "cache", "attentions", "cross_attentions", "rope_deltas", "shared_kv_states"),
}
_SORTS_OF_LAYER = {"full_attention", "sliding_attention", "chunked_attention", "linear_attention", "conv"}
# Their norms, MLPs and experts work token by token, and need a GPU.
_KERNEL_LIBRARIES = "liger_kernel", "apex", "flash_attn", "transformer_engine", "unsloth"


def _check_structure(model: Any) -> None:
    """Looks for what a short probe would not show, or could not name."""
    config, own = model.config, modules.own_class(model)
    if others := set(getattr(config, "layer_types", None) or ()) - _SORTS_OF_LAYER:
        raise Unfit(f"it has layers of {min(others).replace('_', ' ')}")
    for module in model.modules():
        if re.search("dynamic|longrope", str(vars(module).get("rope_type"))):
            raise Unfit("its rotary frequencies depend on the padded length")
    if source.names_in(own.forward).isdisjoint(masks.SQUARE):
        raise Unfit("its forward does not call transformers' functions for its masks")
    if unknown := set(source.method_parameters(own)) - _ARGUMENTS:
        raise Unfit(f"it takes {min(unknown)}, which we cannot unpad")


def _check_outputs(twin: Any) -> None:
    outputs = twin(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False, return_dict=True)
    if unknown := {field.name for field in dataclasses.fields(outputs)} - _OUTPUTS:
        raise Unfit(f"it returns {min(unknown)}, which we cannot pad again")


@recipe
def _without_rotary(function: str) -> Patch:
    """For a twin whose rotary embedding is another tool's kernel. It works token by token."""
    return Patch(None, calls={function: lambda stock: lambda q, k, *args, **kwargs: (q, k)})


@recipe
def _in_plain_pytorch(function: str) -> Patch:
    """For a twin whose function transformers would replace with a kernel of `flash-linear-attention`, say."""
    return Patch(None, calls={function: source.innermost})


def _twin(model: nn.Module) -> tuple[Any, list[tuple[nn.Module, Patch]]]:
    """Returns the twin, and the patches that it needs to run on the CPU at all."""

    def substitute(part: Any) -> nn.Module | None:
        own = modules.own_class(part)
        if own is nn.Linear and max(part.in_features, part.out_features) <= _FEW_FEATURES:
            return twins.twin(part)
        is_by_token = own.__name__.endswith(("Norm", "MLP", "Experts"))
        return (
            stubs.TokenWise()
            if is_by_token and guards.is_in(next(guards.authors(own.forward)), _KERNEL_LIBRARIES)
            else None
        )

    twin, needed = twins.twin(model, substitute), []
    for module in filter(attention.is_attention, twin.modules()):
        for _, name, function in rotary.functions_of(type(module)):
            if guards.is_in(next(guards.authors(function)), _KERNEL_LIBRARIES):
                needed.append((module, _without_rotary(name)))
    for module in filter(recurrences.takes_a_mask, twin.modules()):
        for _, name, function in source.reach(type(module)).guards:
            if _may_be_a_kernel(function):
                needed.append((module, _in_plain_pytorch(name)))
    return twin, needed


def _may_be_a_kernel(function: Any) -> bool:
    """Whether transformers has wrapped it, so as to call another package's kernel if that is installed."""
    code = getattr(source.past_the_hub(function), "__code__", None)
    return "implementation" in getattr(code, "co_freevars", ())


def _trials(twin: Any, is_sdpa: bool) -> Iterator[probe.Trial]:
    at_the_ends = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0]]).bool()
    with_a_hole = torch.tensor([[1, 1, 0, 1, 1, 1, 0, 1], [1, 1, 1, 1, 1, 0, 0, 0]]).bool()
    ids, weights = torch.randint(twins.TOKENS, at_the_ends.shape), [twin.get_input_embeddings().weight]
    form = packing.Form.of(twin)

    def trial(
        mask: Tensor | None, implementation: str = "sdpa", is_training: bool = False, **arguments: Any
    ) -> Any:
        twin.train(is_training).config._attn_implementation_internal = implementation
        is_compared = torch.ones_like(at_the_ends) if mask is None else mask.clone()
        is_compared[:, 1] |= form.is_causal  # the last pad on the left
        call = partial(twin, input_ids=ids, attention_mask=mask, use_cache=False, **arguments)
        with probe.WithoutNoise() if is_training else nullcontext():
            return probe.observe(lambda: call()[0][is_compared], weights=weights)

    @torch.no_grad()
    def next_token() -> list[Tensor]:
        """Shows what a prefill has left in the cache."""
        twin.eval().config._attn_implementation_internal = "sdpa"
        outputs = twin(input_ids=ids, attention_mask=at_the_ends, use_cache=True)
        held = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        mask = F.pad(at_the_ends, (0, 1), value=True)
        return [twin(input_ids=ids[:, :1], attention_mask=mask, use_cache=True, **held)[0]] if held else []

    yield partial(trial, at_the_ends)
    yield partial(trial, at_the_ends, is_training=True)
    yield partial(trial, with_a_hole, position_ids=3 * with_a_hole.cumsum(1))
    yield next_token
    if not is_sdpa:  # a model's own "eager" attention may do more, and its FlashAttention then does too
        yield partial(trial, with_a_hole, "eager")
    if not form.has_recurrence:  # stock's states cross packed samples
        yield partial(trial, None, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]]))


def _watched(patterns: set[Pattern], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a twin's layer, and notes the pattern of its mask.

    Without padding, attention may not number the tokens, though the probe's rows might be too short to show
    it.
    """
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, Sequences) and value.padding]
    patterns.update(sequences.pattern for sequences in given if sequences.pattern)
    has_recurrence = any(is_in_force(part, recurrences.row_by_row) for part in layer.children())
    with purity.OpFilter(_WHAT, banned={"arange"} if given and not has_recurrence else ()):
        return layer.forward(*args, **kwargs)


def _prove_twin(twin: Any, parts: list[Any]) -> frozenset[Pattern]:
    """The `Prover` of a twin: the patterns that its layers have been given so far."""
    return frozenset(vars(twin)[_PATTERNS])


def _probe(model: Any, parts: list[Any]) -> frozenset[Pattern]:
    _check_structure(model)
    modules.find_whole_shapes(model)
    tokenwise.check_parts_without_a_twin(parts)
    twin, needed = _twin(model)
    twins.shrink_windows(twin.config, _WINDOW)
    form, patterns = packing.Form.of(twin), set[Pattern]()
    if len(form.stack.layers_in(twin)) > _MOST_LAYERS_IN_FLOAT32:
        twin.double()
    for layer in form.stack.layers_in(twin):
        layer._compiled_call_impl = partial(_watched, patterns, layer)
    with probe.patched(needed):
        _check_outputs(twin)
        expected = probe.Expected(
            list(_trials(twin, model.config._attn_implementation == "sdpa")), probe.LOOSE
        )
    ours = list(_patches(twin, form, _prove_twin))
    # A function for which a patch of ours stands in runs on the CPU as it is.
    claimed = {(module, name) for module, patch in ours for name in patch.calls}
    needed = [(m, patch) for m, patch in needed if claimed.isdisjoint((m, name) for name in patch.calls)]
    with probe.patched([*needed, *ours]):
        if reason := stacks.obstacle(form.stack.mixers_in(twin), None):
            raise Unfit(reason)
        vars(twin)[_PATTERNS] = patterns
        stacks.check_only_attention_mixes(expected, "its mask or its cache")
    if not model._supports_sdpa and any(pattern.counts_places for pattern in patterns):
        raise Unfit('it has windows, which we serve only under "sdpa", and it does not support that')
    return frozenset(patterns)


def prove(model: Any, parts: list[Any]) -> frozenset[Pattern]:
    """The `Prover` of a real model. Each call that drops padding runs it, and mostly finds the proof done."""
    key = _probe, signatures.of([model, *parts]), model.config._attn_implementation == "sdpa"
    return runner.once(key, partial(_probe, model, parts))


def _patches(
    model: nn.Module, form: packing.Form, prove: padding.Prover
) -> Iterator[tuple[nn.Module, Patch]]:
    yield from ((model, packing.packed(form)), (model, padding.unpadded(form, prove)))
    for part in form.stack.mixers_in(model):
        if not attention.is_attention(part):
            yield part, recurrences.row_by_row()
            if delta_rule.fits(part):
                yield part, delta_rule.over_sequences()
            continue
        yield part, attention.over_sequences(packing.KIND, *packing.NEEDED_BY)
        if places.numbers_its_tokens(part):
            yield part, places.padded_columns()


def recognise(module: Any) -> Found:
    if structure.is_decoder(module):
        own = modules.own_class(module)
        guards.check_authors(own, source.globals_among(own.forward, packing.MASK_FUNCTIONS))
        guards.check_authors(own, source.reach(own).guards)
        _check_structure(module)
        form = packing.Form.of(module)
        for cls in set(map(modules.own_class, form.stack.mixers_in(module))):
            guards.check_authors(cls, source.reach(cls).guards[:1])
        prove(module, modules.parts_of(module, leaving_out=module.get_input_embeddings()))
        yield from _patches(module, form, prove)
