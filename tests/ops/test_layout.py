"""permute, stack and unstack."""

import math
import random

import pytest
import torch
from torch.autograd import forward_ad

import torch_mmops as mm

from helpers import assert_same_bits, capture, message_of

DTYPES = (torch.uint8, torch.uint8, torch.int16, torch.int16, torch.int32, torch.int64, torch.complex128)


def noise(count, dtype, device):
    if dtype.is_complex:
        return torch.randn(count, dtype=dtype, device=device)
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, device=device).view(dtype)


def draw_shape(rng, rank, numel):
    """Of about `numel` elements, with round and odd extents."""
    shape = []
    for left in range(rank, 0, -1):
        extent = (numel / math.prod(shape)) ** min(rng.uniform(0.3, 1.7) / left, 1)
        shape.append(max(round(extent) if rng.random() < 0.6 else 2 ** int(math.log2(extent)), 1))
    return rng.sample(shape, rank)


def draw_strides(rng, shape):
    """Contiguous, or else shuffled with some dimensions padded, stepped, overlapping or expanded."""
    plain = rng.random() < 0.5
    strides, span = [0] * len(shape), 1
    for dim in range(len(shape))[::-1] if plain else rng.sample(range(len(shape)), len(shape)):
        strides[dim] = span if plain else rng.choice([span] * 5 + [span + rng.randint(1, 40), 2 * span, 1, 0])
        span += (shape[dim] - 1) * strides[dim]
    return strides


def draw_tensor(rng, shape, strides, dtype, device):
    """It ends where its allocation does, so that a sanitizer sees a read past it."""
    offset = rng.choice([0, rng.randint(1, 15)])
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return noise(offset + span, dtype, device).as_strided(shape, strides, offset)


def check_permute(x, dims):
    out = mm.permute(x, dims)
    assert out.is_contiguous()
    assert torch.equal(out, x.permute(dims)), (x.shape, x.stride(), x.storage_offset(), x.dtype, dims)


def check_stack(tensors, dim):
    out = mm.stack(tensors, dim)
    assert out.is_contiguous()
    assert torch.equal(out, torch.stack(tensors, dim)), (
        out.shape,
        [t.stride() for t in tensors],
        out.dtype,
        dim,
    )


def check_unstack(x, dim):
    parts = mm.unstack(x, dim)
    assert all(part.is_contiguous() for part in parts)
    assert torch.equal(torch.stack(parts, dim), x), (x.shape, x.stride(), x.storage_offset(), x.dtype, dim)


@pytest.mark.parametrize("rank", range(1, 10))
def test_random_permutes(device, rank):
    rng = random.Random(rank)
    for _ in range(60):
        shape = draw_shape(rng, rank, 2 ** rng.uniform(4, 18))
        x = draw_tensor(rng, shape, draw_strides(rng, shape), rng.choice(DTYPES), device)
        check_permute(x, rng.sample(range(rank), rank))


@pytest.mark.parametrize("rank", range(7))
@pytest.mark.parametrize("layouts", [1, 3])
def test_random_stacks(device, rank, layouts):
    rng = random.Random(rank)
    for _ in range(25):
        count, dtype = round(2 ** rng.uniform(0, 7)), rng.choice(DTYPES)
        shape = draw_shape(rng, rank, 2 ** rng.uniform(8, 18) / count)
        strides = [draw_strides(rng, shape) for _ in range(layouts)]
        tensors = [draw_tensor(rng, shape, rng.choice(strides), dtype, device) for _ in range(count)]
        check_stack(tensors, rng.randint(-rank - 1, rank))


@pytest.mark.parametrize("rank", range(5))
def test_random_unstacks(device, rank):
    rng = random.Random(rank)
    for _ in range(40):
        count, dim = round(2 ** rng.uniform(0, 8)), rng.randint(0, rank)
        shape = draw_shape(rng, rank, 2 ** rng.uniform(8, 18) / count)
        shape.insert(dim, count)
        check_unstack(draw_tensor(rng, shape, draw_strides(rng, shape), rng.choice(DTYPES), device), dim)


