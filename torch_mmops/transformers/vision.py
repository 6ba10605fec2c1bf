"""The vision towers that take images of any size: their positions, attention and patch embedding."""

import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers import attention, layers
from torch_mmops.transformers.patches import Method, Patch
from torch_mmops.transformers.patching import patches_of

# What a tower takes ready-made, rather than compute it in a loop over the images.
_READY_MADE = {"position_ids", "cu_seqlens", "max_seqlen", "window_index", "interp_indices"}
Sizes = list[list[int]]


def _frames(tower: Any, grids: Tensor, sizes: Sizes, patches: int) -> dict[str, Any]:
    return {
        "position_ids": mm.patch_positions(grids, patches, tower.spatial_merge_size),
        "cu_seqlens": mm.frame_offsets(grids, sum(t for t, _, _ in sizes)),
        "max_seqlen": max(h * w for _, h, w in sizes),
    }


def _windows(tower: Any, grids: Tensor, sizes: Sizes, patches: int) -> dict[str, Any]:
    merge = tower.spatial_merge_size
    window = tower.window_size // merge // tower.patch_size
    side = window * merge
    count = sum(t * -(-h // side) * -(-w // side) for t, h, w in sizes)
    order, offsets = mm.window_order(grids, window, patches, count, merge)
    return {"window_index": order, "cu_window_seqlens": offsets, "max_window_seqlen": side**2}


def _interpolation(tower: Any, grids: Tensor, sizes: Sizes, patches: int) -> dict[str, Any]:
    if (tower.interpolation_mode, tower.interpolation_align_corners) != ("bilinear", True):
        return {}
    indices, weights = mm.patch_interpolation(
        grids, tower.num_grid_per_side, patches, tower.spatial_merge_size
    )
    return {"interp_indices": indices, "interp_weights": weights}


def _tower_forward(
    stock: Method,
    tower: Any,
    /,
    hidden_states: Tensor,
    grid_thw: Tensor,
    *,
    makers: tuple[Method, ...],
    **kwargs: Any,
) -> Any:
    """`grid_thw` may be on the host, which spares the sync."""
    grids = grid_thw.to(hidden_states.device, non_blocking=grid_thw.is_cpu)
    if len(grids) > 0 and not torch.compiler.is_compiling() and _READY_MADE.isdisjoint(kwargs):
        sizes = grid_thw.tolist()
        patches = sum(t * h * w for t, h, w in sizes)
        for make in makers:
            kwargs |= make(tower, grids, sizes, patches)
    return stock(tower, hidden_states, grids, **kwargs)


def _stock_rotary(module: nn.Module) -> Method:
    return sys.modules[type(module).forward.__module__].apply_rotary_pos_emb_vision


def _attention_forward(
    stock: Method,
    module: Any,
    /,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: Any = None,
    max_seqlen: int | None = None,
    **kwargs: Any,
) -> Tensor:
    if not attention.is_sdpa(module.config) or (module.training and module.attention_dropout):
        return stock(module, hidden_states, cu_seqlens, position_embeddings, max_seqlen, **kwargs)
    patches = hidden_states.shape[0]
    q, k, v = module.qkv(hidden_states).reshape(patches, 3, module.num_heads, -1).unbind(1)
    turn = layers.turn_patches if layers.VISION_ROTARY in patches_of(module) else _stock_rotary(module)
    q, k = turn(q, k, *position_embeddings)
    if v.requires_grad:  # attention saves it, and a view would keep the unturned q and k too
        v = v.contiguous()
    sequences = attention.Sequences(cu_seqlens.int(), patches if max_seqlen is None else max_seqlen)
    return module.proj(attention.attend(q, k, v, sequences, False, module.scaling).flatten(1))


def _embed_patches(stock: Method, conv: nn.Conv3d, /, input: Tensor) -> Tensor:
    """A convolution whose input is the size of its kernel is a matrix product."""
    is_one_step = conv.padding == (0, 0, 0) and conv.dilation == (1, 1, 1) and conv.groups == 1
    if not (is_one_step and input.dim() == 5 and input.shape[2:] == conv.kernel_size):
        return stock(conv, input)
    return F.linear(input.flatten(1), conv.weight.flatten(1), conv.bias)[..., None, None, None]


def _tower(name: str, helper: str, *makers: Method) -> Patch:
    return Patch(
        name,
        ("positions",),
        wraps={"forward": partial(_tower_forward, makers=(_frames, *makers))},
        is_transparent=True,
        forward_uses=("get_vision_position_ids", "get_vision_attention_seqlens", helper),
    )


TOWER = _tower("tower", "blocks")
WINDOWED_TOWER = _tower("windowed tower", "get_vision_window_index", _windows)
INTERPOLATING_TOWER = _tower(
    "interpolating tower", "get_vision_interpolation_indices_and_weights", _interpolation
)
TOWERS = {TOWER, WINDOWED_TOWER, INTERPOLATING_TOWER}
ATTENTION = Patch(
    "vision attention",
    ("vision",),
    wraps={"forward": _attention_forward},
    forward_uses=("qkv", "proj", "apply_rotary_pos_emb_vision", "scaling"),
)
PATCH_EMBEDDING = Patch("patch embedding", ("vision",), wraps={"forward": _embed_patches})
