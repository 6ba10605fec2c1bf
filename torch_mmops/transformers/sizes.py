"""Reading a step's sizes from the device together, in one sync, before any of its work is queued."""

from typing import Any

import torch
from torch import Tensor

from torch_mmops.transformers import padding, vision
from torch_mmops.transformers.patches import Method, Patch
from torch_mmops.transformers.patching import patches_of

_GRIDS = "image_grid_thw", "video_grid_thw"


def _forward(stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not padding.is_prefill(kwargs):
        return stock(model, *args, **kwargs)
    wanted: dict[str, Tensor] = {}
    if vision.TOWERS & {*patches_of(model.visual)}:  # only ours takes its grids on the host
        wanted = {
            name: kwargs[name] for name in _GRIDS if kwargs.get(name) is not None and kwargs[name].is_cuda
        }
    mask, ids = kwargs.get("attention_mask"), kwargs.get("input_ids")
    if (
        padding.UNPADDED in patches_of(model.language_model)
        and isinstance(mask, Tensor)
        and ids is not None
        and mask.shape == ids.shape
    ):
        is_feature = (ids == model.config.image_token_id) | (ids == model.config.video_token_id)
        wanted["attention_mask"] = padding.lengths_to_read(mask.to(ids.device, torch.bool), is_feature)
    if len({tensor.device for tensor in wanted.values()}) == 1:
        read = torch.cat([tensor.flatten() for tensor in wanted.values()]).cpu()
        for name, values in zip(
            wanted, read.split([tensor.numel() for tensor in wanted.values()]), strict=True
        ):
            kwargs[name] = (
                values.view(-1, 3) if name in _GRIDS else padding.with_lengths(kwargs[name], values)
            )
    return stock(model, *args, **kwargs)


READ_ONCE = Patch(
    "read sizes once",
    ("positions", "skip_padding"),
    wraps={"forward": _forward},
    is_transparent=True,
    forward_uses=(*_GRIDS, "language_model"),
)
