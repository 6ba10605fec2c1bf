import itertools

import torch

import torch_mmops as mm

from table.entry import FLOATS, Entry
from table.layers import width

LONGEST = 16


def attention_reference(q, k, v, offsets, max_length, causal=False, scale=None, window=None, spans=None):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scale = max(q.shape[2], 1) ** -0.5 if scale is None else scale
    bounds = offsets.tolist()
    parts = [torch.zeros_like(q[: bounds[0]])]
    for begin, end in itertools.pairwise(bounds):
        j = torch.arange(begin, end, device=q.device)
        i = j[:, None]
        sees = ((j <= i) | (not causal)) & ((i - j).abs() < (window or max_length))
        if spans is not None:
            sees |= (spans[i] == spans[j]) & (spans[i] >= 0)
        logits = torch.einsum("ihd,jhd->hij", q[begin:end], k[begin:end]) * scale
        parts.append(
            torch.einsum("hij,jhd->ihd", logits.masked_fill(~sees, -torch.inf).softmax(-1), v[begin:end])
        )
    return torch.cat([*parts, torch.zeros_like(q[bounds[-1] :])])


def attention(kv_heads, causal, scale=None, window=None, has_spans=False):
    """Some sequences are empty, and some rows are in none."""

    def sample(m):
        q, k, v = (m.data(m.n, heads, min(width(m), 264)) for heads in (4, kv_heads, kv_heads))
        lengths = m.draw(0, min(m.n // 2 + 2, LONGEST + 1), m.n // 8 + 4)
        lengths[0] %= 2
        runs = (torch.arange(m.n) + m.draw(0, 3)) // 3
        spans = torch.where(m.draw(0, 3, m.n + 1)[runs] > 0, runs, -1)
        offsets = m.place(lengths.cumsum(0).clamp(max=m.n))
        return q, k, v, offsets, LONGEST, causal, scale, window, m.place(spans) if has_spans else None

    return sample


ENTRIES = [
    Entry(
        mm.varlen_attention,
        sample,
        attention_reference,
        variant,
        FLOATS,
        sums=True,
        is_linear=False,
        multiplies=True,
        has_higher_derivatives=False,
        is_backward_reproducible=False,
    )
    for variant, sample in {
        "plain": attention(4, False),
        "grouped-window-spans": attention(2, True, 0.07, 2, has_spans=True),
    }.items()
]
