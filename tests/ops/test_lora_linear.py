"""lora_linear at the sizes where its kernels change, and its private form with dropout or another base."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_mmops as mm

from helpers import assert_same_bits, capture, message_of, with_scratch
from table.entry import lay_out

lora, dropped = torch.ops.mmops._lora, torch.ops.mmops._dropped
SCALE = 1.5


def operands(device, rows, inputs, outputs, rank, dtype=torch.bfloat16, adapters=torch.float32):
    """x, weight, bias, a and b. The base's term and the adapter's are about as large."""

    def draw(*shape, dtype=dtype, terms=1):
        return (torch.randn(shape, device=device) / terms**0.5).to(dtype).requires_grad_()

    return [
        draw(rows, inputs),
        draw(outputs, inputs, terms=inputs),
        draw(outputs),
        draw(rank, inputs, dtype=adapters, terms=inputs),
        draw(outputs, rank, dtype=adapters, terms=max(rank, 1)),
    ]


def next_mask(x, dropout):
    """What the next call will keep of `x`, scaled."""
    if not dropout:
        return 1
    torch.manual_seed(7)
    seed = torch.randint(2**63 - 1, (), device=x.device)
    torch.manual_seed(7)
    return ~dropped(seed, *x.shape, dropout) / torch.tensor(1 - dropout, dtype=torch.float64)


def check(args, dropout=0.0):
    """The result, and the gradient of each argument that requires one. Every row and column must be right."""
    x, weight, bias, a, b = wide = [t if t is None else t.detach().double().requires_grad_() for t in args]
    grad = torch.randn(len(x), len(b), device=x.device).to(args[0].dtype)
    expected = SCALE * F.linear(F.linear(x * next_mask(x, dropout), a), b)
    expected = expected + (0 if weight is None else x @ weight.T) + (0 if bias is None else bias)
    out = lora(*args, SCALE, dropout)
    wanted = [i for i, t in enumerate(args) if t is not None and t.requires_grad]
    found = out, *torch.autograd.grad(out, [args[i] for i in wanted], grad)
    exact = expected, *torch.autograd.grad(expected, [wide[i] for i in wanted], grad.double())
    assert [t.dtype for t in found] == [args[i].dtype for i in (0, *wanted)]
    for got, want in zip(found, exact, strict=True):
        slack = 2 * torch.finfo(out.dtype).eps * want.abs().max().item() if want.numel() else 0
        torch.testing.assert_close(got.double(), want, rtol=0, atol=slack)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("rank", [0, 3, 4, 16, 20, 32, 48, 64, 68])
def test_ranks(rank, dropout, device):
    check(operands(device, 70, 520, 40, rank), dropout)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize(
    "sizes",
    [(1, 2, 2), (33, 512, 1030), (17, 3420, 36), (4500, 8, 8), (3000, 2568, 1024), (70_000, 64, 40)],
    ids=str,
)
def test_bands_and_strips(sizes, dropout, cuda):
    for rank, dtype, adapters in (16, torch.bfloat16, torch.float32), (64, torch.float16, torch.float16):
        check(operands(cuda, *sizes, rank, dtype, adapters), dropout)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float16, torch.float16)], ids=str)
@pytest.mark.parametrize("rank", [8, 24])
def test_each_choice_of_gradients(rank, dtypes, dropout, device):
    args = operands(device, 40, 72, 24, rank, *dtypes)
    for wanted in itertools.product([False, True], repeat=3):
        for tensor, is_wanted in zip((args[0], *args[3:]), wanted, strict=True):
            tensor.requires_grad_(is_wanted)
        check(args, dropout)


@pytest.mark.parametrize("rank", [8, 3])
@pytest.mark.parametrize("wanted", [(3, 4), (4,), (0,), (0, 1, 3)], ids=str)
def test_only_the_wanted_gradients_are_computed(wanted, rank, device):
    args = [arg.requires_grad_(i in wanted) for i, arg in enumerate(operands(device, 40, 72, 24, rank))]
    out, filled, products = lora(*args, SCALE, 0.0), [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **(kwargs or {}))
            if op.name() == "mmops::_low_rank_backward":
                filled.extend(gradient.numel() > 0 for gradient in results)
            elif "mm" in op.name():
                products.append(op)
            return results

    with Watch():
        out.backward(torch.ones_like(out))
    assert filled == [i in wanted for i in (0, 3, 4)]
    assert len(products) == (0 in wanted) + (1 in wanted)


@pytest.mark.parametrize("layout", [None, "offset", "padded", "transposed"])
def test_another_layers_result_in_place_of_the_product(layout, device):
    x, _, _, a, b = operands(device, 50, 72, 40, 8)
    result = lay_out(torch.randn(50, 40, device=device).bfloat16(), layout).requires_grad_()
    check([x, None, result, a, b], 0.25)
    check([x, None, None, a, b])


def test_small_float32_adapters_do_not_vanish_beside_float16(device):
    args = operands(device, 20, 64, 32, 8, torch.float16)
    args[4] = (args[4].detach() * 1e-9).requires_grad_()
    check(args)


def test_the_mask_is_philox(device):
    """Random123's known answer for a counter and a key of zeros."""
    words = 0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8
    seed = torch.tensor(0, device=device)
    for column, bits in enumerate(word >> shift & 0xFFFF for word in words for shift in (0, 16)):
        assert [dropped(seed, 1, 8, (bits + more) / 2**16)[0, column].item() for more in (0, 1)] == [
            False,
            True,
        ]


