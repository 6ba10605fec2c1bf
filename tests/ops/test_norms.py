"""layer_norm, and the norms that add a residual, at real widths and on rows that are hard to centre."""

import itertools

import pytest
import torch

import torch_mmops as mm

from helpers import OpNames, assert_same_bits, message_of, on_threads
from rounding import assert_rounds_once, each_tuned, with_gradients
from table.entry import with_grad
from table.layers import layer_norm_reference

each_adding = pytest.mark.parametrize(
    ("fused", "norm", "parameters"),
    [(mm.add_rms_norm, mm.rms_norm, 1), (mm.add_layer_norm, mm.layer_norm, 2)],
    ids=["rms", "layer"],
)
each_shape = pytest.mark.parametrize(
    ("rows", "width"),
    [
        (5000, 64),
        (2200, 1024),
        (1300, 1152),
        (1300, 1280),
        (600, 2048),
        (300, 5120),
        (3, 11264),
        (3, 20480),
        (3, 16384),
        (3, 40_000),
        (2500, 77),
    ],
)


@each_tuned
@each_shape
def test_layer_norm_at_real_widths(device, dtype, rows, width):
    x, (weight, bias) = (
        torch.randn(rows, width, device=device, dtype=dtype) + 1,
        torch.randn(2, width, device=device),
    )
    assert_rounds_once(mm.layer_norm, layer_norm_reference, x, weight.to(dtype), bias.to(dtype))
    assert_rounds_once(mm.layer_norm, layer_norm_reference, x, weight, bias.to(dtype), 0.1)
    assert_rounds_once(mm.layer_norm, layer_norm_reference, x, None, bias)


@each_tuned
@each_shape
@each_adding
def test_adding_is_the_sum_and_then_its_norm(device, dtype, rows, width, fused, norm, parameters):
    x, residual, *upstream = torch.randn(4, rows, width, device=device, dtype=dtype)
    args = with_grad((x, residual, *torch.randn(parameters, width, device=device, dtype=dtype)))
    normed, total = fused(*args)
    assert_same_bits(total, x + residual)

    grads = torch.autograd.grad((normed, total), args, upstream)
    exact, sum_grad, *expected = with_gradients(norm, [t.double() for t in (total, *args[2:])], upstream[0])
    for got, want in zip((normed, *grads), [exact, *[sum_grad + upstream[1]] * 2, *expected], strict=True):
        assert (got - want).norm() <= max(torch.finfo(dtype).eps / 2, 4e-6) * want.norm()


@pytest.mark.parametrize("width", [64, 1152, 1153])
def test_a_mean_far_from_zero(device, width):
    """Such rows take a second pass on CUDA, which must leave their neighbours' bits alone."""
    usual = torch.randn(3000, width, device=device)
    x = usual + torch.tensor([0, 1.5, 2, 0, 0, 1e5], device=device).repeat(500)[:, None]
    assert_rounds_once(mm.layer_norm, layer_norm_reference, x, *torch.randn_like(x[:2]))
    assert_rounds_once(mm.layer_norm, layer_norm_reference, (usual + 50).half(), *torch.randn_like(x[:2]))
    assert_same_bits(mm.layer_norm(x)[::6], mm.layer_norm(usual)[::6])
    constant = torch.tensor([[1000.1], [-3e7], [0]], device=device).repeat(1, width)
    assert mm.layer_norm(constant).abs().max() < 1e-6


def test_a_nan_stays_in_its_row(device):
    x = torch.randn(3, 64, device=device)
    x[1, 5] = torch.nan
    for result in with_gradients(mm.layer_norm, (x,)):
        assert result.isnan().sum(1).tolist() == [0, 64, 0]


