"""Each kernel of the grouped products, through `grouped_mlp`, against float64."""

import itertools

import pytest
import torch

import torch_mmops as mm
from torch_mmops._plain.layers import ACTIVATIONS

from helpers import assert_same_bits, capture, fault_of, message_of, no_sync
from table.entry import gradients, lay_out, with_grad
from table.experts import as_stock, mlp_reference

HALVES = torch.bfloat16, torch.float16
# Each group's rows, H and I. With few rows in a group, the thin kernel serves the forward.
SHAPES = {
    "one-vector": ([9, 20] * 12, 8, 8),
    "whole-tiles": ([256, 128, 64], 256, 256),
    "ragged": ([1, 0, 63, 65, 129, 0, 257, 300, 191], 328, 200),
    "deep-and-wide": ([70, 130], 2312, 1160),
    "one-hot": ([0, 0, 2500], 136, 72),
    "many-groups": ([(7 * g) % 40 for g in range(150)], 72, 136),
    "more-tiles-than-sms": ([300] * 40, 520, 392),
    "many-shallow-tiles": ([700, 130] * 20, 64, 2600),
    "thin": ([1, 0, 0, 9, 8, 0, 17, 1, *[0, 1] * 5], 1096, 200),
    "thin-many-groups": ([g % 37 == 36 for g in range(300)], 72, 8),
    "only-padding": ([0, 0], 64, 64),
}
# "many-groups" also gives each block several tiles, and "ragged" goes round the stages of shared memory.
LARGE = "deep-and-wide", "one-hot", "more-tiles-than-sms", "many-shallow-tiles"
each_shape = pytest.mark.parametrize(
    "shape", [pytest.param(name, marks=[pytest.mark.no_racecheck] * (name in LARGE)) for name in SHAPES]
)


@pytest.fixture(params=["", "portable"], ids=["best", "portable"])
def kernel(request, cuda, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")
    monkeypatch.setenv("MMOPS_GROUPED_GEMM", request.param)


def sample(shape, dtype=torch.bfloat16, is_transposed=False, choices=3):
    sizes, hidden, inner = SHAPES[shape]
    used = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes).long())
    keys = torch.cat([used, torch.full((-len(used) % choices + choices,), -1)])
    keys = keys[torch.randperm(len(keys))].view(-1, choices).cuda()

    def matrices(rows, columns):
        stored = (torch.randn(len(sizes), rows, columns, device="cuda") / columns**0.5).to(dtype)
        return stored.mT.contiguous().mT if is_transposed else stored

    x, weights = (
        torch.randn(len(keys), hidden, device="cuda").to(dtype),
        torch.rand(keys.shape, device="cuda"),
    )
    return with_grad(
        [x, mm.route_plan(keys, len(sizes)), weights, matrices(2 * inner, hidden), matrices(hidden, inner)]
    )


def results(function, args):
    out = function(*args)
    return [out.detach(), *gradients([out], args)]


def exactly(*args):
    return mlp_reference(*(arg.double() if torch.is_tensor(arg) else arg for arg in args))


def assert_as_near_as_stock(args):
    for ours, stock, exact in zip(
        *(results(f, args) for f in (mm.grouped_mlp, as_stock, exactly)), strict=True
    ):
        ours, stock, exact = ours.double(), stock.double(), exact.double()
        eps = torch.finfo(args[0].dtype).eps
        assert (ours - exact).norm() <= 1.1 * (stock - exact).norm() + eps / 4 * exact.norm()
        assert (ours - exact).abs().max() <= 8 * eps * exact.abs().max()


@each_shape
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_values(shape, is_transposed, dtype, kernel):
    args = sample(shape, dtype, is_transposed)
    dirt = [torch.full((size,), torch.nan, device="cuda") for size in (2**24, *[2**17] * 16)]
    del dirt  # the allocator hands it out again
    assert_as_near_as_stock(args)


@each_shape
def test_the_plain_products(shape, kernel):
    """With a limit, nothing is fused."""
    assert_as_near_as_stock([*sample(shape), "silu", None, None, None, 100.0])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", ["ragged", "thin"])
def test_activations(activation, shape, kernel):
    assert_as_near_as_stock([*sample(shape), activation])


