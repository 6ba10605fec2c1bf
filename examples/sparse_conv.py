"""A 3x3x3 sparse convolution over voxels, from gather, grouped products and a segment sum.

It is a submanifold convolution: outputs are computed at the occupied voxels only. No shape depends on which
those are, so it needs no host sync, and its gradients are reproducible.

    python examples/sparse_conv.py
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mmops as mm

TAPS = list(itertools.product(range(3), repeat=3))


def find_neighbours(voxels: Tensor, size: int) -> Tensor:
    """For `[N, 3]` coordinates in a cube of `size`: `[N, 27]`, each tap's voxel, or -1 where it is empty."""
    grid = voxels.new_full([size + 2] * 3, -1)  # with an empty border
    mm.index_put_(grid, list((voxels + 1).T), torch.arange(len(voxels), device=voxels.device))
    return grid[(voxels[:, None] + voxels.new_tensor(TAPS)).unbind(-1)]


def sparse_conv(features: Tensor, neighbours: Tensor, weight: Tensor) -> Tensor:
    """`features` is `[N, in]`, and `weight` is conv3d's: `[out, in, 3, 3, 3]`."""
    # Sort the pairs of a voxel and an occupied neighbour by tap, so that each tap is one matrix product.
    taps = torch.arange(len(TAPS), device=features.device)
    by_tap = mm.route_plan(torch.where(neighbours < 0, -1, taps), len(TAPS))
    is_used = by_tap.source >= 0
    inputs = torch.where(is_used, mm.gather_rows(neighbours.flatten(), by_tap.source), -1)
    matrices = weight.flatten(2).permute(2, 1, 0).contiguous()
    products = F.grouped_mm(mm.gather_rows(features, inputs), matrices, offs=by_tap.offsets[1:])

    # Then sum them by the voxel that they belong to.
    by_voxel = mm.route_plan(torch.where(is_used, by_tap.source // len(TAPS), -1), len(features))
    return mm.segment_reduce(products, by_voxel.offsets, by_voxel.source)


def dense_conv(features: Tensor, voxels: Tensor, weight: Tensor, size: int) -> Tensor:
    """The same from conv3d, to compare with."""
    grid = features.new_zeros(size, size, size, features.shape[1]).index_put(tuple(voxels.T), features)
    return F.conv3d(grid.movedim(-1, 0), weight, padding=1).movedim(0, -1)[tuple(voxels.T)]


def main(device: str, size: int = 16) -> None:
    torch.manual_seed(0)
    voxels = (torch.rand(size, size, size, device=device) < 0.1).nonzero()
    features = torch.randn(len(voxels), 8, device=device, requires_grad=True)
    weight = torch.randn(16, 8, 3, 3, 3, device=device, requires_grad=True)

    sparse = sparse_conv(features, find_neighbours(voxels, size), weight)
    dense = dense_conv(features.double(), voxels, weight.double(), size).float()
    results = [(out, torch.autograd.grad(out.square().mean(), (features, weight))) for out in (sparse, dense)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print(f"{len(voxels)} voxels on {device}: the output and the gradients match conv3d")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
