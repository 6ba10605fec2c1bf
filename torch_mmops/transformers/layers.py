"""Norms, gated feed-forward layers and rotary embeddings, each in one kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

import torch_mmops as mm
from torch_mmops.transformers.patches import Method, Patch
from torch_mmops.transformers.wrappers import is_plain, is_plain_linear

_ACTIVATIONS: dict[type, str] = {
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.QuickGELUActivation: "quick_gelu",
}
_LEAST_ROWS_TO_PAD = 512  # with fewer, a copy of the weights costs more than their products


def activation_of(module: Any) -> str | None:
    """Its name in `gated_activation`, if we may do its work."""
    return (
        _ACTIVATIONS.get(type(module))
        if type(module) in _ACTIVATIONS and is_plain(module, type(module))
        else None
    )


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _norm(stock: Method, norm: Any, /, hidden_states: Tensor) -> Tensor:
    weight = norm.weight
    if is_distributed(hidden_states) or is_distributed(weight):
        return stock(norm, hidden_states)
    if weight.dtype != hidden_states.dtype:  # stock's result has the wider of the two
        dtype = torch.promote_types(weight.dtype, hidden_states.dtype)
        hidden_states, weight = hidden_states.to(dtype), weight.to(dtype)
    return mm.rms_norm(hidden_states, weight, norm.variance_epsilon)


def _missing_channels(mlp: Any, x: Tensor) -> int:
    """cuBLAS's fast kernels need rows of whole vectors, which Qwen2.5-VL's 3,420 channels are not."""
    missing = -getattr(mlp.down_proj, "in_features", 0) % 8
    if not (missing and x.is_cuda) or torch.compiler.is_compiling():  # Inductor pads by itself
        return 0
    is_plain_mlp = all(map(is_plain_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)))
    return missing if is_plain_mlp and x.numel() >= _LEAST_ROWS_TO_PAD * x.shape[-1] else 0


def _padded_mlp(mlp: Any, x: Tensor, activation: str, missing: int) -> Tensor:
    def project(linear: nn.Linear) -> Tensor:
        bias = None if linear.bias is None else F.pad(linear.bias, (0, missing))
        return F.linear(x, F.pad(linear.weight, (0, 0, 0, missing)), bias)

    hidden = mm.gated_activation(project(mlp.gate_proj), project(mlp.up_proj), activation)
    return F.linear(hidden, F.pad(mlp.down_proj.weight, (0, missing)), mlp.down_proj.bias)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    act_fn = mlp.act_fn
    activation = activation_of(act_fn)
    if activation and (missing := _missing_channels(mlp, x)):
        return _padded_mlp(mlp, x, activation, missing)
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    if activation is None or gate.dtype != up.dtype or is_distributed(gate):
        return mlp.down_proj(act_fn(gate) * up)
    return mlp.down_proj(mm.gated_activation(gate, up, activation))


def _gated_vision_mlp(mlp: Any, hidden_state: Tensor) -> Tensor:
    return _gated_mlp(mlp, hidden_state)


def _quick_gelu(stock: Method, activation: nn.Module, /, input: Tensor) -> Tensor:
    """Stock takes three kernels. A row of ones stays in the cache."""
    if is_distributed(input) or input.dim() == 0:
        return stock(activation, input)
    return mm.gated_activation(input, input.new_ones(input.shape[-1]).expand_as(input), "quick_gelu")


def turn(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """The results keep the dtype of `q` and `k`."""
    if cos.dtype != q.dtype or cos.dtype != k.dtype:
        wide = torch.promote_types(q.dtype, torch.float32)
        cos, sin = cos.to(wide), sin.to(wide)
    return mm.rotary(q, cos, sin, interleaved), mm.rotary(k, cos, sin, interleaved)


def _turn_halves(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    if cos.dtype != q.dtype:  # stock's results have the wider of the two
        dtype = torch.promote_types(q.dtype, cos.dtype)
        q, k = q.to(dtype), k.to(dtype)
    return turn(q, k, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim))


def _turn_pairs(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    return turn(q, k, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim), interleaved=True)


def turn_patches(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return turn(q, k, cos.unsqueeze(-2), sin.unsqueeze(-2))


_GATED = "gate_proj", "up_proj", "down_proj", "act_fn"
NORM = Patch("norm", ("norm",), wraps={"forward": _norm}, forward_uses=("variance_epsilon", "rsqrt"))
MLP = Patch("gated mlp", ("mlp",), {"forward": _gated_mlp}, forward_uses=_GATED)
VISION_MLP = Patch(
    "gated vision mlp", ("mlp",), {"forward": _gated_vision_mlp}, forward_uses=_GATED, otherwise=MLP
)
QUICK_GELU = Patch("quick GELU", ("mlp",), wraps={"forward": _quick_gelu})
ROTARY = Patch("rotary", ("rotary",), calls={"apply_rotary_pos_emb": _turn_halves})
INTERLEAVED_ROTARY = Patch("interleaved rotary", ("rotary",), calls={"apply_rotary_pos_emb": _turn_pairs})
VISION_ROTARY = Patch("vision rotary", ("rotary",), calls={"apply_rotary_pos_emb_vision": turn_patches})
