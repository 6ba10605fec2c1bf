"""Random cases of the ops that move or sum rows. Traffic counts each index and each row once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mmops as mm
from benchmarks.case import Setting, Work, size_of
from benchmarks.cases.segments import draw_bins, draw_keys, index_add
from benchmarks.sweep.draws import TRAFFIC, Data, Draw, Drawn


@dataclass(frozen=True)
class Rows:
    """What was drawn for one case."""

    data: Data
    width: int
    skew: str
    fan: int  # groups, choices of a token, or rows to a segment
    setting: Setting

    @property
    def bytes(self) -> int:
        return self.width * self.data.dtype.itemsize

    @property
    def tolerance(self) -> float:
        return 0.005 if self.data.dtype.is_floating_point else 0

    def count(self, passes: float) -> int:
        """How many make up the traffic, if each is read or written that many times."""
        return self.setting.scaled(int(TRAFFIC / passes / self.bytes))

    def tensor(self, count: int) -> Tensor:
        return self.data.tensor(self.setting, count, self.width)

    def keys(self, count: int, bound: int) -> Tensor:
        return draw_keys(self.skew, count, bound, self.setting.device)

    def mask(self, count: int) -> Tensor:
        """True in the commonest of `fan` groups."""
        return self.keys(count, self.fan) == 0


def widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x.int()


def split_rows(rows: Rows) -> Work:
    x = rows.tensor(rows.count(2))
    plan = mm.route_plan(rows.keys(len(x), rows.fan), rows.fan)
    sizes = plan.offsets.diff().tolist()
    sources = plan.source.long().split(sizes)
    eager = {"index_select": lambda x: [x.index_select(0, source) for source in sources]}
    return Work((x,), lambda x: mm.split_rows(x, plan, sizes), eager, 2 * size_of(x) + size_of(plan.source))


def join_rows(rows: Rows) -> Work:
    plan = mm.route_plan(rows.keys(rows.count(2), rows.fan), rows.fan)
    parts, slot = [rows.tensor(size) for size in plan.offsets.diff().tolist()], plan.slot.long()
    eager = {"cat, index_select": lambda parts: torch.cat(parts).index_select(0, slot)}
    return Work((parts,), lambda parts: mm.join_rows(parts, plan), eager, size_of(*parts, *parts, plan.slot))


def expert_plan(rows: Rows) -> mm.RoutePlan:
    return mm.route_plan(rows.keys(rows.count(1 + rows.fan) * rows.fan, 64).view(-1, rows.fan), 64)


def dispatch(rows: Rows) -> Work:
    plan = expert_plan(rows)
    x, token = rows.tensor(len(plan.slot)), plan.source.long() // rows.fan
    eager = {"x[token]": lambda x: x[token], "index_select": lambda x: x.index_select(0, token)}
    return Work((x,), lambda x: mm.dispatch(x, plan), eager, (1 + rows.fan) * size_of(x) + size_of(plan.slot))


def combine(rows: Rows) -> Work:
    plan = expert_plan(rows)
    packed, slot = rows.tensor(len(plan.source)), plan.slot.long()
    weights = rows.setting.randn(*slot.shape, dtype=packed.dtype)
    return Work(
        (packed, weights),
        lambda packed, weights: mm.combine(packed, plan, weights),
        {
            "gather, sum": lambda packed, weights: (packed[slot] * weights[..., None]).sum(
                1, dtype=packed.dtype
            )
        },
        size_of(packed, weights, plan.slot) + len(slot) * rows.bytes,
        tolerance=2 * rows.tolerance,
    )


def masked_scatter_rows(rows: Rows) -> Work:
    mask = rows.mask(rows.count(2))
    base, src = rows.tensor(len(mask)), rows.tensor(int(mask.sum()))
    return Work(
        (base, src),
        lambda base, src: mm.masked_scatter_rows(base, mask, src),
        {"index_copy": lambda base, src: base.index_copy(0, mask.nonzero_static(size=len(src))[:, 0], src)},
        size_of(base, base, mask),
    )


def masked_select_rows(rows: Rows) -> Work:
    mask = rows.mask(rows.count(2 * rows.mask(1 << 16).float().mean().item()))
    x, size = rows.tensor(len(mask)), int(mask.sum())
    eager = {"index_select": lambda x: x.index_select(0, mask.nonzero_static(size=size)[:, 0])}
    return Work(
        (x,), lambda x: mm.masked_select_rows(x, mask, size), eager, 2 * size * rows.bytes + len(mask)
    )


def gather_rows(rows: Rows) -> Work:
    x = rows.tensor(rows.count(1.4))
    index = rows.keys(len(x), len(x))
    eager = {"x[index]": lambda x: x[index], "index_select": lambda x: x.index_select(0, index)}
    traffic = size_of(x, index) + len(index.unique()) * rows.bytes
    return Work((x,), lambda x: mm.gather_rows(x, index), eager, traffic)


def segment_reduce(rows: Rows) -> Work:
    per_segment = rows.fan**2
    x = rows.tensor(rows.count(1 + 1 / per_segment))
    segments = max(len(x) // per_segment, 1)
    keys = rows.keys(len(x), segments)
    _, source, offsets = mm.route_plan(keys, segments)
    eager = {"widened index_add_": lambda x: index_add(widened(x), keys, segments).to(x.dtype)}
    if x.is_floating_point() or rows.skew == "uniform":  # atomics on a hot byte can take most of a minute
        eager["index_add_"] = lambda x: index_add(x, keys, segments)
    if x.is_floating_point() and x.is_cuda:
        eager["embedding_bag"] = lambda x: F.embedding_bag(source, x, offsets[:-1], mode="sum")
    return Work(
        (x,),
        lambda x: mm.segment_reduce(x, offsets, source),
        eager,
        size_of(x, source, offsets) + segments * rows.bytes,
        tolerance=rows.tolerance,
    )


def grouped_scatter_add(rows: Rows) -> Work:
    """Bins hold up to twice `fan` rows: the more skewed, the fewer of them hold any."""
    capacity = 2 * rows.fan
    segments = rows.count(2 + 2 * rows.keys(1 << 16, capacity + 1).float().mean().item())
    counts = rows.keys(2 * segments, capacity + 1).view(2, segments).int()
    groups, keys = draw_bins(counts, capacity)
    base, x = rows.tensor(segments), rows.tensor(len(keys))
    return Work(
        (base, x),
        lambda base, x: mm.grouped_scatter_add(base, x, counts, groups),
        {"index_add": lambda base, x: base.index_add(0, keys, x)},
        size_of(x, counts, base, base) + 4 * len(x),
        expected=lambda base, x: widened(base).index_add(0, keys, widened(x)).to(x.dtype),
        tolerance=rows.tolerance,
    )


def index_put_(rows: Rows) -> Work:
    values = rows.tensor(rows.count(2))
    x = rows.tensor(rows.fan * len(values))
    index = torch.randperm(len(x), device=x.device)[: len(values)]
    return Work(
        (x, values),
        lambda x, values: mm.index_put_(x, [index], values),
        {"index_put_": lambda x, values: x.index_put_([index], values)},
        size_of(values, values, index),
    )


def index_put_add(rows: Rows) -> Work:
    values = rows.tensor(rows.count(2))
    x = rows.tensor(rows.fan * len(values))
    index = rows.keys(len(values), len(x))
    return Work(
        (x, values),
        lambda x, values: mm.index_put_(x, [index], values, True),
        {"index_put_": lambda x, values: x.index_put_([index], values, True)},
        size_of(values, index) + 2 * len(index.unique()) * rows.bytes,
        expected=lambda x, values: widened(x).index_add(0, index, widened(values)).to(x.dtype),
        tolerance=rows.tolerance,
    )


def kind(op: Callable[[Rows], Work], draw: Draw) -> Drawn:
    data = draw.data()
    width, skew, fan = draw.width(data), draw.skew(), draw.between(2, 8)
    name = f"{op.__name__} width {width} fan {fan} {skew} {data}"
    return name, lambda setting: op(Rows(data, width, skew, fan, setting))


KINDS = [
    partial(kind, op)
    for op in (
        split_rows,
        join_rows,
        dispatch,
        combine,
        masked_scatter_rows,
        masked_select_rows,
        gather_rows,
        segment_reduce,
        grouped_scatter_add,
        index_put_,
        index_put_add,
    )
]
