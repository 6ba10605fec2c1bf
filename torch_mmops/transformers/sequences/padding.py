"""`skip_padding`: the patch with which a language model computes a batch's real tokens only.

It embeds the batch, drops the padding, runs stock's `forward` on one long row with `Sequences` as the mask,
and puts the padding back into the outputs. If anything could tell the difference, the call keeps its padding.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

import torch_mmops as mm
from torch_mmops.transformers.core import callers, counts, dispatch, hooks, modes, modules, notes
from torch_mmops.transformers.core.patch import Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import by_name, is_in_force, parameters_of
from torch_mmops.transformers.sequences import attention, caches, masks, packing, plans, stacks
from torch_mmops.transformers.sequences.layout import Padding, Pattern, Sequences
from torch_mmops.transformers.sequences.plans import Batch, Plan, Request

KIND = "skip_padding"
BY_TOKEN = "input_ids", "inputs_embeds", "visual_pos_masks", "moe_mm_token_type_ids", "per_layer_inputs"
"""The arguments that have an entry for each token, beside the mask and the positions."""
OUTPUTS_BY_TOKEN = "last_hidden_state", "hidden_states", "router_logits"

_Proved = TypeVar("_Proved")
Prover = Callable[[Any, list[Any]], frozenset[Pattern]]
"""Given a language model and its present parts, returns the patterns of its masks.

