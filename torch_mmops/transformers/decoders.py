"""Which language models can run on sequences that lie end to end.

Attention must be all that mixes their tokens, and `position_ids` all that says where a token is.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from torch_mmops.transformers import attention, padding, probe, purity, rotary, source, twins
from torch_mmops.transformers.patches import Foreign, Found, Patch, Unfit, recipe
from torch_mmops.transformers.patching import own_class

_WHAT = "a language model without its padding"
_MASK = "create_causal_mask"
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


def _check_structure(model: Any) -> None:
    """What a short probe would not show, and what it could not name."""
    config = model.config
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
    if _MASK not in source.names_in(own_class(model).forward):
        raise Unfit(f"its forward does not call {_MASK}")
    if unknown := set(source.method_parameters(own_class(model))) - _ARGUMENTS:
        raise Unfit(f"it takes {min(unknown)}, which we cannot unpad")


@recipe
def _unturned(function: str) -> Patch:
    return Patch((), calls={function: lambda stock: lambda q, k, *args, **kwargs: (q, k)})


def _twin(model: nn.Module) -> tuple[Any, list[tuple[nn.Module, Patch]]]:
    """Another tool's norms, MLPs and rotary embeddings may need a GPU. They work token by token."""
    packages = {"torch", "transformers", own_class(model).__module__.partition(".")[0]}

    def stand_in(part: nn.Module) -> nn.Module | None:
        cls = own_class(part)
        is_by_token = cls.__name__.endswith(("Norm", "MLP", "Experts"))
        return twins.Bend() if is_by_token and cls.__module__.partition(".")[0] not in packages else None

    twin, unturned = twins.twin(model, stand_in), []
    for module in filter(attention.is_attention, twin.modules()):
        for link in rotary.functions_of(type(module)):
            try:
                source.check_authors(type(module), [link])
            except Foreign:
                unturned.append((module, _unturned(link[1])))
    return twin, unturned


def _trials(twin: Any) -> Iterator[probe.Trial]:
    mask = torch.tensor([[0, 0, 1, 1, 0, 1], [1, 1, 1, 1, 1, 0]]).bool()
    ids, weights = torch.randint(twins.TOKENS, mask.shape), [twin.get_input_embeddings().weight]

    def real(is_real: Tensor, **arguments: Any) -> list[Tensor]:
        out = twin(input_ids=ids, **arguments)
        caches: list[Any] = [value for value in out.values() if isinstance(value, Cache)]
        held = [part for cache in caches for part in (cache.layers[0].keys, cache.layers[0].values)]
        return [tensor[is_real] for tensor in (out[0], *(part.transpose(1, 2) for part in held))]

    def trial(implementation: str, **arguments: Any) -> list[Tensor]:
        twin.config._attn_implementation_internal = implementation
        is_real = arguments.get("attention_mask", torch.ones_like(mask))
        return probe.observe(partial(real, is_real, **arguments), weights=weights)

    yield partial(trial, "eager", attention_mask=mask, use_cache=False)  # it may do more than the others
    yield partial(trial, "sdpa", attention_mask=mask, position_ids=3 * mask.cumsum(1), use_cache=True)
    yield partial(trial, "sdpa", position_ids=torch.tensor([[0, 1, 0, 1, 2, 3]]), use_cache=False)


@probe.proof()
def _prove(model: nn.Module, stack: tuple[str, str]) -> None:
    twin, unturned = _twin(model)
    form, layers = padding.Form(*stack, twins.settings(twin)), twin.get_submodule(stack[0])
    for layer in layers:  # an index along the sequence may matter only past the probe's length
        layer._compiled_call_impl = partial(_without_indices, layer._compiled_call_impl)
    placed = [(getattr(layer, form.attention), attention.over_sequences(*padding.KINDS)) for layer in layers]
    with probe.patched(unturned):
        expected = probe.Expected(list(_trials(twin)), probe.LOOSE)
        with probe.patched([*placed, (twin, padding.packed(form)), (twin, padding.unpadded(form))]):
            if not attention.take_sequences(layers, form.attention, is_causal=True):
                raise Unfit("its attention has a window, or is not causal")
            try:
                if not expected.is_met():
                    raise Unfit("something other than attention mixes its tokens, or tells their places")
            except (AttributeError, TypeError) as error:
                raise Unfit(f"it uses its mask or its cache outside attention ({error})") from None


def _without_indices(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with purity.Vocabulary(_WHAT, banned={"arange"}):
        return forward(*args, **kwargs)


def _makes_masks(module: nn.Module) -> bool:
    if not isinstance(module, PreTrainedModel):
        return False
    names = source.reach(own_class(module)).names
    return any(
        name.startswith("create_") and "mask" in name and "bidirectional" not in name for name in names
    )


def is_decoder(module: nn.Module) -> bool:
    return any(isinstance(part, nn.ModuleList) for part in module.children()) and _makes_masks(module)


def recognise(module: Any) -> Found:
    if is_decoder(module):
        own = own_class(module)
        source.check_authors(own, [link for link in source.globals_of(own.forward) if link[1] == _MASK])
        _check_structure(module)
        form = padding.Form(*attention.stack_of(module), twins.settings(module))
        parts = [getattr(layer, form.attention) for layer in module.get_submodule(form.layers)]
        for cls in set(map(own_class, parts)):
            source.check_authors(cls, source.reach(cls).links[:1])
        _prove(module, (form.layers, form.attention))
        yield from ((module, padding.packed(form)), (module, padding.unpadded(form)))
        yield from ((part, attention.over_sequences(*padding.KINDS)) for part in parts)
    elif _makes_masks(module) and any(map(is_decoder, module.children())):
        raise Unfit("it makes its language model's masks itself, as for bidirectional spans of images")
