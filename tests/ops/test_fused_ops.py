"""The private ops behind the patch's fusions. Each is compared with its steps in plain PyTorch, in float64."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from helpers import OpNames, assert_same_bits, capture, message_of, no_sync
from rounding import each_tuned
from table.entry import plain

ops = torch.ops.mmops


class Fusion(NamedTuple):
    ours: Callable
    shapes: Callable
    """Of the arguments, given a number of rows and a width."""
    constants: int = 0
    """How many of the last arguments want no gradient in the patch."""

    @property
    def steps(self):
        return plain(self.ours)


def with_gelu(form):
    return Fusion(
        lambda x, weight, bias: ops._gelu_projection(x, weight, bias, form == "tanh"),
        lambda n, width: [(n, 4), (width, 4), (width,)],
    )


def of_heads(share, offset):
    return Fusion(
        lambda x, weight, cos, sin: ops._norm_rotary(x.transpose(0, 1), weight, cos, sin, 1e-6, offset),
        lambda n, width: [(n, 3, width), (width,), *[(n, width // share // 2 * 2)] * 2],
        constants=2,
    )


FUSIONS = {
    "projection": Fusion(
        lambda x, weight, bias: ops._projections(x, [weight], [bias]),
        lambda n, width: [(2, n, 4), (width, 4), (width,)],
    ),
    "projections": Fusion(
        lambda x, a, b, c, bias: ops._projections(x, [a, b, c], [None, bias, None]),
        lambda n, width: [(2, n, 4), (3, 4), (width, 4), (5, 4), (width,)],
    ),
    "gelu": with_gelu("none"),
    "gelu_tanh": with_gelu("tanh"),
    "scale": Fusion(
        lambda x, scale: ops._scaled_sum(x, scale, None), lambda n, width: [(n, width), (width,)]
    ),
    "scaled_sum": Fusion(
        ops._scaled_sum,
        lambda n, width: [(2, n, width), (width,), (2, n, width)],
    ),
    "norm_rotary": of_heads(1, 0.0),
    "norm_partial_rotary": of_heads(4, 1.0),
    "split_rotary": Fusion(
        lambda qkv, cos, sin: ops._split_rotary(qkv.transpose(0, 1), cos, sin, False),
        lambda n, width: [(n, 3, 2, width), *[(n, 1, width // 2 * 2)] * 2],
        constants=2,
    ),
    "rms_norm_and_input": Fusion(
        lambda x, weight: ops._norm_and_input(x, weight, None, 1e-6, 0.0, False),
        lambda n, width: [(n, width), (width,)],
    ),
    "layer_norm_and_input": Fusion(
        lambda x, weight, bias: ops._norm_and_input(x, weight, bias, 1e-5, 0.0, True),
        lambda n, width: [(n, width), (width,), (width,)],
    ),
}


@pytest.fixture(params=FUSIONS)
def fusion(request):
    return FUSIONS[request.param]


def draw(fusion, device, rows, width, dtype=torch.float64):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in fusion.shapes(rows, width)]


def listed(results):
    return [results] if torch.is_tensor(results) else list(results)


def step(function, args, wanted, upstream=None):
    """Returns the results, and the gradients of the arguments at the places `wanted`."""
    args = [arg.detach().requires_grad_(place in wanted) for place, arg in enumerate(args)]
    outs = listed(function(*args))
    pairs = zip(outs, upstream or [out.detach().cos() for out in outs], strict=True)
    roots, seeds = zip(
        *((o, s.to(o.dtype)) for o, s in pairs if o.requires_grad and s is not None), strict=True
    )
    return *outs, *torch.autograd.grad(
        roots, [args[place] for place in wanted], seeds, materialize_grads=True
    )


def usual(fusion, args):
    return range(len(args) - fusion.constants)


def assert_agrees(fusion, args, wanted=None, only_result=None):
    wanted, eps = wanted or usual(fusion, args), max(torch.finfo(args[0].dtype).eps, 1e-13)
    upstream = [torch.randn_like(out) for out in listed(fusion.ours(*args))]
    upstream = [seed if only_result in (None, place) else None for place, seed in enumerate(upstream)]
    exact = step(fusion.steps, [arg.double() for arg in args], wanted, upstream)
    for got, want in zip(step(fusion.ours, args, wanted, upstream), exact, strict=True):
        assert (got.shape, got.dtype) == (want.shape, args[0].dtype)
        assert (got - want).norm() <= (1 if got.element_size() == 2 else 30) * eps * want.norm()


@each_tuned
@pytest.mark.parametrize(
    ("rows", "width"),
    [(0, 64), (1, 64), (130, 72), (75, 96), (41, 100), (67, 128), (9, 256), (70, 1030), (33, 77)],
)
def test_values_and_gradients(fusion, device, dtype, rows, width):
    assert_agrees(fusion, draw(fusion, device, rows, width, dtype))


@pytest.mark.parametrize(("rows", "width"), [(20_011, 128), (1500, 512), (700, 4304), (600_000, 16)])
def test_many_rows(fusion, cuda, rows, width):
    assert_agrees(fusion, draw(fusion, cuda, rows, width, torch.bfloat16))


@pytest.mark.parametrize(
    "view",
    [
        lambda t: torch.stack([t, t], -1)[..., 1],
        lambda t: F.pad(t, (1, 7))[..., 1:-7],
        lambda t: F.pad(t, (0, 8))[..., :-8],
    ],
    ids=["strided", "unaligned", "sliced"],
)
def test_any_layout_of_any_argument(fusion, device, view):
    args = draw(fusion, device, 37, 64, torch.bfloat16)
    for place, arg in enumerate(args):
        assert_agrees(fusion, [*args[:place], view(arg), *args[place + 1 :]])


def test_each_gradient_alone_and_each_result_alone(fusion, device):
    args = draw(fusion, device, 5, 32, torch.float32)
    for place in range(len(args)):
        assert_agrees(fusion, args, wanted=[place])
    for place in range(len(listed(fusion.ours(*args)))):
        assert_agrees(fusion, args, only_result=place)


def test_every_kind_of_derivative(fusion, device):
    args = draw(fusion, device, 2, 8)
    for place in usual(fusion, args):
        args[place].requires_grad_()

    def function(*args):
        return tuple(listed(fusion.ours(*args)))

    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, args, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, args, check_fwd_over_rev=True, **options)


def test_gradients_of_each_sample(fusion, device):
    x, *others = draw(fusion, device, 3, 8)
    batch, results = torch.stack([x, x.sin()]), []
    for function in fusion.ours, fusion.steps:

        def loss(*args, function=function):
            return sum(out.sin().sum() for out in listed(function(*args)))

        gradient = torch.func.grad(loss, (0, 1))
        results.append(torch.vmap(gradient, (0, *[None] * len(others)))(batch, *others))
    torch.testing.assert_close(*results)


def test_meta_tensors_get_the_same_layouts(fusion, device):
    args = draw(fusion, device, 5, 16, torch.float32)
    real, meta = (
        step(fusion.ours, [arg.to(to) for arg in args], usual(fusion, args)) for to in (device, "meta")
    )
    assert [(t.shape, t.stride()) for t in real] == [(t.shape, t.stride()) for t in meta]


@pytest.mark.caching_allocator
def test_a_replay_has_the_same_bits_and_nothing_syncs(fusion, cuda):
    args = draw(fusion, cuda, 3000, 128, torch.bfloat16)
    graph, replayed = capture(lambda: step(fusion.ours, args, usual(fusion, args)))
    args[0].normal_()
    graph.replay()
    with no_sync():
        eager = step(fusion.ours, args, usual(fusion, args))
    for pair in zip(replayed, eager, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("name", ["projections", "gelu"])
def test_projections_follow_autocast(name, device):
    fusion = FUSIONS[name]
    args = draw(fusion, device, 9, 16, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        ours, stock = (step(function, args, usual(fusion, args)) for function in (fusion.ours, fusion.steps))
    for got, want in zip(ours, stock, strict=True):
        assert got.dtype == want.dtype and (got - want).norm() < 0.02 * want.norm()


@pytest.mark.parametrize("terms", [64, 1025])
def test_a_gelu_is_an_epilogue_if_nothing_needs_its_input(terms, cuda):
    """cuBLAS may lose the last of the longer sum's terms."""
    fusion = FUSIONS["gelu_tanh"]
    x, weight, bias = (
        torch.randn(s, device=cuda).bfloat16() / 4 for s in ((2, 9, terms), (40, terms), (40,))
    )
    with OpNames() as seen:
        out = fusion.ours(x, weight, bias)
    assert ("aten::_addmm_activation" in seen.names) == (terms == 64)
    expected = fusion.steps(x.float(), weight.float(), bias.float())
    for got in out, torch.vmap(fusion.ours, (0, None, None))(x, weight, bias):
        torch.testing.assert_close(got.float(), expected, rtol=0.02, atol=0.03)

    def outer_gradient(function):
        inner = lambda scale, x: (scale * function(x, weight, bias)).sum()  # noqa: E731
        return torch.func.grad(lambda x: torch.func.grad(inner)(x.new_ones(()), x))(x)

    torch.testing.assert_close(*map(outer_gradient, (fusion.ours, fusion.steps)), rtol=0.02, atol=0.05)


