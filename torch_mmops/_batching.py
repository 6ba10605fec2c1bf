"""The rules of `torch.vmap`.

Samples that share their indices take one call, in which the batch is one more dimension of a row. If they
differ in their weights, or each needs its own sum over a row, the batch goes into the row numbers instead:
row r of sample b becomes row r * B + b. Samples with indices of their own take a call each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from torch_mmops import _axes, _extension  # noqa: F401  (the ops must exist)
from torch_mmops._axes import DOT_OPS, LAYOUT_OPS, PLANNING_OPS, PUT_OPS, ROW_OPS, Arguments

_PAST_ANY_ROW = 2**62
Batched = tuple[Any, Any]  # the results, and the dimension that is the batch in each


@dataclass
class Call:
    """A call of `op` on `size` samples. `dims` has the batch dimension of each argument, or None."""

    op: OpOverload
    size: int
    args: Arguments
    dims: Arguments

    def __call__(self, **changed: Any) -> Any:
        return self.op(*(self.args | changed).values())

    def is_batched(self, name: str) -> bool:
        return any(dim is not None for dim in tree_leaves(self.dims[name]))

    def rank(self, name: str) -> int:
        """Of one sample."""
        return self.args[name].dim() - self.is_batched(name)

    def batch_at(self, name: str, to: int) -> Any:
        """A view of the argument with the batch at `to`, repeated if the samples share it."""

        def move(tensor: Tensor | None, dim: int | None) -> Tensor | None:
            if tensor is None:
                return None
            return (tensor.expand(self.size, *tensor.shape) if dim is None else tensor).movedim(dim or 0, to)

        return tree_map(move, self.args[name], self.dims[name])

    def interleaved(self, name: str) -> Tensor | None:
        rows = self.batch_at(name, 1)
        return None if rows is None else rows.flatten(0, 1)

    def spread(self, index: Tensor) -> Tensor:
        """Row numbers among interleaved rows, with the batch last. What was out of range still is."""
        samples = torch.arange(self.size, device=index.device)
        rows = index.long().clamp(-1, _PAST_ANY_ROW // max(self.size, 1))
        return (rows.unsqueeze(-1) * self.size + samples).clamp(min=-1)


def _one_by_one(call: Call) -> Batched:
    if call.size == 0:
        raise RuntimeError(f"vmap of {call.op.name()}: a batch with indices of its own must not be empty")

    def sample(i: int) -> Arguments:
        return tree_map(lambda arg, dim: arg if dim is None else arg.select(dim, i), call.args, call.dims)

    results = [call(**sample(i)) for i in range(call.size)]
    return None if results[0] is None else tree_map(lambda *parts: torch.stack(parts), *results), 0


def _widen_rows(call: Call, row_op: _axes.RowOp) -> Batched:
    rows = {
        name: call.batch_at(name, _axes.leading(count, call.args, call.rank))
        for name, count in row_op.rows.items()
    }
    dim = _axes.leading(row_op.result or 0, call.args, call.rank)
    return call(**rows), (dim, None) if row_op.has_offsets else dim


def _interleave_plan(call: Call) -> Batched:
    """`combine` and its two adjoints. Tokens are interleaved too, so that the plan stays in order."""
    slot = call.args["slot"]
    source = call.args["source"].clamp(-1, slot.numel())
    choices = slot.shape[1] if slot.dim() == 2 else 1
    tokens, choice = source // max(choices, 1), source % max(choices, 1)
    changed = {name: call.interleaved(name) for name in call.args.keys() & {"x", "rows", "weights", "base"}}
    changed["slot"] = call.spread(slot).movedim(-1, 1).flatten(0, 1)
    changed["source"] = (call.spread(tokens) * choices + choice.unsqueeze(-1)).clamp(min=-1).flatten()
    length = call.args.get("size", slot.shape[0])
    out = call(**changed, size=length * call.size) if "size" in call.args else call(**changed)
    return out.unflatten(0, (length, call.size)), 1


def _interleave_gather(call: Call) -> Batched:
    index = call.spread(call.args["index"])
    return call(x=call.interleaved("x"), index=index, weights=call.batch_at("weights", -1)), index.dim() - 1


def _interleave_dots(call: Call) -> Batched:
    given = [name for name in ("a_index", "b_index") if call.args[name] is not None]
    indices = {name: call.spread(call.args[name]).flatten() for name in given}
    dots = call(a=call.interleaved("a"), b=call.interleaved("b"), **indices)
    return dots.view(call.args["b_index"].shape[0], call.size), 1


def _interleave_segments(call: Call) -> Batched:
    """A segment's entries must be neighbours, so the interleaved ones are sorted by segment."""
    ops, offsets, index = torch.ops.mmops, call.args["offsets"], call.args["index"]
    x, weights = call.batch_at("x", 1), call.batch_at("weights", 1)
    if call.rank("weights") > 1 or call.args["reduce"] != "sum":  # the batch is one more dimension of heads
        return call(x=x, weights=weights), 1
    call(x=x.detach()[:, :0], weights=weights.new_zeros(weights.shape[0]))  # for its checks of one sample
    segments = offsets.shape[0] - 1
    keys = call.spread(ops._segment_ids(offsets, weights.shape[0])).flatten()
    _, order, bounds = ops.route_plan(keys, max(segments * call.size, 1))
    out = call(
        x=x.flatten(0, 1),
        offsets=bounds[: segments * call.size + 1],
        index=order if index is None else ops.gather_rows(call.spread(index).flatten(), order),
        weights=ops.gather_rows(weights.flatten(), order),
        slot=None,
    )
    return out.unflatten(0, (segments, call.size)), 1