@each_adding
def test_either_result_alone(device, fused, norm, parameters):
    args = with_grad((*torch.randn(2, 5, 16, device=device), *torch.randn(parameters, 16, device=device)))
    upstream = torch.randn_like(args[0])
    for result in range(2):
        stock = norm(args[0] + args[1], *args[2:]), args[0] + args[1]
        got, want = (
            torch.autograd.grad(y[result], args, upstream, allow_unused=True) for y in (fused(*args), stock)
        )
        torch.testing.assert_close(got, want)


@each_adding
def test_a_float32_stream_beside_16_bit_results(device, fused, norm, parameters):
    """As under autocast. Each input gets a gradient of its own dtype."""
    narrow, wide = torch.randn(5, 16, device=device).bfloat16(), torch.randn(5, 16, device=device)
    for pair in (narrow, wide), (wide, narrow):
        args = *pair, *torch.randn(parameters, 16, device=device)
        torch.testing.assert_close(
            with_gradients(lambda *args: fused(*args)[0], args, wide),
            with_gradients(lambda x, residual, *rest: norm(x + residual, *rest), args, wide),
        )


@each_adding
def test_backward_is_one_op_that_keeps_only_the_sum(device, fused, norm, parameters):
    args, saved = (
        with_grad((*torch.randn(2, 5, 16, device=device), *torch.randn(parameters, 16, device=device))),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        results = fused(*args)
    assert saved == [tensor.data_ptr() for tensor in (results[1], *args[2:])]
    with OpNames() as seen:
        torch.autograd.grad(results, args, args[:2])
    assert [name for name in seen.counts.elements() if name != "aten::detach"] == ["mmops::_norm_backward"]


@pytest.mark.parametrize("width", [64, 65])
def test_only_the_wanted_gradients_are_computed(device, width):
    (x, grad), (weight, bias) = (
        torch.randn(2, 300, width, device=device),
        torch.randn(2, width, device=device),
    )
    _, *expected = with_gradients(mm.layer_norm, (x, weight, bias), grad)
    for wanted in itertools.product([False, True], repeat=2):
        grads = torch.ops.mmops._norm_backward(grad, x, weight, bias, None, 1e-5, 0.0, True, wanted)
        for got, want, is_wanted in zip(grads, expected, (True, *wanted), strict=True):
            assert_same_bits(got, want if is_wanted else want[:0])


def test_the_backward_that_stored_programs_name(device):
    (x, grad), weight = torch.randn(2, 5, 16, device=device), torch.randn(16, device=device)
    expected = with_gradients(mm.rms_norm, (x, weight, 0.1, 1.0), grad)[1:]
    torch.testing.assert_close(torch.ops.mmops._rms_norm_backward(grad, x, weight, 0.1, 1.0, True), expected)


def test_the_parameters_gradients_do_not_depend_on_the_threads():
    args, upstream, grads = (torch.randn(3000, 96), *torch.randn(2, 96)), torch.randn(3000, 96), []
    for threads in 1, 3:
        with on_threads(threads):
            grads.append(torch.stack(with_gradients(mm.layer_norm, args, upstream)[2:]))
    assert_same_bits(*grads)


def test_errors():
    x = torch.ones(3, 4)
    for expected, (function, *args) in {
        "layer_norm: expected bias to have shape [4]": (mm.layer_norm, x, None, x[:, 0]),
        "layer_norm: expected bias to have the dtype of x, Float": (mm.layer_norm, x, None, x[0].half()),
        "add_layer_norm: expected eps to be 0, or from": (mm.add_layer_norm, x, x, None, None, -1.0),
        "add_rms_norm: expected residual to have shape [3, 4]": (mm.add_rms_norm, x, x[0]),
        "add_layer_norm: expected residual to be float16": (mm.add_layer_norm, x, x.int()),
        "expected weight to have the dtype of residual, Float": (mm.add_rms_norm, x.half(), x, x[0].half()),
        "expected x and residual not to mix float16 with bfloat16": (mm.add_rms_norm, x.half(), x.bfloat16()),
    }.items():
        assert expected in message_of(function, *args)
