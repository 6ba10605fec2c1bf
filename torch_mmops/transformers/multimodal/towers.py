"""Computes where a vision tower's patches are, with no loop over the images and no sync.

Towers ask functions of transformers for that. Ours stand in for them, and find the grids' values in a note
that the tower's wrapper has attached.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.core import guards, hooks, modes, modules, notes, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import by_name, parameters_of
from torch_mmops.transformers.multimodal import grids_in_graphs
from torch_mmops.transformers.proof import probe, runner

KIND = "positions"
GRIDS = "grid_thw"

# What a caller may hand a tower ready-made.
_READY_MADE = {"position_ids", "cu_seqlens", "max_seqlen", "window_index", "interp_indices"}


class Sizes(NamedTuple):
    """What the host knows of a tower's grids."""

    grids: list[list[int]]
    tower: nn.Module | None = None
    """The one that got them. A user's hook in it could change the offsets that a block gets."""

    @property
    def patches(self) -> int:
        return sum(t * h * w for t, h, w in self.grids)

    def with_longest(self, offsets: Tensor, longest: int) -> Tensor:
        """Returns the offsets with a note of a bound on their sequences' lengths."""
        if (
            longest < self.patches
            and self.tower is not None
            and hooks.first_users_hook(modules.parts_of(self.tower))
        ):
            longest = self.patches
        return notes.attach(offsets, longest)


# Each of these takes the sizes and then the parameters of the function that it stands in for. It returns None
# for arguments that it does not serve.


def _position_ids(sizes: Sizes, grid_thw: Tensor, spatial_merge_size: Any) -> Tensor | None:
    is_served = isinstance(spatial_merge_size, int)
    return mm.patch_positions(grid_thw, sizes.patches, spatial_merge_size) if is_served else None


def _attention_seqlens(sizes: Sizes, grid_thw: Tensor, config: Any) -> tuple[Tensor, int]:
    offsets = mm.frame_offsets(grid_thw, sum(t for t, _, _ in sizes.grids))
    offsets = sizes.with_longest(offsets, max(h * w for _, h, w in sizes.grids))
    return offsets, notes.read(offsets)


def _window_index(
    sizes: Sizes, grid_thw: Tensor, spatial_merge_size: int, window_size: int, patch_size: int
) -> tuple[Tensor, Tensor]:
    window = window_size // spatial_merge_size // patch_size
    side = window * spatial_merge_size
    count = sum(t * -(-h // side) * -(-w // side) for t, h, w in sizes.grids)
    order, offsets = mm.window_order(grid_thw, window, sizes.patches, count, spatial_merge_size)
    return order, sizes.with_longest(offsets, side**2)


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
    return mm.patch_interpolation(grid_thw, num_grid_per_side, sizes.patches, spatial_merge_size)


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
# Those that need the grids' values, and what runs in their place under a compiler.
_IN_GRAPHS: dict[Method, Method] = {
    _attention_seqlens: grids_in_graphs.attention_seqlens,
    _window_index: grids_in_graphs.window_index,
}


def _stand_in(ours: Method, stock: Method) -> Method:
    defaults, taken = source.parameters(stock), list(source.parameters(ours))[1:]
    others = [name for name in defaults if name not in (*taken, "kwargs")]
    in_graph = _IN_GRAPHS.get(ours, ours)

    def function(*args: Any, **kwargs: Any) -> Any:
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        sizes, result = notes.read(given[GRIDS]), None
        if sizes is not None and all(given[name] == defaults[name] for name in others):
            result = (ours if isinstance(sizes, Sizes) else in_graph)(sizes, *(given[name] for name in taken))
        return stock(*args, **kwargs) if result is None else result

    return function


def _max_seqlen(stock: Method, cu_seqlens: Tensor, *args: Any, **kwargs: Any) -> int | None:
    return notes.read(cu_seqlens) or stock(cu_seqlens, *args, **kwargs)


def _forward(edited: Method, tower: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The grids may be on the host, which spares the sync."""
    kwargs = by_name(tower, args, kwargs)
    pixels, grids = kwargs.get(parameters_of(tower)[0]), kwargs.get(GRIDS)
    if isinstance(pixels, Tensor) and isinstance(grids, Tensor):
        kwargs[GRIDS] = grids.to(pixels.device, non_blocking=grids.is_cpu)
        if _READY_MADE.isdisjoint(kwargs) and modes.is_eager() and grids.shape[0]:
            kwargs[GRIDS] = notes.attach(kwargs[GRIDS], Sizes(grids.tolist(), tower))
        elif _READY_MADE.isdisjoint(kwargs) and modes.is_compiled() and pixels.dim() == 2 and grids.shape[0]:
            sizes = grids_in_graphs.Sizes(pixels.shape[0], any(map(hooks.is_watched, tower.modules())))
            kwargs[GRIDS] = notes.attach_in_graph(kwargs[GRIDS], sizes)
    return edited(tower, **kwargs)


@recipe
def positions(*functions: str) -> Patch:
    calls: dict[str, Method] = {name: partial(_stand_in, _FUNCTIONS[name][0]) for name in functions}
    calls["get_max_seqlen"] = lambda stock: partial(_max_seqlen, stock)
    return Patch(KIND, wraps={"forward": _forward}, calls=calls)


def _prove(name: str, stock: Method) -> None:
    ours, cases = _FUNCTIONS[name]
    grids = torch.tensor([[1, 6, 10], [2, 8, 4], [1, 2, 2]])
    for arguments in cases:
        results = [
            probe.observe(partial(function, notes.attach(grids, Sizes(grids.tolist())), **arguments))
            for function in (_stand_in(ours, stock), stock)
        ]
        if not probe.agree(*results):  # type: ignore[arg-type]
            raise Unfit(f"the results of its {name} are not ours")


def takes_grids(module: nn.Module) -> bool:
    """Whether it is a tower that takes images of any size, as a list of patches and their grids."""
    return bool(module._modules) and GRIDS in source.method_parameters(modules.own_class(module))[1:]


def recognise(module: nn.Module) -> Found:
    if takes_grids(module):
        own = modules.own_class(module)
        called = source.globals_among(own.forward, _FUNCTIONS)
        guards.check_authors(own, called)
        for _, name, function in called:
            runner.once((_prove, function), partial(_prove, name, function))
        if called:
            yield module, positions(*(name for _, name, _ in called))
