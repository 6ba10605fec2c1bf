"""index_put against aten.index_put, beyond what the op table covers."""

import random

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

import torch_mmops as mm

from helpers import assert_same_bits, capture, fault_of, message_of, no_sync, on_threads
from table.entry import LAYOUTS, gradients, lay_out


def draw_call(rng):
    """x, indices and values on the CPU. About one call in four is an error."""
    sometimes = lambda: rng.random() < 0.04  # noqa: E731
    shape = [0 if sometimes() else rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
    shape[-1] *= rng.choice([1, 1, 24])
    entries = [0 if sometimes() else rng.randint(1, 4) for _ in range(rng.randint(1, 2))]
    indices, dim = [], 0
    while dim < len(shape) + sometimes() and (all(i is None for i in indices) or rng.random() < 0.7):
        extent = [*shape, 2][dim]
        kind = rng.choice(["none", "index", "index", "mask"] if dim < len(shape) - 1 else ["index", "mask"])
        if kind == "mask":
            covered = torch.Size(
                [
                    n + sometimes()
                    for n in [*shape, 2][dim : max(min(dim + rng.randint(1, 2), len(shape)), dim + 1)]
                ]
            )
            true = rng.choice([entries[-1]] * 4 + [1, rng.randint(0, 4)])
            indices.append(
                (torch.randperm(covered.numel()) < true)
                .view(covered)
                .to(rng.choice([torch.bool] * 5 + [torch.uint8]))
            )
        elif kind == "index":
            own = [rng.choice([n, n, 1]) + sometimes() for n in entries[rng.randint(0, len(entries)) :]]
            high = max(extent, 1) + 2 * sometimes()
            indices.append(torch.randint(-high, high, own, dtype=rng.choice([torch.int32, torch.int64])))
        else:
            indices.append(None)
        dim += indices[-1].dim() if kind == "mask" else 1

    dtype = rng.choice(
        [torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.uint8, torch.bool]
    )
    try:
        result = torch.ops.aten.index(torch.zeros(shape), indices).shape
    except (IndexError, RuntimeError):
        result = ()
    values = [1] * sometimes() + [
        rng.choice([n, n, 1]) + sometimes() for n in result[rng.choice([0, 0, rng.randint(0, 3)]) :]
    ]
    return torch.randint(4, shape).to(dtype), indices, torch.randint(4, values).to(dtype)


def aten_index_put(x, indices, values, accumulate):
    """Without its shortcut through masked_fill, which refuses uint8 masks and overlooks the rank of values."""
    indices = [
        index.bool() if index is not None and index.dtype == torch.uint8 else index for index in indices
    ]
    if values.numel() == 1:
        values.expand(torch.ops.aten.index(x, indices).shape if values.dim() > 0 else ())
    return torch.ops.aten.index_put(x, indices, values, accumulate)


def outcome(function, x, indices, values, accumulate):
    """The result and its gradients, or None for an error."""
    differentiable = x.is_floating_point() or x.is_complex()
    x, values = (t.detach().requires_grad_(differentiable) for t in (x, values))
    try:
        out = function(x, indices, values, accumulate)
        mm.check_errors()
    except (IndexError, RuntimeError):
        return None
    return out, *(gradients([out], (x, values)) if differentiable else ())


@pytest.mark.parametrize("batch", range(8))
def test_agrees_with_aten(device, deterministic, batch):
    errors = 0
    for seed in range(batch * 250, (batch + 1) * 250):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        x, indices, values = draw_call(rng)
        accumulate = rng.random() < 0.5
        exact = (lambda t: t.float()) if x.dtype == torch.bfloat16 else (lambda t: t)
        expected = outcome(aten_index_put, exact(x), indices, exact(values), accumulate)

        place = lambda t, rng=rng: t if t is None else lay_out(t.to(device), rng.choice([None, *LAYOUTS]))  # noqa: E731
        function = rng.choice(
            [mm.index_put, lambda x, *args, place=place: mm.index_put_(place(x.clone()), *args)]
        )
        actual = outcome(function, place(x), [place(index) for index in indices], place(values), accumulate)
        assert (actual is None) == (expected is None), f"seed {seed}"
        errors += expected is None
        for got, want in zip(actual or (), expected or (), strict=True):
            assert torch.equal(got.cpu(), want.to(got.dtype)), f"seed {seed}"
    assert 10 < errors < 125


def put(x, indices, values, accumulate=False, *, device):
    tensors = [index if index is None else torch.tensor(index, device=device) for index in indices]
    return mm.index_put(
        torch.as_tensor(x, device=device), tensors, torch.as_tensor(values, device=device), accumulate
    )


def test_examples(device):
    assert put([1.0, 2.0], [[False, False]], [], device=device).tolist() == [1, 2]
    assert (
        put(torch.zeros(2, 2, 2), [[[0], [1]]], [1.0, 2.0], True, device=device).view(4, 2).tolist()
        == [[1, 2]] * 4
    )
    assert put([0, 0, 0], [[1, 1, 1]], 2, True, device=device).tolist() == [0, 6, 0]
    assert put([False, True, False], [[0, 0, 1]], [True, True, False], True, device=device).tolist() == [
        True,
        True,
        False,
    ]
    x, index = torch.zeros(2, 3, 4, 5), [0] * 7
    assert put(x, [None, index, index], torch.ones(2, 7, 5), True, device=device).sum() == 70
    assert put(x, [None, index, None, index], torch.ones(7, 2, 4), True, device=device).sum() == 56


def test_every_duplicate_gets_the_gradient(device):
    values = torch.ones(2, device=device, requires_grad=True)
    put([0.0, 0.0], [[0, 0]], values, device=device).backward(torch.tensor([10.0, 20.0], device=device))
    assert values.grad.tolist() == [10, 10]


def test_values_may_alias_x_only_out_of_place(device):
    x, index = torch.tensor([1, 2, 3], device=device), torch.tensor([2, 0, 1], device=device)
    assert mm.index_put(x, [index], x).tolist() == [2, 3, 1]
    assert "shares memory with values" in message_of(mm.index_put_, x, [index], x)


def test_the_result_keeps_dense_strides(device):
    x = torch.zeros(2, 3, 4, device=device).permute(2, 0, 1)
    assert put(x, [[1]], 1.0, device=device).stride() == x.stride()


@pytest.mark.parametrize("allow_atomics", [False, True])
@pytest.mark.parametrize("width", [1, 40, 1024])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32], ids=str)
def test_hot_rows_lose_nothing(device, dtype, width, allow_atomics):
    index = torch.tensor([3] * 600 + [70_000] * 5120 + [-1] * 129 + list(range(100, 400)), device=device)
    x = torch.zeros(70_002, width, dtype=dtype, device=device)
    mm.index_put_(x, [index[torch.randperm(len(index))]], x.new_ones(len(index), width), True, allow_atomics)
    assert x[[3, 70_000, -1, 399, 400]].tolist() == [[count] * width for count in (600, 5120, 129, 1, 0)]


