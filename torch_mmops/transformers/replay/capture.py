"""Capturing a function as a CUDA graph in the middle of a user's program, and replaying it.

`torch.cuda.graph` waits for the device and empties the allocator's cache at each capture. We do neither, so
the device works through the last replay while the host captures the next graph.

Note [cuBLAS's workspace]
torch gives cuBLAS a workspace at a stream's first product, and frees it when asked, as Inductor does. One
that came from a graph's own pool would cost each pool 32 MB, and one from the usual allocator could be freed
under a graph. So before each capture a tiny product runs with a pool that is never given back.
"""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_mmops.transformers.core.patch import Unfit

Result = TypeVar("Result")
Graph = torch.cuda.CUDAGraph
_WORD = torch.int16  # torch gives each block of threads a fixed count of elements to copy


class Pool:
    """The memory of some graphs that never run at the same time. It is freed with the last of them."""

    def __init__(self) -> None:
        self.handle: Any = None
        self.anchor: Graph | None = None
        """The first graph. torch refuses a handle whose graphs have all been freed."""


def _has_pools(device: torch.device) -> bool:
    """Whether torch's own allocator is in use, and caches. Otherwise it counts no tensor."""
    _counted = torch.empty(1, device=device)
    return torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_allocated(device) > 0


class Lane:
    """The use of one device's graphs, by one thread at a time.

    Graphs share memory, so replay them, and touch their inputs and results, only inside `with lane:`. That
    also orders the present stream after the one that last did so.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._lock = device, threading.RLock()
        self.generator = torch.cuda.default_generators[device.index]
        self.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self._capturing, self._last = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        self._workspaces = torch.cuda.graph_pool_handle()
        self._has_pools = _has_pools(device)

    def __enter__(self) -> None:
        self._lock.acquire()
        if torch._C._cuda_getCurrentRawStream(self.device.index) != self._last.cuda_stream:
            self._last, earlier = torch.cuda.current_stream(self.device), self._last
            self._last.wait_stream(earlier)

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def capture(self, function: Callable[[], Result], pool: Pool, kind: Any = Graph) -> tuple[Graph, Result]:
        """Returns the graph of `function`'s kernels, which have not run, and the function's result.

        Whatever it raises, the device and the pool stay usable. `kind` may also be `PlainGraph`.
        """
        if not self._has_pools:
            raise Unfit("a graph needs torch's own caching allocator, which is not in use")
        with self, for_a_capture(), self._on_the_capturing_stream():
            self._make_workspaces()
            graph, pool.handle = kind(), pool.handle or torch.cuda.graph_pool_handle()
            # "relaxed" lets a library set itself up, and another thread pin memory.
            graph.capture_begin(pool.handle, capture_error_mode="relaxed")
            try:
                result = function()
            except BaseException:
                with suppress(RuntimeError):  # the first error names the cause
                    self._end(graph, pool)
                raise
            self._end(graph, pool)
            return graph, result

    def borrow(self, result: Tensor) -> Tensor:
        """Returns a view that does not own its memory, so that later graphs can reuse a result's.

        Such a result is valid from a replay of its graph to the next replay of any other in its pool.
        """
        owner = result.untyped_storage()
        whole = self._at(owner.data_ptr(), owner.nbytes(), result.dtype)
        with torch.inference_mode(False):
            return whole.as_strided_(result.shape, result.stride(), result.storage_offset())

    def borrow_all(self, pool: Pool) -> list[Tensor]:
        """Borrows all the memory in the pool that some tensor still owns, in as few runs as it makes."""
        runs = []
        for segment in torch.cuda.memory_snapshot(pool.handle, include_traces=False):
            address = segment["address"]
            for state, blocks in groupby(segment["blocks"], itemgetter("state")):
                size = sum(block["size"] for block in blocks)
                if state == "active_allocated":
                    runs.append(self._at(address, size, _WORD))
                address += size
        return runs

    def _at(self, address: int, size: int, dtype: torch.dtype) -> Tensor:
        storage = torch._C._construct_storage_from_data_pointer(address, self.device, size)
        with torch.inference_mode(False):
            return torch.empty(0, dtype=dtype, device=self.device).set_(storage)

    def free_cached_memory(self) -> None:
        """Gives the driver what the allocator holds unused. A pool cannot take that during a capture."""
        # To unmap an expandable segment, torch waits only for the stream that captured, not for a replay.
        self._capturing.wait_stream(self._last)
        torch.cuda.empty_cache()

    @contextmanager
    def _on_the_capturing_stream(self) -> Iterator[None]:
        """A capture starts by resetting the random state that all graphs read, so it waits for those."""
        self._capturing.wait_stream(self._last)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._capturing):
                yield
        finally:
            self._last.wait_stream(self._capturing)

    def _make_workspaces(self) -> None:
        """See Note [cuBLAS's workspace]. A product with a bias goes to cuBLASLt, which may have its own."""
        x = torch.empty(16, 16, dtype=torch.float16, device=self.device)
        out = torch.empty_like(x)
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.device.index, self._workspaces)
        try:
            torch.mm(x, x, out=out)
            torch.addmm(x[0], x, x, out=out)
        finally:
            torch._C._cuda_endAllocateToPool(self.device.index, self._workspaces)

    def _end(self, graph: Graph, pool: Pool) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._recover(graph, pool)
            raise
        pool.anchor = pool.anchor or graph

    def _recover(self, graph: Graph, pool: Pool) -> None:
        """After a sync has spoilt a capture, torch's allocators and generator think that it goes on."""
        _SPOILT.append(graph)
        with suppress(RuntimeError):  # newer releases have done this
            torch._C._cuda_endAllocateToPool(self.device.index, pool.handle)
            torch._C._cuda_releasePool(self.device.index, pool.handle)
        pool.handle = pool.anchor = None
        ending = Graph()
        ending.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device=self.device)  # torch warns of an empty graph
        ending.capture_end()


_SPOILT: list[Graph] = []  # torch's allocator of pinned memory keeps a pointer to each


@contextmanager
def for_a_capture() -> Iterator[None]:
    """Keeps out of a graph what would not outlive it: autocast's cached casts, and inference tensors."""
    with ExitStack() as stack:
        has_gradients = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(has_gradients))
        # Autograd's own thread would have another cuBLAS handle, with another workspace.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if gc.isenabled():  # freeing an old graph may free cuBLAS's workspace
            stack.callback(gc.enable)
            gc.disable()
        yield


_MAKING = threading.Lock()
_lane_of = functools.cache(Lane)


def lane_of(device: torch.device) -> Lane | None:
    """Returns the lane of a tensor's device, or None if that has no graphs."""
    if device.type != "cuda" or torch.version.hip:
        return None
    with _MAKING:
        return _lane_of(device)
