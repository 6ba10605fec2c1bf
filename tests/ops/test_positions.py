"""The padding and position ops: exact sizes, nothing at all, and faults."""

import pytest
import torch

import torch_mmops as mm

from helpers import fault_of, message_of
from table.positions import FRAMES, GRIDS, PATCHES, WINDOWS


def test_unpad_and_repad(device):
    x, mask = (
        torch.arange(1.0, 7, device=device).view(3, 2),
        torch.tensor([[0, 1], [0, 0], [1, 1]], device=device).bool(),
    )
    rows, offsets = mm.unpad(x, mask)
    assert (rows.tolist(), offsets.tolist()) == ([2, 5, 6], [0, 1, 1, 3])
    assert mm.repad(rows, mask).tolist() == [[0, 2], [0, 0], [5, 6]]
    assert fault_of(mm.unpad, x, mask, 2) == "mmops::unpad: the mask has 3 true entries, but size is 2"
    assert fault_of(mm.repad, rows[:2], mask) == "mmops::repad: the mask has 3 true entries, but size is 2"
    assert "expected mask to be bool" in message_of(mm.repad, rows, mask.int())


def test_sizes_may_be_read_from_the_device(device):
    grids = GRIDS.to(device)
    torch.testing.assert_close(
        (
            mm.patch_positions(grids),
            mm.patch_interpolation(grids, 3),
            mm.frame_offsets(grids),
            mm.window_order(grids, 2),
        ),
        (
            mm.patch_positions(grids, PATCHES),
            mm.patch_interpolation(grids, 3, PATCHES),
            mm.frame_offsets(grids, FRAMES),
            mm.window_order(grids, 2, PATCHES, WINDOWS),
        ),
    )


def test_no_grids_and_no_tokens(device):
    none = GRIDS[:0].to(device)
    assert mm.patch_positions(none).shape == (0, 2)
    assert mm.frame_offsets(none).tolist() == mm.window_order(none, 4)[1].tolist() == [0]
    positions, deltas = mm.mrope_positions(none.T)
    assert positions.shape == (3, 3, 0) and deltas.tolist() == [[0]] * 3


def test_adjacent_images_each_start_after_the_one_before(device):
    types, grids = (
        torch.tensor([[1, 1, 1, 1, 1, 0]], device=device),
        torch.tensor([[1, 2, 6], [1, 4, 2]], device=device),
    )
    positions, deltas = mm.mrope_positions(types, grids)
    assert positions[:, 0].tolist() == [[0, 0, 0, 3, 3, 5], [0, 0, 0, 3, 4, 5], [0, 1, 2, 3, 3, 5]]
    assert deltas.tolist() == [[0]]


def test_faults_of_grids(device):
    grids = torch.tensor([[1, 4, 4], [1, 3, 4]], device=device)
    assert (
        "patch_positions: grid 1 must have sizes from 1 to 65,535, and its height and width must be multiples of 2"
        in fault_of(mm.patch_positions, grids, 28)
    )
    assert (
        fault_of(mm.patch_positions, grids[:1], 20)
        == "mmops::patch_positions: the grids make 16, but the size given is 20"
    )
    assert "the grids make 2, but the size given is 1" in fault_of(mm.frame_offsets, grids, 1)
    assert "the grids make 4, but the size given is 3" in fault_of(mm.window_order, grids[:1], 1, 16, 3)
    types, videos = grids.new_tensor([[2, 2]]), grids.new_tensor([[1, 4, 2], [2, 2, 4]])
    assert "enough frames to merge" in fault_of(mm.mrope_positions, types, None, videos, None, 2, 2)
    with pytest.raises(RuntimeError, match="expected window"):
        mm.window_order(grids[:1], 0)


@pytest.mark.parametrize(
    "types", [[[1, 1, 1]], [[1, 0, 0]], [[1, 0, 1]], [[0, 1], [1, 0]], [[2, 2]]], ids=str
)
def test_tokens_that_do_not_fill_their_grids(device, types):
    args = torch.tensor(types, device=device), torch.tensor([[1, 2, 4]], device=device)
    assert "the image or video tokens do not match their grids" in fault_of(mm.mrope_positions, *args)
