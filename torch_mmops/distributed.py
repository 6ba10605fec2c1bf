"""Importing this lets the ops take DTensors.

Along a dimension that an op does not index, each rank runs it on its own shard, with no communication. Any
other placement is replicated first. Indices, masks and plans may be plain tensors, the same on every rank.

The rules are not `register_sharding` strategies, which can neither take plain indices beside DTensors, nor
return a list or nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torch_mmops import _axes
from torch_mmops._axes import DOT_OPS, LAYOUT_OPS, PLANNING_OPS, PUT_OPS, ROW_OPS, Arguments

__all__: list[str] = []

# One way to cut a call: the placement of some of the arguments, and of the results. The rest are replicated.
Cut = dict[str, Placement]
_RESULT = "return"


def _rank(args: Arguments, name: str) -> int:
    return tree_leaves(args[name])[0].dim()


def _layout_cuts(name: str, args: Arguments) -> list[Cut]:
    if name == "permute":
        return [{"x": Shard(dim % _rank(args, "x")), _RESULT: Shard(i)} for i, dim in enumerate(args["dims"])]
    whole, part = (_RESULT, "tensors") if name == "stack" else ("x", _RESULT)
    rank = _rank(args, "tensors") + 1 if name == "stack" else _rank(args, "x")
    carried = [dim for dim in range(rank) if dim != args["dim"] % rank]
    return [{whole: Shard(dim), part: Shard(i)} for i, dim in enumerate(carried)]


def _index_cuts(name: str, args: Arguments) -> list[Cut]:
    carried, rank = _axes.carried_by_indexing(args["x"].dim(), args["indices"], args["dims"])
    shape = args["shape"] if name == "_take" else args["values"].shape
    cuts: list[Cut] = []
    for dim, place in carried.items():
        own = place - rank + len(shape)
        is_broadcast = own < 0 or shape[own] != args["x"].shape[dim]
        if name == "_take":
            cuts.append({"x": Shard(dim), _RESULT: Partial() if is_broadcast else Shard(own)})
        else:
            cuts.append(
                {"x": Shard(dim), "values": Replicate() if is_broadcast else Shard(own), _RESULT: Shard(dim)}
            )
    return cuts


def _row_cuts(row_op: _axes.RowOp, args: Arguments) -> list[Cut]:
    rank_of = partial(_rank, args)
    counts = row_op.rows if row_op.result is None else row_op.rows | {_RESULT: row_op.result}
    starts = {name: _axes.leading(count, args, rank_of) for name, count in counts.items()}
    first = next(iter(starts))
    return [
        {_RESULT: Partial()} | {name: Shard(start + i) for name, start in starts.items()}
        for i in range(rank_of(first) - starts[first])
    ]


def _cuts(name: str, args: Arguments) -> list[Cut]:
    if name in LAYOUT_OPS:
        return _layout_cuts(name, args)
    if name in PUT_OPS:
        return _index_cuts(name, args)
    return [] if name in PLANNING_OPS else _row_cuts((ROW_OPS | DOT_OPS)[name], args)


def _choose(cuts: list[Cut], held: Sequence[tuple[str, Placement]]) -> Cut:
    """The cut along which the first possible argument is sharded already."""
    return next((cut for name, has in held for cut in cuts if has.is_shard() and cut.get(name) == has), {})


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _run(
    name: str, _: type, op: OpOverload, types: Any, positional: tuple[Any, ...], kwargs: Arguments
) -> Any:
    args, written = _axes.bind(op, positional, kwargs or {}), _axes.written_by(op)
    # This checks the arguments as the caller sees them, and gives the shapes of the whole results.
    wholes = op(*tree_map_only(Tensor, _on_meta, args).values())

    # What is written cannot move, so it alone decides.
    spread = [(key, t) for key in args for t in tree_leaves(args[key]) if isinstance(t, DTensor)]
    mesh, cuts = spread[0][1].device_mesh, _cuts(name, args)
    if any(tensor.device_mesh != mesh for _, tensor in spread):
        raise ValueError(f"{op.name()}: expected every DTensor to be on the same device mesh")
    deciding = [(key, tensor) for key, tensor in spread if key in (written or args)]
    chosen = [_choose(cuts, [(key, t.placements[i]) for key, t in deciding]) for i in range(mesh.ndim)]

    def placements(key: str) -> tuple[Placement, ...]:
        return tuple(cut.get(key, Replicate()) for cut in chosen)

    def local(key: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            if key in written or tensor.requires_grad:
                raise TypeError(
                    f"{op.name()}: expected {key} to be a DTensor like {spread[0][0]}, since it is "
                    "written to or needs a gradient"
                )
            tensor = DTensor.from_local(tensor, mesh, run_check=False)
        if tensor.placements != placements(key):
            if key in written:
                raise ValueError(
                    f"{op.name()}: expected {key} to be placed as {placements(key)}, but it is "
                    f"{tensor.placements}: it is written in place, so no indexed dimension may be sharded"
                )
            return cast(DTensor, tensor.detach()).redistribute(mesh, placements(key))._local_tensor
        return tensor._local_tensor

    def distribute(shard: Tensor, whole: Tensor) -> DTensor:
        return DTensor.from_local(shard, mesh, placements(_RESULT), shape=whole.shape, stride=whole.stride())

    with torch.no_grad():
        shards = {key: tree_map_only(Tensor, partial(local, key), value) for key, value in args.items()}
        if name == "_take":
            shards["shape"] = shape = list(args["shape"])
            for of_x, of_result in zip(placements("x"), placements(_RESULT), strict=True):
                if isinstance(of_x, Shard) and isinstance(of_result, Shard):
                    shape[of_result.dim] = shards["x"].shape[of_x.dim]
        results = op(*shards.values())
        if name in ROW_OPS and ROW_OPS[name].has_offsets:
            return distribute(results[0], wholes[0]), DTensor.from_local(results[1], mesh)
        return None if results is None else tree_map(distribute, results, wholes)


for _name in *ROW_OPS, *DOT_OPS, *PUT_OPS, *LAYOUT_OPS, *PLANNING_OPS:
    torch.library.register_torch_dispatch(f"mmops::{_name}", DTensor, partial(_run, _name))
