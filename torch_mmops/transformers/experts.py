"""A bank of experts, run as `grouped_mlp`, or else as dispatch, grouped products and combine."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

import torch_mmops as mm
from torch_mmops.transformers import probe, twins
from torch_mmops.transformers.mlp import activation_of
from torch_mmops.transformers.patches import Foreign, Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import is_in_force

NAME = "mmops"
# On patched experts: the config's implementation, for which ours stands in. The config is left alone, since
# other models may share it. A later choice makes this `_OVERRULED`.
_REPLACED = "_mmops_replaced_implementation"
_OVERRULED = False  # None is an implementation: the default one


def multiply(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """Each group of `rows` by its own matrix. Rows past the last group come out as zeros."""
    return torch.ops.mmops._grouped_product(rows.to(matrices.dtype), matrices, offsets)


def _by_output(experts: Any, name: str) -> Tensor:
    """`[G, outputs, inputs]`."""
    matrices = getattr(experts, name)
    return matrices.mT if experts.is_transposed else matrices


def _project(experts: Any, name: str, rows: Tensor, offsets: Tensor, owners: Tensor) -> Tensor:
    out = multiply(rows, _by_output(experts, name).mT, offsets)
    if not experts.has_bias:
        return out
    # Not in place: selective checkpointing may have saved the product.
    return out + mm.gather_rows(getattr(experts, f"{name}_bias"), owners).to(out.dtype)


def _usual_activation(experts: Any) -> str | None:
    """Its name, if the gate is `gated_activation`."""
    is_usual = experts.has_gate and type(experts)._apply_gate is _default_apply_gate
    return activation_of(experts.act_fn) if is_usual and "_apply_gate" not in vars(experts) else None


def _step_by_step(experts: Any, x: Tensor, plan: mm.RoutePlan, has_norm: bool) -> Tensor:
    """The packed rows of the result. Unused ones are finite, so they spoil no gradient of a learned gate."""
    owners: Any = None  # each packed row's expert; -1 keeps the unused ones out of the biases' gradients
    if experts.has_bias or has_norm:
        owners = torch.ops.mmops._segment_ids(plan.offsets, plan.slot.numel())
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    rows = _project(experts, first, mm.dispatch(x, plan), plan.offsets, owners)
    if activation := _usual_activation(experts):
        rows = mm.gated_activation(rows, None, activation)
    else:
        rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = _project(experts, "down_proj", rows, plan.offsets, owners)
    return experts._apply_post_expert_norm(rows, owners.clamp(min=0).long()) if has_norm else rows


def weights_beside(weights: Tensor, rows: Tensor) -> Tensor:
    """Under autocast their dtypes may differ."""
    return weights if weights.dtype == rows.dtype else weights.float()


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts. An index that is negative or past the last names none."""
    plan = mm.RoutePlan(*torch.ops.mmops._local_plan(top_k_index, experts.num_experts))
    has_norm = vars(experts).get("has_post_expert_norm", False)  # transformers 5.17 has no such option
    if not (experts.has_bias or has_norm) and (activation := _usual_activation(experts)):
        gate_up, down = _by_output(experts, "gate_up_proj"), _by_output(experts, "down_proj")
        x = hidden_states.to(down.dtype)
        out = mm.grouped_mlp(x, plan, weights_beside(top_k_weights, x), gate_up, down, activation)
    else:
        rows = _step_by_step(experts, hidden_states, plan, has_norm)
        out = mm.combine(rows, plan, weights_beside(top_k_weights, rows))
    return out.to(hidden_states.dtype)


