"""Which dimensions each op carries along without indexing them. Batching and sharding both happen there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

Arguments = dict[str, Any]


def overload(name: str) -> OpOverload:
    return getattr(torch.ops.mmops, name).default


def bind(op: OpOverload, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """Every argument by name, in order. The dispatcher leaves out those that have their default."""
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(op._schema.arguments)
    }


def written_by(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_write]


# How many dimensions come before a row's: a number, the argument that has that many, or a function of the
# arguments and of what gives an argument's rank.
Leading = int | str | Callable[[Arguments, Callable[[str], int]], int]


class RowOp(NamedTuple):
    """An op that treats every element of a row alike."""

    rows: dict[str, Leading]
    result: Leading | None = 1
    """None if the result has no rows: the op works in place, or sums over each row."""
    has_offsets: bool = False
    """Whether a second result follows, which depends on no row."""


def leading(count: Leading, args: Arguments, rank_of: Callable[[str], int]) -> int:
    return (
        count
        if isinstance(count, int)
        else rank_of(count)
        if isinstance(count, str)
        else count(args, rank_of)
    )


def _with_heads(args: Arguments, rank_of: Callable[[str], int]) -> int:
    return 1 if args["weights"] is None else rank_of("weights")


_TEXT_IMAGE = RowOp({"input": 1, "text_input": 1, "image_input": 1}, None)
ROW_OPS = {
    "dispatch": RowOp({"x": 1}),
    "combine": RowOp({"rows": 1, "base": 1}),
    "split_rows": RowOp({"x": 1}),
    "join_rows": RowOp({"parts": 1}),
    "_scaled_dispatch": RowOp({"x": 1}),
    "masked_scatter_rows": RowOp({"base": "mask", "src": 1}, "mask"),
    "masked_scatter_rows_": RowOp({"base": "mask", "src": 1}, None),
    "masked_select_rows": RowOp({"x": "mask"}),
    "masked_zero_rows": RowOp({"x": "mask"}, "mask"),
    "unpad": RowOp({"x": 2}, has_offsets=True),
    "repad": RowOp({"rows": 1}, 2),
    "_text_image_scatter": _TEXT_IMAGE,
    "_text_image_gather": _TEXT_IMAGE,
    "gather_rows": RowOp({"x": lambda args, _: args["batch_dims"] + 1}, "index"),
    "segment_reduce": RowOp({"x": _with_heads}, _with_heads),
    "segment_softmax": RowOp({"x": 1}),
    "_segment_softmax_backward": RowOp({"grad": 1, "softmax": 1}),
    "grouped_scatter_add": RowOp({"base": 1, "x": 1}),
    "grouped_scatter_add_": RowOp({"base": 1, "x": 1}, None),
    "_scaled_gather": RowOp({"x": 1}, "index"),
    "_scatter_sum": RowOp({"x": 1}),
    "_reduce_ties": RowOp({"values": 1, "rivals": 1, "own": 1}),
}
DOT_OPS = {"_choice_dots": RowOp({"x": 1, "rows": 1}, None), "_row_dots": RowOp({"a": 1, "b": 1}, None)}
PUT_OPS = "_put", "_put_", "_take"
LAYOUT_OPS = "permute", "stack", "unstack"
PLANNING_OPS = (
    "route_plan",
    "_local_plan",
    "text_image_index",
    "segment_ids",
    "_segment_ids",
    "_ids_by_key",
    "_flat_rows",
)


def carried_by_indexing(rank: int, indices: list[Tensor], dims: list[int]) -> tuple[dict[int, int], int]:
    """Where each dimension of `x` that `indices` leave alone is in `x[indices]`, and the rank of that."""
    spans = [index.dim() if index.dtype in (torch.bool, torch.uint8) else None for index in indices]
    indexed = [dim + i for dim, span in zip(dims, spans, strict=True) for i in range(span or 1)]
    entries = max(1 if span else index.dim() for index, span in zip(indices, spans, strict=True))
    # Adjacent indices keep their place, and separated ones go to the front.
    position = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    carried = [dim for dim in range(rank) if dim not in indexed]
    return {dim: i + entries * (i >= position) for i, dim in enumerate(carried)}, len(carried) + entries
