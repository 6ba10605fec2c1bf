import itertools

import torch

import torch_mmops as mm

from table.entry import COMPLEX, FLOATS, INTEGERS, SUMMED, Entry, per_row, take


def segments(reduce, indexed, weighted=False):
    def sample(m):
        entries = 2 * m.n if indexed else m.n
        offsets = m.place(m.draw(0, entries + 1, m.n // 2 + 2).sort().values.clamp(max=entries))
        index = m.ints(0, m.n, entries, dtype=torch.int32) if indexed else None
        return m.rows(m.n), offsets, index, m.data(entries) if weighted else None, reduce

    return sample


def reduce_reference(x, offsets, index=None, weights=None, reduce="sum"):
    terms = x if index is None else x[index]
    if weights is not None:
        terms = terms * per_row(weights, terms)
    fold = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce]
    parts = [terms[begin:end] for begin, end in itertools.pairwise(offsets.tolist())]
    return torch.stack([(fold if len(part) else torch.sum)(part, 0) for part in parts])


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


def reduce_entry(reduce, indexed, dtypes, weighted=False):
    variant = "-".join([reduce, *["indexed"] * indexed, *["weighted"] * weighted])
    return Entry(
        mm.segment_reduce, segments(reduce, indexed, weighted), reduce_reference, variant, dtypes, sums=True
    )


ENTRIES = [
    Entry(mm.gather_rows, lambda m: (m.rows(m.n + 1), m.ints(-2, m.n + 1, m.n, 2)), take),
    reduce_entry("sum", False, SUMMED),
    reduce_entry("sum", False, SUMMED, weighted=True),
    reduce_entry("sum", True, SUMMED, weighted=True),
    reduce_entry("mean", True, FLOATS + COMPLEX),
    reduce_entry("max", True, FLOATS + INTEGERS),
    reduce_entry("min", False, FLOATS + INTEGERS),
    Entry(mm.grouped_scatter_add, grouped(False), grouped_reference, dtypes=SUMMED, sums=True),
    Entry(mm.grouped_scatter_add_, grouped(True), grouped_reference, dtypes=SUMMED, sums=True, writes=(0,)),
]
