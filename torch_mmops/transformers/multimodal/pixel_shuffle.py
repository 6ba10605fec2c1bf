"""Folds each square of patches into one token, in one copy where transformers makes two."""

import math
from functools import partial

from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.core import modules, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, recipe
from torch_mmops.transformers.proof import probe, runner, stubs, twins

KIND = "vision"
_METHOD = "pixel_shuffle"


def _fold(grid: Tensor, side: int) -> Tensor:
    """Takes `[B, H, W, C]`, and returns `[B, H / side, W / side, side * side * C]`."""
    batch, height, width, channels = grid.shape
    if height % side or width % side:
        raise ValueError(f"a grid of {height} x {width} patches does not divide into squares of {side}")
    squares = grid.view(batch, height // side, side, width // side, side, channels)
    return mm.permute(squares, [0, 1, 3, 2, 4, 5]).flatten(3)


def _shuffle_sequence(stock: Method, _: nn.Module, /, x: Tensor, scale_factor: int = 2) -> Tensor:
    side = int(math.sqrt(x.shape[1]))
    return _fold(x.unflatten(1, (side, side)), scale_factor).flatten(1, 2)


def _shuffle_grid(
    stock: Method, _: nn.Module, /, vision_features: Tensor, scale_factor: float = 0.5
) -> Tensor:
    return _fold(vision_features, round(1 / scale_factor))


@recipe
def shuffle(is_grid: bool) -> Patch:
    return Patch(KIND, wraps={_METHOD: _shuffle_grid if is_grid else _shuffle_sequence}, replaces=(_METHOD,))


@runner.proof(_METHOD, is_deep=False)
def _prove(module: nn.Module, is_grid: bool) -> Patch:
    twin = twins.twin(module, lambda part: stubs.TokenWise())
    x, factors = (stubs.draw(2, 8, 8, 4), (0.5, 0.25)) if is_grid else (stubs.draw(2, 64, 4), (2, 4))

    def trial(*factor: float) -> list[Tensor]:
        return probe.observe(lambda x: getattr(twin, _METHOD)(x, *factor), x)

    trials = [partial(trial, *factor) for factor in ((), factors[:1], factors[1:])]
    return probe.choose("a pixel shuffle", twin, [shuffle(is_grid)], trials)


def recognise(module: nn.Module) -> Found:
    if hasattr(own := modules.own_class(module), _METHOD):
        parameters = source.method_parameters(own, _METHOD)
        if parameters in (["x", "scale_factor"], ["vision_features", "scale_factor"]):
            yield module, _prove(module, parameters[0] != "x")