It raises `Unfit` unless only its mixers mix its tokens.
"""


def _forward(
    form: packing.Form, prove: Prover, stock: Method, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    kwargs = by_name(model, args, kwargs)
    given = kwargs.get("attention_mask")
    deferred = masks.deferred_in(given)
    mask = deferred[0].padding_mask if deferred and masks.are_all(given, masks.Deferred) else given
    plan, ours = None, None
    try:
        if mask is None:
            _check_recurrences(form, model, kwargs)
        elif (batch := _read(mask, model, kwargs)).mask.all():
            ours = _whole_rows(batch, form, model, kwargs)
        else:
            plan = _plan(batch, deferred, form, prove, model, kwargs)
    except Unfit as unfit:
        count_obstacle(model, unfit, mask)
    else:
        counts.record(model, KIND)
    if plan:
        return _without_padding(plan, mask, stock, model, kwargs)
    if ours is not None or deferred:
        kwargs["attention_mask"] = masks.with_each(given, lambda each: each.make()) if ours is None else ours
    return stock(model, **kwargs)


def count_obstacle(model: Any, unfit: Unfit, mask: Any) -> None:
    """Counts a call that keeps its padding. It warns if the batch may be packed or padded."""
    loses_speed = str(unfit) not in (caches.DECODING, packing.SLICED)
    warns = loses_speed and (mask is None or (isinstance(mask, Tensor) and len(mask) > 1))
    counts.record(model, KIND, str(unfit), warns=warns)


def _check_recurrences(form: packing.Form, model: Any, kwargs: dict[str, Any]) -> None:
    """Raises `Unfit` if samples may be packed, and a state would run from one into the next as in stock."""
    if form.has_recurrence and kwargs.get("position_ids") is not None and caches.cache_in(kwargs) is None:
        reason = None if attention.is_sdpa(model.config) else attention.NOT_SDPA
        reason = reason or packing.obstacle_in_call(model, kwargs) or packing.obstacle_in_layers(form, model)
        if reason:
            raise Unfit(f"its packed samples, if any, would share a recurrent state, since {reason}")


def _tokens(kwargs: dict[str, Any]) -> list[Tensor]:
    return [kwargs[name] for name in BY_TOKEN if kwargs.get(name) is not None]


def check_shapes(mask: Any, kwargs: dict[str, Any]) -> None:
    if not isinstance(mask, Tensor) or {tensor.shape[:2] for tensor in _tokens(kwargs)} != {mask.shape}:
        raise Unfit("its mask, its tokens and their types are not all `[batch, tokens]`: pass them so")


def _read(mask: Any, model: Any, kwargs: dict[str, Any]) -> Batch:
    """Returns what the host must know of the batch. It raises `Unfit` if the call cannot run on sequences."""
    if reason := packing.obstacle_in_call(model, kwargs):
        raise Unfit(reason)
    check_shapes(mask, kwargs)
    if not is_in_force(model, packing.packed):
        raise Unfit(dispatch.CODE_CHANGED)
    if isinstance(batch := notes.read(mask), Batch):  # the model round this one has read it
        return batch
    features = kwargs.get("visual_pos_masks")
    request = Request.of(mask.to(_tokens(kwargs)[0].device, torch.bool), features, callers.on_the_stack())
    return request.batch(request.flags.cpu())


def _masks_for(sequences: Sequences, given: Any, row_length: int) -> Any:
    """Returns what to pass as the mask: `sequences`, under the pattern of each mask that was deferred."""

    def under(deferred: masks.Deferred) -> Sequences:
        pattern, spans = deferred.wanted.pattern, deferred.wanted.spans
        if spans is not None:
            spans, padding = spans.to(sequences.offsets.device), sequences.padding
            spans = (
                mm.masked_select_rows(spans, padding.is_computed, row_length) if padding else spans.flatten()
            )
        return sequences.under(pattern)._replace(spans=spans)

    return masks.with_each(given, under) if masks.deferred_in(given) else sequences


def _whole_rows(batch: Batch, form: packing.Form, model: Any, kwargs: dict[str, Any]) -> Any:
    """Returns our mask for a batch with no padding, or None if stock's is to be used.

    Stock's FlashAttention takes a mask of ones for none, and then looks for packed samples.
    """
    if not attention.is_sdpa(model.config) or packing.obstacle_in_layers(form, model):
        return None
    given, (rows, length) = kwargs["attention_mask"], batch.mask.shape
    plans.check_spans([each.wanted for each in masks.deferred_in(given)], batch.mask)
    return _masks_for(Sequences.of_lengths([length] * rows, _tokens(kwargs)[0].device), given, length)


def _is_eager(model: Any) -> bool:
    return model.config._attn_implementation in ("eager", None)


def _plan(
    batch: Batch,
    deferred: list[masks.Deferred],
    form: packing.Form,
    prove: Prover,
    model: Any,
    kwargs: dict[str, Any],
) -> Plan:
    """Returns the plan for a padded batch, or raises `Unfit` if anything would miss the padding."""
    if torch.is_grad_enabled() and kwargs.get("output_hidden_states", model.config.output_hidden_states):
        raise Unfit("its hidden states must get their gradients: leave `output_hidden_states` off")
    if kwargs.get("return_shared_kv_states") or kwargs.get("shared_kv_states") is not None:
        raise Unfit("it shares its keys and values with its caller")
    wanted, is_sdpa = [each.wanted for each in deferred], attention.is_sdpa(model.config)
    patterns = _patterns_of_parts(form, prove, model, kwargs) | {each.pattern for each in wanted}
    if not is_sdpa and (any(p.counts_places for p in patterns) or any(w.spans is not None for w in wanted)):
        raise Unfit('we serve its windows or spans only under "sdpa": use that')
    plan = batch.plan(patterns, plans.check_spans(wanted, batch.mask))
    if plan.is_pad is not None and _is_eager(model):
        raise Unfit('under "eager" attention, a pad on the left attends to its whole row: use "sdpa"')
    return plan


def unhooked_parts(model: Any, leaving_out: Any) -> list[Any]:
    """Returns the model's parts but one. It raises `Unfit` if a user's hook would miss the padding."""
    if hooks.has_users_output_hook(model):
        raise Unfit(f"a hook on its {type(model).__name__} would see the padding: remove the hook")
    parts = modules.parts_of(model, leaving_out=leaving_out)
    if hook := hooks.first_users_hook(parts):
        raise Unfit(f"{hook} would see the batch as one row: remove the hook")
    return parts


def proved(prove: Callable[[Any, list[Any]], _Proved], model: Any, parts: list[Any]) -> _Proved:
    """Runs a proof that held when the model was patched."""
    try:
        return prove(model, parts)
    except Unfit as unfit:
        raise Unfit(f"it has changed since the patch, and now {unfit}: undo that change") from None


def _needs_its_ids(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is given ids that it embeds once more for each layer, as Gemma 3n does."""
    return kwargs.get("input_ids") is not None and "per_layer_inputs" in parameters_of(model)


def _patterns_of_parts(
    form: packing.Form, prove: Prover, model: Any, kwargs: dict[str, Any]
) -> frozenset[Pattern]:
    """Checks every part but the embedding, which mostly gets the padded batch."""
    embedding = model.get_input_embeddings()
    parts = unhooked_parts(model, leaving_out=embedding)
    if _needs_its_ids(model, kwargs) and hooks.has_users_hook(embedding):
        raise Unfit("a hook on its embedding would see the batch as one row: remove the hook")
    # FlashAttention goes by the module's `is_causal`, and the others by the mask.
    goes_by_mask = _is_eager(model) or attention.is_sdpa(model.config)
    if reason := stacks.obstacle(form.stack.mixers_in(model), None if goes_by_mask else form.is_causal):
        raise Unfit(reason)
    return proved(prove, model, parts)


