"""Makes each of Llama 4's experts compute its own tokens only.

In stock, every expert computes every token, scaled to zero unless it was chosen. An expert has no bias, so
those rows add nothing.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.core import counts, hooks, modules, source
from torch_mmops.transformers.core.patch import Found, Guard, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import is_in_force
from torch_mmops.transformers.layers import activations
from torch_mmops.transformers.moe import experts
from torch_mmops.transformers.proof import probe, runner, stubs, twins

KIND = experts.KIND
_PARTS = {"router", "experts", "shared_expert"}


def _bank_forward(
    stock: Method, bank: Any, /, hidden_states: Tensor, *, offsets: Tensor | None = None
) -> Tensor:
    if offsets is None:
        return stock(bank, hidden_states)
    rows = experts.multiply(hidden_states, bank.gate_up_proj, offsets)
    return experts.multiply(
        mm.gated_activation(rows, None, activations.name_if_skippable(bank.act_fn) or ""),
        bank.down_proj,
        offsets,
    )


def _takes_packed_rows(block: Any, router: type) -> bool:
    """Whether nothing but our code sees the bank's rows. Other wrappers, and hooks, expect stock's layout."""
    bank = block.experts
    if hooks.has_users_hook(block.router) or hooks.has_users_hook(bank) or not is_in_force(bank, packed):
        return False
    is_wrapped = any("forward" in vars(m) and "_hf_hook" not in vars(m) for m in (block.router, bank))
    if is_wrapped or modules.own_class(block.router) is not router:
        return False
    is_sharded = modules.is_distributed(bank.down_proj) and not modules.is_fsdp_unit(bank)
    return (
        not (is_sharded or experts.is_quantized(bank))
        and activations.name_if_skippable(bank.act_fn) is not None
    )


def _block_forward(
    router: type, stock: Method, block: Any, /, hidden_states: Tensor
) -> tuple[Tensor, Tensor]:
    if not _takes_packed_rows(block, router):
        reason = "its router or its experts are hooked, wrapped, sharded or quantized"
        return counts.stock_path(KIND, reason, stock, block, (hidden_states,), {})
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
    return Patch(KIND, wraps={"forward": _bank_forward}, replaces=("forward",))


@recipe
def routed(router: type, router_code: tuple[Guard, ...]) -> Patch:
    """`router` is the class that was proved to leave all but `top_k` scores zero."""
    wraps = {"forward": partial(_block_forward, router)}
    return Patch(KIND, wraps=wraps, replaces=("forward",), guards=router_code)


@runner.proof()
def _prove(block: Any) -> Patch:
    bank, shared = modules.unwrapped(block.experts), modules.unwrapped(block.shared_expert)
    sizes = experts.small_sizes(bank, is_transposed=True)
    twin = twins.twin(block, lambda part: stubs.TokenWise() if part is shared else None, sizes)
    twin.router.top_k = 2
    if activations.name_if_skippable(twin.experts.act_fn) is None:
        raise Unfit(f"we have no kernel for its activation, {type(bank.act_fn).__name__}")
    x, weights = stubs.draw(2, 3, twin.experts.down_proj.shape[2]), [*twin.parameters()]
    trials = [partial(probe.observe, twin, scale * x, weights=weights) for scale in (1, 64)]
    patch = routed(type(twin.router), tuple(source.reach(type(twin.router)).guards))
    with probe.patched([(twin.experts, packed())]):
        return probe.choose("a mixture of experts", twin, [patch], trials, probe.LOOSE)


def recognise(module: Any) -> Found:
    if set(modules.children(module)) == _PARTS:
        bank: nn.Module = modules.unwrapped(module.experts)
        if set(modules.tensors(bank)) == {"gate_up_proj", "down_proj"} and "has_gate" not in vars(bank):
            experts.check_unquantized(bank)
            yield module, _prove(module)
            yield bank, packed()
