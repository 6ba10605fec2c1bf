"""A pytest plugin that makes torch multiply 16-bit CUDA matrices in float32, and round the result.

compute-sanitizer cannot follow cuBLAS's 16-bit kernels on sm_90: racecheck stops with an internal error, and
initcheck takes what they write for unwritten.
"""

from functools import partial

import torch

aten = torch.ops.aten
PRODUCTS = aten.mm.default, aten.mm.out, aten.bmm.default, aten.addmm.default, aten.addmm_.default
PRODUCTS += aten.addmm.out, aten.addmm.dtype_out
LIBRARY = torch.library.Library("aten", "IMPL")


def in_float32(op, kernel, keys, *args, **options):
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if tensors[-1].dtype not in (torch.float16, torch.bfloat16):
        return kernel.call_boxed(keys, *args, **options)
    out = args[0] if op is aten.addmm_.default else options.pop("out", None)
    wide = getattr(torch, op.overloadpacket.__name__.rstrip("_"))(*(t.float() for t in tensors), **options)
    return wide.to(tensors[-1].dtype) if out is None else out.copy_(wide)


def pytest_configure():
    for op in PRODUCTS:
        kernel = torch.library.get_kernel(op, "CUDA")
        LIBRARY.impl(op, partial(in_float32, op, kernel), "CUDA", with_keyset=True)
