"""Attention within sequences, however they lie in the rows of a batch."""

import pytest
import torch
import torch.nn.functional as F

from torch_mmops.transformers.sequences import kernels
from torch_mmops.transformers.sequences.layout import Pattern, Sequences

from helpers import OpNames
from table.entry import with_grad

LAYOUTS = [
    (1, [18]),
    (2, [9, 9]),
    (1, [9, 9]),
    (1, [0, 18]),
    (2, [4, 14]),
    (2, [3, 6, 9]),
    (1, [0, *[1] * 18, 0]),
]


def one_by_one(q, k, v, lengths, is_causal):
    tensors = (tensor.double().transpose(0, 1).flatten(1, 2)[None].split(lengths, 2) for tensor in (q, k, v))
    outs = [
        F.scaled_dot_product_attention(*parts, is_causal=is_causal, scale=0.3, enable_gqa=True)
        for parts in zip(*tensors, strict=True)
    ]
    return torch.cat(outs, 2)[0].transpose(0, 1).unflatten(0, (len(q), -1))


@pytest.mark.parametrize(("rows", "lengths"), LAYOUTS, ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_each_sequence_attends_to_itself(rows, lengths, is_causal, device):
    fused = torch.randn(rows, 18 // rows, 8, 16, device=device).bfloat16()
    inputs = with_grad(fused.transpose(1, 2).split([4, 2, 2], 1))
    sequences = Sequences.of_lengths(lengths, fused.device, pattern=Pattern(is_causal))
    with OpNames() as seen:
        out = kernels.attend(*inputs, sequences, 0.3)
    exact, upstream = one_by_one(*inputs, lengths, is_causal), torch.randn_like(out)
    results = ((y, *torch.autograd.grad(y, inputs, upstream.to(y.dtype))) for y in (out, exact))
    for got, want in zip(*results, strict=True):
        assert got.shape == want.shape and (got - want).norm() < 0.02 * want.norm() + 1e-3
    is_direct = device == "cuda" and len(lengths) == rows and len(set(lengths)) == 1
    assert ("aten::_flash_attention_forward" if is_direct else "mmops::_varlen_attention") in seen.names


@pytest.mark.parametrize("width", [8, 24])
def test_values_of_another_width(width, device):
    q, k, v = with_grad([torch.randn(1, 2, 9, size, device=device) for size in (16, 16, width)])
    out = kernels.attend(q, k, v, Sequences.of_lengths([4, 5], q.device, pattern=Pattern()), 0.3)
    torch.testing.assert_close(out, one_by_one(q, k, v, [4, 5], is_causal=True).float(), rtol=1e-3, atol=1e-4)


@pytest.mark.caching_allocator
def test_grouped_heads_without_flash_attention_take_linear_memory(cuda):
    q, k, v = with_grad([torch.randn(1, heads, 8192, 64, device=cuda) for heads in (4, 2, 2)])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernels.attend(
        q, k, v, Sequences.of_lengths([8000, 192], q.device, pattern=Pattern()), None
    ).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 20 * q.nbytes  # the scores alone would take 122