def test_the_turned_parts_keep_no_memory_of_the_projection(device):
    qkv, cos, sin = draw(FUSIONS["split_rotary"], device, 5, 16)
    parts = FUSIONS["split_rotary"].ours(qkv.requires_grad_(), cos, sin)
    with OpNames() as seen:
        (gradient,) = torch.autograd.grad(parts, qkv, parts)
    assert all(part.untyped_storage().data_ptr() != qkv.data_ptr() for part in parts)
    assert gradient.is_contiguous() and not seen.names & {"aten::stack", "aten::cat", "aten::clone"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "start"), [(1152, 0), (1152, 1), (37, 0)])
def test_a_shift_goes_only_to_the_stored_sum(width, start, dtype, device):
    x, residual = torch.randn(2, 70, width, device=device, dtype=dtype)
    weight, bias = torch.randn(2, width, device=device, dtype=dtype)
    shift = torch.randn(start + width, device=device, dtype=dtype)[start:]
    normed, total = ops._add_layer_norm_and_shift(x, residual, weight, bias, 1e-5, shift)
    torch.testing.assert_close(normed, ops.add_layer_norm(x, residual, weight, bias, 1e-5)[0])
    assert_same_bits(total, x + residual + shift)


def test_a_write_to_the_alias_of_a_norms_input_is_noticed():
    normed, alias = ops._norm_and_input(
        torch.randn(2, 8, requires_grad=True) * 2, None, None, 1e-6, 0.0, False
    )
    alias.add_(1)
    assert "modified by an inplace operation" in message_of(normed.sum().backward)


def test_an_argument_of_another_shape_or_dtype_is_named(fusion):
    x, second, *others = draw(fusion, "cpu", 5, 16, torch.float32)
    for wrong in second.double(), torch.cat([second] * 2, -1):
        assert message_of(fusion.ours, x, wrong, *others).startswith("mmops::")
