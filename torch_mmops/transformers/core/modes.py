"""How the present call is being run: eagerly, or under a compiler, a tracer or a CUDA graph's capture.

A patch lists the modes that it serves, and `dispatch.py` sends every other call to stock's code. Each mode's
value is the reason that `report` then gives.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_function_stack
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

EAGER = "it runs eagerly"
CAPTURED = "it is captured in a CUDA graph"
TRACED = "it is traced by torch.jit"
COMPILED = "it is compiled or exported"
# In compiled decoding only launches count, and Inductor fuses stock's ops with their neighbours.
COMPILED_AND_SMALL = "it is a small compiled step, which Inductor fuses"
# No patch serves these two.
ONNX = "it is exported to ONNX, which lacks our ops"
INTERCEPTED = "a TorchFunctionMode is on, which would miss the calls that our ops stand in for"

UNTRACED = frozenset({EAGER, CAPTURED})
UNDER_COMPILER = frozenset({COMPILED, COMPILED_AND_SMALL})
ALL = UNTRACED | UNDER_COMPILER | {TRACED}
ALL_BUT_SMALL = ALL - {COMPILED_AND_SMALL}

_FEW_ELEMENTS = 2**18


def current(first_argument: Any = None, sees_capture: bool = True) -> str:
    """Returns the mode of this call.

    Args:
        first_argument: the call's, whose size tells `COMPILED_AND_SMALL` from `COMPILED`.
        sees_capture: with False, a capture counts as `EAGER`, which saves a call of the driver.
    """
    if _len_torch_function_stack() and _has_users_function_mode():
        return INTERCEPTED
    if is_compiling() and _is_this_thread_compiling():
        if torch.onnx.is_in_onnx_export():
            return ONNX
        is_inference = isinstance(first_argument, Tensor) and not torch.is_grad_enabled()
        is_small = is_inference and statically_known_true(first_argument.numel() <= _FEW_ELEMENTS)
        return COMPILED_AND_SMALL if is_small else COMPILED
    if _is_tracing():
        return ONNX if torch.onnx.is_in_onnx_export() else TRACED
    if sees_capture and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return CAPTURED
    return EAGER


def is_eager() -> bool:
    """Whether this call runs our ops as they come, captured or not."""
    return current(sees_capture=False) == EAGER


def is_compiled() -> bool:
    """Whether torch.compile or torch.export is tracing this call."""
    return is_compiling() and _is_this_thread_compiling()


def is_exported_tensor(value: Any) -> bool:
    """Whether it is what torch.export traces in place of a plain tensor or parameter."""
    return type(value) is FakeTensor and is_compiled()


def is_transformed() -> bool:
    """Whether this call is in forward mode, or under one of `torch.func`'s transforms."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def traced_module(frame: Any, name: str) -> Any:
    """Returns the real module in a variable of the frame that Dynamo's `comptime` hands to its callback."""
    return frame.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize().value


def can_read_the_device() -> bool:
    """Whether shapes may depend on values. A graph of any sort would keep the first ones that it met."""
    return current() == EAGER


def _is_this_thread_compiling() -> bool:
    """`is_compiling` is also true in every other thread of the process."""
    return torch.compiler.is_dynamo_compiling() or torch._guards.active_fake_mode() is not None


def _has_users_function_mode() -> bool:
    """torch's own modes, such as `torch.device(...)` and those of export, change no result."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(not type(mode).__module__.startswith("torch.") for mode in modes)
