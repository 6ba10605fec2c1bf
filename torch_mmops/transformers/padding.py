"""A language model on sequences that lie end to end: a packed batch, or a padded one less its padding.

The news travels in `attention_mask`:

1. `sizes` reads a padding mask's `Lengths`, and tags the mask with them.

2. The text model's wrapper unpads the tokens, and passes `Sequences` as the mask; given none, `_MaybePacked`.

3. `create_causal_mask` lets `Sequences` through, and makes them of the position ids for `_MaybePacked`.

4. Each attention module finds `Sequences`, and calls `attention.attend`.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_mmops as mm
from torch_mmops.transformers import attention, caches, source, twins
from torch_mmops.transformers.attention import Sequences
from torch_mmops.transformers.patches import Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import by_name

KINDS = "positions", "skip_padding"
BY_TOKEN = "input_ids", "inputs_embeds", "visual_pos_masks", "moe_mm_token_type_ids"
_LENGTHS = "_mmops_lengths"
_OVERLAYS = "or_mask_function", "and_mask_function", "block_sequence_ids"


class Form(NamedTuple):
    layers: str
    attention: str
    """Its name in each layer."""
    settings: twins.Settings


class Lengths(NamedTuple):
    of_rows: list[int]
    hidden_features: int  # image or video tokens that the mask calls padding

    @classmethod
    def read(cls, counts: Tensor) -> "Lengths":
        """`counts` is what `lengths_to_read` returned."""
        *of_rows, hidden_features = counts.tolist()
        return cls(of_rows, hidden_features)


class _MaybePacked:
    """Stands in for a mask of None, where attention may be told of the sequences instead."""


def lengths_to_read(mask: Tensor, is_feature: Tensor | None) -> Tensor:
    hidden = mask.new_zeros(1, dtype=torch.long) if is_feature is None else (is_feature & ~mask).sum()[None]
    return torch.cat([mask.sum(1), hidden])


def with_lengths(mask: Tensor, counts: Tensor) -> Tensor:
    """They ride on a view of the mask, so that no module holds state."""
    mask = mask.view_as(mask)
    setattr(mask, _LENGTHS, Lengths.read(counts))
    return mask


def is_prefill(kwargs: dict[str, Any]) -> bool:
    """Whether a call runs eagerly, on nothing or on an empty cache that will grow."""
    if attention.needs_static_shapes():
        return False
    cache = caches.cache_in(kwargs)
    return cache is None or (not cache.is_compileable and cache.get_seq_length() == 0)


def _takes_sequences(form: Form, model: Any, kwargs: dict[str, Any]) -> bool:
    return (
        is_prefill(kwargs)
        and not kwargs.get("output_attentions", model.config.output_attentions)
        and kwargs.get("is_causal", getattr(model.config, "is_causal", True)) is not False
        and attention.is_ordinary(model.config)
        and caches.is_ordinary(caches.cache_in(kwargs))
        and twins.still_has(model, form.settings)
        and attention.take_sequences(model.get_submodule(form.layers), form.attention, is_causal=True)
    )


def _has_neftune(model: Any) -> bool:
    """It scales its noise by the length of the embedding's rows."""
    return hasattr(model.get_input_embeddings(), "neftune_noise_alpha")


