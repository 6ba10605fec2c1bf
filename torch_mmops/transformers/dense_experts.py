"""A mixture in which every expert computes every token, scaled to zero unless it was chosen: Llama 4's.

Patched, each expert computes its own tokens only. It has no bias, so the others added nothing.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers import experts, probe, twins
from torch_mmops.transformers.mlp import activation_of
from torch_mmops.transformers.patches import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import is_in_force
from torch_mmops.transformers.wrappers import has_hooks, is_distributed, is_fsdp_unit

_PARTS = {"router", "experts", "shared_expert"}
_ROUTER = "_mmops_router"  # the `forward` that was proved to leave all but `top_k` scores zero


def _bank_forward(
    stock: Method, bank: Any, /, hidden_states: Tensor, *, offsets: Tensor | None = None
) -> Tensor:
    if offsets is None:
        return stock(bank, hidden_states)
    rows = experts.multiply(hidden_states, bank.gate_up_proj, offsets)
    return experts.multiply(
        mm.gated_activation(rows, None, activation_of(bank.act_fn) or ""), bank.down_proj, offsets
    )


def _takes_packed_rows(block: Any) -> bool:
    """accelerate's wrapper passes them on. Other wrappers, and hooks, expect stock's layout."""
    bank = block.experts
    is_wrapped = any("forward" in vars(m) and "_hf_hook" not in vars(m) for m in (block.router, bank))
    if is_wrapped or has_hooks(block.router) or has_hooks(bank) or not is_in_force(bank, packed):
        return False
    if type(block.router).forward is not vars(block)[_ROUTER]:
        return False
    is_sharded = is_distributed(bank.down_proj) and not is_fsdp_unit(bank)
    return not (is_sharded or experts.is_quantized(bank)) and activation_of(bank.act_fn) is not None


def _block_forward(stock: Method, block: Any, /, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    if not _takes_packed_rows(block):
        return stock(block, hidden_states)
    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)
    weights, keys = scores.topk(block.router.top_k)
    plan = mm.route_plan(keys, scores.shape[1])
    weights = experts.weights_beside(weights, x)
    rows = torch.ops.mmops._scaled_dispatch(x, plan.slot, plan.source, weights, keys.numel())
    rows, shared = block.experts(rows, offsets=plan.offsets), block.shared_expert(x)
    return mm.combine(rows.to(shared.dtype), plan, base=shared), logits


@recipe
def packed() -> Patch:
    return Patch(("experts",), {"forward": _bank_forward}, knows=("forward",))


@recipe
def routed() -> Patch:
    attributes = {_ROUTER: lambda block: type(twins.unwrapped(block.router)).forward}
    return Patch(("experts",), {"forward": _block_forward}, attributes=attributes, knows=("forward",))


@probe.proof()
def _prove(block: Any) -> Patch:
    bank, shared = twins.unwrapped(block.experts), twins.unwrapped(block.shared_expert)
    sizes = experts.small_sizes(bank, is_transposed=True)
    twin = twins.twin(block, lambda part: twins.Bend() if part is shared else None, sizes)
    twin.router.top_k = 2
    if activation_of(twin.experts.act_fn) is None:
        raise Unfit(f"we have no kernel for its activation, {type(bank.act_fn).__name__}")
    x, weights = twins.draw(2, 3, twin.experts.down_proj.shape[2]), [*twin.parameters()]
    trials = [partial(probe.observe, twin, scale * x, weights=weights) for scale in (1, 64)]
    with probe.patched([(twin.experts, packed())]):
        return probe.choose("a mixture of experts", twin, [routed()], trials, probe.LOOSE)


def recognise(module: Any) -> Found:
    if set(twins.children(module)) == _PARTS:
        bank: nn.Module = twins.unwrapped(module.experts)
        if set(twins.tensors(bank)) == {"gate_up_proj", "down_proj"} and "has_gate" not in vars(bank):
            experts.check_unquantized(bank)
            yield module, _prove(module)
            yield bank, packed()