@pytest.mark.no_racecheck
@pytest.mark.parametrize("choices", [1, 8, 11, 32, 33])
@pytest.mark.parametrize("has_weights", [False, True])
def test_choices_and_a_base(choices, has_weights, kernel):
    x, plan, weights, *rest = sample("more-tiles-than-sms", choices=choices)
    base = lay_out(torch.randn_like(x), "offset").requires_grad_()
    args = [x, plan, weights if has_weights else None, *rest, "silu", base]
    for ours, exact in zip(results(mm.grouped_mlp, args), results(exactly, args), strict=True):
        assert (ours.double() - exact.double()).norm() <= 0.01 * exact.double().norm()


@pytest.mark.parametrize("layout", ["offset", "padded", "sliced", "transposed"])
def test_any_strides(layout, kernel):
    x, plan, *rest = args = sample("ragged")
    wide = mm.RoutePlan(*(lay_out(part.long(), layout) for part in plan))
    x, *rest = (lay_out(tensor.detach(), layout) for tensor in (x, *rest))
    for got, want in zip(
        results(mm.grouped_mlp, with_grad([x, wide, *rest])), results(mm.grouped_mlp, args), strict=True
    ):
        assert_same_bits(got, want)


def test_each_choice_of_gradients(kernel):
    x, plan, *rest = args = sample("ragged")
    expected = results(mm.grouped_mlp, args)[1:]
    for wanted in list(itertools.product([False, True], repeat=4))[1:]:
        data = [t.detach().requires_grad_(w) for t, w in zip([x, *rest], wanted, strict=True)]
        grads = gradients([mm.grouped_mlp(data[0], plan, *data[1:])], list(itertools.compress(data, wanted)))
        for got, want in zip(grads, itertools.compress(expected, wanted), strict=True):
            assert (got - want).float().norm() <= 0.01 * want.float().norm()


def test_one_experts_nan_reaches_no_other(kernel):
    x, plan, *_, down = args = sample("ragged", choices=1)
    x.detach()[plan.source[plan.offsets[3]]] = torch.nan
    for grad in results(mm.grouped_mlp, args)[3:]:
        assert grad.isnan().flatten(1).any(1).tolist() == [g == 3 for g in range(len(down))]


@pytest.mark.caching_allocator
@pytest.mark.parametrize("shape", ["more-tiles-than-sms", "thin"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_no_sync_and_the_same_bits_in_a_graph(shape, dtype, kernel):
    args = sample(shape, dtype)
    with no_sync():
        expected = results(mm.grouped_mlp, args)
    graph, outputs = capture(lambda: results(mm.grouped_mlp, with_grad(args)))
    for _ in range(20):
        graph.replay()
        for got, want in zip(outputs, expected, strict=True):
            assert torch.equal(got, want)


@pytest.mark.parametrize("shape", ["ragged", "thin"])
def test_a_wrong_plan_is_a_fault(shape, kernel):
    x, plan, *rest = sample(shape)
    padding = tuple((plan.slot < 0).nonzero()[0].tolist())
    for field, place, value, expected in (
        ("offsets", 0, 1, "offset 1"),
        ("offsets", 3, -5, "offset -5"),
        ("offsets", -1, 2**31 - 1, "offset 2147483647"),
        ("offsets", 4, 0, " to 0"),
        ("source", 2, 2**30, "1073741824"),
        ("source", 2, -1, "-1"),
        ("slot", padding, plan.slot.numel() - 1, f"slot {plan.slot.numel() - 1}"),  # a row that no group has
    ):
        wrong = getattr(plan, field).clone()
        wrong[place] = value
        assert expected in fault_of(mm.grouped_mlp, x, plan._replace(**{field: wrong}), *rest)


@pytest.mark.parametrize("choice", ["", "torch"])
def test_more_experts_than_torchs_kernel_takes(choice, cuda, monkeypatch):
    monkeypatch.setenv("MMOPS_GROUPED_GEMM", choice)
    monkeypatch.setitem(SHAPES, "most-groups", ([g % 9 for g in range(1024)], 16, 8))
    assert_as_near_as_stock(sample("most-groups"))


def test_torchs_kernel_and_an_unknown_one(cuda, monkeypatch):
    monkeypatch.setenv("MMOPS_GROUPED_GEMM", "torch")
    assert_as_near_as_stock(sample("ragged"))
    if torch.cuda.get_device_capability() >= (8, 0):
        monkeypatch.setenv("MMOPS_GROUPED_GEMM", "quick")
        assert "MMOPS_GROUPED_GEMM to be 'portable'" in message_of(mm.grouped_mlp, *sample("ragged"))
