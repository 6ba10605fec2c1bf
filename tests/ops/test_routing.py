"""route_plan, dispatch, combine, split_rows and join_rows, beyond what the op table covers."""

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_mmops as mm

from helpers import assert_same_bits, capture, fault_of, message_of, needs_script
from table.entry import INTEGERS, lay_out
from table.routing import combine_reference, plan_reference


def plan_of(keys, groups, device):
    return mm.route_plan(torch.tensor(keys, device=device), groups)


def assert_plan(keys, groups, device):
    for got, want in zip(mm.route_plan(keys.to(device), groups), plan_reference(keys, groups), strict=True):
        assert_same_bits(got, want)


def test_plan_example(device):
    plan = plan_of([1, 0, -1, 1, 0], 2, device)
    assert [t.tolist() for t in plan] == [[2, 0, -1, 3, 1], [1, 4, 0, 3, -1], [0, 2, 4]]


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_plan_key_dtypes(device, dtype):
    assert_plan(torch.randint(-3, 300, (5000,)).clamp(min=-3 * dtype.is_signed).to(dtype), 300, device)


@settings(max_examples=60)
@given(
    count=st.sampled_from(
        [0, 1, 31, 33, 4095, 4096, 4097, 20_000, 65_536, 65_537, 131_073, 300_001, 1_048_577]
    ),
    groups=st.sampled_from([1, 2, 3, 64, 255, 256, 511, 512, 513, 70_000, 262_143, 262_144, 3_000_000]),
    skew=st.sampled_from([1, 8]),
    seed=st.integers(0, 99),
)
def test_plan_is_a_stable_sort(device, count, groups, skew, seed):
    torch.manual_seed(seed)
    assert_plan((torch.rand(count, dtype=torch.float64) ** skew * (groups + 1)).long() - 1, groups, device)


@pytest.mark.parametrize("width", [3420, 46, 7, 1])
@pytest.mark.parametrize("shifted", ["x", "text", "image"])
def test_split_then_join_keeps_every_bit(device, width, shifted):
    x = torch.randint(-(2**15), 2**15, (37, width), dtype=torch.int16, device=device).view(torch.bfloat16)
    plan = mm.route_plan(torch.rand(37, device=device) < 0.7, 2)
    shift = lambda name, tensor: lay_out(tensor, "offset" if name == shifted else None)  # noqa: E731
    text, image = mm.split_rows(shift("x", x), plan)
    assert_same_bits(mm.join_rows([shift("text", text), shift("image", image)], plan), x)


def test_every_relative_alignment(device):
    plan = plan_of([1, 0, -1, 0] * 9, 2, device)
    for width in 63, 64, 65, 97:
        for offset in range(16):
            x = torch.randint(256, (36, width + 16), dtype=torch.uint8, device=device)[
                :, offset : offset + width
            ]
            assert torch.equal(mm.combine(mm.dispatch(x, plan), plan), x * (plan.slot >= 0)[:, None])


def test_many_groups_with_mixed_layouts(device):
    x, keys = torch.randn(900, 2, 3, device=device), torch.randint(-1, 300, (900,), device=device)
    plan = mm.route_plan(keys, 300)
    parts = mm.split_rows(x, plan)
    assert all(torch.equal(part, x[keys == g]) for g, part in enumerate(parts))
    parts = [lay_out(part, "sliced" if g % 140 == 9 else None) for g, part in enumerate(parts)]
    assert torch.equal(mm.join_rows(parts, plan), x * (keys >= 0)[:, None, None])


def test_unused_parts_have_a_zero_gradient(device):
    x = torch.ones(4, 1, device=device, requires_grad=True)
    mm.split_rows(x, plan_of([0, 1, -1, 1], 2, device))[1].sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 0, 1]


def test_rows_outside_the_plan_are_never_read(device):
    plan, nan = plan_of([[0, -1], [-1, -1], [1, 0]], 2, device), float("nan")
    rows = torch.tensor([1, 2, 4, nan, nan], device=device)[:, None].repeat(1, 8).requires_grad_()
    weights = torch.tensor([[1, nan], [nan, nan], [2, 3]], device=device, requires_grad=True)
    out = mm.combine(rows, plan, weights)
    out.backward(torch.tensor([1, nan, 1], device=device)[:, None].expand(3, 8))
    assert out[:, 0].tolist() == [1, 0, 14]
    assert rows.grad[:, 0].tolist() == [1, 3, 2, 0, 0]
    assert weights.grad.tolist() == [[8, 0], [0, 0], [32, 16]]


