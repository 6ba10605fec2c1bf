"""Runs PEFT's plain LoRA layers as `lora_linear`.

Adapters are added, switched, merged and rescaled at any time, so each call reads the layer's state afresh.
"""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torch_mmops.transformers.core import counts, guards, hooks, modes, modules, settings, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import is_in_force
from torch_mmops.transformers.proof import probe, runner, stubs, twins

KIND = "lora"
SEVERAL = "it has several active adapters"
VARIANT = "its adapter is a variant of LoRA, such as DoRA"
NOT_PLAIN = "a part of it has a hook, is wrapped or sharded, or has a bias; or its scale is a tensor"
OTHER_DTYPES = "its input and its weights have dtypes that our op does not take together"

_WHAT = "a LoRA layer"
_CLASSES = "Linear", "Linear4bit", "Linear8bitLt"
# All that PEFT's `forward` may read of the instance itself.
_STATE = {"base_layer", "lora_A", "lora_B", "lora_dropout", "scaling", "lora_variant"}
_STOCK_DROPOUT = guards.on_stock((nn.Dropout, "forward"), (F, "dropout"), (nn.Identity, "forward"))
_lora = torch.ops.mmops._lora


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float
    dropout: float


def _plain_weight(linear: Any) -> Tensor | None:
    is_plain = hooks.is_plain_linear(linear) and modules.tensor(linear, "bias") is None
    return modules.tensor(linear, "weight") if is_plain else None


def _probability(dropout: Any) -> float | None:
    """Returns the share of its input that a module drops, or None if it may do anything else."""
    if hooks.is_watched(dropout) or not guards.all_hold(_STOCK_DROPOUT):
        return None
    if type(dropout) is nn.Dropout and not dropout.inplace:
        return dropout.p if dropout.training else 0.0
    return 0.0 if type(dropout) is nn.Identity else None


def _running(layer: Any) -> list[str]:
    """Returns the names of the adapters whose terms a call adds."""
    if layer.disable_adapters or layer.merged:
        return []
    known = layer._modules["lora_A"]._modules
    return [name for name in layer.active_adapters if name in known]


def _adapter(layer: Any, name: str) -> Adapter | None:
    parts, scale = layer._modules, layer.scaling[name]
    a, b = _plain_weight(parts["lora_A"]._modules[name]), _plain_weight(parts["lora_B"]._modules[name])
    dropout = _probability(parts["lora_dropout"]._modules[name])
    if a is None or b is None or dropout is None or not isinstance(scale, (int, float)):
        return None
    return Adapter(a, b, float(scale), float(dropout))


def _product_dtype(layer: Any, x: Tensor, adapter: Adapter) -> torch.dtype | None:
    """Returns the dtype in which our op would multiply, or None if PEFT would cast otherwise, or refuse."""
    given, own, device = x.dtype, adapter.a.dtype, x.device.type
    if own != adapter.b.dtype or device not in ("cpu", "cuda"):
        return None
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        return dtype if given in (dtype, torch.float32) and own in (dtype, torch.float32) else None
    is_cast = own == torch.float32 and given in (torch.float16, torch.bfloat16)
    return given if own == given or (is_cast and getattr(layer, "cast_input_dtype_enabled", True)) else None


def _only_casts_back(base: Any, dtype: torch.dtype) -> bool:
    """Whether it is a 4-bit layer that casts its input to `dtype`, and its result back to the input's."""
    is_4_bit = type(base).__name__ == "Linear4bit" and guards.is_by(type(base).forward, ("bitsandbytes",))
    return is_4_bit and base.compute_dtype == dtype


def _over_other_base(base: Any, x: Tensor, adapter: Adapter, dtype: torch.dtype) -> Tensor:
    """Calls a base whose weight we cannot use, such as a quantized one, and adds the adapter's term."""
    if x.dtype != dtype and _only_casts_back(base, dtype):  # QLoRA keeps its activations in float32
        return _over_other_base(base, x.to(dtype), adapter, dtype).to(x.dtype)
    result = base(x)
    if result.dtype == dtype:
        return _lora(x, None, result, *adapter)
    return (result + _lora(x, None, None, *adapter)).to(result.dtype)