@pytest.mark.parametrize("width", [1, 96])
def test_the_same_bits_every_time(device, width):
    x, values = torch.randn(50, width, device=device), torch.randn(30_000, width, device=device)
    index = (torch.rand(30_000, device=device) ** 4 * 50).long()
    first = mm.index_put(x, [index], values, True)
    torch.testing.assert_close(
        first, x.double().index_add(0, index, values.double()).float(), atol=5e-3, rtol=1e-5
    )
    assert all(torch.equal(mm.index_put(x, [index], values, True), first) for _ in range(20))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("width", [1, 3, 64])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_the_cpu_adds_narrow_rows_in_order_on_any_number_of_threads(threads, width, index_dtype):
    x, values = torch.randn(61, 50, width), torch.randn(30_001, width)
    indices = torch.randint(-1, 50, (30_001, 2), dtype=index_dtype).unbind(1)
    expected = x.clone()
    np.add.at(expected.numpy(), tuple(index.numpy() for index in indices), values.numpy())
    with on_threads(threads):
        assert torch.equal(mm.index_put(x, list(indices), values, True), expected)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.int16, torch.float16, torch.float32], ids=str
)
def test_scalars_add_up_in_runs_of_any_length(device, deterministic, dtype):
    """Small values ride through the sort. Runs of up to 128 are summed in one way, and longer ones in another."""
    lengths = torch.tensor([1, 127, 0, 128, 129, 2, 9000, 3])
    index = torch.arange(8).repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))]
    x, values = torch.randint(-1, 2, (8,)).to(dtype), torch.randint(-1, 2, (len(index), 3)).to(dtype)
    out = mm.index_put(x.to(device), [index.to(device)], values.to(device)[:, 1], accumulate=True)
    assert torch.equal(out.cpu(), x.long().index_add(0, index, values[:, 1].long()).to(dtype))


