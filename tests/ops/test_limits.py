"""Past each stated limit an op refuses at once. The tensors are expanded, and take no memory."""

import pytest
import torch

import torch_mmops as mm

from helpers import message_of


def zeros(device, *shape, dtype=torch.int8):
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def test_keys_in_a_plan(device):
    x, slot = zeros(device, 2**31), zeros(device, 2**31, dtype=torch.int32)
    plan = mm.RoutePlan(slot, slot, slot[:2])
    assert [
        message_of(mm.route_plan, x.view(-1, 2), 2),
        message_of(mm.dispatch, x, plan),
        message_of(mm.combine, x, plan),
        message_of(mm.split_rows, x, plan, [1]),
        message_of(mm.join_rows, [x], plan),
        message_of(mm.text_image_index, x),
    ] == [
        f"mmops::{op}: expected {argument} to have fewer than 2^31 elements, but it has 2147483648"
        for op, argument in [
            ("route_plan", "keys"),
            *((op, "slot") for op in ("dispatch", "combine", "split_rows", "join_rows")),
            ("text_image_index", "token_type_ids"),
        ]
    ]
    assert mm.route_plan(zeros("meta", 2**31 - 1), 2).source.shape == (2**31 - 1,)


def test_elements_of_a_mask(device):
    x, mask = zeros(device, 2**31), zeros(device, 2**31, dtype=torch.bool)
    assert [
        message_of(mm.masked_scatter_rows, x, mask, x[:1]),
        message_of(mm.masked_scatter_rows_, x, mask, x[:1]),
        message_of(mm.masked_select_rows, x, mask, 1),
        message_of(mm.index_put, x, [mask], x[0]),
    ] == [
        f"mmops::{op}: expected {argument} to have fewer than 2^31 elements, but it has 2147483648"
        for op, argument in [
            *((op, "mask") for op in ("masked_scatter_rows", "masked_scatter_rows_", "masked_select_rows")),
            ("index_put", "indices[0]"),
        ]
    ]


@pytest.mark.parametrize("groups", [0, 2**31 - 1])
def test_groups_in_a_plan(device, groups):
    assert message_of(mm.route_plan, zeros(device, 3), groups) == (
        f"mmops::route_plan: expected num_groups from 1 to 2^31 - 2, but it is {groups}"
    )
    assert mm.route_plan(zeros("meta", 3), 2**31 - 2).offsets.shape == (2**31 - 1,)


def test_rows_of_a_differentiated_gather(device):
    x = zeros(device, 2**31 - 1, dtype=torch.float32).requires_grad_()
    out = mm.gather_rows(x, zeros(device, 1, dtype=torch.int64))
    assert message_of(out.sum().backward) == (
        "mmops: cannot take the gradient of a gather from 2147483647 rows: expected fewer than 2^31 - 1"
    )


@pytest.mark.parametrize("accumulate", [False, True])
def test_entries_of_a_sorted_index_put(device, deterministic, accumulate):
    x, index = torch.zeros(2, dtype=torch.int8, device=device), zeros(device, 2**40, dtype=torch.int32)
    assert message_of(mm.index_put_, x, [index], zeros(device), accumulate) == (
        f"mmops::index_put_: cannot sort {2**40} keys: expected fewer than 2^31"
    )


@pytest.mark.large
def test_entries_times_cells_of_a_sorted_index_put(device):
    x = torch.empty([2**11] * 3, dtype=torch.int8, device=device)
    indices = [zeros(device, 2**30, dtype=torch.int32)] * 3
    assert message_of(mm.index_put_, x, indices, zeros(device), True) == (
        f"mmops::index_put_: cannot sort {2**30} keys into {2**33} groups: the two counts together must fit in 64 bits"
    )


def test_index_tensors(device):
    x, index = zeros(device, *[1] * 17), zeros(device, 1, dtype=torch.int64)
    assert message_of(mm.index_put, x, [index] * 17, zeros(device)) == (
        "mmops::index_put: expected at most 16 index tensors, but there are 17"
    )
    assert mm.index_put(x, [index] * 16, x.new_ones(())).item() == 1


def test_dimensions_of_a_row(device):
    x = torch.randn([1] + [2] * 16).permute(0, *range(16, 0, -1)).to(device)
    index = zeros(device, 1, dtype=torch.int64)
    assert message_of(mm.gather_rows, x, index) == (
        f"mmops::gather_rows: sizes {[2] * 16} with strides {[2**i for i in range(16)]} do not merge into 15 "
        "dimensions or fewer; make that tensor contiguous"
    )
    assert torch.equal(mm.gather_rows(x[..., 0], index).cpu(), x.cpu()[..., 0])


