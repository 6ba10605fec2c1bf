"""`skip_padding` for encoders such as BERT, whose embeddings tell each token its place.

Their layers are in a part of their own, the *body*. The embeddings and the pooler get the padded batch, and
only the body drops the padding. The model gives it the plan as a note on a 4-d mask, which transformers' mask
functions pass on as it is.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.core import callers, counts, guards, modes, modules, notes, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import by_name, parameters_of
from torch_mmops.transformers.proof import probe, runner, signatures, tokenwise, twins
from torch_mmops.transformers.sequences import attention, packing, padding, stacks, structure
from torch_mmops.transformers.sequences.layout import BIDIRECTIONAL, Sequences
from torch_mmops.transformers.sequences.plans import Plan, Request

KIND = padding.KIND

_ARGUMENTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids", "task_type_ids"),
    *("encoder_hidden_states", "encoder_attention_mask", "past_key_values", "cache", "use_cache"),
    *("output_attentions", "output_hidden_states", "return_dict"),
}

Prover = Callable[[Any, list[Any]], frozenset[type]]
"""Given an encoder and its present parts, returns the classes of its attention, or raises `Unfit`."""


def _plan(prove: Prover, model: Any, kwargs: dict[str, Any]) -> Plan | None:
    """Returns None for a batch with no padding. It raises `Unfit` if the padding must be kept."""
    if (mask := kwargs.get("attention_mask")) is None:
        return None
    reason = (
        packing.obstacle_in_call(model, kwargs) if attention.is_sdpa(model.config) else attention.NOT_SDPA
    )
    if reason:
        raise Unfit(reason)
    padding.check_shapes(mask, kwargs)
    request = Request.of(mask.bool(), None, callers.on_the_stack(), structure.is_encoder)
    if (batch := request.batch(request.flags.cpu())).mask.all():
        return None
    if kwargs.get("output_hidden_states", model.config.output_hidden_states):
        raise Unfit("it asks for `output_hidden_states`: leave that off")
    if kwargs.get("encoder_hidden_states") is not None or getattr(model.config, "is_decoder", False):
        raise Unfit("it is used as a decoder")
    parts = padding.unhooked_parts(model, leaving_out=model.get_input_embeddings())
    classes = padding.proved(prove, model, parts)
    if reason := stacks.obstacle((part for part in parts if modules.own_class(part) in classes), None):
        raise Unfit(reason)
    if (plan := batch.plan([BIDIRECTIONAL], None)).pads.before:
        raise Unfit("a pooler may read a pad in the first column: pad on the right")
    return plan


def _forward(prove: Prover, stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = by_name(model, args, kwargs)
    try:
        if plan := _plan(prove, model, kwargs):
            kwargs["attention_mask"] = notes.attach(kwargs["attention_mask"].bool()[:, None, None], plan)
    except Unfit as unfit:
        padding.count_obstacle(model, unfit, kwargs.get("attention_mask"))
    else:
        counts.record(model, KIND)
    return stock(model, **kwargs)


def _forward_of_body(stock: Method, body: Any, /, *args: Any, **kwargs: Any) -> Any:
    named = by_name(body, args, kwargs)
    if not isinstance(mask := named.get("attention_mask"), Tensor) or not (plan := notes.read(mask)):
        return stock(body, *args, **kwargs)
    x = named[first := parameters_of(body)[0]]
    is_token = mask[:, 0, 0].to(x.device)
    named[first] = mm.masked_select_rows(x, is_token, sum(plan.lengths))[None]
    named["attention_mask"] = Sequences.of_lengths(plan.lengths, x.device, pattern=BIDIRECTIONAL)
    outputs = stock(body, **named)
    outputs.last_hidden_state = padding.repad(outputs.last_hidden_state, is_token)
    return outputs


@recipe
def planning(prove: Prover) -> Patch:
    wraps = {"forward": partial(_forward, prove)}
    return Patch(KIND, wraps=wraps, modes=frozenset({modes.EAGER}), relies_on=("forward",))


@recipe
def unpadded_body() -> Patch:
    return Patch(None, wraps={"forward": _forward_of_body}, needed_by=(KIND,), modes=frozenset({modes.EAGER}))


def _attentions(model: Any, parts: list[Any]) -> frozenset[type]:
    """The `Prover` of a twin."""
    return frozenset(map(modules.own_class, filter(attention.is_attention, parts)))


def _patches(model: nn.Module, prove: Prover) -> Iterator[tuple[nn.Module, Patch]]:
    yield from ((model, planning(prove)), (structure.body_of(model), unpadded_body()))
    for part in filter(attention.is_attention, model.modules()):
        yield part, attention.over_sequences(KIND)


def _check_structure(model: Any) -> None:
    """Looks for what a short probe would not show."""
    if unknown := set(source.method_parameters(modules.own_class(model))) - _ARGUMENTS:
        raise Unfit(f"it takes {min(unknown)}, which the probe cannot give it")
    if source.reach(modules.own_class(model)).names & {"or_mask_function", "and_mask_function"}:
        raise Unfit("its mask has an overlay that we do not know")
    if set(structure.mask_functions(model)) - {"create_bidirectional_mask", "create_causal_mask"}:
        raise Unfit("its mask has a window")
    inside = {modules.own_class(part) for part in structure.body_of(model).modules()}
    if any("arange" in source.reach(cls).names for cls in inside if not source.is_library(cls)):
        raise Unfit("its layers number their tokens")
    if getattr(model.config, "is_decoder", False) or not any(map(attention.is_attention, model.modules())):
        raise Unfit("it is a decoder, or does not take its attention from transformers' registry")


def _probe(model: Any, parts: list[Any]) -> frozenset[type]:
    _check_structure(model)
    modules.find_whole_shapes(model)
    tokenwise.check_parts_without_a_twin(parts)
    twin = twins.twin(model)
    mask = torch.tensor([[1, 1, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0]]).bool()
    ids = torch.randint(twins.TOKENS, mask.shape)

    def results() -> list[Tensor]:
        last, *pooled = twin(input_ids=ids, attention_mask=mask, return_dict=True).values()
        return [last[mask], *pooled]

    def trial(is_training: bool) -> list[Tensor]:
        with probe.WithoutNoise():
            return probe.observe(results, weights=[twin.train(is_training).get_input_embeddings().weight])

    expected = probe.Expected([partial(trial, False), partial(trial, True)], probe.LOOSE)
    with probe.patched(_patches(twin, _attentions)):
        stacks.check_only_attention_mixes(expected, "its mask")
    return _attentions(model, parts)


def _prove(model: Any, parts: list[Any]) -> frozenset[type]:
    return runner.once((_probe, signatures.of([model, *parts])), partial(_probe, model, parts))


def recognise(module: Any) -> Found:
    if structure.is_encoder(module):
        own = modules.own_class(module)
        guards.check_authors(own, source.reach(own).guards)
        _prove(module, modules.parts_of(module, leaving_out=module.get_input_embeddings()))
        yield from _patches(module, _prove)