def test_dropout_has_its_rate_in_every_row_and_column(device):
    first, second = (dropped(torch.tensor(seed, device=device), 1000, 1003, 0.2).float() for seed in (1, 2))
    for dim in 0, 1:
        assert (first.mean(dim) - 0.2).abs().max() < 0.07
    assert abs(first.mean() - 0.2) < 0.002 and abs((first * second).mean() - 0.04) < 0.001


def test_dropping_everything_leaves_the_base(device):
    args = operands(device, 9, 16, 8, 4)
    torch.testing.assert_close(lora(*args, SCALE, 1.0), F.linear(*args[:3]), rtol=0.01, atol=0.02)
    assert "expected dropout to be from 0 to 1, but it is 1.5" in message_of(lora, *args, SCALE, 1.5)


def test_dropout_has_higher_derivatives(device):
    def function(*args):
        torch.manual_seed(0)
        return lora(*args, SCALE, 0.5)

    args = operands(device, 5, 4, 3, 2, torch.float64, torch.float64)
    assert torch.autograd.gradcheck(function, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, args)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_mask(reentrant, device):
    def step(run):
        torch.manual_seed(0)
        args = operands(device, 40, 64, 32, 8)
        run(lambda *args: lora(*args, SCALE, 0.5).square(), *args).sum().backward()
        return [arg.grad for arg in args]

    recomputed = step(lambda *call: checkpoint(*call, use_reentrant=reentrant))
    for got, want in zip(recomputed, step(lambda function, *args: function(*args)), strict=True):
        assert_same_bits(got, want)


@pytest.mark.caching_allocator
def test_a_replay_reads_new_adapters_and_draws_a_new_mask(cuda):
    args = operands(cuda, 100, 64, 32, 16)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            out = lora(*args, SCALE, 0.5)
        return out.detach(), *torch.autograd.grad(out, args, out)

    graph, results = capture(step)
    for seed in 1, 2:
        args[3].detach().normal_()
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        for got, want in zip(results, step(), strict=True):
            assert_same_bits(got, want)
    before = results[0].clone()
    graph.replay()
    assert not torch.equal(results[0], before)


def test_our_kernels_run_and_nothing_is_cast(cuda):
    args = operands(cuda, 100, 64, 32, 16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with torch.autocast("cuda", torch.bfloat16):
            out = mm.lora_linear(*args, SCALE)
        torch.autograd.grad(out, [args[0], *args[3:]], out)
    names = [event.name for event in profile.events()]
    assert names.count("aten::addmm_") == 2
    assert not {"aten::mm", "aten::_to_copy", "aten::mul", "aten::add"} & {*names}


@pytest.mark.caching_allocator
def test_its_partial_sums_are_small(cuda):
    x, weight, _, a, b = operands(cuda, 40_000, 2048, 2048, 16)

    def step():
        out = mm.lora_linear(x, weight, None, a, b, SCALE)
        return out, torch.autograd.grad(out, [x, a, b], out)

    step()  # cuBLAS takes its workspaces
    assert with_scratch(step)[1] < 0.25 * x.nbytes


@pytest.mark.parametrize(
    ("position", "change", "expected"),
    [
        (1, lambda t: t[1:], "expected weight to have shape [8, 16]"),
        (1, lambda t: t.float(), "expected weight to have the dtype of x"),
        (2, lambda t: t.expand(9, 8), "expected bias to have"),
        (3, lambda t: t[:, 1:], "expected a to have shape [4, 16]"),
        (4, lambda t: t[:, 1:], "expected b to have shape [8, 4]"),
        (4, lambda t: t.half(), "expected b to have the dtype of x, BFloat16, or float32"),
    ],
)
def test_wrong_arguments(position, change, expected, device):
    args = operands(device, 9, 16, 8, 4)
    args[position] = change(args[position])
    assert f"mmops::lora_linear: {expected}" in message_of(mm.lora_linear, *args, SCALE)
