"""A pytest plugin that keeps from compute-sanitizer what it would wrongly report in torch's libraries.

It cannot follow cuBLAS's 16-bit kernels on sm_90: racecheck stops with an internal error, and initcheck takes
what they write for unwritten. So torch multiplies in float32, and rounds the result, with no epilogue.
cuDNN's attention writes in the same way, and is left out.

With grouped heads, FlashAttention's backward sums the keys' gradients in rows that no sequence has, and we
discard those sums. In its deterministic mode torch fills that memory first.

On long rows `topk` reads scratch that it has not written, so a sort stands in for it. A sum down long
columns does so too, in the threads past its last column, and so runs on the CPU.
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


def with_gelu_apart(bias, a, b, *, use_gelu):
    return torch.nn.functional.gelu(torch.addmm(bias, a, b), approximate="tanh")


def on_filled_memory(kernel, keys, *args, **options):
    was_on = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        return kernel.call_boxed(keys, *args, **options)
    finally:
        torch._C._set_deterministic_algorithms(was_on)


def top_by_sorting(x, k, dim=-1, largest=True, sorted=True):
    return tuple(part.narrow(dim, 0, k).contiguous() for part in x.sort(dim, descending=largest))


def long_sums_on_the_cpu(kernel, keys, x, *args, **options):
    if x.dim() < 2 or x.numel() < 2**14:
        return kernel.call_boxed(keys, x, *args, **options)
    out = options.pop("out", None)
    sums = x.cpu().sum(*args, **options)
    return sums.to(x.device) if out is None else out.resize_(sums.shape).copy_(sums)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "cudnn" not in item.name and "nothing_is_cast" not in item.name]


def pytest_configure():
    torch.backends.cuda.enable_cudnn_sdp(False)
    LIBRARY.impl(aten.topk.default, top_by_sorting, "CUDA")
    LIBRARY.impl(aten._addmm_activation.default, with_gelu_apart, "CUDA")
    wrappers = {op: partial(in_float32, op) for op in PRODUCTS}
    wrappers[aten._flash_attention_backward.default] = on_filled_memory
    wrappers[aten.sum.dim_IntList] = wrappers[aten.sum.IntList_out] = long_sums_on_the_cpu
    for op, wrapper in wrappers.items():
        LIBRARY.impl(op, partial(wrapper, torch.library.get_kernel(op, "CUDA")), "CUDA", with_keyset=True)