def _create_causal_mask(names: list[str], stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    arguments = {**dict(zip(names, args, strict=False)), **kwargs}
    attention_mask = arguments.pop("attention_mask")
    is_ours = attention_mask is _MaybePacked or isinstance(attention_mask, Sequences)
    if is_ours and any(arguments.get(name) is not None for name in _OVERLAYS):
        raise Unfit("its mask is not only causal")
    if isinstance(attention_mask, Sequences):
        return attention_mask
    if attention_mask is _MaybePacked:
        attention_mask, positions, embeds = None, arguments.get("position_ids"), arguments["inputs_embeds"]
        # Only then does stock look for packed samples.
        if positions is not None and caches.cache_in(arguments) is None:
            rows = positions.cpu().expand(embeds.shape[0], -1)
            starts = (rows.diff(prepend=rows[:, :1]) != 1).flatten().nonzero()[:, 0]
            lengths = starts.diff(append=starts.new_tensor([rows.numel()])).tolist()
            if len(lengths) > len(rows):
                return Sequences.of_lengths(lengths, embeds.device)
            arguments["position_ids"] = None  # or stock would look again
    return stock(attention_mask=attention_mask, **arguments)


def _packed_forward(form: Form, stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stock keeps packed samples apart by a mask of all the tokens squared."""
    has_no_mask = len(args) == 0 and kwargs.get("attention_mask") is None
    is_served = has_no_mask and attention.is_sdpa(model.config) and _takes_sequences(form, model, kwargs)
    if is_served and not attention.shows_mask_to_a_hook(model.get_submodule(form.layers), form.attention):
        kwargs["attention_mask"] = _MaybePacked
    return stock(model, *args, **kwargs)


def _unpadded_forward(form: Form, stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = by_name(model, args, kwargs)
    given = kwargs.get("attention_mask")
    by_token = {name: kwargs[name] for name in BY_TOKEN if kwargs.get(name) is not None}
    if not isinstance(given, Tensor) or {tensor.shape[:2] for tensor in by_token.values()} != {given.shape}:
        return stock(model, **kwargs)
    if not _takes_sequences(form, model, kwargs) or ("input_ids" in by_token and _has_neftune(model)):
        return stock(model, **kwargs)
    mask = given.to(next(iter(by_token.values())).device, torch.bool)
    lengths, hidden_features = getattr(given, _LENGTHS, None) or Lengths.read(
        lengths_to_read(mask, kwargs.get("visual_pos_masks"))
    )
    size = sum(lengths)
    if hidden_features or size == 0:
        return stock(model, **kwargs)
    if size == mask.numel():
        # FlashAttention takes a mask of ones for none, and then looks for packed samples.
        if attention.is_sdpa(model.config):
            kwargs["attention_mask"] = Sequences.of_lengths(lengths, mask.device)
        return stock(model, **kwargs)

    rows: dict[str, Any] = {
        name: mm.unpad(tensor.to(mask.device), mask, size)[0][None] for name, tensor in by_token.items()
    }
    slots = mm.repad(torch.arange(1, size + 1, dtype=torch.int32, device=mask.device), mask) - 1
    rows["attention_mask"] = Sequences.of_lengths(lengths, mask.device, slots=slots)
    rows["position_ids"] = _unpad_positions(kwargs.get("position_ids"), mask, size)
    outputs = stock(model, **kwargs | rows | {"return_dict": True})
    repad = partial(_repad, mask, size)
    outputs.last_hidden_state = repad(outputs.last_hidden_state)
    if getattr(outputs, "hidden_states", None) is not None:
        outputs.hidden_states = tuple(map(repad, outputs.hidden_states))
    if getattr(outputs, "router_logits", None) is not None:
        outputs.router_logits = tuple(logits.flatten(0, 1) for logits in map(repad, outputs.router_logits))
    return_dict = kwargs.get("return_dict", model.config.return_dict)
    return outputs.to_tuple() if return_dict is False else outputs


def _repad(mask: Tensor, size: int, out: Tensor | None) -> Any:
    if out is None:
        return None
    if len(rows := out.flatten(0, -2)) != size:
        raise RuntimeError(
            f"under skip_padding, the language model made {len(rows)} rows of {size} tokens. A hook or an "
            "adapter that takes something for each row of the batch needs the padding: leave the option off."
        )
    return mm.repad(rows, mask.to(out.device))


def _unpad_positions(positions: Tensor | None, mask: Tensor, size: int) -> Tensor:
    """`[..., B, S]` to `[..., 1, size]`."""
    if positions is None:  # stock then counts the padding too
        positions = torch.arange(mask.shape[1], device=mask.device)[None]
    by_token = positions.to(mask.device).expand(*positions.shape[:-2], *mask.shape).movedim((-2, -1), (0, 1))
    return mm.unpad(by_token, mask, size)[0].movedim(0, -1).unsqueeze(-2)


@recipe
def packed(form: Form) -> Patch:
    calls = {
        "create_causal_mask": lambda stock: partial(_create_causal_mask, [*source.parameters(stock)], stock)
    }
    return Patch(KINDS, {"forward": partial(_packed_forward, form)}, calls=calls)


@recipe
def unpadded(form: Form) -> Patch:
    return Patch(("skip_padding",), {"forward": partial(_unpadded_forward, form)})
