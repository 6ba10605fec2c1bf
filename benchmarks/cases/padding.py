"""Dropping and restoring the padding of 8 x 4,096 tokens of width 2,048, of which about half are real."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mmops as mm
from benchmarks.case import Case, Setting, Work, size_of


def padded_batch(setting: Setting) -> tuple[Tensor, Tensor]:
    x = setting.randn(8, setting.scaled(4096), 2048)
    return x, (torch.arange(x.shape[1]) < torch.linspace(0.1, 1, 8)[:, None] * x.shape[1]).to(x.device)


def unpad(setting: Setting) -> Work:
    x, mask = padded_batch(setting)
    size = int(mask.sum())

    def stock(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        rows = x.flatten(0, 1).index_select(0, mask.flatten().nonzero_static(size=size)[:, 0])
        return rows, F.pad(mask.sum(1).cumsum(0, dtype=torch.int32), (1, 0))

    return Work((x, mask), partial(mm.unpad, size=size), {"index_select": stock}, 2 * size * x[0, 0].nbytes)


def repad(setting: Setting) -> Work:
    x, mask = padded_batch(setting)
    rows = x[mask]

    def stock(rows: Tensor, mask: Tensor) -> Tensor:
        places = mask.flatten().nonzero_static(size=len(rows))[:, 0]
        return rows.new_zeros(mask.numel(), rows.shape[1]).index_copy_(0, places, rows).view(x.shape)

    return Work((rows, mask), mm.repad, {"index_copy_": stock}, size_of(rows, x))


CASES = [Case("unpad", unpad), Case("repad", repad)]
