"""CUDA graphs on the CPU: a capture notes ATen's ops with their tensors, and a replay runs those again.

As in a real graph, Python's decisions and the tensors' addresses are frozen, results hold garbage until the
first replay, and a sync is an error. The `graphs` fixture puts it in place.
"""

import contextlib
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_mmops.transformers.replay import capture


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def frozen_view(tensor):
    """The tensor's present memory, whatever is later assigned to its `data`. Writes bump no version."""
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.made, self.overwritten = [], {}, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._local_scalar_dense.default or op is torch.ops.aten.nonzero.default:
            raise RuntimeError(f"{op}: operation not permitted when stream is capturing")
        given = tree_map_only(torch.Tensor, frozen_view, (args, kwargs))
        named = (
            dict(zip((argument.name for argument in op._schema.arguments), given[0], strict=False)) | given[1]
        )
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = tensors_in(named.get(argument.name))
                self.overwritten += [(t, t.clone()) for t in written if address(t) not in self.made]
        out = op(*args, **kwargs)
        old = set(map(address, tensors_in(given)))
        new = {i: frozen_view(t) for i, t in enumerate(tensors_in(out)) if address(t) not in old}
        self.made |= {address(tensor): tensor for tensor in new.values()}
        if new or (op._schema.is_mutable and torch.Tag.inplace_view not in op.tags):
            self.steps.append((op, given, new))
        return out

    def forget_results(self):
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)
        for tensor in self.made.values():
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, (args, kwargs), new in self.steps:
                results = tensors_in(op(*args, **kwargs))
                for place, tensor in new.items():
                    tensor.copy_(results[place])


class Lane:
    device, generator, multiprocessors = torch.device("cpu"), torch.default_generator, 132

    def __init__(self):
        self.lock, self.state = threading.RLock(), threading.local()

    def __enter__(self):
        self.lock.acquire()

    def __exit__(self, *error):
        self.lock.release()

    def is_capturing(self):
        return getattr(self.state, "is_capturing", False)

    def capture(self, function, pool, kind=None):
        graph, self.state.is_capturing = Graph(), True
        try:
            with self, torch.random.fork_rng([]), capture.for_a_capture(), graph:
                self.last_made = graph.made
                return graph, function()
        finally:
            self.state.is_capturing = False
            with torch.inference_mode(False), torch.no_grad():
                graph.forget_results()

    def borrow(self, result):
        with torch.inference_mode(False):
            return frozen_view(result.detach())

    def borrow_all(self, pool):
        """It cannot tell which of the last capture's tensors are still owned, so it gives them all."""
        made, self.last_made = self.last_made.values(), None
        with torch.inference_mode(False):
            return [torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in made]

    def free_cached_memory(self):
        pass


@contextlib.contextmanager
def installed(monkeypatch):
    lane = Lane()
    with monkeypatch.context() as changes:
        changes.setattr(capture, "lane_of", lambda device: lane)
        changes.setattr(torch.cuda, "is_initialized", lambda: lane.is_capturing())
        changes.setattr(torch.cuda, "is_current_stream_capturing", lane.is_capturing)
        yield lane
