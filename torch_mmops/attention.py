"""Attention over sequences that lie end to end, with no padding."""

import torch
from torch import Tensor

from torch_mmops import _batching

_varlen_attention = torch.ops.mmops.varlen_attention


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    spans: Tensor | None = None,
) -> Tensor:
    """Returns `softmax(scale * q @ k.T) @ v` for each head of each sequence, in the shape and dtype of `q`.

    Rows outside every sequence give zeros, and get a zero gradient. Under autocast the inputs are cast as for
    `F.linear`. It has no second derivative and no forward mode.

    Args:
        q: `[T, heads, D]`. On CUDA, forward does not copy a slice of a fused projection.
        k: `[T, kv_heads, D]`, where `kv_heads` divides `heads`. Neighbouring heads of `q` share one.
        v: like `k`.
        offsets: `[S + 1]`, int32 or int64. Sequence s is the rows `offsets[s]:offsets[s + 1]`, and may be
            empty. Offsets that decrease or pass T are a fault.
        max_length: any upper bound on the sequences' lengths, though a tight one may be faster. A longer
            sequence is a fault.
        causal: token i sees only the tokens j <= i.
        scale: `1 / sqrt(D)` if None.
        window: token i sees only the tokens with `abs(i - j) < window`.
        spans: `[T]`, int32 or int64: -1 for text, and a number for each run of tokens that all see each
            other, whatever `causal` and `window` say, as an image's do in Gemma 3. Sequences may reuse
            numbers. Within one, a number that is in two runs is a fault.
    """
    return _varlen_attention(q, k, v, offsets, max_length, causal, scale, window, spans)


_batching.register("_varlen_attention", "_varlen_attention_backward")