def _without_padding(plan: Plan, stocks_mask: Any, stock: Method, model: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("inputs_embeds") is None and not _needs_its_ids(model, kwargs):
        kwargs = kwargs | {
            "input_ids": None,
            "inputs_embeds": model.get_input_embeddings()(kwargs["input_ids"]),
        }
    device, size = _tokens(kwargs)[0].device, sum(plan.lengths)
    mask = plan.is_computed.to(device, non_blocking=True)
    slots = mm.repad(torch.arange(1, size + 1, dtype=torch.int32, device=device), mask) - 1
    sequences = Sequences.of_lengths(
        plan.lengths,
        device,
        padding=Padding(stocks_mask, mask, slots, plan.pads),
        is_pad=None if plan.is_pad is None else plan.is_pad.to(device, non_blocking=True),
        is_eager=_is_eager(model),
    )
    by_token = {name: kwargs[name].to(device) for name in BY_TOKEN if kwargs.get(name) is not None}
    row: dict[str, Any] = {name: mm.masked_select_rows(x, mask, size)[None] for name, x in by_token.items()}
    row["position_ids"] = _unpad_positions(kwargs.get("position_ids"), mask, size)
    row["attention_mask"] = _masks_for(sequences, kwargs["attention_mask"], size)
    outputs = stock(model, **kwargs | row | {"return_dict": True})

    outputs.last_hidden_state = repad(outputs.last_hidden_state, mask)
    if getattr(outputs, "hidden_states", None) is not None:
        outputs.hidden_states = tuple(None if x is None else repad(x, mask) for x in outputs.hidden_states)
    if getattr(outputs, "router_logits", None) is not None:
        outputs.router_logits = tuple(_repad_router_logits(logits, mask) for logits in outputs.router_logits)
    return outputs.to_tuple() if kwargs.get("return_dict", model.config.return_dict) is False else outputs


def _unpad_positions(positions: Tensor | None, mask: Tensor, size: int) -> Tensor:
    """Takes `[..., B, S]`, and returns `[..., 1, size]`."""
    if positions is None:  # stock then counts the padding too
        positions = torch.arange(mask.shape[1], device=mask.device)[None]
    by_token = positions.to(mask.device).expand(*positions.shape[:-2], *mask.shape).movedim((-2, -1), (0, 1))
    return mm.unpad(by_token, mask, size)[0].movedim(0, -1).unsqueeze(-2)


def repad(rows: Tensor, mask: Tensor) -> Tensor:
    """Returns `[B, S, H]`. The filler is neither zero nor constant, so that a head may normalise it."""
    if rows.dim() > 3:  # Gemma 3n's layers have several streams
        return torch.stack([repad(stream, mask) for stream in rows])
    filler = torch.linspace(-1, 1, rows.shape[-1], dtype=rows.dtype, device=rows.device)
    return mm.masked_scatter_rows(filler.expand(*mask.shape, -1), mask.to(rows.device), rows.flatten(0, -2))


def _repad_router_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Returns `[B * S, experts]`, for the routers' loss.

    The layers used `logits` and not this copy, whose gradient is thus only a part of stock's. To ask for that
    gradient is an error.
    """
    padded = repad(logits, mask).flatten(0, 1)
    if padded.requires_grad:
        check = partial(_refuse_a_partial_gradient, weakref.ref(padded))
        padded.register_hook(check)
        logits.register_hook(check)
    return padded


def _refuse_a_partial_gradient(reference: Callable[[], Any], gradient: Tensor) -> None:
    if (copy := reference()) is None:
        return
    # If backward reaches the copy and stops there, then `autograd.grad` is after its gradient.
    will_run = torch._C._will_engine_execute_node
    is_an_input = will_run(copy.grad_fn) and not will_run(copy.grad_fn.next_functions[0][0])
    if is_an_input or copy.retains_grad or len(copy._backward_hooks) > 1:
        raise RuntimeError(
            "under skip_padding, `router_logits` are copies, which lack the gradient that comes through the "
            "experts. Ask for `output_hidden_states` too, so that the call keeps its padding."
        )


@recipe
def unpadded(form: packing.Form, prove: Prover) -> Patch:
    return Patch(KIND, wraps={"forward": partial(_forward, form, prove)}, modes=frozenset({modes.EAGER}))
