"""The patch with which `generate()` decodes from a paged cache, and the calls that it leaves to stock.

It stands in for `_sample`, transformers' loop for greedy search and for sampling. All is decided before the
prefill, which is the model's own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from torch_mmops.transformers.core import counts, guards, modes, modules
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.generation import (
    fused_layers,
    in_step,
    prompts,
    running_ahead,
    sampling,
    states,
)
from torch_mmops.transformers.generation.arguments import Arguments, Call, of_first_step
from torch_mmops.transformers.generation.batches import Batch
from torch_mmops.transformers.generation.steps import Runner, Runners, reason_for
from torch_mmops.transformers.sequences import decoders, stacks, structure

KIND = "generate"
_RUNNERS = "_mmops_runners"  # an attribute of the model
_OTHER_LOOPS = {"_beam_search": "it searches with beams", "_assisted_decoding": "it has an assistant"}


def _obstacle_in_mask(runner: Runner, mask: Tensor | None) -> str | None:
    """A window counts the pads between two tokens, which the pages leave out."""
    if mask is None or not any(layout.pattern.counts_places for layout in runner.program.layouts.values()):
        return None
    has_late_pad = (mask[:, :-1].bool() & ~mask[:, 1:].bool()).any()
    return "it has windows, and pads after a token: pad on the left" if has_late_pad else None


def _prefill(
    model: Any, runner: Runner, arguments: Arguments, call: Call, kwargs: dict[str, Any]
) -> tuple[Tensor, Batch | None]:
    """Returns the logits of each sequence's first token, and the batch, unless stock must go on with it."""
    ids, distinct, samples = prompts.Prompts.of(call.input_ids, kwargs)
    outputs = model._prefill(ids, call.generation_config, dict(distinct))
    logits = outputs.logits[:, -1].repeat_interleave(samples, 0)  # a view might keep every place's logits
    cache, mask = kwargs[arguments.cache], distinct.get("attention_mask")
    if mask is None:
        mask = torch.ones(len(ids), cache.get_seq_length(), dtype=torch.bool, device=ids.device)
    is_whole = all(cache.layers[index].get_seq_length() == mask.shape[1] for index in runner.program.layouts)
    is_as_tried = states.formats(states.of(cache)) == states.formats(runner.program.recurrent)
    if outputs.get(arguments.cache) is cache and is_whole and is_as_tried:
        return logits, Batch(model, runner, cache, mask.to(ids.device, torch.bool), samples, arguments.by_row)
    kwargs[arguments.cache] = cache = outputs[arguments.cache]
    cache.reorder_cache(torch.arange(len(logits), device=ids.device) // samples)
    return logits, None


def _decode(
    stock: Method, model: Any, runner: Runner, arguments: Arguments, call: Call, kwargs: dict[str, Any]
) -> Any:
    ids, processors, criteria, config, _, streamer = call
    logits, batch = _prefill(model, runner, arguments, call, kwargs)
    counts.record(model, KIND, None if batch else "its prefill does not cache its prompts as they are")
    rules = sampling.Rules.of(processors, criteria, config, logits, ids.shape[1])
    if batch and rules and not config.return_dict_in_generate:
        tokens = running_ahead.decode(batch, logits, ids, rules, config._pad_token_tensor, streamer)
        if tokens.shape[1] > ids.shape[1] + 1:
            criteria(tokens[:, :-1], None)  # it warns of a length past the model's own
        return tokens
    are_scores_private = sampling.are_transformers_own(processors)
    may_change = not (are_scores_private and sampling.are_transformers_own(criteria))
    proxy = in_step.Proxy(KIND, model, logits, batch, may_change)
    has_pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    if has_pads and are_scores_private and not config.return_dict_in_generate:
        call = call._replace(stopping_criteria=proxy.dropping_ended_rows(criteria))
    result = stock(proxy, *call, **kwargs)
    if config.return_dict_in_generate:
        proxy.leave_the_pages()
    return result


def _sample(path: str, stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`path` is that of the language model."""
    call = Call(*args, **{name: kwargs.pop(name) for name in Call._fields if name in kwargs})
    runners = vars(model)[_RUNNERS] = vars(model).get(_RUNNERS) or Runners()
    try:
        arguments = of_first_step(model, call, kwargs)
        runner = runners.take(model, path, arguments)
    except Exception as error:  # a model's code may do anything with a stand-in
        reason: str | None = reason_for(error)
    else:
        try:
            if not (reason := runner.refusal or _obstacle_in_mask(runner, kwargs.get("attention_mask"))):
                return _decode(stock, model, runner, arguments, call, kwargs)
        finally:
            runners.give_back(runner)
    counts.record(model, KIND, reason)
    return stock(model, *call, **kwargs)


def _other_loop(reason: str, stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return counts.stock_path(KIND, reason, stock, model, args, kwargs)


@recipe
def paged(path: str) -> Patch:
    others = {name: partial(_other_loop, reason) for name, reason in _OTHER_LOOPS.items()}
    return Patch(
        KIND,
        wraps={"_sample": partial(_sample, path), **others},
        special_methods={prompts.EXPAND: prompts.expand},
        attributes={_RUNNERS: lambda model: None},
        modes=frozenset({modes.EAGER}),
    )


def recognise(module: nn.Module) -> Found:
    """Looks for a model that generates, from one language model that could skip its padding."""
    if not isinstance(module, GenerationMixin) or not isinstance(module, PreTrainedModel):
        return
    inside, method = dict(module.named_modules()), modules.own_class(module).generate
    is_usual = guards.is_by(method, ("torch", "transformers.generation", "transformers.utils"))
    if not is_usual and sum(isinstance(part, GenerationMixin) for part in inside.values()) > 1:
        return  # its `generate` calls that of its part
    paths = [path for path, part in inside.items() if structure.is_decoder(part)]
    if len(paths) != 1 or module.config.is_encoder_decoder:
        raise Unfit("it does not decode with one language model")
    decoder = inside[paths[0]]
    try:
        list(decoders.recognise(decoder))
    except Unfit as unfit:
        raise Unfit(f"its language model cannot take a paged cache: {unfit}") from None
    yield module, paged(paths[0])
    yield from ((layer, fused_layers.fusable(KIND)) for layer in stacks.Stack.of(decoder).layers_in(decoder))
