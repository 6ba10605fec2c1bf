"""Each family just below and just above 2^31 and 2^32 elements."""

import math

import pytest
import torch

import torch_mmops as mm

from table.entry import with_grad
from table.experts import mlp_reference

pytestmark = pytest.mark.large

WIDTH = 4112  # aligned, but no power of two: a row straddles each limit
PIECE = 2**28  # of elements to compare at a time


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


@pytest.fixture(
    params=[(2**31, -1), (2**31, 1), (2**32, -1), (2**32, 1)],
    ids=["below-2^31", "above-2^31", "below-2^32", "above-2^32"],
)
def near(request):
    """How many rows of a width come just below the limit, or end a few rows above it."""
    limit, side = request.param
    return lambda width: (limit - 1) // width if side < 0 else limit // width + 3


def needs_gb(gb, device):
    """Past what all the others need."""
    if device == "cpu" or torch.cuda.mem_get_info()[0] < gb * 1e9:
        pytest.skip(f"needs a GPU with {gb} GB")


def assert_near(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        assert (got - want).float().norm() < 0.01 * want.float().norm()


def ramp(device, *shape):
    """Bytes with a prime period, so that an offset that wraps at a power of two reads the wrong one."""
    count, period = math.prod(shape), torch.arange(251, device=device).to(torch.int8).repeat(4096)
    return period.repeat(count // len(period) + 1)[:count].view(shape)


def assert_equal(actual, expected):
    assert actual.shape == expected.shape
    rows = max(PIECE // actual[0].numel(), 1)
    assert all(map(torch.equal, actual.split(rows), expected.split(rows)))


def assert_rows(actual, x, index, times=1):
    """`actual` is `times * x[index]`."""
    assert len(actual) == len(index)
    for got, rows in zip(actual.split(PIECE // WIDTH), index.split(PIECE // WIDTH), strict=True):
        assert torch.equal(got.view(torch.int64), x.index_select(0, rows).mul_(times).view(torch.int64))


def sample(device, near):
    return ramp(device, near(WIDTH), WIDTH), torch.arange(near(WIDTH), dtype=torch.int32, device=device)


def test_routing(device, near):
    x, tokens = sample(device, near)
    plan = mm.route_plan(tokens == 0, 2)
    packed = mm.dispatch(x, plan)
    assert_rows(packed, x, tokens.roll(-1))
    assert_rows(mm.combine(packed, plan), x, tokens)
    assert_rows(mm.combine(packed, plan, base=x), x, tokens, times=2)
    del packed
    parts = mm.split_rows(x, plan)
    assert_rows(parts[0], x, tokens[1:])
    assert_rows(mm.join_rows(parts, plan), x, tokens)


def test_modality(device, near):
    x, tokens = sample(device, near)
    mask = tokens > 0
    assert_rows(mm.masked_select_rows(x, mask), x, tokens[1:])
    out = mm.masked_scatter_rows(x, mask, x[:-1])
    assert_rows(out, x, (tokens - 1).clamp(min=0))
    mm.masked_scatter_rows_(out, mask, x[:-1], accumulate=True)
    assert_rows(out[1:], x, tokens[:-1], times=2)

    text, ranks = x.new_zeros(1, WIDTH), mm.text_image_index(mask)
    mm.text_image_gather_scatter(x, text, out, mask, *ranks, True)
    assert_rows(out[:-1], x, tokens[1:])
    back = torch.zeros_like(x)
    mm.text_image_gather_scatter(back, text, out, mask, *ranks, False)
    assert_rows(back, x, tokens)


def test_segments(device, near):
    x, rows = sample(device, near)
    backwards, ends = rows.flip(0), torch.tensor([0, len(x)], device=device)
    total = sum(piece.sum(0, dtype=torch.int8) for piece in x.split(PIECE // WIDTH))
    assert torch.equal(mm.segment_reduce(x, ends)[0], total)
    assert_rows(mm.segment_reduce(x, torch.arange(len(x) + 1, device=device), backwards), x, backwards)
    out = mm.gather_rows(x, backwards)
    assert_rows(out, x, backwards)
    mm.grouped_scatter_add_(out, x, torch.ones_like(rows)[None], backwards.view(1, -1, 1))
    assert_rows(out, x, backwards, times=2)


def test_indexing(device, near):
    x, rows = sample(device, near)
    out = mm.index_put_(torch.zeros_like(x), [-1 - rows], x)
    assert_rows(out, x, rows.flip(0))
    assert_rows(mm.index_put(out, [rows.flip(0)], x, accumulate=True), x, rows.flip(0), times=2)


def test_rows_of_one_element(device, near):
    x = ramp(device, near(1))
    last, tail = torch.arange(len(x) - 1000, len(x), device=device), x[-1000:].clone()
    assert torch.equal(mm.gather_rows(x, last), tail)
    assert mm.segment_reduce(x, last[[0, -1]] + 1).item() == tail[1:].sum(dtype=torch.int8).item()
    mm.index_put_(x, [last.repeat(2)], tail.repeat(2), accumulate=True)
    assert torch.equal(x[-1000:], 3 * tail)
    mm.index_put_(x, [last - len(x)], tail)
    assert torch.equal(x[-1000:], tail)


def test_one_row(device, near):
    x = ramp(device, 1, near(1))
    assert_equal(mm.gather_rows(x, torch.zeros(1, dtype=torch.int32, device=device))[0], x[0])


def test_the_longest_mask(device):
    x, src = torch.zeros(2**31 - 1, dtype=torch.int8, device=device), ramp(device, 5000)
    mask = torch.zeros_like(x, dtype=torch.bool)
    mask[-5000:] = True
    assert torch.equal(mm.masked_scatter_rows_(x, mask, src)[-5000:], src)
    assert torch.equal(mm.masked_select_rows(x, mask, 5000), src)


def test_permute(device, near):
    x = ramp(device, near(2), 2)
    for column, row in enumerate(mm.permute(x, [1, 0])):
        assert_equal(row, x[:, column])


@pytest.mark.parametrize("inner", [2, None], ids=["short-rows", "long-rows"])
def test_unstack_and_stack(device, near, inner):
    x = ramp(device, near(2 * inner), 2, inner) if inner else ramp(device, 1, 2, near(2))
    parts = mm.unstack(x, 1)
    for i in range(2):
        assert_equal(parts[i].squeeze(), x[:, i].squeeze())
    assert_equal(mm.stack(parts, 1).flatten(), x.flatten())


def test_padding(device, near):
    x, tokens = sample(device, near)
    mask = tokens[None] > 0
    rows, offsets = mm.unpad(x[None], mask, len(x) - 1)
    assert offsets.tolist() == [0, len(x) - 1]
    assert_rows(rows, x, tokens[1:])
    assert_rows(mm.repad(rows, mask)[0, 1:], x, tokens[1:])


LAYERS = {
    "rms_norm": mm.rms_norm,
    "layer_norm": mm.layer_norm,
    "scaled_sum": lambda x: torch.ops.mmops._scaled_sum(x, x.new_full((WIDTH,), 0.5), x),
    "gated_activation": lambda x: mm.gated_activation(x, x),
    "rotary": lambda x: mm.rotary(x, x[..., :64], x[..., 64:128]),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layers(layer, device, near):
    """Both tensors would take 17 GB, so the result is large in one call and the input's span in another."""
    rows, function = near(WIDTH), LAYERS[layer]
    few = torch.randn(7, WIDTH, device=device).bfloat16()
    out = function(few.expand(rows // 7 + (rows * WIDTH % 2**31 < 2**30), -1, -1))
    assert all(torch.equal(part, function(few).expand_as(part)) for part in out.split(PIECE // few.numel()))
    del out
    ends = few.new_empty(rows, WIDTH)[:: rows - 1].copy_(few[:2])
    assert torch.equal(function(ends), function(few[:2]))


def assert_copies_agree(step, elements):
    """`step(n)` works on n copies of that many elements. Three results of 2^32 would take 26 GB."""
    for many, one in zip(step(2**31 // elements + 1), step(1), strict=True):
        assert_equal(many, one.expand_as(many))


@pytest.mark.parametrize("norm", [mm.add_rms_norm, mm.add_layer_norm], ids=["rms", "layer"])
def test_adding_norms(norm, device):
    few, upstream = torch.randn(2, 2, 7, WIDTH, device=device).bfloat16()

    def step(copies):
        x, residual = (rows.expand(copies, -1, -1).requires_grad_() for rows in few)
        results = norm(x, residual, few[0, 0])
        return *results, *torch.autograd.grad(results, x, [rows.expand_as(x) for rows in upstream])

    assert_copies_agree(step, few[0].numel())


def test_the_heads_norm_with_their_rotary_embedding(device):
    few, cos, sin, upstream = torch.randn(4, 7, 128, device=device).bfloat16()

    def step(copies):
        x = few.expand(copies, -1, -1).requires_grad_()
        out = torch.ops.mmops._norm_rotary(x, cos[0], cos, sin, 1e-6, 0.0)
        return out, *torch.autograd.grad(out, x, upstream.expand_as(x))

    assert_copies_agree(step, few.numel())


def test_column_sums(device, near):
    x = torch.zeros(near(WIDTH), WIDTH, device=device, dtype=torch.bfloat16)
    x[0], x[-1] = 1, torch.arange(WIDTH, device=device) % 100
    assert torch.equal(torch.ops.mmops._column_sums(x), x[0] + x[-1])


def test_gated_linear(device, near):
    """As in `test_layers`. Its weight picks columns, so the product is exact."""
    rows, few = near(WIDTH), torch.randn(2, WIDTH, device=device).bfloat16()
    pick = torch.eye(WIDTH, device=device, dtype=few.dtype)[-8:]
    expected, many = mm.gated_activation(few, few)[:, -8:], few[0].expand(rows, -1)
    assert (mm.gated_linear(many, many, pick) == expected[0]).all()
    ends = few.new_empty(rows, WIDTH)[:: rows - 1].copy_(few)
    assert torch.equal(mm.gated_linear(ends, ends, pick), expected)


def test_lora_linear(cuda, near):
    """Only the first and the last row are not zero, so those two alone give every result."""
    rows, few = near(WIDTH), torch.randn(2, WIDTH, device=cuda).bfloat16()
    needs_gb(2.3 * rows * WIDTH * 2 / 1e9, cuda)
    weight, a, b = (torch.randn(shape, device=cuda) for shape in ((8, WIDTH), (4, WIDTH), (8, 4)))

    def results(x):
        inputs = with_grad((x, a, b))
        out = mm.lora_linear(inputs[0], weight.bfloat16(), None, *inputs[1:], 0.5)
        x_grad, *grads = torch.autograd.grad(out, inputs, out)
        return out[[0, -1]], x_grad[[0, -1]], *grads

    many = few.new_zeros(rows, WIDTH)
    many[:: rows - 1] = few
    assert_near(results(many), results(few))


def test_segment_softmax(device, near):
    """As in `test_layers`. Of equal rows, each has an equal share."""
    rows, few = near(WIDTH), torch.randn(2, WIDTH, device=device).bfloat16()
    out = mm.segment_softmax(few[0].expand(rows, -1), torch.tensor([1, rows - 2, rows], device=device))
    share = out.new_tensor(1 / (rows - 3))
    assert not out[0].any() and (out[-2:] == 0.5).all()
    assert all((part == share).all() for part in out[1:-2].split(PIECE // WIDTH))
    del out
    ends, offsets = few.new_empty(rows, WIDTH)[:: rows - 1].copy_(few), torch.tensor([0, 2], device=device)
    assert torch.equal(mm.segment_softmax(ends, offsets), mm.segment_softmax(few, offsets))


def test_positions_past_2_to_the_32_bytes(device):
    grids = torch.tensor([[1, 16384, 16384], [1, 4, 6]], device=device)
    assert torch.equal(mm.patch_positions(grids)[-24:], mm.patch_positions(grids[1:]))


def test_nearly_2_to_the_31_patches(cuda):
    needs_gb(36, cuda)
    grids, before = torch.tensor([[1, 32768, 65534], [1, 4, 6]], device=cuda), 32768 * 65534
    assert torch.equal(mm.patch_positions(grids)[-24:], mm.patch_positions(grids[1:]))
    for got, want in zip(*(mm.window_order(g, 3, merge_size=1) for g in (grids, grids[1:])), strict=True):
        assert torch.equal(got[-len(want) :], before + want)


def test_nearly_2_to_the_31_frames(cuda):
    offsets = mm.frame_offsets(torch.tensor([65535, 1, 1], device=cuda).expand(32768, 3))
    assert_equal(offsets, torch.arange(32768 * 65535 + 1, dtype=torch.int32, device=cuda))


def test_mrope_past_2_to_the_32_elements(cuda):
    needs_gb(75, cuda)
    rows, types = 22_000, torch.zeros(1, 65536, dtype=torch.int8, device=cuda)
    types[0, -10:-4], grid = 1, torch.tensor([[1, 4, 6]], device=cuda)
    positions, deltas = mm.mrope_positions(types.expand(rows, -1), grid.expand(rows, 3))
    one_row, delta = mm.mrope_positions(types, grid)
    assert positions.numel() > 2**32
    assert (positions == one_row).all() and (deltas == delta).all()


def test_interpolation_past_2_to_the_32_elements(cuda):
    needs_gb(53, cuda)
    grids = torch.tensor([[1, 32768, 32768], [1, 4, 6]], device=cuda)
    for got, want in zip(mm.patch_interpolation(grids, 5), mm.patch_interpolation(grids[1:], 5), strict=True):
        assert torch.equal(got[-24:], want)


@pytest.mark.parametrize("bits", [31, 32])
@pytest.mark.parametrize("tokens", [8, 1000], ids=["decoding", "training"])
def test_the_last_expert(bits, tokens, device):
    if bits == 32 or tokens > 8:
        needs_gb(32, device)
    experts, side = 2 ** (bits - 25) + 2, 4096
    gate_up, down = (
        torch.zeros(experts, rows, side, dtype=torch.bfloat16, device=device) for rows in (2 * side, side)
    )
    gate_up[-1].normal_(std=0.02), down[-1].normal_(std=0.02)
    x, upstream = torch.randn(2, tokens, side, dtype=torch.bfloat16, device=device)

    def step(function, *data):
        x, gate_up, down = data = with_grad(data)
        plan = mm.route_plan(torch.full((tokens,), len(down) - 1, device=device), len(down))
        out = function(x, plan, None, gate_up, down)
        x_grad, *grads = torch.autograd.grad(out, data, upstream.to(out.dtype))
        return out.detach(), x_grad, *(grad[-1].clone() for grad in grads)

    assert gate_up.numel() > 2**bits
    alone = x, gate_up[-1:], down[-1:]
    results = (
        step(mm.grouped_mlp, x, gate_up, down),
        step(mlp_reference, *alone),  # which rounds as stock does
        step(mlp_reference, *(tensor.double() for tensor in alone)),
    )
    for ours, stock, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= (stock - exact).norm()


def loss_and_gradients(x, weight, target):
    loss = mm.linear_cross_entropy(x.requires_grad_(), weight.requires_grad_(), target, reduction="sum")
    return loss, *torch.autograd.grad(loss, (x, weight))


def test_a_loss_on_many_tokens(cuda, near):
    """Only the first and the last have a target."""
    needs_gb(36, cuda)
    few, weight = (torch.randn(n, WIDTH, device=cuda).bfloat16() / 8 for n in (2, 8))
    x, target = few.new_zeros(near(WIDTH), WIDTH), torch.full((near(WIDTH),), -100, device=cuda)
    ends = slice(None, None, len(x) - 1)
    x[ends], target[ends] = few, torch.tensor([3, 5], device=cuda)
    loss, x_grad, weight_grad = loss_and_gradients(x, weight, target)
    assert_near((loss, x_grad[ends], weight_grad), loss_and_gradients(few, weight, target[ends]))


@pytest.mark.parametrize("shape", [(2, WIDTH), (WIDTH, 8)], ids=["large-weight", "many-logits"])
def test_a_loss_over_many_classes(shape, cuda, near):
    """Only the first and the last have a chance."""
    needs_gb(20, cuda)
    x, few = (torch.rand(n, shape[1], device=cuda).bfloat16() / 8 for n in (shape[0], 2))
    weight, target = few.new_zeros(near(WIDTH), shape[1]), torch.arange(len(x), device=cuda) % 2
    ends = slice(None, None, len(weight) - 1)
    x[:, 0], weight[:, 0], few[:, 0] = 1, -200, 0
    few[0] *= -1 / 16
    weight[ends] = few
    loss, x_grad, weight_grad = loss_and_gradients(x, weight, target * ends.step)
    assert_near((loss, x_grad, weight_grad[ends]), loss_and_gradients(x, few, target))


@pytest.mark.parametrize("learns", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("width", "length"), [(128, 512), (128, 128), (72, 512)], ids=str)
@pytest.mark.parametrize("beyond", [-1, 3], ids=["under", "past"])
def test_attention_round_2_to_the_31_elements(beyond, width, length, learns, device):
    """The last sequences must be as if alone. On Hopper, cuDNN serves only the calls that stay under that size."""
    needs_gb(53 if learns else 10, device)
    heads, rows = 16, 3 * length
    tokens = (2**31 // (heads * width * length) + beyond) * length
    x = torch.randn(tokens, heads, width, device=device, dtype=torch.bfloat16)
    x /= 4  # or each token would see only itself, and the gradients of its logits would be all rounding
    spans = torch.arange(tokens, device=device) // 24 if learns and length == 128 else None

    def attend(x, spans):
        (x,) = with_grad([x]) if learns else [x]
        offsets = torch.arange(0, len(x) + 1, length, device=device)
        out = mm.varlen_attention(x, x, x, offsets, length, spans is not None, spans=spans)
        results = [out, *torch.autograd.grad(out, x, x)] if learns else [out]
        return [result.detach()[-rows:].clone() for result in results]

    assert_near(attend(x, spans), attend(x[-rows:].float(), None if spans is None else spans[-rows:]))
