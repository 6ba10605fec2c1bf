import itertools

import torch

import torch_mmops as mm

from table.entry import COMPLEX, FLOATS, INTEGERS, SUMMED, Entry, per_row, take
from table.routing import plan, plan_reference


def offsets_of(m, entries):
    return m.place(m.draw(0, entries + 1, m.n // 2 + 2).sort().values.clamp(max=entries))


def segments(reduce, indexed, weighted=False, heads=()):
    def sample(m):
        entries = 2 * m.n if indexed else m.n
        offsets = offsets_of(m, entries)
        index = m.ints(0, m.n, entries, dtype=torch.int32) if indexed else None
        weights = m.data(entries, *heads) if weighted else None
        if weighted and reduce == "mean":  # a sum near zero would magnify their rounding
            weights = m.place(weights.cpu().abs() + 1).to(m.dtype)
        return m.rows(m.n, *heads), offsets, index, weights, reduce

    return sample


def planned_reduce(m):
    by_key = plan(m)
    return m.rows(m.n), by_key.offsets, by_key.source, m.data(m.n), "sum", plan_like(by_key)


def plan_like(given):
    return mm.RoutePlan(*(tensor.clone() for tensor in given))


def planned_gather(m):
    index = m.draw(-2, m.n + 1, m.n, 2)
    return m.rows(m.n + 1), m.place(index), 0, mm.RoutePlan(*map(m.place, plan_reference(index, m.n + 1)))


def gather_reference(x, index, batch_dims=0, plan=None):
    if batch_dims == 0:
        return take(x, index)
    return torch.stack([gather_reference(*pair, batch_dims - 1) for pair in zip(x, index, strict=True)])


def reduce_reference(x, offsets, index=None, weights=None, reduce="sum", plan=None):
    terms = x if index is None else x[index]
    spans = list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))
    if weights is not None:
        weights = per_row(weights, terms)
        shares = (
            weights[span] / weights[span].sum(0) if reduce == "mean" else weights[span] for span in spans
        )
        return torch.stack([(terms[span] * share).sum(0) for span, share in zip(spans, shares, strict=True)])
    fold = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce]
    return torch.stack([(fold if len(terms[span]) else torch.sum)(terms[span], 0) for span in spans])


def softmax_reference(x, offsets):
    before, *parts, after = x.tensor_split(offsets.tolist())
    return torch.cat(
        [torch.zeros_like(before), *(part.softmax(0) for part in parts), torch.zeros_like(after)]
    )


def ids_reference(offsets, size):
    ids = torch.searchsorted(offsets, torch.arange(size), right=True) - 1
    return torch.where(ids < len(offsets) - 1, ids, -1)


def grouped(written):
    def sample(m):
        return (
            m.rows(m.n, written=written),
            m.rows(m.n + 4),
            m.ints(0, 4, 2, m.n),
            m.ints(0, m.n + 4, 2, m.n, 3, dtype=torch.int32),
        )

    return sample


def grouped_reference(base, x, counts, groups):
    used = torch.arange(groups.shape[2]) < counts[..., None]
    return base + take(x, torch.where(used, groups, -1)).sum((0, 2))


def reduce_entry(reduce, indexed, dtypes, weighted=False, heads=(), **options):
    variant = "-".join([reduce, *["indexed"] * indexed, *["weighted"] * weighted, *["heads"] * len(heads)])
    sample = segments(reduce, indexed, weighted, heads)
    return Entry(mm.segment_reduce, sample, reduce_reference, variant, dtypes, sums=True, **options)


ENTRIES = [
    Entry(mm.gather_rows, lambda m: (m.rows(m.n + 1), m.ints(-2, m.n + 1, m.n, 2)), take),
    Entry(
        mm.gather_rows,
        lambda m: (m.rows(2, m.n + 1), m.ints(-2, m.n + 1, 2, m.n), 1),
        gather_reference,
        "batched",
    ),
    Entry(mm.gather_rows, planned_gather, gather_reference, "planned"),
    Entry(mm.segment_reduce, planned_reduce, reduce_reference, "sum-planned", SUMMED, sums=True),
    reduce_entry("sum", True, SUMMED, weighted=True, heads=(3,)),
    reduce_entry("mean", False, FLOATS, weighted=True, heads=(3,), is_linear=False),
    Entry(
        mm.segment_softmax,
        lambda m: (m.rows(m.n), offsets_of(m, m.n)),
        softmax_reference,
        "",
        FLOATS,
        sums=True,
        is_linear=False,
    ),
    Entry(
        mm.segment_ids,
        lambda m: (offsets_of(m, m.n), max(m.n, 30)),
        ids_reference,
        dtypes=(torch.int64,),
        differentiable=False,
    ),
    reduce_entry("sum", False, SUMMED),
    reduce_entry("sum", False, SUMMED, weighted=True),
    reduce_entry("sum", True, SUMMED, weighted=True),
    reduce_entry("mean", True, FLOATS + COMPLEX),
    reduce_entry("max", True, FLOATS + INTEGERS),
    reduce_entry("min", False, FLOATS + INTEGERS),
    Entry(mm.grouped_scatter_add, grouped(False), grouped_reference, dtypes=SUMMED, sums=True),
    Entry(mm.grouped_scatter_add_, grouped(True), grouped_reference, dtypes=SUMMED, sums=True, writes=(0,)),
]
