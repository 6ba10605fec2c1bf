"""In-place ops on overlap that PyTorch cannot see. Inputs are read as they were before the call."""

import random

import pytest
import torch
from torch.utils._pytree import tree_map, tree_map_only

import torch_mmops as mm

from helpers import message_of
from table import ENTRIES
from table.entry import Maker, is_data

each_in_place = pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry.writes], ids=str)


def gapped(buffer, shape, start):
    """Every second element from `start` on."""
    return buffer[start : start + 2 * shape.numel() : 2].view(shape)


@each_in_place
@pytest.mark.parametrize("row", [(37,), (4, 7)], ids=str)
def test_inputs_that_overlap_the_target(entry, row, device, deterministic):
    args = list(entry.sample(Maker(device, n=100, row=row)))
    buffer = torch.randint(-9, 9, (60_000,), device=device).float()
    for i, arg in enumerate(args):
        if is_data(arg):
            start = (
                20_000 * entry.writes.index(i) if i in entry.writes else 2 * random.Random(i).randrange(1, 99)
            )
            args[i] = gapped(buffer, arg.shape, start)
    expected = entry.run(tree_map_only(torch.Tensor, torch.clone, args))
    torch.testing.assert_close(entry.run(args), expected, rtol=0, atol=0)


@each_in_place
def test_a_target_that_overlaps_itself_is_refused(entry, device):
    def overlapping(leaf):
        return leaf.as_strided(leaf.shape, (1,) * leaf.dim()) if is_data(leaf) else leaf

    args = tree_map(overlapping, entry.sample(Maker(device, n=20, row=(4,))))
    assert "may share one memory location" in message_of(entry.run, args)


def test_an_index_that_the_write_overwrites(device):
    buffer = torch.zeros(5000, 2, dtype=torch.long, device=device)
    x = buffer[:, 0].copy_(torch.arange(5000).roll(-1))
    mm.index_put_(x, [buffer[:, 0]], -torch.arange(5000, device=device))
    assert torch.equal(x.cpu(), -torch.arange(5000).roll(1))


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


def test_two_targets_are_refused_just_if_they_overlap(device):
    rng, places, outcomes = random.Random(0), torch.arange(240).view(20, 12), set()
    x, buffer = torch.ones(0, 3, device=device), torch.zeros(20, 12, device=device)
    none = torch.zeros(0, dtype=torch.int32, device=device)

    def window():
        row, column, step = rng.randrange(10), rng.randrange(4), rng.randrange(1, 4)
        return slice(row, row + rng.randrange(2, 10), rng.randrange(1, 4)), slice(
            column, column + 3 * step, step
        )

    for _ in range(300):
        text, image = window(), window()
        args = x, buffer[text], buffer[image], none, none, none, True
        overlaps = torch.isin(places[text].flatten().clone(), places[image].flatten().clone()).any().item()
        outcomes.add(overlaps)
        if overlaps:
            assert "cannot write to" in message_of(mm.text_image_gather_scatter, *args)
        else:
            mm.text_image_gather_scatter(*args)
    assert outcomes == {False, True}