def _index(call: Call) -> Batched:
    """The batch becomes a leading dimension of `x` that is not indexed."""
    x, dims = call.batch_at("x", 0), [dim + 1 for dim in call.args["dims"]]
    carried, rank = _axes.carried_by_indexing(x.dim(), call.args["indices"], dims)

    def padded(shape: Any) -> list[int]:
        return [*[1] * (rank - 1 - len(shape)), *shape]

    if "values" in call.args:
        values = call.batch_at("values", 0)
        values = values.view(call.size, *padded(values.shape[1:]))
        return call(x=x, dims=dims, values=values.movedim(0, carried[0])), 0
    shape = padded(call.args["shape"])
    shape.insert(carried[0], call.size)
    return call(x=x, dims=dims, shape=shape).movedim(carried[0], 0).view(call.size, *call.args["shape"]), 0


def _past_batch(call: Call, dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"{call.op.name()}: dimension {dim} is out of range for {rank} dimensions")
    return dim % rank + 1


def _layout(call: Call) -> Batched:
    if "tensors" in call.args:
        tensors = call.batch_at("tensors", 0)
        return call(tensors=tensors, dim=_past_batch(call, call.args["dim"], tensors[0].dim())), 0
    x, shift = call.batch_at("x", 0), partial(_past_batch, call, rank=call.rank("x"))
    if "dims" in call.args:
        return call(x=x, dims=[0, *map(shift, call.args["dims"])]), 0
    return call(x=x, dim=shift(call.args["dim"])), 0


_INTERLEAVING: dict[str, Callable[[Call], Batched]] = {
    "combine": _interleave_plan,
    "_scaled_dispatch": _interleave_plan,
    "_choice_dots": _interleave_plan,
    "_scaled_gather": _interleave_gather,
    "_row_dots": _interleave_dots,
    "segment_reduce": _interleave_segments,
}


def _run(name: str, leading: tuple[str, ...], call: Call) -> Batched:
    batched = set(filter(call.is_batched, call.args))
    if shared := [written for written in _axes.written_by(call.op) if written not in batched]:
        raise RuntimeError(
            f"vmap of {call.op.name()}: every sample would write to the same {shared[0]}: batch it too"
        )
    if batched <= {*leading}:
        return call(**{argument: call.batch_at(argument, 0) for argument in leading}), 0
    if name in LAYOUT_OPS:
        return _layout(call)
    if name in PUT_OPS and "indices" not in batched:
        return _index(call)
    if name in ROW_OPS and batched <= {*ROW_OPS[name].rows}:
        return _widen_rows(call, ROW_OPS[name])
    if name in _INTERLEAVING and batched <= {*(ROW_OPS | DOT_OPS)[name].rows, "weights"}:
        return _INTERLEAVING[name](call)
    return _one_by_one(call)


def _rule(
    name: str, leading: tuple[str, ...], info: Any, in_dims: tuple[Any, ...], *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    op = _axes.overload(name)
    arguments = _axes.bind(op, args, kwargs)
    dims = dict.fromkeys(arguments) | dict(zip(arguments, in_dims, strict=False))
    results, dim = _run(name, leading, Call(op, info.batch_size, arguments, dims))
    return results, None if results is None else dim


_LIBRARY = torch.library.Library("mmops", "FRAGMENT")


def register(*names: str, leading: tuple[str, ...] = ()) -> None:
    """Lets vmap take these ops. The `leading` arguments may take the batch as one more leading dimension."""
    for name in names:
        torch.library.register_vmap(f"mmops::{name}", partial(_rule, name, leading), lib=_LIBRARY)


def register_composite(*names: str) -> None:
    """vmap does not look into composites by itself."""
    for name in names:
        _LIBRARY.impl(name, _axes.overload(name).decompose, "FuncTorchBatchedDecomposition")


register(*ROW_OPS, *DOT_OPS, *PUT_OPS, *LAYOUT_OPS, *PLANNING_OPS)
register_composite("index_put", "index_put_", "text_image_gather_scatter", "_masked_zero_rows")