@pytest.mark.parametrize("width", [1, 7, 46, 3420, 70_001])
def test_every_misalignment(device, width):
    rows = max(40_000 // width, 2)
    tensors = [
        noise(shift + rows * width, torch.uint8, device)[shift:].view(rows, width) for shift in range(16)
    ]
    for dim in range(3):
        check_stack(tensors, dim)
    for x in tensors:
        check_permute(x, [1, 0])
    check_unstack(torch.stack(tensors, 1), 1)


@pytest.mark.parametrize("width", [512, 1031])
@pytest.mark.parametrize("axes", [8, 9])
def test_long_rows_along_many_axes(device, axes, width):
    x = noise(3 * 2 ** (axes - 1) * width, torch.uint8, device).view(3, *[2] * (axes - 1), width)
    dims = [*range(axes)[::-1], axes]
    check_permute(x, dims)
    check_unstack(x.permute(dims), axes - 1)
    check_stack([part.permute([dim - 1 for dim in dims if dim]) for part in x], axes - 1)


def test_ranks(device):
    check_permute(torch.tensor(3, device=device), [])
    rng = random.Random(0)
    shape = rng.sample([2] * 18 + [1] * 46, 64)
    x = noise(2**18, torch.int16, device)
    dims = rng.sample(range(64), 64)
    long = [dim for dim in range(64) if shape[dim] == 2]
    expected = x.view([2] * 18).permute([long.index(dim) for dim in dims if dim in long])
    assert torch.equal(mm.permute(x.view(shape), dims).flatten(), expected.flatten())


@pytest.mark.parametrize("shape", [(), (3,), (8, 3), (70, 1), (2, 700)], ids=str)
def test_five_thousand_tensors(device, shape):
    whole = noise(5000 * math.prod(shape), torch.uint8, device).view(5000, *shape)
    for dim in range(len(shape) + 1):
        check_stack(list(whole), dim)
        check_unstack(whole.movedim(0, dim).contiguous(), dim)


def test_results_are_fresh_and_contiguous(device):
    x = torch.randn(1, 3, 4, 5, device=device)
    results = [mm.permute(x, [0, 1, 2, 3]), mm.stack([x]), *mm.unstack(x, 0), *mm.unstack(x, 1)]
    assert len({t.untyped_storage().data_ptr() for t in [x, *results]}) == 7
    channels_last = torch.randn(4, 5, 3, device=device).permute(2, 0, 1)
    assert mm.stack([channels_last, channels_last]).is_contiguous()


def test_unstack_of_an_empty_dimension(device):
    assert mm.unstack(torch.zeros(2, 0, device=device, requires_grad=True), 1) == []


def test_copies_keep_nan_payloads(device):
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(256, 256)
    assert_same_bits(mm.permute(x.view(torch.bfloat16), [1, 0]), x.T.view(torch.bfloat16))


def test_stack_of_a_lazy_conjugate(device):
    z = torch.tensor([1j], device=device)
    assert mm.stack([z.conj(), z]).tolist() == [[-1j], [1j]]


def test_stack_of_a_meshgrid(device):
    axes = [torch.arange(extent, device=device, dtype=torch.float32) for extent in (37, 50, 61)]
    check_stack(list(torch.meshgrid(axes, indexing="ij")), -1)


@pytest.mark.parametrize("shape", [(), (5,)], ids=str)
def test_stack_promotes(device, shape):
    dtypes = torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.complex64
    tensors = [torch.randint(100, shape, device=device).to(dtype) for dtype in dtypes]
    for a in tensors:
        for b in tensors:
            assert_same_bits(mm.stack([a, b, a], -1), torch.stack([a, b, a], -1))
            with torch.inference_mode():
                assert_same_bits(mm.stack([a, b]), torch.stack([a, b]))


def test_derivatives_of_a_promoting_stack(device):
    real, complex_ = (
        torch.randn(3, device=device, dtype=t, requires_grad=True) for t in (torch.double, torch.cdouble)
    )
    whole = torch.arange(3, device=device)
    assert torch.autograd.gradcheck(
        lambda a, b: mm.stack([a, whole, b], 1), (real, complex_), check_forward_ad=True
    )


def test_a_missing_tangent_counts_as_zero(device):
    x = torch.ones(2, device=device)
    with forward_ad.dual_level():
        out = mm.stack([x, forward_ad.make_dual(x, 5 * x)], 1)
        assert forward_ad.unpack_dual(out).tangent.tolist() == [[0, 5], [0, 5]]


def test_unused_outputs_count_as_zero(device):
    x = torch.ones(2, 3, device=device, requires_grad=True)
    mm.unstack(x, 1)[1].backward(torch.tensor([4.0, 5.0], device=device))
    assert x.grad.tolist() == [[0, 4, 0], [0, 5, 0]]


@pytest.mark.caching_allocator
def test_replay_after_other_calls(cuda):
    tensors = [torch.randn(33, 5, device=cuda) for _ in range(300)]
    x, dims = torch.randn(3, 4, 5, 2, 3, 4, 5, 2, device=cuda), [7, 2, 5, 0, 3, 6, 1, 4]
    graph, (stacked, permuted) = capture(lambda: (mm.stack(tensors, 1), mm.permute(x, dims)))
    check_stack([torch.randn(7, device=cuda) for _ in range(400)], 1)
    check_permute(torch.randn(9, 8, 7, device=cuda), [2, 0, 1])
    for tensor in *tensors, x:
        tensor.normal_()
    graph.replay()
    assert torch.equal(stacked, torch.stack(tensors, 1))
    assert torch.equal(permuted, x.permute(dims))


@pytest.mark.caching_allocator
def test_only_the_results_are_allocated(cuda):
    x = torch.randn(64, 256, 8, device=cuda)[:, ::2]
    for call in lambda: mm.permute(x, [2, 0, 1]), lambda: mm.stack(list(x), 2), lambda: mm.unstack(x, 2):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        assert torch.cuda.max_memory_allocated() - before <= x.nbytes


def test_errors(device):
    x = torch.zeros(2, 3, device=device)
    assert [
        message_of(mm.permute, x, [0]),
        message_of(mm.permute, x, [0, 2], kind=IndexError),
        message_of(mm.permute, x, [1, -1]),
        message_of(mm.stack, []),
        message_of(mm.stack, [x, x], -4, kind=IndexError),
        message_of(mm.stack, [x, x, x.T]),
        message_of(mm.stack, [x, x.to(torch.float8_e5m2)]),
        message_of(mm.unstack, x, 2, kind=IndexError),
        message_of(mm.unstack, x[0, 0]),
    ] == [
        "mmops::permute: expected dims to have 2 entries, one for each dimension of x, but it is [0]",
        "mmops::permute: expected dims[1] from -2 to 1, but it is 2",
        "mmops::permute: expected dims to name each dimension once, but dims[1] of [1, -1] repeats "
        "dimension 1",
        "mmops::stack: expected tensors to hold at least one tensor, but it is empty",
        "mmops::stack: expected dim from -3 to 2, but it is -4",
        "mmops::stack: expected tensors[2] to have shape [2, 3] (that of tensors[0]), but it has shape "
        "[3, 2]",
        "mmops::stack: expected tensors[1] to have a dtype that promotes with Float, that of the tensors "
        "before it, but it has Float8_e5m2",
        "mmops::unstack: expected dim from -2 to 1, but it is 2",
        "mmops::unstack: expected x to have at least 1 dimension(s), but it has shape []",
    ]


def test_stack_across_devices(device):
    x, other = torch.zeros(2, device=device), torch.zeros(2, device="meta" if device == "cpu" else "cpu")
    assert message_of(mm.stack, [x, x, other]) == (
        f"mmops::stack: expected tensors[2] on {x.device}, like tensors[0], but it is on {other.device}"
    )
    check_stack([x, x], 0)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ([8, 37, 9, 3, 2, 167], [5, 0, 3, 2, 4, 1]),
        ([2, 21, 5, 9, 5, 7, 2, 9], [2, 6, 0, 7, 5, 3, 1, 4]),
        ([445, 3000], [1, 0]),
    ],
)
def test_the_largest_tiles(device, shape, dims):
    x = torch.randint(256, (math.prod(shape) + 1,), dtype=torch.uint8, device=device)[1:].view(shape)
    assert torch.equal(mm.permute(x, dims), x.permute(dims))
