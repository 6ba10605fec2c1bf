"""The ways in which a head reads a language model's hidden states. See Note [Who reads the padding]."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

Rule = Callable[[Any, Mapping[str, Any], Tensor], Tensor | None]
"""Given a model, its arguments and its `[B, S]` mask, returns the places it reads, or None for no pad."""


def nothing(model: Any, arguments: Mapping[str, Any], mask: Tensor) -> Tensor | None:
    return None


def _labelled(labels: Any, arguments: Mapping[str, Any], mask: Tensor) -> Tensor:
    if not isinstance(labels, Tensor) or labels.shape != mask.shape:
        return torch.ones_like(mask)
    return labels.to(mask.device) != arguments.get("ignore_index", -100)


def last_columns(count: int, mask: Tensor) -> Tensor:
    return torch.arange(mask.shape[1], device=mask.device).expand_as(mask) >= mask.shape[1] - count


def before_labels(model: Any, arguments: Mapping[str, Any], mask: Tensor) -> Tensor | None:
    """A language model's loss reads the place before each label. A loop that generates reads the last one."""
    if (shifted := arguments.get("shift_labels")) is not None:
        return _labelled(shifted, arguments, mask)
    if (labels := arguments.get("labels")) is not None:
        return F.pad(_labelled(labels, arguments, mask)[:, 1:], (0, 1))
    kept = arguments.get("logits_to_keep")
    return last_columns(1, mask) if isinstance(kept, int) and kept == 1 else None


def at_labels(model: Any, arguments: Mapping[str, Any], mask: Tensor) -> Tensor | None:
    """A classifier of tokens reads the place of each label."""
    return None if (labels := arguments.get("labels")) is None else _labelled(labels, arguments, mask)


def last_token(model: Any, arguments: Mapping[str, Any], mask: Tensor) -> Tensor | None:
    """A classifier of sequences reads the last id that is not its pad, or without ids the last column."""
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
    ids, pad = arguments.get("input_ids"), getattr(config, "pad_token_id", None)
    if ids is None or pad is None:
        return last_columns(1, mask)
    if ids.shape != mask.shape:
        return torch.ones_like(mask)
    columns = torch.arange(mask.shape[1], device=mask.device)
    return columns == (columns * (ids.to(mask.device) != pad)).argmax(1, keepdim=True)


def first_column(model: Any, arguments: Mapping[str, Any], mask: Tensor) -> Tensor | None:
    """An encoder's classifier reads the first place."""
    return ~last_columns(mask.shape[1] - 1, mask)


ALL: tuple[Rule, ...] = nothing, before_labels, at_labels, last_token, first_column