@pytest.mark.parametrize("width", [17, 23, 129])
def test_what_lies_between_rows_reaches_no_result(device, width):
    """Misaligned rows are loaded in whole words, which overhang them."""

    def among_nans(count):
        buffer = torch.full((count, width + 4), float("nan"), dtype=torch.float16, device=device)
        return buffer[:, 1:-3].fill_(1)

    plan, weights = plan_of([[0, 1]] * 9, 2, device), torch.ones(9, 2, device=device, requires_grad=True)
    out = mm.combine(among_nans(18), plan, weights, among_nans(9))
    out.backward(among_nans(9))
    assert (out == 3).all() and (weights.grad == width).all()


@pytest.mark.parametrize("choices", [0, 129, 4096])
def test_any_number_of_choices_rounds_once(device, choices):
    plan = mm.route_plan(torch.zeros(3, choices, dtype=torch.int8, device=device), 1)
    out = mm.combine(mm.dispatch(torch.ones(3, 8, dtype=torch.bfloat16, device=device), plan), plan)
    assert out.tolist() == [[choices] * 8] * 3


@pytest.mark.parametrize("tokens", [128, 129])
def test_dispatch_in_either_order_of_its_moves(device, tokens, deterministic):
    """Up to 512 KiB of tokens the CPU follows the packed rows. New memory is full of NaN here."""
    x, keys = torch.randn(tokens, 1024, device=device), torch.randint(-2, 5, (tokens, 3), device=device)
    plan = mm.route_plan(keys, 5)
    assert torch.equal(mm.dispatch(x, plan), x[plan.source // 3] * (plan.source >= 0)[:, None])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_float32_weights_beside_other_rows(device, dtype):
    plan = plan_of([[0, 1], [1, -1]], 2, device)
    inputs = (
        torch.randn(4, 3, dtype=dtype, device=device).requires_grad_(),
        torch.randn(2, 2, device=device).requires_grad_(),
    )
    outs = [f(inputs[0], plan, inputs[1]) for f in (mm.combine, combine_reference)]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.abs().sum(), inputs)) for out in outs])


def test_a_plan_in_int64(device):
    plan, x = plan_of([1, -1, 0], 2, device), torch.randn(3, 2, device=device)
    wide = mm.RoutePlan(*(t.long() for t in plan))
    assert torch.equal(mm.combine(mm.dispatch(x, wide), wide), mm.join_rows(mm.split_rows(x, wide), wide))


class ExactSizes(torch.nn.Module):
    def forward(self, x, keys):
        plan = mm.route_plan(keys, 2)
        text, image = mm.split_rows(x, plan)
        return mm.join_rows([2 * text, 3 * image], plan) + mm.masked_select_rows(x, keys).sum(0)


@pytest.mark.parametrize("tracer", ["compile", "export", pytest.param("script", marks=needs_script)])
def test_exact_sizes_trace(device, tracer):
    def sample(keys):
        return torch.randn(len(keys), 3, device=device, requires_grad=True), torch.tensor(
            keys, device=device
        ).bool()

    module, tokens = ExactSizes(), torch.export.Dim("tokens")
    traced = {
        "compile": lambda: torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),
        "export": lambda: torch.export.export(
            module, sample([0, 1] * 3), dynamic_shapes=[{0: tokens}] * 2
        ).module(),
        "script": lambda: torch.jit.script(module),
    }[tracer]()
    for keys in [0, 1, 1, 0, 1], [1, 1, 1, 1], [0, 0]:
        x, keys = sample(keys)
        torch.testing.assert_close(
            *[(y := f(x, keys), torch.autograd.grad(y.sum(), x)) for f in (traced, module)]
        )


@pytest.mark.parametrize(("count", "groups"), [(8, 4), (20_000, 4), (20_000, 700)])
def test_a_strict_local_plan_takes_one_id_for_padding(count, groups, device):
    local_plan, keys = torch.ops.mmops._local_plan, torch.randint(groups + 1, (count, 2), device=device)
    keys[0, 0] = groups
    expected = mm.route_plan(keys.masked_fill(keys == groups, -1), groups)
    torch.testing.assert_close(local_plan(keys, groups, True), tuple(expected))
    for wrong in groups + 1, 2**40, -1, -(2**63):
        keys[0, 0] = wrong
        torch.testing.assert_close(local_plan(keys, groups), tuple(expected))
        assert f"expert {wrong} is out of range for {groups} experts" in fault_of(
            local_plan, keys, groups, True
        )


