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


def test_entries_times_cells_of_a_sorted_index_put(device):
    x = torch.zeros(2**13, dtype=torch.int8, device=device).as_strided([2**11] * 4, [1] * 4)
    indices = [zeros(device, 2**20, dtype=torch.int32)] * 4
    assert message_of(mm.index_put_, x, indices, zeros(device), True) == (
        f"mmops::index_put_: cannot sort {2**20} keys into {2**44} groups: the two counts together must fit in 64 bits"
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
