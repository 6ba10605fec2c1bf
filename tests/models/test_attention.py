"""Attention within sequences, however they lie in the rows of a batch."""

import pytest
import torch
import torch.nn.functional as F

from torch_mmops.transformers.sequences import kernels
from torch_mmops.transformers.sequences.layout import Sequences

from helpers import OpNames
from table.entry import with_grad

LAYOUTS = [(1, [18]), (2, [9, 9]), (1, [9, 9]), (1, [0, 18]), (2, [4, 14]), (2, [3, 6, 9])]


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
        assert got.shape == want.shape and (got - want).norm() < 0.02 * want.norm()
    if lengths == [18 // rows] * rows and (device == "cpu" or kernels._has_flash(fused.device)):
        assert seen.counts["aten::transpose.int"] == 1 and "aten::view" not in seen.names
