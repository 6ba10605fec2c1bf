import contextlib
import os
import subprocess
import sys
import textwrap
import warnings
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_mmops

INT_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def bits(tensor):
    """The same memory, in a dtype that every PyTorch op takes and that has no NaN."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.element_size() == 16:
        tensor = torch.view_as_real(tensor)
    return tensor.view(INT_OF_SIZE[tensor.element_size()])


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(bits(actual).cpu(), bits(expected).cpu())


def message_of(call, *args, kind=RuntimeError):
    """The first sentence of the error that a call raises, at once or as a deferred fault."""
    with pytest.raises(kind) as caught:
        call(*args)
        if kind is IndexError:
            torch_mmops.check_errors()
    return str(caught.value).split("\n")[0].split(". This fault")[0]


def fault_of(call, *args):
    return message_of(call, *args, kind=IndexError)


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(function):
    """Returns a CUDA graph of `function` and the tensors that its replays write."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        outputs = function()
    return graph, outputs


def with_scratch(call):
    """The results, and the most memory that was held beside them."""
    torch.cuda.reset_peak_memory_stats()
    results = call()
    stats = torch.cuda.memory_stats()
    return results, stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


def run_python(code, **env):
    """Runs `code` in a new process, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class OpNames(TorchDispatchMode):
    """Lists the ops that run."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.names = self.counts.keys()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.name()] += 1
        return op(*args, **(kwargs or {}))


def runs_our_experts(call):
    with OpNames() as seen:
        call()
    return "mmops::_local_plan" in seen.names


def stored_schemas():
    """Those that a stored program may name: all but the tests' hooks, and the ops of a step of `generate`."""
    ours = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("mmops::")]
    hooks = "_attend_by", "_plan_attention", "_plan_copy", "_segment_logsumexp"
    hooks += "_attend_step", "_choose_experts", "_choose_tokens", "_thin_linear", "_add_layer_norm_and_shift"
    return sorted(str(schema) for schema in ours if schema.name.removeprefix("mmops::") not in hooks)


def count_syncs(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)
