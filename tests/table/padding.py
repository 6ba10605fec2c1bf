import torch.nn.functional as F

import torch_mmops as mm

from table.entry import Entry
from table.modality import select_reference


def unpad_reference(x, mask, size):
    return select_reference(x, mask, size), F.pad(mask.sum(1).cumsum(0), (1, 0)).int()


def repad_reference(rows, mask):
    return rows.new_zeros(*mask.shape, *rows.shape[1:]).index_put((mask,), rows[: int(mask.sum())])


ENTRIES = [
    Entry(mm.unpad, lambda m: (m.rows(3, m.n), m.mask(m.n, 3, m.n), max(m.n, 30)), unpad_reference),
    Entry(mm.repad, lambda m: (m.rows(m.n + 2), m.mask(m.n, 3, m.n)), repad_reference),
]
