"""Random permutes, stacks and unstacks."""

import math

import torch

import torch_mmops as mm
from benchmarks.case import Setting, Work, size_of
from benchmarks.sweep.draws import TRAFFIC, Draw, Drawn


def permute(draw: Draw) -> Drawn:
    data, rank = draw.data(), draw.randint(2, 8)
    elements = TRAFFIC // 2 // data.dtype.itemsize
    shares = [draw.uniform(0.1, 1) for _ in range(rank)]
    shape = [max(draw.extent(elements ** (share / sum(shares)), 8), 2) for share in shares]
    longest = shape.index(max(shape))
    shape[longest] = draw.extent(shape[longest] * elements / math.prod(shape), 8)
    dims = list(range(rank))
    while dims == sorted(dims):
        draw.shuffle(dims)

    def make(setting: Setting) -> Work:
        x = data.tensor(setting, *shape[:longest], setting.scaled(shape[longest]), *shape[longest + 1 :])
        eager = {"contiguous": lambda x: x.permute(dims).clone(memory_format=torch.contiguous_format)}
        return Work((x,), lambda x: mm.permute(x, dims), eager, 2 * size_of(x))

    return f"permute {shape} {dims} {data}", make


def stacked_shape(draw: Draw, element_bytes: int) -> tuple[int, int, int]:
    """The sizes before, along and after the stacked dimension."""
    count = draw.between(2, 256)
    inner = draw.extent(draw.between(1, draw.choice([16, 16384])), 8)
    return TRAFFIC // 2 // element_bytes // count // inner, count, inner


def stack(draw: Draw) -> Drawn:
    data = draw.data()
    outer, count, inner = stacked_shape(draw, data.dtype.itemsize)

    def make(setting: Setting) -> Work:
        tensors = [data.tensor(setting, setting.scaled(outer), inner) for _ in range(count)]
        eager = {"stack": lambda tensors: torch.stack(tensors, 1)}
        return Work((tensors,), lambda tensors: mm.stack(tensors, 1), eager, 2 * size_of(*tensors))

    return f"stack {count} x {[outer, inner]} dim 1 {data}", make


def unstack(draw: Draw) -> Drawn:
    data = draw.data()
    outer, count, inner = stacked_shape(draw, data.dtype.itemsize)

    def make(setting: Setting) -> Work:
        x = data.tensor(setting, setting.scaled(outer), count, inner)
        eager = {"unbind_copy": lambda x: torch.unbind_copy(x, 1)}
        return Work((x,), lambda x: mm.unstack(x, 1), eager, 2 * size_of(x))

    return f"unstack {count} x {[outer, inner]} dim 1 {data}", make
