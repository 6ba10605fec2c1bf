"""Compares an op that computes with float64, forward and backward."""

import pytest
import torch

from table.entry import data_of, with_grad

each_tuned = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def with_gradients(function, args, upstream=None):
    args = with_grad(args)
    out = function(*args)
    upstream = torch.ones_like(out) if upstream is None else upstream.to(out.dtype)
    return out, *torch.autograd.grad(out, data_of(args), upstream)


def assert_rounds_once(function, reference, *args, roundings=1):
    """Forward and backward: the error against float64 is that of rounding the exact result."""
    upstream = torch.randn_like(function(*args))
    wide = [arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
    for got, want in zip(
        with_gradients(function, args, upstream), with_gradients(reference, wide, upstream), strict=True
    ):
        eps = torch.finfo(got.dtype if roundings == 1 else args[0].dtype).eps
        assert got.shape == want.shape
        assert (got - want).norm() <= max(roundings * eps / 2, 4e-6) * want.norm()
