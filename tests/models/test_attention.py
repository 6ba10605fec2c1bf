"""Attention within sequences, however they lie in the rows of a batch."""

import pytest
import torch
import torch.nn.functional as F

from torch_mmops.transformers.sequences import kernels
from torch_mmops.transformers.sequences.layout import Sequences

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
def test_each_sequence_attends_to_itself(rows, lengths, is_causal, device, monkeypatch):
    if device == "cpu":  # its own kernel stands in, for whole rows
        monkeypatch.setattr(kernels, "fits_flash", lambda q, v: q.dim() == 4)
        monkeypatch.setattr(kernels, "_flash_on_rows", torch._scaled_dot_product_flash_attention_for_cpu)
    fused = torch.randn(rows, 18 // rows, 8, 16, device=device).bfloat16()
    inputs = with_grad(fused.transpose(1, 2).split([4, 2, 2], 1))
    sequences = Sequences.of_lengths(lengths, fused.device, is_causal=is_causal)
    with OpNames() as seen:
        out = kernels.attend(*inputs, sequences, {"scaling": 0.3})
    exact, upstream = one_by_one(*inputs, lengths, is_causal), torch.randn_like(out)
    results = ((y, *torch.autograd.grad(y, inputs, upstream.to(y.dtype))) for y in (out, exact))
    for got, want in zip(*results, strict=True):
        assert got.shape == want.shape and (got - want).norm() < 0.02 * want.norm() + 1e-3
    if lengths == [18 // rows] * rows and (device == "cpu" or kernels._has_flash(fused.device)):
        assert seen.counts["aten::transpose.int"] == 1 and "aten::view" not in seen.names


@pytest.mark.parametrize("lengths", [[1] * 66_000 + [9, 4], [16] * 66_000], ids=["short", "long"])
def test_more_sequences_than_a_grid_holds(lengths, cuda):
    q, k, v = with_grad(
        [torch.randn(1, heads, sum(lengths), 8, device=cuda).bfloat16() for heads in (2, 1, 1)]
    )
    out = kernels.attend(q, k, v, Sequences.of_lengths(lengths, q.device), {"scaling": 0.3})
    last = [tensor[:, :, -sum(lengths[-3:]) :] for tensor in (q, k, v)]
    exact = one_by_one(*last, lengths[-3:], is_causal=True)
    results = (
        (y, *torch.autograd.grad(y.square().sum(), (q, k, v))) for y in (out[:, -exact.shape[1] :], exact)
    )
    for got, want in zip(*results, strict=True):
        assert (got - want).norm() < 0.03 * want.norm()


@pytest.mark.caching_allocator
def test_grouped_heads_without_flash_attention_take_linear_memory(cuda):
    q, k, v = with_grad([torch.randn(1, heads, 8192, 64, device=cuda) for heads in (4, 2, 2)])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernels.attend(q, k, v, Sequences.of_lengths([8000, 192], q.device), {}).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 20 * q.nbytes  # the scores alone would take 122