@pytest.mark.parametrize("layout", [None, "offset", "sliced"])
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.int8, 48), (torch.int8, 1031), (torch.float32, 12)], ids=str
)
def test_rows_add_up_in_runs_of_any_length(device, deterministic, dtype, width, layout):
    """Lengths round the steps of the search for a run's end, round a chunk, and past a block of chunks."""
    lengths = [7, 8, 9, 0, 63, 64, 65, 127, 128, 129, 130, 255, 256, 257, 1, 513]
    lengths.append(70_000 if width < 99 else 999)
    for order in lengths, lengths[::-1], [128, 256, 129]:
        index = torch.arange(len(order)).repeat_interleave(torch.tensor(order))[torch.randperm(sum(order))]
        x, values = (torch.randint(-9, 9, (n, width), dtype=dtype) for n in (len(order), len(index)))
        expected = x.int().index_add(0, index, values.int()).to(dtype)
        x, values = (lay_out(t.to(device), layout) for t in (x, values))
        assert torch.equal(mm.index_put_(x, [index.to(device)], values, True).cpu(), expected)


def test_racing_writes_keep_elements_whole(device):
    values = torch.tensor([0, -1], dtype=torch.int16, device=device).repeat(5000)[:, None].repeat(1, 35)
    x = put(torch.ones(2, 35, dtype=torch.int16), [[1] * len(values)], values, device=device)
    assert set(x[1].tolist()) <= {0, -1}


def test_a_scalar_fills_many_rows(device):
    x, mask = torch.zeros(900, 40, 33, device=device), torch.rand(900, device=device) < 0.5
    assert torch.equal(mm.index_put(x, [mask], x.new_full((1, 1), 7)), x.masked_fill(mask[:, None, None], 7))


@pytest.mark.caching_allocator
def test_cpu_operands_beside_cuda(cuda):
    x, index, value = torch.zeros(3, device=cuda), torch.tensor([2, 0]), torch.tensor(5.0, requires_grad=True)
    for function in mm.index_put, torch.compile(mm.index_put, fullgraph=True, backend="aot_eager"):
        out = function(x, [index], value)
        assert (out.tolist(), torch.autograd.grad(out.sum(), value)[0].item()) == ([5, 0, 5], 2)
    assert "expected values on cuda:0" in message_of(mm.index_put, x, [index], torch.ones(2))

    on_device, value = index.to(cuda), value.detach()
    with no_sync():
        mm.index_put(x, [on_device], value)

    def captured():
        if torch.cuda.is_current_stream_capturing():
            assert "cannot be used while a CUDA graph is captured" in message_of(
                mm.index_put, x, [index], value
            )
        return mm.index_put(x, [on_device], value)

    graph, out = capture(captured)
    value.fill_(9)
    graph.replay()
    assert out.tolist() == [5, 0, 5]