def test_faults(device):
    plan, x = plan_of([1, 0, 1], 2, device), torch.ones(3, 4, device=device)
    ints = lambda *values: torch.tensor(values, dtype=torch.int32, device=device)  # noqa: E731
    messages = [
        fault_of(plan_of, [0, 2], 2, device),
        fault_of(plan_of, [0, 2**40], 5000, device),
        fault_of(mm.route_plan, torch.tensor([2**63], dtype=torch.uint64, device=device), 2),
        fault_of(mm.dispatch, x, plan._replace(slot=ints(1, 0, 3))),
        fault_of(mm.dispatch, x, plan._replace(source=ints(1, 0, 9))),
        fault_of(mm.combine, x[:2], plan),
        fault_of(mm.combine, x[:2], plan, None, x),
        fault_of(mm.split_rows, x, plan, [1, 1]),
        fault_of(mm.split_rows, x, plan, [0, 2]),
        fault_of(mm.split_rows, x, plan._replace(offsets=ints(0, 2, 1)), [3, 3]),
        fault_of(mm.split_rows, x, plan._replace(offsets=ints(0, 1, 4)), [3, 3]),
        fault_of(mm.join_rows, [x, x[:1]], plan),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
mmops::route_plan: key 2 is out of range for 2 groups
mmops::route_plan: key 1099511627776 is out of range for 5000 groups
mmops::route_plan: key 9223372036854775807 is out of range for 2 groups
mmops::dispatch: slot 3 is out of range for 3 packed rows
mmops::dispatch: source 9 is out of range for 3 keys
mmops::combine: slot 2 is out of range for 2 packed rows
mmops::combine: slot 2 is out of range for 2 packed rows
mmops::split_rows: a group has 2 rows, but its part holds 1
mmops::split_rows: a group has 1 rows, but its part holds 0
mmops::split_rows: offsets decrease, from 2 to 1
mmops::split_rows: offset 4 is outside 0..3
mmops::join_rows: a group has 2 rows, but its part holds 1""",
    )


def test_errors():
    plan, wide, x = plan_of([1, 0, 1], 2, "cpu"), plan_of([[1, 0]] * 3, 2, "cpu"), torch.ones(3, 4)
    messages = [
        message_of(mm.route_plan, x, 2),
        message_of(mm.route_plan, torch.zeros(1, 1, 1).int(), 2),
        message_of(mm.dispatch, x[:2], plan),
        message_of(mm.dispatch, x.to("meta"), plan),
        message_of(mm.dispatch, x, plan._replace(slot=plan.slot.short())),
        message_of(mm.dispatch, x, plan._replace(source=wide.source)),
        message_of(mm.combine, x.bool(), wide),
        message_of(mm.combine, x, plan, torch.ones(3, 1)),
        message_of(mm.combine, x, plan, torch.ones(3).half()),
        message_of(mm.combine, x.int(), plan, torch.ones(3)),
        message_of(mm.combine, x, plan, None, x.double()),
        message_of(mm.split_rows, x, wide, [3, 3]),
        message_of(mm.split_rows, x, plan, [3]),
        message_of(mm.split_rows, x, plan, [3, -1]),
        message_of(mm.join_rows, [], plan),
        message_of(mm.join_rows, [x, x[:, :2]], plan),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
mmops::route_plan: expected keys to be bool or an integer type, but it is Float
mmops::route_plan: expected keys to have 1 to 2 dimension(s), but it has shape [1, 1, 1]
mmops::dispatch: expected x to have 3 rows, one for each token of the plan, but it has shape [2, 4]
mmops::dispatch: expected slot on meta, like x, but it is on cpu
mmops::dispatch: expected slot to be int32 or int64, but it is Short
mmops::dispatch: expected source to have shape [3] (an entry for each slot), but it has shape [6]
mmops::combine: cannot sum rows of dtype Bool: expected float16, bfloat16, float32, float64, complex64, complex128, a signed integer or uint8
mmops::combine: expected weights to have shape [3] (that of slot), but it has shape [3, 1]
mmops::combine: expected weights to have the dtype of rows, Float, or float32, but it has Half
mmops::combine: expected weights to have the dtype of rows, Int, but it has Float
mmops::combine: expected base to have the dtype of rows, Float, but it has Double
mmops::split_rows: expected slot to have 1 dimension(s), but it has shape [3, 2]
mmops::split_rows: expected sizes to have 2 entries, one for each group, but it has 1
mmops::split_rows: expected sizes[1] to be at least 0, but it is -1
mmops::join_rows: expected parts to have an entry for each group, but it is empty
mmops::join_rows: expected parts[1] to have rows of shape [4], like parts[0], but it has shape [3, 2]""",
    )