def _forward_fp8(experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not torch.compiler.is_compiling():
        warnings.warn(f'"{NAME}" does not run quantized experts, so they use "grouped_mm"', stacklevel=1)
    return ALL_FP8_EXPERTS_FUNCTIONS["grouped_mm"](experts, *args, **kwargs)


def is_quantized(experts: nn.Module) -> bool:
    """By its dtypes, or because a library has put a tensor subclass of its own in place of a weight."""
    return any(
        weight.element_size() < 2
        or (type(weight) not in (Tensor, nn.Parameter) and not type(weight).__module__.startswith("torch."))
        for weight in experts._parameters.values()
        if isinstance(weight, nn.Parameter)
    )


def check_unquantized(experts: nn.Module) -> None:
    if is_quantized(experts):
        raise Foreign("its weights are quantized")


def _stands_in(experts: Any) -> bool:
    is_unchanged = vars(experts).get(_REPLACED, _OVERRULED) == experts.config._experts_implementation
    return is_unchanged and not is_quantized(experts)


def takes_padding(module: nn.Module) -> bool:
    """Whether `module`, a bank of experts or an adapter round one, surely runs our code."""
    return any(
        is_in_force(m, standing_in) and "forward" not in vars(m) and _stands_in(m) for m in module.modules()
    )


def _choose(stock: Method, experts: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    return (_forward if _stands_in(experts) else stock)(experts, *args, **kwargs)


def _banks_by_config(model: Any) -> dict[str, list[nn.Module]]:
    """The experts on which ours stands in, by the key of their config in `get_experts_implementation`."""
    configs = {"": model.config} | {key: getattr(model.config, key) for key in model.config.sub_configs}
    banks = [m for m in model.modules() if _REPLACED in vars(m) and _stands_in(m)]
    found = {key: [bank for bank in banks if bank.config is config] for key, config in configs.items()}
    return {key: banks for key, banks in found.items() if banks}


def _get_implementation(stock: Method, model: nn.Module) -> dict[str, str | None]:
    return stock(model) | dict.fromkeys(_banks_by_config(model), NAME)


def _set_implementation(
    stock: Method, model: nn.Module, experts_implementation: str | dict[str, str]
) -> None:
    standing, asked = _banks_by_config(model), experts_implementation
    if isinstance(asked, dict):  # `generate` passes back what it got, which is no new choice
        asked = {key: name for key, name in asked.items() if not (name == NAME and key in standing)}
    stock(model, asked)
    for key, banks in standing.items():
        for bank in banks if isinstance(asked, str) or key in asked else ():
            vars(bank)[_REPLACED] = _OVERRULED


ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _forward_fp8)


@recipe
def standing_in() -> Patch:
    attributes = {_REPLACED: lambda experts: experts.config._experts_implementation}
    return Patch(("experts",), {"forward": _choose}, attributes=attributes, knows=("forward",))


@recipe
def choice() -> Patch:
    wraps: dict[str, Method] = {
        "get_experts_implementation": _get_implementation,
        "set_experts_implementation": _set_implementation,
    }
    return Patch(("experts",), wraps)


def small_sizes(bank: nn.Module, is_transposed: bool) -> dict[int, int]:
    """For a twin. Sizes that are equal in the bank are equal there too."""
    count, *sides = twins.shape_of(twins.tensors(bank)["down_proj"])
    width, hidden = sides if is_transposed else sides[::-1]
    return {count: 4, hidden: 16} | {width: 8, 2 * width: 16}


@probe.proof()
def _prove(bank: Any) -> Patch:
    """The oracle is the class's own code, with inputs that reach a clamp."""
    twin = twins.twin(bank, sizes=small_sizes(bank, bank.is_transposed))
    twin.num_experts, hidden = twin.down_proj.shape[0], twin.down_proj.shape[2 if bank.is_transposed else 1]
    keys, weights, x = (
        twins.draw(5, twin.num_experts).topk(2).indices,
        twins.draw(5, 2),
        twins.draw(5, hidden),
    )
    trials = [
        partial(probe.observe, twin, scale * x, keys, weights, weights=[*twin.parameters()])
        for scale in (1, 1024)
    ]
    return probe.choose("transformers' own experts", twin, [standing_in()], trials, probe.LOOSE)


def recognise(module: nn.Module) -> Found:
    if "down_proj" not in twins.tensors(module) and not type(module).__name__.endswith("Experts"):
        return
    check_unquantized(module)
    if "has_gate" in vars(module):
        yield module, _prove(module)
    else:
        raise Unfit("it does not use transformers' registry of experts")