def test_dimensions_of_a_permute(device):
    assert message_of(mm.permute, zeros(device, *[1] * 65), list(range(65))) == (
        "mmops::permute: expected x to have at most 64 dimensions, but it has 65"
    )
    assert mm.permute(zeros(device, *[1] * 63, 2), list(range(64))[::-1]).shape == (2, *[1] * 63)


def test_indices_that_broadcast_past_any_size(device):
    x = torch.zeros(2, 2, dtype=torch.int8, device=device)

    def put(bits):
        indices = [zeros(device, 2**bits, 1, dtype=torch.int32), zeros(device, 2**bits, dtype=torch.int32)]
        return message_of(mm.index_put_, x, indices, x.new_ones(()))

    assert (
        put(32)
        == f"mmops::index_put_: expected x[indices] to span fewer than 2^55 bytes, but it has shape {[2**32] * 2}"
    )
    assert (
        put(20)
        == f"mmops::index_put_: cannot visit {2**40} rows of 1 bytes: expected fewer than 2^40 rows and 2^55 bytes"
    )


@pytest.mark.parametrize("shape", [(2**62,), (0, 2**62), (2**31, 2**31, 0)], ids=str)
def test_dimensions_whose_bytes_cannot_be_counted(device, shape):
    x = zeros(device, *shape, dtype=torch.float64)
    assert message_of(mm.gather_rows, x, zeros(device, 0, dtype=torch.int64)) == (
        f"mmops::gather_rows: expected the dimensions of x to span fewer than 2^55 bytes, but it has shape {list(shape)}"
    )


def test_slices_of_an_unstack(device):
    assert message_of(mm.unstack, zeros(device, 2**40, 0)) == (
        f"mmops::unstack: expected x to have fewer than 2^27 slices along dim, but it has {2**40}"
    )


@pytest.mark.parametrize("choices", [2**31, 2**32, 2**40])
def test_no_tokens_with_any_number_of_choices(device, choices):
    plan = mm.route_plan(zeros(device, 0, choices), 2)
    x, weights = (torch.zeros(0, n, device=device, requires_grad=True) for n in (4, choices))
    out = mm.combine(mm.dispatch(x, plan), plan, weights)
    assert [t.shape for t in (out, *torch.autograd.grad(out.sum(), [x, weights]))] == [
        x.shape,
        x.shape,
        weights.shape,
    ]


def test_no_rows_of_any_width(device):
    x, none = zeros(device, 0, 2**42, dtype=torch.float32), zeros(device, 0, dtype=torch.int64)
    plan = mm.route_plan(none.view(0, 2), 2)
    results = mm.gather_rows(x, none), mm.combine(x, plan), mm.segment_reduce(x, plan.offsets[:1])
    assert {result.shape for result in results} == {x.shape}


def test_any_number_of_rows_of_no_width(device):
    n = 2**40
    x, index = zeros(device, n, 0, dtype=torch.float32), zeros(device, n, dtype=torch.int64)
    few, plan = x[:2], mm.route_plan(index[:2], 1)
    results = [
        mm.gather_rows(few, index),
        *mm.split_rows(few, plan, [n]),
        mm.masked_select_rows(few, plan.slot >= 0, n),
        mm.combine(few, mm.RoutePlan(index[:, None][:, :0], index[:0], index[:2])),
        mm.segment_reduce(few, zeros(device, n + 1, dtype=torch.int64)),
        mm.grouped_scatter_add(x, few, index[None], index[None, :, None]),
        mm.index_put(x, [index], x),
        mm.index_put(x, [index], x, accumulate=True),
        mm.permute(x, [0, 1]),
    ]
    assert {result.shape for result in results} == {x.shape}
    mm.text_image_gather_scatter(x, few.clone(), few.clone(), index, index, index, True)
    assert mm.segment_reduce(x, torch.tensor([0, n], device=device)).shape == (1, 0)
    assert mm.grouped_scatter_add(few[:1], few, index[:, None], index[:, None, None][..., :0]).shape == (1, 0)
    assert mm.join_rows([zeros(device, 2**52, 0)], plan).shape == (2, 0)
