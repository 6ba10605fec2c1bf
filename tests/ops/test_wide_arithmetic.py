"""The ops that compute do so in float32: on these inputs, float16 would overflow on the way to a small result."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_mmops as mm

from table.entry import plain


def around(mean, *shape, device):
    return (mean * (1 + torch.randn(shape) / 4)).to(device, torch.float16)


def check(function, *args, atol=0.0):
    wide = [arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
    for got, want in zip(tree_leaves(function(*args)), tree_leaves(plain(function)(*wide)), strict=True):
        if want.is_floating_point():
            assert (got - want).norm() <= 3 * torch.finfo(torch.float16).eps * want.norm() + atol


@pytest.mark.parametrize(
    ("norm", "inputs"), [(mm.layer_norm, 1), (mm.add_layer_norm, 2), (mm.add_rms_norm, 2)]
)
def test_the_norms_sums_and_squares(norm, inputs, device):
    check(norm, *around(4000, inputs, 5, 1024, device=device))


@pytest.mark.parametrize("width", [64, 72])
@pytest.mark.parametrize("causal", [False, True])
def test_attentions_logits_and_weighted_sums(causal, width, device):
    q, k, v = (around(mean, 300, 2, width, device=device) for mean in (64, 64, 4000))
    check(mm.varlen_attention, q, k, v, torch.tensor([0, 300], device=device), 300, causal, 2.0**-14)


@pytest.mark.parametrize("width", [64, 20])
def test_paged_attentions_logits_and_weighted_sums(width, device):
    keys, values = (around(mean, 20, 16, 2, width, device=device) for mean in (64, 4000))
    table, lengths = torch.arange(20, device=device)[None], torch.tensor([300], device=device)
    check(mm.paged_attention, around(64, 1, 4, width, device=device), keys, values, table, lengths, 2.0**-14)


def test_an_adapters_long_sum(device):
    """The two halves of a row cancel, but for one term."""
    x = torch.full((40, 512), 30_000, device=device, dtype=torch.float16)
    x[:, 256:] *= -1
    x[:, 0] -= 16
    a, b = x.new_ones(8, 512), around(1, 24, 8, device=device)
    check(mm.lora_linear, x, x.new_zeros(24, 512), None, a, b, 1.0)


def test_the_heads_sums_over_classes(device):
    """Each of 2^17 classes adds nearly 1. The logits are exact, so rounding them costs nothing."""
    x, teacher_x = torch.eye(8, device=device, dtype=torch.float16).chunk(2)
    weight = around(0.25, 2**17, 8, device=device)
    check(mm.linear_log_probs, x, weight, torch.arange(4, device=device))
    for reverse in False, True:
        check(mm.linear_kl_div, x, weight, teacher_x, weight, 1.0, reverse, atol=1e-4)