@pytest.mark.parametrize("tokens", [0, 3])
def test_offsets_that_decrease_are_a_fault(device, tokens):
    x, plan = torch.ones(tokens, 2, device=device), mm.route_plan(torch.zeros(tokens, device=device).int(), 2)
    plan = plan._replace(offsets=torch.tensor([0, 3, 1], device=device))
    expected = "offsets decrease, from 3 to 1" if tokens else "is outside 0..0"
    assert expected in fault_of(mm.join_rows, [x, x], plan)
    assert expected in fault_of(mm.split_rows, x, plan, [3, 3])


@pytest.mark.caching_allocator
def test_a_join_of_many_groups_visits_the_tokens_once(cuda):
    x, keys = torch.randn(5000, 8, device=cuda), torch.randint(1280, (5000,), device=cuda)
    plan = mm.route_plan(keys, 1280)
    parts = mm.split_rows(x, plan)
    with torch.profiler.profile() as profile:
        mm.join_rows(parts, plan)
        torch.cuda.synchronize()
    assert sum("JoinRoute" in event.name for event in profile.events()) == 1
    graph, out = capture(lambda: mm.join_rows(parts, plan))
    torch._foreach_neg_(parts)
    graph.replay()
    assert torch.equal(out, -x)


@pytest.mark.parametrize("capacity", [0, 1, 7, 2**40])
@pytest.mark.parametrize("groups", [1, 5, 700])
def test_a_capacity_keeps_each_groups_first_keys(groups, capacity, device):
    keys = torch.randint(-1, groups, (1500, 2))
    plan = mm.route_plan(keys.to(device), groups, capacity)
    torch.testing.assert_close(plan, plan_reference(keys, groups, capacity), check_device=False)
    assert "capacity to be at least 0" in message_of(mm.route_plan, keys.to(device), groups, -1)


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)], ids=str)
def test_under_autocast_the_base_decides_the_dtype(dtypes, device):
    rows, base = (torch.randn(4, 8, device=device, dtype=dtype, requires_grad=True) for dtype in dtypes)
    mask, weights = (
        torch.ones(4, dtype=torch.bool, device=device),
        torch.full((4,), 2.0, device=device).bfloat16(),
    )
    plan = mm.route_plan(mask, 2)
    with torch.autocast(device, torch.bfloat16):
        results = (
            mm.combine(rows, plan, weights, base),
            mm.masked_scatter_rows(base, mask, rows),
            mm.masked_scatter_rows_(base.clone(), mask, rows),
        )
    cast = rows.to(base.dtype)
    torch.testing.assert_close(results, ((base + 2 * rows).to(base.dtype), cast, cast))
    assert torch.equal(torch.autograd.grad(sum(results).sum(), rows)[0], torch.full_like(rows, 4))
    assert "to have the dtype of" in message_of(mm.combine, rows, plan, None, base)


@pytest.mark.parametrize(("dtype", "large"), [(torch.bfloat16, 256), (torch.float16, 2048)], ids=str)
def test_under_autocast_only_the_sum_is_rounded(dtype, large, device):
    rows, base = torch.tensor([large + 1.0], device=device), torch.tensor([-large], device=device).to(dtype)
    mask = torch.ones(1, dtype=torch.bool, device=device)
    with torch.autocast(device, dtype):
        results = (
            mm.combine(rows, mm.route_plan(mask, 2), None, base),
            mm.masked_scatter_rows(base, mask, rows, accumulate=True),
            mm.masked_scatter_rows_(base.clone(), mask, rows, accumulate=True),
        )
    assert [(result.item(), result.dtype) for result in results] == [(1, dtype)] * 3
