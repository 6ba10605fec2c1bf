"""Recognising the language models that can run on sequences which lie end to end.

Attention must be all that mixes their tokens, and `position_ids` all that says where a token is.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from torch_mmops.transformers.core import guards, modules, source
from torch_mmops.transformers.core.patch import Found, Patch, Unfit, recipe
from torch_mmops.transformers.layers import rotary
from torch_mmops.transformers.proof import probe, purity, runner, signatures, stubs, tokenwise, twins
from torch_mmops.transformers.sequences import attention, packing, padding, structure
from torch_mmops.transformers.sequences.layout import MisplacedSequences

KIND = padding.KIND

_WHAT = "a language model without its padding"
_ARGUMENTS = {
    *padding.BY_TOKEN,
    *("attention_mask", "position_ids", "past_key_values", "cache", "use_cache", "deepstack_visual_embeds"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}
_LAYERS = {
    "sliding_attention": "sliding-window attention",
    "chunked_attention": "chunked attention",
    "linear_attention": "linear attention",
    "conv": "convolutions over the sequence",
}
# Their norms, MLPs and experts work token by token, and need a GPU.
_KERNEL_LIBRARIES = "liger_kernel", "apex", "flash_attn", "transformer_engine", "unsloth"


def _check_structure(model: Any) -> None:
    """Looks for what a short probe would not show, or could not name."""
    config, own = model.config, modules.own_class(model)
    has_window = getattr(config, "sliding_window", None) is not None
    for kind in getattr(config, "layer_types", None) or ["sliding_attention"] * has_window:
        if kind != "full_attention":
            raise Unfit(f"it has layers of {_LAYERS.get(kind, kind.replace('_', ' '))}")
    if not getattr(config, "is_causal", True):
        raise Unfit("its attention is not causal")
    for module in model.modules():
        if re.search("dynamic|longrope", str(vars(module).get("rope_type"))):
            raise Unfit("its rotary frequencies depend on the padded length")
        if isinstance(module, nn.Conv1d):
            raise Unfit(f"it has layers of {_LAYERS['conv']}")
    if packing.CAUSAL_MASK not in source.names_in(own.forward):
        raise Unfit(f"its forward does not call {packing.CAUSAL_MASK}")
    if unknown := set(source.method_parameters(own)) - _ARGUMENTS:
        raise Unfit(f"it takes {min(unknown)}, which we cannot unpad")


def _check_parts_without_a_twin(parts: list[Any]) -> None:
    """The twin has stubs for projections, and no adapters."""
    for part in parts:
        if modules.is_wrapper(part):
            tokenwise.check_adapters(part)
        elif modules.features(part):
            tokenwise.check(part)


@recipe
def _without_rotary(function: str) -> Patch:
    """For a twin whose rotary embedding is another tool's kernel. It works token by token."""
    return Patch(None, calls={function: lambda stock: lambda q, k, *args, **kwargs: (q, k)})


def _twin(model: nn.Module) -> tuple[Any, list[tuple[nn.Module, Patch]]]:
    """Returns the twin, and the patches that it needs to run on the CPU at all."""

    def substitute(part: nn.Module) -> nn.Module | None:
        own = modules.own_class(part)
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
    return twin, needed


