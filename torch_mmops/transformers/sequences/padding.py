"""`skip_padding`: the patch with which a language model computes a batch's real tokens only.

It embeds the batch, drops the padding, runs stock's `forward` on one long row with `Sequences` as the mask,
and puts the padding back into the outputs. If anything could tell the difference, the call keeps its padding.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_mmops as mm
from torch_mmops.transformers.core import callers, counts, dispatch, hooks, modes, modules, notes
from torch_mmops.transformers.core.patch import Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import by_name, is_in_force
from torch_mmops.transformers.sequences import attention, caches, packing
from torch_mmops.transformers.sequences.layout import Sequences
from torch_mmops.transformers.sequences.plans import Plan, Request

KIND = "skip_padding"
BY_TOKEN = "input_ids", "inputs_embeds", "visual_pos_masks", "moe_mm_token_type_ids"
"""The arguments that have an entry for each token, beside the mask and the positions."""

Prover = Callable[[Any, list[Any]], None]
"""Given a language model and its present parts, raises `Unfit` unless only attention mixes its tokens."""


def _forward(
    form: packing.Form, prove: Prover, stock: Method, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    kwargs = by_name(model, args, kwargs)
    mask, plan = kwargs.get("attention_mask"), _plan(model, kwargs)
    if isinstance(plan, Plan) and plan.is_computed is not None:
        reason = _obstacle_in_outputs(plan, model, kwargs) or _obstacle_in_parts(form, prove, model)
        if reason is None:
            counts.record(model, KIND)
            return _without_padding(plan, stock, model, kwargs)
        plan = reason
    if isinstance(plan, str):
        counts.record(model, KIND, plan, warns=plan != caches.DECODING and _may_be_padded(mask))
        return stock(model, **kwargs)
    # There is no padding. Stock's FlashAttention takes a mask of ones for none, and looks for packed samples.
    counts.record(model, KIND)
    if plan and attention.is_sdpa(model.config) and packing.obstacle_in_layers(form, model) is None:
        kwargs["attention_mask"] = Sequences.of_lengths(plan.lengths, _tokens(kwargs)[0].device)
    return stock(model, **kwargs)


def _may_be_padded(mask: Any) -> bool:
    return isinstance(mask, Tensor) and len(mask) > 1


def _tokens(kwargs: dict[str, Any]) -> list[Tensor]:
    return [kwargs[name] for name in BY_TOKEN if kwargs.get(name) is not None]


def _plan(model: Any, kwargs: dict[str, Any]) -> Plan | str | None:
    """Returns the plan of a call, or the reason to keep its padding, or None if it has no mask."""
    if (mask := kwargs.get("attention_mask")) is None:
        return None
    if reason := packing.obstacle_in_call(model, kwargs):
        return reason
    tokens = _tokens(kwargs)
    if not isinstance(mask, Tensor) or {tensor.shape[:2] for tensor in tokens} != {mask.shape}:
        return "its mask, its tokens and their types are not all `[batch, tokens]`: pass them so"
    if not is_in_force(model, packing.packed):
        return dispatch.CODE_CHANGED
    if (plan := notes.read(mask)) is not None:  # the model round this one has read it with its own sizes
        return plan
    features = kwargs.get("visual_pos_masks")
    request = Request.of(mask.to(tokens[0].device, torch.bool), features, callers.on_the_stack())
    return request.plan(request.flags.cpu())


def _is_eager(model: Any) -> bool:
    return model.config._attn_implementation in ("eager", None)


def _obstacle_in_outputs(plan: Plan, model: Any, kwargs: dict[str, Any]) -> str | None:
    if plan.is_pad is not None and _is_eager(model):
        return 'under "eager" attention, a pad on the left attends to its whole row: use "sdpa"'
    if torch.is_grad_enabled() and kwargs.get("output_hidden_states", model.config.output_hidden_states):
        return "its hidden states must get their gradients: leave `output_hidden_states` off"
    if hooks.has_users_output_hook(model):
        return f"a hook on its {type(model).__name__} would see the padding: remove the hook"
    return None


def _obstacle_in_parts(form: packing.Form, prove: Prover, model: Any) -> str | None:
    """Looks at every part but the embedding, which gets the padded batch."""
    parts = modules.parts_of(model, leaving_out=model.get_input_embeddings())
    if hook := hooks.first_users_hook(parts):
        return f"{hook} would see the batch as one row: remove the hook"
    if reason := attention.obstacle(attention.in_stack(model, form.stack), is_causal=True):
        return reason
    try:
        prove(model, parts)
    except Unfit as unfit:
        return f"it has changed since the patch, and now {unfit}: undo that change"
    return None


def _without_padding(plan: Plan, stock: Method, model: Any, kwargs: dict[str, Any]) -> Any:
    assert plan.is_computed is not None
    if kwargs.get("inputs_embeds") is None:
        kwargs = kwargs | {
            "input_ids": None,
            "inputs_embeds": model.get_input_embeddings()(kwargs["input_ids"]),
        }
    device, size = kwargs["inputs_embeds"].device, sum(plan.lengths)
    mask = plan.is_computed.to(device, non_blocking=True)

    by_token = {name: kwargs[name].to(device) for name in BY_TOKEN if kwargs.get(name) is not None}
    row: dict[str, Any] = {name: mm.masked_select_rows(x, mask, size)[None] for name, x in by_token.items()}
    row["position_ids"] = _unpad_positions(kwargs.get("position_ids"), mask, size)
    row["attention_mask"] = Sequences.of_lengths(
        plan.lengths,
        device,
        slots=mm.repad(torch.arange(1, size + 1, dtype=torch.int32, device=device), mask) - 1,
        is_pad=None if plan.is_pad is None else plan.is_pad.to(device, non_blocking=True),
        is_eager=_is_eager(model),
    )
    outputs = stock(model, **kwargs | row | {"return_dict": True})

    outputs.last_hidden_state = _repad(outputs.last_hidden_state, mask)
    if getattr(outputs, "hidden_states", None) is not None:
        outputs.hidden_states = tuple(None if x is None else _repad(x, mask) for x in outputs.hidden_states)
    if getattr(outputs, "router_logits", None) is not None:
        outputs.router_logits = tuple(_repad_router_logits(logits, mask) for logits in outputs.router_logits)
    return outputs.to_tuple() if kwargs.get("return_dict", model.config.return_dict) is False else outputs


def _unpad_positions(positions: Tensor | None, mask: Tensor, size: int) -> Tensor:
    """Takes `[..., B, S]`, and returns `[..., 1, size]`."""
    if positions is None:  # stock then counts the padding too
        positions = torch.arange(mask.shape[1], device=mask.device)[None]
    by_token = positions.to(mask.device).expand(*positions.shape[:-2], *mask.shape).movedim((-2, -1), (0, 1))
    return mm.unpad(by_token, mask, size)[0].movedim(0, -1).unsqueeze(-2)


def _repad(rows: Tensor, mask: Tensor) -> Tensor:
    """Returns `[B, S, H]`. The filler is neither zero nor constant, so that a head may normalise it."""
    filler = torch.linspace(-1, 1, rows.shape[-1], dtype=rows.dtype, device=rows.device)
    return mm.masked_scatter_rows(filler.expand(*mask.shape, -1), mask.to(rows.device), rows.flatten(0, -2))


def _repad_router_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Returns `[B * S, experts]`, for the routers' loss.

    The layers used `logits` and not this copy, whose gradient is thus only a part of stock's. To ask for that
    gradient is an error.
    """
    padded = _repad(logits, mask).flatten(0, 1)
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
