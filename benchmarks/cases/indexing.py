"""Indexed writes, in place."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import torch_mmops as mm
from benchmarks.case import Case, Setting, Work, size_of
from benchmarks.cases.routing import image_mask
from benchmarks.cases.segments import draw_keys


def put(
    x: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    traffic: int,
    accumulate: bool = False,
    atomics: bool = False,
) -> Work:
    return Work(
        (x, values),
        lambda x, values: mm.index_put_(x, indices, values, accumulate, atomics),
        {"index_put_": lambda x, values: torch.ops.aten.index_put_(x, indices, values, accumulate)}
        | (
            {}
            if indices[0] is None
            else {"method": lambda x, values: x.index_put_(indices, values, accumulate)}
        ),
        traffic,
        expected=lambda x, values: torch.ops.aten.index_put(x.float(), indices, values.float(), accumulate),
        tolerance=0.005 * accumulate,
    )


def cache(rows: int, compiled: bool, setting: Setting) -> Work:
    x = setting.randn(setting.scaled(262144), 8, 128)
    index = torch.randperm(len(x), device=x.device)[: setting.scaled(rows) if rows > 64 else rows]
    values = setting.randn(len(index), 8, 128)
    return compile_ours(put(x, [index], values, 2 * size_of(values)), compiled)


def middle(compiled: bool, setting: Setting) -> Work:
    x = setting.randn(8, 8, setting.scaled(16384), 128)
    index = torch.randperm(x.shape[2], device=x.device)[: x.shape[2] // 2]
    values = setting.randn(8, 8, len(index), 128)
    return compile_ours(put(x, [None, None, index], values, 2 * size_of(values)), compiled)


def compile_ours(work: Work, compiled: bool) -> Work:
    """A compiled write that copied its cache would run at a fraction of copy speed."""
    if compiled:
        torch.compiler.reset()
        work.ours = torch.compile(work.ours, fullgraph=True, dynamic=False)
    return work


def row_mask(accumulate: bool, setting: Setting) -> Work:
    x = setting.randn(4, setting.scaled(4096), 3584)
    mask = image_mask(x.shape[:2].numel(), setting.device).view(x.shape[:2])
    values = setting.randn(int(mask.sum()), 3584)
    return put(x, [mask], values, (2 + accumulate) * size_of(values), accumulate)


def add(skew: str, dtype: torch.dtype, atomics: bool, setting: Setting) -> Work:
    x, values = (setting.randn(setting.scaled(rows), 2048, dtype=dtype) for rows in (152064, 32768))
    index = draw_keys(skew, len(values), len(x), setting.device)
    if skew == "hot row":
        index[index == 0] = len(x) // 2
    return put(x, [index], values, size_of(values) + 2 * len(index.unique()) * size_of(x[0]), True, atomics)


def points(atomics: bool, setting: Setting) -> Work:
    x, values = (
        setting.randn(*s, dtype=torch.float32)
        for s in ((setting.scaled(2048), 2048), (setting.scaled(2**23),))
    )
    indices = [torch.randint(size, values.shape, device=x.device) for size in x.shape]
    work = partial(put, x, indices, values, size_of(values, x, x, *indices), True)
    return work(True) if atomics else replace(work(False), others={"atomics": work(True).ours})


SKEWS = {"uniform": 70, "zipf": 60, "hot row": 50}

CASES = [
    Case("index_put_ cache rows", partial(cache, 65536, False), 95),
    Case("index_put_ cache rows, compiled", partial(cache, 65536, True), 95),
    Case("index_put_ cache decode", partial(cache, 64, False)),
    Case("index_put_ middle dim", partial(middle, False), 95),
    Case("index_put_ middle dim, compiled", partial(middle, True), 95),
    Case("index_put_ row mask", partial(row_mask, False), 85),
    Case("index_put_ row mask add", partial(row_mask, True), 85),
    *(
        Case(f"index_put_ add {skew} {name}", partial(add, skew, getattr(torch, name), False), bar)
        for name in ("bfloat16", "float32")
        for skew, bar in SKEWS.items()
    ),
    *(
        Case(
            f"index_put_ add {skew} float32, atomics",
            partial(add, skew, torch.float32, True),
            match_inductor=True,
        )
        for skew in SKEWS
    ),
    Case("index_put_ add points", partial(points, False), speedup=6, within={"atomics": 2}),
    Case("index_put_ add points, atomics", partial(points, True), match_inductor=True),
]