def _forward(stock: Method, layer: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if not (names := _running(layer)):
        return stock(layer, *args, **kwargs)  # only the base runs, so nothing is counted
    base = layer._modules["base_layer"]
    if kwargs or len(args) != 1 or not isinstance(x := args[0], Tensor) or x.is_nested:
        reason = counts.OTHER_ARGUMENTS
    elif len(names) > 1:
        reason = SEVERAL
    elif names[0] in layer.lora_variant:
        reason = VARIANT
    elif modules.is_distributed(x):
        reason = counts.DISTRIBUTED
    elif (adapter := _adapter(layer, names[0])) is None or hooks.is_watched(base):
        reason = NOT_PLAIN
    elif (dtype := _product_dtype(layer, x, adapter)) is None:
        reason = OTHER_DTYPES
    elif hooks.is_plain_linear(base):
        return _lora(x, modules.tensor(base, "weight"), modules.tensor(base, "bias"), *adapter)
    else:
        return _over_other_base(base, x, adapter, dtype)
    return counts.stock_path(KIND, reason, stock, layer, args, kwargs)


@recipe
def fused() -> Patch:
    # Inductor fuses PEFT's casts and sums with their neighbours by itself.
    return Patch(KIND, wraps={"forward": _forward}, modes=modes.UNTRACED, replaces=("forward",))


def parts_of(layer: Any, x: Tensor) -> tuple[Any, Adapter | None]:
    """Returns the base and the adapter, if any, that `layer(x)` would run in its dtype, or raises `Unfit`."""
    if is_in_force(layer, fused) and not hooks.is_watched(layer):
        base, names = layer._modules["base_layer"], _running(layer)
        if layer.disable_adapters and layer.merged:
            raise Unfit("its next call unmerges its adapters")
        if not names:
            return base, None
        adapter = (
            _adapter(layer, names[0]) if len(names) == 1 and names[0] not in layer.lora_variant else None
        )
        if adapter and _product_dtype(layer, x, adapter) == x.dtype:
            return base, adapter
    raise Unfit(f"it is not {_WHAT} with one plain adapter")


class _SameMasks(TorchDispatchMode):
    """Makes torch's dropout draw the mask that our op makes of its seed."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seed = torch.tensor(1)
        if op.overloadpacket is torch.ops.aten.randint:
            return seed
        if op.overloadpacket is torch.ops.aten.bernoulli_:
            noise, kept = args
            dropped = torch.ops.mmops._dropped(seed, noise.shape[:-1].numel(), noise.shape[-1], 1 - kept)
            return noise.copy_(~dropped.view(noise.shape))
        return op(*args, **(kwargs or {}))


def _linear(inputs: int, outputs: int, has_bias: bool = False) -> nn.Linear:
    linear = twins.marked(nn.Linear(inputs, outputs, has_bias, device="meta"))
    for name, tensor in modules.tensors(linear).items():
        setattr(linear, name, nn.Parameter(stubs.draw(*tensor.shape) / 4))
    return linear


def _twin(layer: nn.Module, inputs: int, outputs: int, rank: int) -> Any:
    """Returns a layer of this class over a plain base, with an adapter of its own and an idle one."""
    twin: Any = object.__new__(modules.own_class(layer))
    nn.Module.__init__(twin)
    plain = {name: value for name, value in vars(layer).items() if isinstance(value, source.PLAIN)}
    vars(twin).update({name: plain[name] for name in plain.keys() - settings.BOOKKEEPING})
    vars(twin).update(_active_adapter=["own"], _disable_adapters=False, merged_adapters=[], lora_variant={})
    vars(twin).update(scaling={"idle": 3.0, "own": 0.75}, cast_input_dtype_enabled=True)
    twin._modules.update(
        base_layer=_linear(inputs, outputs, has_bias=True),
        lora_A=nn.ModuleDict({name: _linear(inputs, rank) for name in twin.scaling}),
        lora_B=nn.ModuleDict({name: _linear(rank, outputs) for name in twin.scaling}),
        lora_dropout=nn.ModuleDict({name: twins.marked(nn.Dropout(0.25)) for name in twin.scaling}),
    )
    return twins.marked(twin)


def _prove(layer: nn.Module) -> Patch:
    inputs, outputs, rank = 13, 7, 3
    twin, x = _twin(layer, inputs, outputs, rank), stubs.draw(2, 5, inputs)

    def trial(is_training: bool, dtype: torch.dtype, call: Method, x: Tensor) -> list[Tensor]:
        twin.train(is_training).base_layer.to(dtype)
        with _SameMasks():
            return probe.observe(call, x.to(dtype), weights=list(twin.parameters()))

    calls = twin.__call__, probe.under_autocast(twin.__call__)
    trials: list[probe.Trial] = [
        partial(trial, is_training, dtype, call, x)
        for is_training, dtype, call in product((True, False), (torch.float32, torch.bfloat16), calls)
    ]
    trials += [partial(trial, False, torch.float32, calls[0], scale * x[0]) for scale in (2**-12, 2**12)]
    return probe.choose(_WHAT, twin, [fused()], trials)


def is_lora_layer(module: nn.Module) -> bool:
    """Whether it is one of PEFT's LoRA layers over a matrix product."""
    own = modules.own_class(module)
    return own.__name__ in _CLASSES and guards.is_in(own.__module__, ("peft.tuners.lora",))


def recognise(module: nn.Module) -> Found:
    if not is_lora_layer(module):
        return
    own = modules.own_class(module)
    code = source.reach(own)
    guards.check_authors(own, code.guards)
    if unknown := source.names_in(own.forward) & {*vars(module), *module._modules} - _STATE:
        raise Unfit(f"it reads its {min(unknown)}, which {_WHAT} does not")
    yield module, runner.once((_prove, own, code.code), partial(_prove, module))
