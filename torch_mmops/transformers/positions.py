"""Multimodal RoPE's position ids, with no loop over the images and no sync."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_mmops as mm
from torch_mmops.transformers.patches import Method, Patch


def _positions(
    model: Any,
    ids: Tensor,
    types: Tensor,
    images: Tensor | None,
    videos: Tensor | None,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    def placed(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(ids.device, non_blocking=tensor.is_cpu)

    is_real = None if mask is None else placed(mask).bool()
    merge = model.config.vision_config.spatial_merge_size
    positions, deltas = mm.mrope_positions(
        placed(types.long() if types.is_floating_point() else types),
        placed(images),
        placed(videos),
        is_real,
        merge,
        **options,
    )
    return positions.to(ids.dtype), deltas


def _rope_index(
    model: Any,
    input_ids: Tensor,
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    _frames_are_apart: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    tensors = input_ids, mm_token_type_ids, image_grid_thw, video_grid_thw, attention_mask
    merged_frames = getattr(model.config.vision_config, "temporal_merge_size", 1)
    return _positions(model, *tensors, merged_frames=merged_frames, frames_are_apart=_frames_are_apart)


def _timed_rope_index(
    stock: Method,
    model: Any,
    /,
    input_ids: Tensor,
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    second_per_grid_ts: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    tensors = input_ids, mm_token_type_ids, image_grid_thw, video_grid_thw
    if video_grid_thw is None:
        return _positions(model, *tensors, attention_mask)
    rate = model.config.vision_config.tokens_per_second
    # Our op has whole steps only. transformers 5.17 truncates the seconds, which shows as its one use of
    # `int`.
    stock_truncates = "int" in inspect.unwrap(model.get_rope_index).__code__.co_names
    if not (stock_truncates and isinstance(rate, int)):
        return stock(model, *tensors, second_per_grid_ts, attention_mask, **kwargs)
    given = [1] * len(video_grid_thw) if second_per_grid_ts is None else second_per_grid_ts
    seconds = torch.as_tensor(given, dtype=torch.float64).flatten()
    steps = (seconds[: len(video_grid_thw)].long() * rate).to(input_ids.device, non_blocking=seconds.is_cpu)
    return _positions(model, *tensors, attention_mask, time_steps=steps)


_Patch = partial(Patch, kinds=("positions",), absorbs=("get_vision_position_ids",))
CLIPS = _Patch("positions of clips", replaces={"get_rope_index": _rope_index})
FRAMES = _Patch(
    "positions of frames", replaces={"get_rope_index": partial(_rope_index, _frames_are_apart=True)}
)
TIMED_CLIPS = _Patch("positions of timed clips", wraps={"get_rope_index": _timed_rope_index})
