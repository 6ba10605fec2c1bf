"""Moving rows by a mask or by token type."""

import torch
from torch import Tensor

from torch_mmops._sizes import read_total


def masked_scatter_rows(base: Tensor, mask: Tensor, src: Tensor, accumulate: bool = False) -> Tensor:
    """Returns `base` with `base[mask] = src`: image features put into text embeddings.

    Args:
        base: `[B, S, H]`, or any other rank.
        mask: bool, shaped like the leading dimensions of `base`.
        src: `[N, ...]`. N other than the number of true entries is a fault. Under autocast it may
            have other floats than `base`.
        accumulate: add the rows instead.
    """
    return torch.ops.mmops.masked_scatter_rows(base, mask, src, accumulate)


def masked_scatter_rows_(base: Tensor, mask: Tensor, src: Tensor, accumulate: bool = False) -> Tensor:
    """`masked_scatter_rows` in place. Returns `base`."""
    torch.ops.mmops.masked_scatter_rows_(base, mask, src, accumulate)
    return base


def masked_select_rows(x: Tensor, mask: Tensor, size: int | None = None) -> Tensor:
    """Returns `x[mask]`, padded with zeros to `size` rows.

    Args:
        x: `[B, S, H]`, or any other rank.
        mask: bool, shaped like the leading dimensions of `x`.
        size: more true entries than this is a fault. None reads their number from the device, in one host
            sync.
    """
    if size is None:
        size = read_total(mask)
    return torch.ops.mmops.masked_select_rows(x, mask, size)


def masked_zero_rows(x: Tensor, mask: Tensor) -> Tensor:
    """Returns `x` with zeros in the rows where `mask` is true.

    Those rows are not read, in `x` or in the gradient, so NaN there does no harm.

    Args:
        x: `[B, S, H]`, or any other rank.
        mask: bool, shaped like the leading dimensions of `x`.
    """
    return torch.ops.mmops.masked_zero_rows(x, mask)


def text_image_index(token_type_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's rank among the text tokens and among the image tokens: int32, -1 if it is not one.

    Args:
        token_type_ids: `[T]`, bool or any integer type. Zero is text, a positive type is image or video, and
            a negative one is padding.
    """
    return torch.ops.mmops.text_image_index(token_type_ids)


def text_image_gather_scatter(
    input: Tensor,
    text_input: Tensor,
    image_input: Tensor,
    token_type_ids: Tensor,
    text_index: Tensor,
    image_index: Tensor,
    is_scatter: bool,
) -> None:
    """Copies rows between `input` and two persistent buffers. Rows that are not named keep their contents.

    Args:
        input: `[T, ...]`.
        text_input: the buffer of the text tokens, of any length.
        image_input: that of the image and video tokens.
        token_type_ids: as in `text_image_index`. Padding is skipped.
        text_index: `[T]`, each text token's row in its buffer. Outside the buffer is a fault, negative too.
        image_index: likewise. A token's entry for the other side is never used.
        is_scatter: copy from `input` to the buffers, rather than back. Among duplicate indices one write
            wins; under deterministic algorithms, the last.
    """
    torch.ops.mmops.text_image_gather_scatter(
        input, text_input, image_input, token_type_ids, text_index, image_index, is_scatter
    )
