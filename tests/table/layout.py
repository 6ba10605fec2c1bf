import torch

import torch_mmops as mm

from table.entry import Entry


def unlike_strides(make):
    flipped = make.data(*make.row[::-1], make.n)
    return [make.rows(make.n), flipped.permute(list(range(flipped.dim()))[::-1]), make.rows(make.n)], -1


ENTRIES = [
    Entry(mm.permute, lambda m: (m.rows(m.n, 3), [1, 0, *range(2, 2 + len(m.row))]), torch.permute, "rows"),
    Entry(mm.permute, lambda m: (m.rows(m.n, 3), [-1, *range(1 + len(m.row))]), torch.permute, "tiles"),
    Entry(mm.stack, lambda m: ([m.rows(m.n) for _ in range(3)], 0), torch.stack, "first"),
    Entry(mm.stack, lambda m: ([m.rows(m.n) for _ in range(3)], -1), torch.stack, "last"),
    Entry(mm.stack, unlike_strides, torch.stack, "unlike"),
    Entry(mm.unstack, lambda m: (m.rows(m.n, 3), 1), torch.unbind, "middle"),
    Entry(mm.unstack, lambda m: (m.data(m.n, *m.row, 3), -1), torch.unbind, "last"),
]