def _trials(twin: Any) -> Iterator[probe.Trial]:
    mask = torch.tensor([[0, 0, 1, 1, 0, 1], [1, 1, 1, 1, 1, 0]]).bool()
    ids, weights = torch.randint(twins.TOKENS, mask.shape), [twin.get_input_embeddings().weight]

    def results(is_compared: Tensor, **arguments: Any) -> list[Tensor]:
        out = twin(input_ids=ids, **arguments)
        caches: list[Any] = [value for value in out.values() if isinstance(value, Cache)]
        held = [part for cache in caches for part in (cache.layers[0].keys, cache.layers[0].values)]
        return [tensor[is_compared] for tensor in (out[0], *(part.transpose(1, 2) for part in held))]

    def trial(implementation: str, is_compared: Tensor, **arguments: Any) -> list[Tensor]:
        twin.config._attn_implementation_internal = implementation
        return probe.observe(partial(results, is_compared, **arguments), weights=weights)

    with_pad, on_the_right = (
        mask.index_fill(1, torch.tensor(1), True),
        mask.index_fill(1, torch.tensor(0), True),
    )
    # A model's own "eager" attention may do more than the others.
    yield partial(trial, "eager", on_the_right, attention_mask=on_the_right, use_cache=False)
    yield partial(
        trial, "sdpa", with_pad, attention_mask=mask, position_ids=3 * mask.cumsum(1), use_cache=True
    )
    yield partial(_in_training, twin, partial(trial, "sdpa", mask, attention_mask=mask, use_cache=False))
    packed = torch.tensor([[0, 1, 0, 1, 2, 3]])
    yield partial(trial, "sdpa", torch.ones_like(mask), position_ids=packed, use_cache=False)


def _in_training(twin: nn.Module, trial: probe.Trial) -> list[Tensor]:
    with probe.WithoutNoise():
        twin.train()
        results = trial()
    twin.eval()
    return results


def _without_indices(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `forward` with `arange` banned: an index along the sequence may matter only in long rows."""
    with purity.OpFilter(_WHAT, banned={"arange"}):
        return forward(*args, **kwargs)


def _prove_nothing(model: Any, parts: list[Any]) -> None:
    """The `Prover` that a twin gets. It does nothing, or the proof would start another."""


def _probe(model: nn.Module, parts: list[Any]) -> None:
    _check_structure(model)
    modules.find_whole_shapes(model)
    _check_parts_without_a_twin(parts)
    twin, needed = _twin(model)
    form = packing.Form.of(twin)
    for layer in twin.get_submodule(form.stack[0]):
        layer._compiled_call_impl = partial(_without_indices, layer._compiled_call_impl)
    with probe.patched(needed):
        expected = probe.Expected(list(_trials(twin)), probe.LOOSE)
        with probe.patched(_patches(twin, form, _prove_nothing)):
            if reason := attention.obstacle(attention.in_stack(twin, form.stack), is_causal=True):
                raise Unfit(reason)
            try:
                if not expected.is_met():
                    raise Unfit("something other than attention mixes its tokens, or tells their places")
            except (AttributeError, TypeError, MisplacedSequences):
                raise Unfit("it uses its mask or its cache outside attention") from None


def _prove(model: nn.Module, parts: list[Any]) -> None:
    """The `Prover` of a real model. Each call that drops padding runs it, and mostly finds the proof done."""
    runner.once((_probe, signatures.of([model, *parts])), partial(_probe, model, parts))


def _patches(model: nn.Module, form: packing.Form, prove: padding.Prover) -> list[tuple[nn.Module, Patch]]:
    of_attention = attention.over_sequences(packing.KIND, *packing.NEEDED_BY)
    patches = [(model, packing.packed(form)), (model, padding.unpadded(form, prove))]
    return patches + [(part, of_attention) for part in attention.in_stack(model, form.stack)]


def recognise(module: Any) -> Found:
    if structure.is_decoder(module):
        own = modules.own_class(module)
        guards.check_authors(own, [g for g in source.globals_of(own.forward) if g[1] == packing.CAUSAL_MASK])
        guards.check_authors(own, source.reach(own).guards)
        _check_structure(module)
        form = packing.Form.of(module)
        for cls in set(map(modules.own_class, attention.in_stack(module, form.stack))):
            guards.check_authors(cls, source.reach(cls).guards[:1])
        _prove(module, modules.parts_of(module, leaving_out=module.get_input_embeddings()))
        yield from _patches(module, form, _prove)
    elif structure.makes_masks(module) and any(
        structure.is_decoder(modules.unwrapped(m)) for m in module.children()
    ):
        raise Unfit("it makes its language model's masks itself, as for bidirectional spans of images")
