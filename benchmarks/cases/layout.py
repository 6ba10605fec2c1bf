"""Permutes, stacks and unstacks: the shapes of vision models, and the public transposes of HPTT."""

import json
from functools import partial
from pathlib import Path

import torch
from torch import bfloat16, float32, uint8

import torch_mmops as mm
from benchmarks.case import Case, Setting, Work, name_of, size_of


def scaled_shape(shape: list[int], setting: Setting) -> list[int]:
    """Halves the longest dimension until the size is the setting's. An odd one stays odd."""
    shape = list(shape)
    for _ in range((16 // setting.scaled(16)).bit_length() - 1):
        longest = max(shape)
        shape[shape.index(longest)] = longest // 2 | longest % 2
    return shape


def permute(shape: list[int], dims: list[int], dtype: torch.dtype, setting: Setting) -> Work:
    x = setting.randn(*scaled_shape(shape, setting), dtype=dtype)
    eager = {"contiguous": lambda x: x.permute(dims).contiguous()}
    return Work((x,), lambda x: mm.permute(x, dims), eager, 2 * size_of(x))


def stack(count: int, shape: list[int], dim: int, dtype: torch.dtype, setting: Setting) -> Work:
    tensors = [setting.randn(*scaled_shape(shape, setting), dtype=dtype) for _ in range(count)]
    eager = {"stack": lambda tensors: torch.stack(tensors, dim)}
    return Work((tensors,), lambda tensors: mm.stack(tensors, dim), eager, 2 * size_of(*tensors))


def unstack(count: int, shape: list[int], dim: int, dtype: torch.dtype, setting: Setting) -> Work:
    shape = scaled_shape(shape, setting)
    x = setting.randn(*shape[:dim], count, *shape[dim:], dtype=dtype)
    return Work(
        (x,),
        lambda x: mm.unstack(x, dim),
        {"unbind_copy": lambda x: torch.unbind_copy(x, dim)},
        2 * size_of(x),
    )


PERMUTES = [
    ("matrix", [8192, 8192], [1, 0], bfloat16, 92),
    ("matrix", [8192, 8192], [1, 0], float32, 92),
    ("matrix", [8192, 16384], [1, 0], uint8, 88),
    ("odd matrix", [8191, 8193], [1, 0], bfloat16, 75),
    ("to NCHW", [64, 896, 896, 3], [0, 3, 1, 2], uint8, 90),
    ("to NHWC", [128, 3, 448, 448], [0, 2, 3, 1], bfloat16, 92),
    ("to NHWC", [64, 256, 64, 64], [0, 2, 3, 1], bfloat16, 95),
    ("heads", [4, 4096, 32, 128], [0, 2, 1, 3], bfloat16, 95),
    ("video patchify", [16, 2, 3, 32, 2, 14, 32, 2, 14], [0, 3, 6, 4, 7, 2, 1, 5, 8], bfloat16, 88),
    ("ViT patchify", [128, 3, 28, 16, 28, 16], [0, 2, 4, 1, 3, 5], bfloat16, 92),
    ("pixel shuffle", [64, 16, 2, 16, 2, 1024], [0, 1, 3, 2, 4, 5], bfloat16, 95),
    ("depth to space", [16, 64, 2, 2, 128, 128], [0, 1, 4, 2, 5, 3], bfloat16, 95),
    ("reverse", [8, 9, 10, 11, 8, 9, 10, 11], [7, 6, 5, 4, 3, 2, 1, 0], float32, 80),
    ("rank 12", [4] * 11 + [12], [11, 3, 7, 0, 9, 5, 1, 10, 2, 8, 4, 6], float32, 88),
    ("small", [8, 16, 32], [2, 0, 1], bfloat16, None),
]

STACKS = [
    (64, [3, 448, 448], 0, float32, 95),
    (32, [2048, 1280], 1, bfloat16, 95),
    (2, [16384, 32, 64], 3, bfloat16, 95),
    (3, [8192, 4096], 2, uint8, 90),
    (16, [2048, 2048], 2, bfloat16, 90),
    (64, [1048576], 1, bfloat16, 88),
    (48, [3, 1023, 1023], 0, uint8, 85),
    (8, [1048576, 7], 1, bfloat16, 88),
    (1024, [32, 2560], 0, bfloat16, 92),
    (4, [64, 128], 0, bfloat16, None),
]


CASES = [
    *(
        Case(f"permute {name} {shape} {dims} {name_of(dtype)}", partial(permute, shape, dims, dtype), bar)
        for name, shape, dims, dtype, bar in PERMUTES
    ),
    *(
        Case(
            f"{op.__name__} {count} x {shape} dim {dim} {name_of(dtype)}",
            partial(op, count, shape, dim, dtype),
            bar,
            compiles=count <= 32,
        )
        for count, shape, dim, dtype, bar in STACKS
        for op in (stack, unstack)
    ),
]

TRANSPOSES_BAR, TRANSPOSES_MEAN_BAR = 85, 95


def transposes(path: Path) -> list[Case]:
    """The float32 permutes in a file of the form `{"cases": [{"shape": [...], "dims": [...]}, ...]}`."""
    return [
        Case(
            f"permute {c['shape']} {c['dims']} float32",
            partial(permute, c["shape"], c["dims"], float32),
            TRANSPOSES_BAR,
        )
        for c in json.loads(path.read_text())["cases"]
    ]
