"""In-place ops on overlap that PyTorch cannot see: the values are unspecified, and stay within bounds."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_map

import torch_mmops as mm

from table import ENTRIES
from table.entry import Maker, is_data

each_row = pytest.mark.parametrize(
    ("row", "strides"), [((37,), (1,)), ((4, 7), (9, 1))], ids=["contiguous", "strided"]
)


@each_row
@pytest.mark.parametrize("accumulate", [False, True])
def test_rows_that_overlap_their_own_targets(device, accumulate, row, strides):
    buffer = torch.ones(3000, device=device)
    x = buffer.as_strided((322, *row), (3, *strides), 1000)
    # Anywhere, and then each to a row that overlaps it.
    for index in torch.randint(len(x), (100,)), 3 * torch.arange(100) + 1:
        mm.index_put_(x, [index.to(device)], x[::3][:100], accumulate)
        assert (buffer[:1000] == 1).all() and (buffer[2000:] == 1).all() and (buffer >= 1).all()


@each_row
@pytest.mark.parametrize("shares_indices", [False, True], ids=["rows", "rows-and-indices"])
@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry.writes], ids=str)
def test_arguments_that_slide_along_one_buffer(entry, device, shares_indices, row, strides):
    buffer = torch.full((3000,), -7, device=device)
    buffer[1000:2000].random_(2)  # good as keys, indices and counts, until the op writes
    before = buffer.clone()

    def slide(leaf):
        if is_data(leaf):
            steps = (3,) * (leaf.dim() - len(row)) + strides
        elif shares_indices and torch.is_tensor(leaf) and leaf.dtype != torch.bool:
            steps = (2,) * leaf.dim()
        else:
            return leaf
        return buffer.as_strided(leaf.shape, steps, 1000 + torch.randint(20, ()).item())

    args = tree_map(slide, entry.sample(Maker(device, n=100, row=row)))
    with contextlib.suppress(IndexError) if shares_indices else contextlib.nullcontext():
        entry.run(args)
        mm.check_errors()
    assert (buffer[:1000] == -7).all() and (buffer[2000:] == -7).all()
    assert not torch.equal(buffer, before)


@pytest.mark.parametrize("capacity", [40, 600])
def test_counts_that_the_sum_overwrites(device, capacity):
    """Each row of `base` is the next segment's counts, and becomes zero. What follows `groups` is a fault."""
    buffer = torch.full((3, 3), capacity, device=device)
    base, counts = buffer[1:, :2], buffer[:2, :2].T
    x = torch.tensor([[-1, -1], [0, 0]], device=device)
    bins = torch.full((3, 2, capacity), 99, device=device)
    bins[0], bins[1] = 0, 1
    mm.grouped_scatter_add_(base, x, counts, bins[:2])
    assert base.tolist() == [[0, 0], [0, 0]]
