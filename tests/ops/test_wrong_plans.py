"""A plan that does not fit gives the right gradient or a fault."""

import contextlib
import random

import pytest
import torch

import torch_mmops as mm

from helpers import fault_of, no_sync


def plan_of(keys, groups, device, capacity=None):
    return mm.route_plan(torch.tensor(keys, device=device), groups, capacity)


def test_a_gather_by_a_plan_with_a_capacity(device):
    x, keys = torch.ones(3, device=device), torch.tensor([0, 2, 2, 2], device=device)
    assert fault_of(mm.gather_rows, x, keys, 0, mm.route_plan(keys, 3, capacity=1)) == (
        "mmops::gather_rows: the plan does not fit index: it was made of other keys, or its capacity dropped some"
    )


def test_a_sum_by_a_plan_of_other_keys(device):
    own, other = plan_of([0, 1, 1], 2, device), plan_of([1, 1, 0], 2, device)
    message = fault_of(
        mm.segment_reduce, torch.ones(3, device=device), own.offsets, own.source, None, "sum", other
    )
    assert message.startswith("mmops::segment_reduce: the plan does not fit index")


def test_a_gather_by_a_plan_that_names_a_key_twice(device):
    keys = torch.tensor([1, 1, 0], device=device)
    plan = mm.route_plan(keys, 2)._replace(source=torch.tensor([2, 0, 0], device=device))
    assert "the plan does not fit index" in fault_of(
        mm.gather_rows, torch.ones(2, device=device), keys, 0, plan
    )


@pytest.mark.parametrize("groups", [2, 50_000])
def test_two_swapped_keys_among_many(groups, device):
    x, keys = torch.ones(100_003, device=device), torch.randint(-1, groups, (100_003,), device=device)
    keys[0], keys[-1] = 0, 1
    own, other = (
        mm.route_plan(keys, groups),
        mm.route_plan(torch.cat([keys[-1:], keys[1:-1], keys[:1]]), groups),
    )
    for call in (
        lambda plan: mm.gather_rows(x[:groups], keys, plan=plan),
        lambda plan: mm.segment_reduce(x, own.offsets, own.source, plan=plan),
    ):
        call(own)
        mm.check_errors()
        assert "the plan does not fit index" in fault_of(call, other)


def test_the_check_makes_no_sync(cuda):
    x, keys = torch.ones(5000, device=cuda), torch.randint(-1, 5000, (5000,), device=cuda)
    plan = mm.route_plan(keys, 5000)
    with no_sync():
        mm.gather_rows(mm.segment_reduce(x, plan.offsets, plan.source, plan=plan), keys, plan=plan)


KEYS, GROUPS = 6, 3


def experts(x, plan, **options):
    """Linear in its last matrices, for which `x` stands."""
    tokens, gate_up = (
        torch.arange(1.0, 1 + 8 * n, device=x.device).view(n, 8).sin().to(x.dtype)
        for n in (KEYS, 16 * GROUPS)
    )
    return mm.grouped_mlp(tokens, plan, None, gate_up.view(GROUPS, 16, 8), x.view(GROUPS, 8, 8), **options)


# The size of `x`, and a function that is linear in it. `own` is the plan of the keys.
LINEAR = {
    "gather_rows": (GROUPS, lambda x, keys, own, plan: mm.gather_rows(x, keys, plan=plan)),
    "segment_reduce": (
        KEYS,
        lambda x, keys, own, plan: mm.segment_reduce(x, own.offsets, own.source, plan=plan),
    ),
    "dispatch": (KEYS, lambda x, keys, own, plan: mm.dispatch(x, plan)),
    "combine": (KEYS, lambda x, keys, own, plan: mm.combine(x, plan)),
    "split_rows": (KEYS, lambda x, keys, own, plan: torch.cat(mm.split_rows(x, plan, [KEYS] * GROUPS))),
    "join_rows": (KEYS * GROUPS, lambda x, keys, own, plan: mm.join_rows(list(x.chunk(GROUPS)), plan)),
    "grouped_mlp": (GROUPS * 64, lambda x, keys, own, plan: experts(x, plan)),
    "grouped_mlp-limit": (GROUPS * 64, lambda x, keys, own, plan: experts(x, plan, limit=7.0)),
}


@pytest.mark.parametrize("name", LINEAR)
def test_the_gradient_is_the_adjoint_or_a_fault(name, device):
    """The plans are of keys that differ in one, or have one wrong entry, or a part of such another plan."""
    rng, (size, function), outcomes = random.Random(0), LINEAR[name], set()
    for _ in range(200):
        keys = [rng.randrange(-1, GROUPS) for _ in range(KEYS)]
        own, given = plan_of(keys, GROUPS, device), torch.tensor(keys, device=device)
        keys[rng.randrange(KEYS)] = rng.randrange(-1, GROUPS)
        plan, field = plan_of(keys, GROUPS, device), rng.choice(own._fields)
        if (how := rng.randrange(3)) == 1:
            plan = own._replace(**{field: getattr(plan, field)})
        elif how == 2:
            getattr(plan, field)[rng.randrange(GROUPS + 1)] = rng.randrange(-1, KEYS)

        x, grad = torch.rand(size, device=device).half().requires_grad_(), None
        with contextlib.suppress(IndexError):
            out = function(x, given, own, plan)
            upstream = (torch.rand_like(out) + 1) * out.detach().sign()
            (found,) = torch.autograd.grad(out, x, upstream)
            mm.check_errors()
            grad = found
        with contextlib.suppress(IndexError):
            mm.check_errors()  # that of a kernel which was still running when the first was raised
        outcomes.add(grad is None)
        if grad is not None:
            sides = [(a.float() * b.float()).sum() for a, b in ((grad, x), (upstream, out))]
            torch.testing.assert_close(*sides, rtol=5e-3, atol=1e-3)
    assert outcomes == {False, True}


@pytest.mark.parametrize("options", [{}, {"limit": 7.0}, {"activation": "sigmoid"}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_slot_past_the_last_group(dtype, options, device):
    plan, down = (
        plan_of([0, 1, -1, 2, 0, 1], GROUPS, device),
        torch.ones(GROUPS * 64, device=device, dtype=dtype),
    )
    plan.slot[2], plan.source[5] = 5, 2
    assert fault_of(lambda: experts(down, plan, **options)) == (
        "mmops::grouped_mlp: slot 5 is out of range for 5 packed rows"
    )
