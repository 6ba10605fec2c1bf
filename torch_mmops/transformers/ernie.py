"""ERNIE-4.5-VL's mixture of experts, which has one bank for text tokens and one for vision tokens.

Eagerly, the tokens are split by side and each bank sees only its own, at the price of reading two sizes from
the device. Compiled or captured, no shape may depend on the mix: both banks see every token, and take those
of the other side for padding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.experts import run_experts
from torch_mmops.transformers.patching import Patch

_TYPES, _TYPES_POSITION = "moe_mm_token_type_ids", 3  # in the text model's forward
_SIDES = "_mmops_sides"


class Sides(NamedTuple):
    """A batch's text tokens (group 0) and vision tokens (group 1)."""

    plan: mm.RoutePlan
    sizes: list[int]


def _needs_static_shapes(types: Tensor) -> bool:
    return torch.compiler.is_compiling() or (types.is_cuda and torch.cuda.is_current_stream_capturing())


def _read_sides(types: Tensor) -> Sides:
    plan = mm.route_plan(types.flatten().bool(), 2)
    _, text, total = plan.offsets.tolist()
    return Sides(plan, [text, total - text])


def _share_sides(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Reads the sides once for all layers. They ride on a copy of the types, so no module holds state."""
    is_positional = len(args) > _TYPES_POSITION
    types = args[_TYPES_POSITION] if is_positional else kwargs.get(_TYPES)
    if types is None or _needs_static_shapes(types):
        return None
    types = types != 0
    setattr(types, _SIDES, _read_sides(types))
    if is_positional:
        return (*args[:_TYPES_POSITION], types, *args[_TYPES_POSITION + 1 :]), kwargs
    return args, kwargs | {_TYPES: types}


def _run_bank(
    bank: Any, x: Tensor, base: Tensor | None = None, skipped: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    logits, weights, keys = bank.gate(x)
    if skipped is not None:
        keys = keys.masked_fill(skipped, -1)
    return run_experts(bank.experts, x, keys, weights, base), logits


def _run_padded(block: Any, x: Tensor, base: Tensor | None, types: Tensor) -> tuple[Tensor, Tensor]:
    is_vision = types.reshape(-1, 1) != 0
    out, text_logits = _run_bank(block.text_moe, x, base, skipped=is_vision)
    out, vision_logits = _run_bank(block.vision_moe, x, out, skipped=~is_vision)
    return out, torch.where(is_vision, vision_logits, text_logits)


def _run_split(block: Any, x: Tensor, base: Tensor | None, sides: Sides) -> tuple[Tensor, Tensor]:
    # Stock gives idle text experts a gradient of zero, and DDP and FSDP wait for it.
    if sides.sizes[1] == 0 or (sides.sizes[0] == 0 and not torch.is_grad_enabled()):
        return _run_bank(block.vision_moe if sides.sizes[1] else block.text_moe, x, base)
    text, vision = mm.split_rows(x, sides.plan, sides.sizes)
    outs, logits = zip(_run_bank(block.text_moe, text), _run_bank(block.vision_moe, vision), strict=True)
    out = mm.join_rows(list(outs), sides.plan)
    return out if base is None else out + base, mm.join_rows(list(logits), sides.plan)


def _block_forward(
    block: Any, hidden_states: Tensor, moe_mm_token_type_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x, types = hidden_states.flatten(0, 1), moe_mm_token_type_ids
    if types is not None and types.numel() != x.shape[0]:
        expected = tuple(hidden_states.shape[:2])
        raise ValueError(f"expected {_TYPES} to have shape {expected}, but it has {tuple(types.shape)}")
    # The sizes are read before any work is queued, so that the wait is short and the rest overlaps.
    sides = None
    if types is not None and not _needs_static_shapes(types):
        sides = getattr(types, _SIDES, None) or _read_sides(types)
    base = None if block.shared_experts is None else block.shared_experts(hidden_states).flatten(0, 1)
    if types is None:
        out, logits = _run_bank(block.text_moe, x, base)
    elif sides is None:
        out, logits = _run_padded(block, x, base, types)
    else:
        out, logits = _run_split(block, x, base, sides)
    return out.view_as(hidden_states), logits


BLOCK = Patch({"forward": _block_forward})
TEXT_MODEL = Patch(before_forward=_share_sides, forward_uses=(_TYPES,))
