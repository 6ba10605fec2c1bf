"""Folding each square of patches into one token, in one copy where transformers makes two."""

import math
from functools import partial

from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.patches import Patch


def _fold(grid: Tensor, side: int) -> Tensor:
    """`[B, H, W, C]` to `[B, H / side, W / side, side * side * C]`."""
    batch, height, width, channels = grid.shape
    if height % side or width % side:
        raise ValueError(f"a grid of {height} x {width} patches does not divide into squares of {side}")
    squares = grid.view(batch, height // side, side, width // side, side, channels)
    return mm.permute(squares, [0, 1, 3, 2, 4, 5]).flatten(3)


def _shuffle_sequence(_: nn.Module, x: Tensor, scale_factor: int = 2) -> Tensor:
    side = int(math.sqrt(x.shape[1]))
    return _fold(x.unflatten(1, (side, side)), scale_factor).flatten(1, 2)


def _shuffle_grid(_: nn.Module, vision_features: Tensor, scale_factor: float = 0.5) -> Tensor:
    return _fold(vision_features, round(1 / scale_factor))


_Patch = partial(Patch, must_fit=True)
SEQUENCE = _Patch("shuffle a sequence", ("vision",), {"pixel_shuffle": _shuffle_sequence})
GRID = _Patch("shuffle a grid", ("vision",), {"pixel_shuffle": _shuffle_grid})
