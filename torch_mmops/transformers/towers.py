"""Where a vision tower's patches are, with no loop over the images.

Towers ask functions of transformers for that. Ours stand in for them, and find the grids' values on the host,
where the tower's wrapper has noted them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers import probe, source
from torch_mmops.transformers.patches import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import by_name, own_class
from torch_mmops.transformers.wrappers import is_traced

GRIDS = "grid_thw"
_SIZES, _LONGEST = "_mmops_sizes", "_mmops_longest"
# What a caller may hand a tower ready-made.
_READY_MADE = {"position_ids", "cu_seqlens", "max_seqlen", "window_index", "interp_indices"}
Sizes = list[list[int]]


def _patches(sizes: Sizes) -> int:
    return sum(t * h * w for t, h, w in sizes)


# Each of these takes the parameters of the function that it stands in for. None means that it does not serve.


def _position_ids(sizes: Sizes, grid_thw: Tensor, spatial_merge_size: Any) -> Tensor | None:
    is_served = isinstance(spatial_merge_size, int)
    return mm.patch_positions(grid_thw, _patches(sizes), spatial_merge_size) if is_served else None


def _attention_seqlens(sizes: Sizes, grid_thw: Tensor, config: Any) -> tuple[Tensor, int]:
    offsets = mm.frame_offsets(grid_thw, sum(t for t, _, _ in sizes))
    setattr(offsets, _LONGEST, longest := max(h * w for _, h, w in sizes))
    return offsets, longest


def _window_index(
    sizes: Sizes, grid_thw: Tensor, spatial_merge_size: int, window_size: int, patch_size: int
) -> tuple[Tensor, Tensor]:
    window = window_size // spatial_merge_size // patch_size
    side = window * spatial_merge_size
    count = sum(t * -(-h // side) * -(-w // side) for t, h, w in sizes)
    order, offsets = mm.window_order(grid_thw, window, _patches(sizes), count, spatial_merge_size)
    setattr(offsets, _LONGEST, side**2)
    return order, offsets


def _interpolation(
    sizes: Sizes,
    grid_thw: Tensor,
    num_grid_per_side: int,
    mode: str,
    align_corners: bool,
    spatial_merge_size: int,
) -> tuple[Tensor, Tensor] | None:
    if (mode, align_corners) != ("bilinear", True):
        return None
    return mm.patch_interpolation(grid_thw, num_grid_per_side, _patches(sizes), spatial_merge_size)


_MERGES = [{"spatial_merge_size": 1}, {"spatial_merge_size": 2}]
# By the name of transformers' function: ours, and the arguments with which they are compared.
_FUNCTIONS: dict[str, tuple[Method, list[dict[str, Any]]]] = {
    "get_vision_position_ids": (_position_ids, _MERGES),
    "get_vision_attention_seqlens": (_attention_seqlens, [{"config": None}]),
    "get_vision_window_index": (_window_index, [m | {"window_size": 8, "patch_size": 2} for m in _MERGES]),
    "get_vision_interpolation_indices_and_weights": (
        _interpolation,
        [m | {"num_grid_per_side": 5, "mode": "bilinear", "align_corners": True} for m in _MERGES],
    ),
}


def _stand_in(ours: Method, stock: Method) -> Method:
    defaults, taken = source.parameters(stock), list(source.parameters(ours))[1:]
    others = [name for name in defaults if name not in (*taken, "kwargs")]

    def function(*args: Any, **kwargs: Any) -> Any:
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        sizes = getattr(given[GRIDS], _SIZES, None)
        is_served = sizes and all(given[name] == defaults[name] for name in others)
        result = ours(sizes, *(given[name] for name in taken)) if is_served else None
        return stock(*args, **kwargs) if result is None else result

    return function


def longest_in(offsets: Tensor) -> int | None:
    """A bound on the length of their sequences, if we made them."""
    return getattr(offsets, _LONGEST, None)


def _max_seqlen(stock: Method, cu_seqlens: Tensor, *args: Any, **kwargs: Any) -> int | None:
    return longest_in(cu_seqlens) or stock(cu_seqlens, *args, **kwargs)


def _with_sizes(grids: Tensor, device: torch.device) -> Tensor:
    """They ride on a view of the grids, so that no module holds state."""
    placed = grids.to(device, non_blocking=grids.is_cpu).view_as(grids)
    setattr(placed, _SIZES, getattr(grids, _SIZES, None) or grids.tolist())
    return placed


def _forward(stock: Method, tower: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The grids may be on the host, which spares the sync."""
    kwargs = by_name(tower, args, kwargs)
    pixels, grids = kwargs.get(type(tower)._mmops_parameters[0]), kwargs.get(GRIDS)
    if isinstance(pixels, Tensor) and isinstance(grids, Tensor):
        is_served = not is_traced() and _READY_MADE.isdisjoint(kwargs)
        kwargs[GRIDS] = _with_sizes(grids, pixels.device) if is_served else grids.to(pixels.device)
    return stock(tower, **kwargs)


@recipe
def positions(*functions: str) -> Patch:
    calls: dict[str, Method] = {name: partial(_stand_in, _FUNCTIONS[name][0]) for name in functions}
    calls["get_max_seqlen"] = lambda stock: partial(_max_seqlen, stock)
    return Patch(("positions",), {"forward": _forward}, calls=calls)


def _prove(name: str, stock: Method) -> None:
    ours, cases = _FUNCTIONS[name]
    grids = torch.tensor([[1, 6, 10], [2, 8, 4], [1, 2, 2]])
    for arguments in cases:
        results = [
            probe.observe(partial(function, _with_sizes(grids, grids.device), **arguments))
            for function in (_stand_in(ours, stock), stock)
        ]
        if not probe.agree(*results):  # type: ignore[arg-type]
            raise Unfit(f"the results of its {name} are not ours")


def takes_grids(module: nn.Module) -> bool:
    return bool(module._modules) and GRIDS in source.method_parameters(own_class(module))[1:]


def recognise(module: nn.Module) -> Found:
    if takes_grids(module):
        own = own_class(module)
        links = [link for link in source.globals_of(own.forward) if link[1] in _FUNCTIONS]
        source.check_authors(own, links)
        for _, name, function in links:
            probe.once((_prove, function), partial(_prove, name, function))
        if links:
            yield module, positions(*(name for _, name, _ in links))
