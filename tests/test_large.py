"""Offsets past 32 bits."""

import pytest
import torch

import torch_mmops as mm

pytestmark = pytest.mark.large
WIDTH = 4096


@pytest.mark.parametrize("last", [2**19, 2**20], ids=["past 2^31", "past 2^32"])
def test_the_last_row(device, last):
    x = torch.zeros(last + 1, WIDTH, dtype=torch.int8, device=device)
    row = (torch.arange(WIDTH, device=device) % 61).to(torch.int8)[None]
    index = torch.tensor([last], dtype=torch.int32, device=device)
    mask = torch.arange(last + 1, device=device) == last

    mm.index_put_(x, [index], row)
    assert torch.equal(x[last:], row)
    assert torch.equal(mm.gather_rows(x, index), row)
    assert torch.equal(mm.masked_select_rows(x, mask, 1), row)
    assert torch.equal(mm.segment_reduce(x, torch.cat([index - 5000, index + 1])), row)
    mm.masked_scatter_rows_(x, mask, row, accumulate=True)
    assert torch.equal(x[last:], 2 * row)

    plan = mm.route_plan(mask, 2)
    assert torch.equal(mm.dispatch(x, plan)[last:], 2 * row)
    assert torch.equal(mm.combine(x, plan)[last:], 2 * row)
    assert torch.equal(mm.split_rows(x, plan)[1], 2 * row)

    flat, end = x.view(-1), torch.tensor([-1, -1], device=device)
    mm.index_put_(flat, [end], flat.new_ones(()), accumulate=True)
    assert flat[-1] == 2 * row[0, -1] + 2


def test_one_row_past_32_bits(device):
    x = torch.zeros(1, 2**32 + 5, dtype=torch.int8, device=device)
    x[0, -3:] = 7
    assert mm.gather_rows(x, torch.zeros(1, dtype=torch.int32, device=device))[0, -5:].tolist() == [
        0,
        0,
        7,
        7,
        7,
    ]
