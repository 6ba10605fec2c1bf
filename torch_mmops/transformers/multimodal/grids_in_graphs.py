"""Computes where a tower's patches are under a compiler, in one graph for any grids.

The number of patches is that of the pixels' rows. The graph itself reads the numbers of frames and windows
from the device, so the compiler takes them for unknowns.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_mmops as mm
from torch_mmops.transformers.core import notes


class Sizes(NamedTuple):
    """What a graph knows of a tower's grids before it runs."""

    patches: int
    is_hooked: bool
    """Whether the tower has a hook, which could change the offsets that a block gets."""


def attention_seqlens(sizes: Sizes, grid_thw: Tensor, config: Any) -> tuple[Tensor, int]:
    frames, longest = torch.stack([grid_thw[:, 0].sum(), grid_thw[:, 1:].prod(1).max()]).tolist()
    torch._check(frames > 0)
    torch._check(longest > 0)
    return mm.frame_offsets(grid_thw, frames), sizes.patches if sizes.is_hooked else longest


def window_index(
    sizes: Sizes, grid_thw: Tensor, spatial_merge_size: int, window_size: int, patch_size: int
) -> tuple[Tensor, Tensor]:
    window = window_size // spatial_merge_size // patch_size
    order, offsets = mm.window_order(grid_thw, window, sizes.patches, None, spatial_merge_size)
    longest = sizes.patches if sizes.is_hooked else (window * spatial_merge_size) ** 2
    return order, notes.attach_in_graph(offsets, longest)
