"""Positions of patches and tokens, computed on the device from the images' and videos' grids.

`grids` is an integer `[N, 3]`: each one's frames, and their height and width in patches. A *cell* is a square
of `merge_size` by `merge_size` patches, which becomes one token. Patches are in transformers' order: frame by
frame, cell by cell, and row by row within a cell. A grid that cells do not tile is a fault, as is a wrong
`size`.
"""

import torch
from torch import Tensor

from torch_mmops import _batching
from torch_mmops._sizes import read_total


def patch_positions(grids: Tensor, size: int | None = None, merge_size: int = 2) -> Tensor:
    """Returns each patch's row and column in its frame, int64 `[size, 2]`, for a vision tower's rotary
    tables.

    Args:
        grids: `[N, 3]`.
        size: the number of patches. None reads it from the device, in one host sync.
        merge_size: the side of a cell.
    """
    return torch.ops.mmops.patch_positions(
        grids, read_total(grids.prod(1)) if size is None else size, merge_size
    )


def patch_interpolation(
    grids: Tensor, side: int, size: int | None = None, merge_size: int = 2
) -> tuple[Tensor, Tensor]:
    """Returns how to resize a square table of position embeddings to each frame, bilinearly with aligned
    corners.

    Each patch gets four rows of the table and their weights: int64 and float32, both `[size, 4]`.

    Args:
        grids: `[N, 3]`.
        side: the table has `side * side` rows.
        size: the number of patches. None reads it from the device, in one host sync.
        merge_size: the side of a cell.
    """
    return torch.ops.mmops.patch_interpolation(
        grids, side, read_total(grids.prod(1)) if size is None else size, merge_size
    )


def frame_offsets(grids: Tensor, size: int | None = None) -> Tensor:
    """Returns the first patch of each frame, int32 `[size + 1]`: the `cu_seqlens` of attention within frames.

    Args:
        grids: `[N, 3]`.
        size: the number of frames. None reads it from the device, in one host sync.
    """
    return torch.ops.mmops.frame_offsets(grids, read_total(grids[:, 0]) if size is None else size)


def window_order(
    grids: Tensor, window: int, size: int | None = None, windows: int | None = None, merge_size: int = 2
) -> tuple[Tensor, Tensor]:
    """Returns the cells in the order of their windows, and the first patch of each window in that order.

    The first is int64, with an entry for each cell. The second is int32 `[windows + 1]`: the `cu_seqlens` of
    attention within windows. Windows tile each frame from its top left corner, and are cut short at its
    edges.

    Args:
        grids: `[N, 3]`.
        window: the side of a window, in cells.
        size: the number of patches.
        windows: the number of windows. If either is None, both are read from the device, in one host sync.
        merge_size: the side of a cell.
    """
    if size is None or windows is None:
        side = max(window * merge_size, 1)  # the op refuses a bad one
        across = (grids[:, 1:] + (side - 1)) // side
        counts: list[int] = torch.stack([grids.prod(1), grids[:, 0] * across.prod(1)]).sum(1).tolist()
        size, windows = counts[0] if size is None else size, counts[1] if windows is None else windows
    return torch.ops.mmops.window_order(grids, window, size, windows, merge_size)


def mrope_positions(
    token_types: Tensor,
    image_grids: Tensor | None = None,
    video_grids: Tensor | None = None,
    mask: Tensor | None = None,
    merge_size: int = 2,
    merged_frames: int = 1,
    time_steps: Tensor | None = None,
    frames_are_apart: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns multimodal RoPE's position ids, int64 `[3, B, S]`, and their deltas, int64 `[B, 1]`.

    Text counts up in all three. An image or a video adds its time, row and column to the position at which it
    starts, and what follows it starts its longer side later. Padding gets 0. A row's delta is its largest
    position plus 1, less its number of real tokens. Tokens that do not fill their grids are a fault; grids
    may be left over.

    Args:
        token_types: `[B, S]`: 0 for text, 1 for an image's tokens, 2 for a video's, and negative for padding.
        image_grids: `[N, 3]`, in the order of their tokens.
        video_grids: likewise.
        mask: `[B, S]`; zero is padding.
        merge_size: the side of a cell.
        merged_frames: how many of a video's frames share their tokens: 2 in ERNIE-4.5-VL.
        time_steps: for each video, how far apart in time its frames are, as in Qwen2.5-VL. None means 1.
        frames_are_apart: place each frame of a video like an image, as in Qwen3-VL.
    """
    return torch.ops.mmops.mrope_positions(
        token_types, image_grids, video_grids, mask, merge_size, merged_frames, time_steps, frames_are_apart
    )


_batching.register(
    "patch_positions", "patch_interpolation", "frame_offsets", "window_order", "mrope_positions"
)
