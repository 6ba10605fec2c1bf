"""Pairs a video's frames under a compiler, as ERNIE's resampler does in a loop over the grids."""

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops._sizes import read_total
from torch_mmops.transformers.core import modes, modules, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.multimodal import towers
from torch_mmops.transformers.proof import runner, stubs, twins

KIND = None
_METHOD = "_temporal_slicing"


def _paired(stock: Method, resampler: nn.Module, /, hidden_states: Tensor, grid_thw: Tensor) -> Tensor:
    """Returns each cell of an even frame beside that of the next frame. An image is its own next frame."""
    grids = grid_thw.to(hidden_states.device)
    frames, areas = grids[:, 0], grids[:, 1:].prod(1) // resampler.spatial_merge_size**2  # type: ignore[operator]
    cells, pairs = frames * areas, (frames // 2).clamp(min=1) * areas
    total = read_total(pairs)
    torch._check(total > 0)
    places = torch.arange(total, device=grids.device)
    grid = torch.searchsorted(pairs.cumsum(0), places, right=True)
    # Not by torch's indexing, whose checks would stop the GPU when AOTInductor tunes it on made-up values.
    by_grid = torch.stack([pairs.cumsum(0) - pairs, cells.cumsum(0) - cells, areas, areas * (frames > 1)], 1)
    first_place, first_cell, area, step = mm.gather_rows(by_grid, grid).unbind(1)
    rank = places - first_place
    first = first_cell + rank + rank // area * area
    return mm.gather_rows(hidden_states, torch.stack([first, first + step], 1)).flatten(1)


@recipe
def paired() -> Patch:
    return Patch(
        KIND,
        wraps={_METHOD: _paired},
        needed_by=(towers.KIND,),
        modes=modes.UNDER_COMPILER,
        replaces=(_METHOD,),
    )


@runner.proof(_METHOD, is_deep=False)
def _prove(resampler: nn.Module) -> Patch:
    twin = twins.twin(resampler, lambda part: stubs.TokenWise())
    cells = torch.tensor([[1, 2, 3], [4, 1, 2], [5, 2, 1], [1, 1, 1]])
    grids = torch.cat([cells[:, :1], cells[:, 1:] * twin.spatial_merge_size], 1)
    x, stock = stubs.draw(int(cells.prod(1).sum()), 4), getattr(twin, _METHOD)
    if not torch.equal(_paired(stock, twin, x, grids), stock(x, grids)):
        raise Unfit(f"the results of its {_METHOD} are not ours")
    return paired()


def recognise(module: nn.Module) -> Found:
    own = modules.own_class(module)
    if hasattr(own, _METHOD) and source.method_parameters(own, _METHOD) == ["hidden_states", "grid_thw"]:
        yield module, _prove(module)