def test_faults(device):
    def fault(*args):
        return fault_of(lambda: put(torch.zeros(3, 3), *args, device=device))

    two, three = [True, False, True], [True] * 3
    messages = [
        fault([[3]], 1.0),
        fault([None, [-4]], 1.0, True),
        fault([two], torch.ones(3, 3)),
        fault([two], torch.ones(0, 3), True),
        fault([two, [0, 1, 2]], 1.0),
        fault([two, three], 1.0),
        fault([[False, True, False], [1]], torch.ones(2)),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
mmops::index_put: index 3 is out of range for size 3
mmops::index_put: index -4 is out of range for size 3
mmops::index_put: the mask has 2 true entries, but 3 are needed
mmops::index_put: the mask has 2 true entries, but 0 are needed
mmops::index_put: the mask has 2 true entries, but 3 are needed
mmops::index_put: the mask has 3 true entries, but 2 are needed
mmops::index_put: the mask has 1 true entries, but 2 are needed""",
    )


def test_errors():
    x, index, one = torch.zeros(2), torch.tensor([1, 0]), torch.ones(())
    messages = [
        message_of(mm.index_put, x, [index], torch.ones(2, 1)),
        message_of(mm.index_put, x, [index[:0]], torch.ones(2)),
        message_of(mm.index_put, x, [index], one.double()),
        message_of(mm.index_put, x, [None], one),
        message_of(mm.index_put, x.to(torch.uint32), [index], one.to(torch.uint32), True),
        fault_of(mm.index_put, x, [None, index], one),
        fault_of(mm.index_put, x, [x], one),
        fault_of(mm.index_put_, x, [torch.ones(3).bool()], one),
        fault_of(mm.index_put, torch.zeros(2, 2, 2), [index, None, index.repeat(2)], one),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
mmops::index_put: expected values to broadcast to shape [2], but they have shape [2, 1]
mmops::index_put: expected values to broadcast to shape [0], but they have shape [2]
mmops::index_put: expected values to have the dtype of x, Float, but it has Double
mmops::index_put: expected at least one index tensor, but there is none
mmops::index_put: cannot sum x of dtype UInt32: expected float16, bfloat16, float32, float64, complex64, complex128, a signed integer or uint8
mmops::index_put: too many indices for x of shape [2]: they cover 2 dimensions
mmops::index_put: expected indices[0] to be int32, int64, bool or uint8, but it is Float
mmops::index_put_: expected the mask indices[0] to have shape [2], like x from dimension 0, but it has shape [3]
mmops::index_put: expected indices[2] to broadcast with shape [2], but it has shape [4]""",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("cells", "entries", "hot"),
    [(600, 70_000, 0), (16_384, 9000, 0), (50_001, 200_000, 0.6), (2**23 - 5, 2_200_000, 0.1)],
)
def test_many_scalars_add_up_in_buckets(cuda, dtype, cells, entries, hot):
    """Each cell has a magnitude of its own, and must be exact relative to that."""
    index = torch.randint(cells, (entries,)).masked_fill(torch.rand(entries) < hot, cells - 1)
    scales = 2.0 ** torch.randint(*((-8, 4) if dtype == torch.float16 else (-100, 100)), (cells,))
    x, values = (scales * torch.randn(cells)).to(dtype), (scales[index] * torch.randn(entries)).to(dtype)
    on_gpu = x.repeat_interleave(2).to(cuda)[::2], [index.to(cuda)], values.to(cuda)
    out = mm.index_put(*on_gpu, accumulate=True)
    expected = x.double().index_add(0, index, values.double())
    sizes = x.double().abs().index_add(0, index, values.double().abs())
    allowed = torch.finfo(dtype).eps * (expected.abs() + torch.finfo(dtype).tiny) + 2e-7 * sizes
    assert ((out.cpu() - expected).abs() <= allowed).all()
    assert_same_bits(mm.index_put_(*on_gpu, accumulate=True), out)


def test_buckets_take_sorted_indices_a_mask_and_one_value(cuda):
    x, mask = torch.zeros(300, 70), torch.rand(300) < 0.5
    columns = torch.randint(70, (2000, 1)).sort(0).values
    out = mm.index_put(x.to(cuda), [mask.to(cuda), columns.to(cuda)], torch.tensor(0.5, device=cuda), True)
    assert torch.equal(out.cpu(), x.index_put([mask, columns], torch.tensor(0.5), True))


@pytest.mark.parametrize("entries", [9000, 100_000])
def test_buckets_take_what_is_not_finite_and_leave_the_rest_alone(cuda, entries):
    inf, nan, tiny, huge = torch.inf, torch.nan, 2.0**-149, 2.0**127
    terms = [[inf, 1], [-inf, -inf], [inf, -inf], [nan, 1], [tiny, tiny], [huge, -huge], [huge, huge], [0, 0]]
    index, values = torch.full((entries,), 9), torch.ones(entries)
    index[:8], index[-8:], index[100] = torch.arange(8), torch.arange(8), 16_384
    values[:8], values[-8:] = torch.tensor(terms).T
    out = mm.index_put(torch.full((16_384,), -0.0, device=cuda), [index.to(cuda)], values.to(cuda), True)
    assert fault_of(mm.check_errors) == "mmops::index_put: index 16384 is out of range for size 16384"
    expected = torch.tensor([inf, -inf, nan, nan, 2 * tiny, 0, inf, 0, -0.0, entries - 17])
    torch.testing.assert_close(out[:10].cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert not out[7].signbit() and out[8].signbit() and out[10:].signbit().all()
