"""The patch that runs a gated delta net, such as Qwen3.5's linear attention, on real tokens only.

Two functions mix its tokens: a short convolution, and the delta rule. Stock's `forward` passes its keywords
on to both. So the patch adds the `Sequences` to those, and its stand-ins for the two start each one afresh.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

import torch_mmops as mm
from torch_mmops.transformers.core import counts, guards, modules, source
from torch_mmops.transformers.core.patch import Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import by_name, parameters_of
from torch_mmops.transformers.layers import lora
from torch_mmops.transformers.sequences import caches, fla, recurrences
from torch_mmops.transformers.sequences.layout import FLASH_ARGUMENTS, Padding, Sequences

KIND = recurrences.KIND

_KEYWORD = "mmops_sequences"
_ON_PADDED_ROWS = "its linear attention runs on padded rows"


def _convolve(
    sequences: Sequences, stock: Method, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """Stands in for the convolution, whose input and result are `[B, channels, S]`."""
    tokens, activation = x.mT.flatten(0, 1), options.get("activation")
    if fla.serves(x) and activation in fla.ACTIVATIONS and options.get("dilation", 1) == 1:
        out = fla.convolve(tokens, weight, bias, activation, sequences)
    else:
        groups = recurrences.in_groups(sequences, tokens)
        out = torch.cat([unpad(stock(rows.mT, weight, bias, **options).mT) for (rows,), unpad in groups])
    return out.unflatten(0, (len(x), -1)).mT


def _scan(
    sequences: Sequences,
    stock: Method,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Stands in for the delta rule. It returns a last state for each sequence, if those are asked for."""
    tokens = [tensor.flatten(0, 1) for tensor in (q, k, v, g, beta)]
    if fla.serves(v):
        out, states = fla.delta_rule(tokens, sequences, **options)
        return out.view_as(v), states
    # A pad whose `g` and `beta` are zero leaves the state as it is.
    results = [(stock(*rows, **options), unpad) for rows, unpad in recurrences.in_groups(sequences, *tokens)]
    out = torch.cat([unpad(rows) for (rows, _), unpad in results]).view_as(v)
    return out, torch.cat([last for (_, last), _ in results]) if options.get("output_final_state") else None


def _stand_in(ours: Method, stock: Method) -> Method:
    plain, over_sequences = source.innermost(stock), torch.compiler.disable(ours)

    def call(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        function = plain if first.is_cpu else stock  # which may be a kernel for GPUs
        if (sequences := kwargs.pop(_KEYWORD, None)) is None:
            return function(first, *args, **kwargs)
        return over_sequences(sequences, function, first, *args, **kwargs)

    return call


_STAND_INS: dict[str, Method] = {"causal_conv1d_fn": _convolve, "torch_chunk_gated_delta_rule": _scan}


def _may_have_a_bias(part: nn.Module) -> bool:
    """An adapter other than LoRA may add one under any name, as PEFT's BEFT does."""
    is_other_adapter = modules.is_wrapper(part) and not lora.is_lora_layer(part)
    return is_other_adapter or part._parameters.get("bias") is not None


def _obstacle(module: nn.Module, padding: Padding | None, cache: Any) -> str | None:
    """Returns the reason why stock's result depends on the pads, if it does.

    Stock zeroes a pad's input, but the pad still takes a step, in which the state decays.
    """
    if padding and padding.pads.between:
        return "it has pads between its tokens: pad at the ends only"
    if padding and padding.pads.after and cache is not None:
        return "its cache must count the pads on the right: pass `use_cache=False`, or pad on the left"
    if padding and padding.pads.before and any(map(_may_have_a_bias, module.modules())):
        return "a bias may give a state to the pads on the left: pad on the right"
    if any(getattr(layer, "record_past", False) for layer in getattr(cache, "layers", ())):
        return "its cache records past states"
    return None


def _forward(stock: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    named = by_name(module, args, kwargs)
    if not isinstance(sequences := named.get("attention_mask"), Sequences):
        return stock(module, *args, **kwargs)
    x = named[first := parameters_of(module)[0]]
    cache_name = next((name for name, value in named.items() if isinstance(value, Cache)), "")
    if reason := _obstacle(module, sequences.padding, named.get(cache_name)):
        counts.record(module, KIND, f"{_ON_PADDED_ROWS}, since {reason}")
        return stock(module, *args, **kwargs)
    if not fla.is_installed():
        counts.record(
            module, KIND, f"{_ON_PADDED_ROWS} without {fla.WANTED}: install that, or our extra `fla`"
        )

    named = {name: value for name, value in named.items() if name not in FLASH_ARGUMENTS}
    if sequences.is_pad is not None:
        named[first] = mm.masked_zero_rows(x[0], sequences.is_pad.to(x.device))[None]
    if cache_name:
        named[cache_name] = caches.RecurrentPrefill(named[cache_name], sequences)
    named["attention_mask"] = None
    if sequences.lengths is not None:
        return stock(module, **named, **{_KEYWORD: sequences})
    row = named[first].flatten(0, 1)[None]
    named[first], sequences = fla.for_a_graph(row, sequences)
    if not fla.serves(x):  # it is a twin, on the CPU
        sequences = sequences._replace(lengths=sequences.offsets.diff().tolist())
    out = stock(module, **named, **{_KEYWORD: sequences})
    return out[:, : row.shape[1]].view(*x.shape[:2], -1)


def check_replay(module: nn.Module, x: Tensor, mask: Any) -> None:
    """Raises `Unfit` unless a graph, which knows no lengths and no pads, can run this call with no cache."""
    if not fla.serves(x):
        raise Unfit(f"its linear attention needs {fla.WANTED}, and a dtype other than float64")
    if not isinstance(mask, Sequences):
        raise Unfit("its linear attention is given stock's mask")
    if len(mask.offsets) - 1 > fla.MOST_IN_A_GRAPH:
        raise Unfit(f"its linear attention has more than {fla.MOST_IN_A_GRAPH} sequences")
    if reason := _obstacle(module, mask.padding, None):
        raise Unfit(reason)


@recipe
def over_sequences() -> Patch:
    """It goes round `recurrences.row_by_row`, to which it leaves the calls that it cannot serve."""
    calls: dict[str, Method] = {name: partial(_stand_in, ours) for name, ours in _STAND_INS.items()}
    return Patch(KIND, wraps={"forward": _forward}, calls=calls)


def fits(module: nn.Module) -> bool:
    """Whether it calls both functions, and they are transformers' own, whose meaning we know."""
    called = {name: value for _, name, value in source.reach(modules.own_class(module)).guards}
    return all(name in called and guards.is_stock(called[name]) for name in _STAND_INS)
