"""Putting image and video features into the text embeddings, with no host sync.

Most models ask `get_placeholder_mask` for a mask, which counts it on the host, and then call `masked_scatter`
in the middle of `forward`. So the mask is the patch point: ours is not counted, and takes over that one call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers import faults
from torch_mmops.transformers.patches import Patch


def _scatter_rows(embeds: Tensor, mask: Tensor, features: Tensor) -> Tensor:
    try:
        return mm.masked_scatter_rows(embeds, mask[..., 0], features.reshape(-1, embeds.shape[-1]))
    except IndexError as fault:
        raise faults.explained(fault) from None


class RowMask(Tensor):
    """A `[B, S, 1]` mask by which `masked_scatter` moves whole rows. To all else it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.masked_scatter and not kwargs:
                return _scatter_rows(*args)
            return func(*args, **(kwargs or {}))


class ExportedRowMask:
    """Export's fake tensors cannot change class. This wraps one, for the two uses that `forward` has."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def __getitem__(self, index: Any) -> Tensor:
        return self.mask[index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _scatter_rows(*args) if func is Tensor.masked_scatter else NotImplemented


def _find_token(model: Any, token: int, ids: Tensor | None, embeds: Tensor) -> Tensor:
    """`[B, S]`. Without ids, the token is known by its embedding."""
    if ids is not None:
        return (ids == token).to(embeds.device)
    return (embeds == model.get_input_embeddings()(embeds.new_full((1,), token, dtype=torch.long))).all(-1)


def _row_mask(model: Any, token: int, ids: Tensor | None, embeds: Tensor) -> Any:
    mask = _find_token(model, token, ids, embeds).unsqueeze(-1)
    return ExportedRowMask(mask) if torch.compiler.is_exporting() else mask.as_subclass(RowMask)


def _image_mask(
    model: Any, input_ids: Tensor | None, inputs_embeds: Tensor, image_features: Tensor
) -> Tensor:
    return _row_mask(model, model.config.image_token_id, input_ids, inputs_embeds)


def _image_and_video_masks(
    model: Any,
    input_ids: Tensor | None,
    inputs_embeds: Tensor,
    image_features: Tensor | None = None,
    video_features: Tensor | None = None,
) -> tuple[Tensor, ...]:
    tokens = model.config.image_token_id, model.config.video_token_id
    return tuple(_row_mask(model, token, input_ids, inputs_embeds) for token in tokens)


def _fill_from_front(embeds: Tensor, mask: Tensor, features: Tensor, strays: Tensor | None = None) -> Tensor:
    """Too few features are a fault, as is a stray token, but some may be left over.

    Stock allows that, and SmolVLM relies on it: a batch of text keeps one blank image, so that every rank
    of a job runs the vision tower.
    """
    keys = torch.where(mask, 0 if strays is None else strays.long(), -1)
    try:
        rows = mm.combine(features.to(embeds).flatten(0, -2), mm.route_plan(keys.flatten(), 1))
    except IndexError as fault:
        raise faults.explained(fault) from None
    return torch.where(mask.unsqueeze(-1), rows.view_as(embeds), embeds)


def _merge_idefics3(
    model: Any, input_ids: Tensor | None, inputs_embeds: Tensor, image_hidden_states: Tensor
) -> Tensor:
    mask = _find_token(model, model.config.image_token_id, input_ids, inputs_embeds)
    return _fill_from_front(inputs_embeds, mask, image_hidden_states)


def _merge_smolvlm(
    model: Any, input_ids: Tensor | None, inputs_embeds: Tensor, image_hidden_states: Tensor
) -> Tensor:
    mask = _find_token(model, model.config.image_token_id, input_ids, inputs_embeds)
    has_partial_image = mask.sum(1, keepdim=True) % image_hidden_states.shape[1] != 0
    return _fill_from_front(inputs_embeds, mask, image_hidden_states, strays=has_partial_image)


def _add_deepstack(
    _: nn.Module, hidden_states: Tensor, visual_pos_masks: Tensor, visual_embeds: Tensor
) -> Tensor:
    mask, features = visual_pos_masks.to(hidden_states.device), visual_embeds.to(hidden_states)
    return mm.masked_scatter_rows(hidden_states, mask, features, accumulate=True)


_BY_MASK, _BY_MERGER = ("get_placeholder_mask", "masked_scatter"), ("inputs_merger",)
_Patch = partial(Patch, must_fit=True)
IMAGES = _Patch("merge images", ("merge",), {"get_placeholder_mask": _image_mask}, forward_uses=_BY_MASK)
IMAGES_AND_VIDEOS = _Patch(
    "merge images and videos",
    ("merge",),
    {"get_placeholder_mask": _image_and_video_masks},
    forward_uses=_BY_MASK,
)
IDEFICS3 = _Patch("merge Idefics3", ("merge",), {"inputs_merger": _merge_idefics3}, forward_uses=_BY_MERGER)
SMOLVLM = _Patch(
    "merge SmolVLM", ("merge",), {"inputs_merger": _merge_smolvlm}, forward_uses=_BY_MERGER, otherwise=IMAGES
)
DEEPSTACK = _Patch(
    "deepstack", ("merge",), {"_deepstack_process": _add_deepstack}, forward_uses=("_deepstack_process",)
)
