import torch

import torch_mmops as mm

from table.entry import FLOATS, SUMMED, Entry, per_row, take

GROUPS = 3


def plan_reference(keys, groups, capacity=None):
    flat = keys.long().flatten()
    if capacity is not None:
        ranks = (flat[:, None] == flat).tril(-1).sum(1)
        flat = torch.where(ranks < capacity, flat, -1)
    ordered, order = torch.where(flat < 0, groups, flat).sort(stable=True)
    slot = torch.where(flat < 0, -1, order.argsort()).view(keys.shape)
    offsets = torch.searchsorted(ordered, torch.arange(groups + 1))
    return mm.RoutePlan(slot.int(), torch.where(ordered < groups, order, -1).int(), offsets.int())


def plan(make, *choices):
    return mm.RoutePlan(*map(make.place, plan_reference(make.draw(-1, GROUPS, make.n, *choices), GROUPS)))


def choices_of(plan):
    return plan.slot.shape[1] if plan.slot.dim() == 2 else 1


def dispatch_reference(x, plan):
    return take(x, plan.source // choices_of(plan))


def combine_reference(rows, plan, weights=None, base=None):
    terms = take(rows, plan.slot)
    if weights is not None:
        terms = terms * per_row(weights, terms)
    out = terms.sum(1) if plan.slot.dim() == 2 else terms
    return out if base is None else out + base


def split_reference(x, plan, sizes):
    sources = plan.source[: plan.offsets[-1]].split(plan.offsets.diff().tolist())
    return [
        take(x, torch.cat([s, s.new_full((size - len(s),), -1)]))
        for s, size in zip(sources, sizes, strict=True)
    ]


def join_reference(parts, plan):
    counts = plan.offsets.diff().tolist()
    return take(torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)]), plan.slot)


ENTRIES = [
    Entry(
        mm.route_plan,
        lambda m: (m.ints(-2, 5, m.n, 2), 5),
        plan_reference,
        dtypes=(torch.int64,),
        differentiable=False,
    ),
    Entry(
        mm.route_plan,
        lambda m: (m.ints(-2, 5, m.n, 2), 5, 3),
        plan_reference,
        "capacity",
        (torch.int64,),
        differentiable=False,
    ),
    Entry(mm.dispatch, lambda m: (m.rows(m.n), plan(m)), dispatch_reference),
    Entry(mm.dispatch, lambda m: (m.rows(m.n), plan(m, 3)), dispatch_reference, "top3"),
    Entry(mm.combine, lambda m: (m.rows(m.n), plan(m)), combine_reference, "copy"),
    Entry(mm.combine, lambda m: (m.rows(5 * m.n), plan(m, 5)), combine_reference, "top5", SUMMED, sums=True),
    Entry(
        mm.combine,
        lambda m: (m.rows(2 * m.n + 3), plan(m, 2), m.data(m.n, 2), m.rows(m.n)),
        combine_reference,
        "weights-base",
        SUMMED,
        sums=True,
    ),
    Entry(
        mm.combine,
        lambda m: (m.rows(m.n), plan(m), m.data(m.n, dtype=torch.float32 if m.dtype in FLOATS[:2] else None)),
        combine_reference,
        "wide-weights",
        FLOATS,
        sums=True,
    ),
    Entry(
        mm.split_rows,
        lambda m: (m.rows(m.n), plan(m), [max(m.n, 30) + g for g in range(GROUPS)]),
        split_reference,
    ),
    Entry(mm.join_rows, lambda m: ([m.rows(m.n + g) for g in range(GROUPS)], plan(m)), join_reference),
]
