"""A process outlives its faults: of every kind, in graph replay, and among many threads."""

import contextlib
import gc
import random
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import torch_mmops as mm

from helpers import capture, fault_of
from table import ENTRIES
from table.entry import Maker

THREADS, CALLS, FAULT_EVERY = 8, 10_000, 50


class Fault(NamedTuple):
    """`call(x, values)` is a fault for `bad` values, and returns `result` for `good` ones."""

    call: Callable
    bad: list
    good: list
    result: list
    message: str

    def arguments(self, values, device):
        return torch.tensor([1.0, 2.0, 3.0], device=device), torch.tensor(values, device=device)


def by_plan(function, *more):
    """A call whose values are a slot and a source of three entries each, and then offsets."""
    return lambda x, values: function(x, mm.RoutePlan(values[:3], values[3:6], values[6:]), *more)


def attend(x, *args, **kwargs):
    """With no queries, each token gets the mean of those that it sees."""
    heads = x.half()[:, None, None].repeat(1, 1, 8)
    return mm.varlen_attention(0 * heads, heads, heads, *args, **kwargs)[:, 0, 0]


PLAN = [2, 0, 1, 1, 2, 0, 0, 2, 3]
FAULTS = {
    "kKey": Fault(
        lambda x, keys: mm.route_plan(keys, 2).slot,
        [1, 2, 0],
        [1, 0, 0],
        [2, 0, 1],
        "mmops::route_plan: key 2 is out of range for 2 groups",
    ),
    "kExpert": Fault(
        lambda x, keys: torch.ops.mmops._local_plan(keys, 2, True)[0],
        [1, 3, 0],
        [1, 2, 0],
        [1, -1, 0],
        "mmops::route_plan: expert 3 is out of range for 2 experts; only 2 itself, which expert parallelism uses, is padding",
    ),
    "kSlot": Fault(
        by_plan(mm.combine),
        [3, *PLAN[1:]],
        PLAN,
        [3, 1, 2],
        "mmops::combine: slot 3 is out of range for 3 packed rows",
    ),
    "kSource": Fault(
        by_plan(mm.dispatch),
        [*PLAN[:3], 7, *PLAN[4:]],
        PLAN,
        [2, 3, 1],
        "mmops::dispatch: source 7 is out of range for 3 keys",
    ),
    "kPairing": Fault(
        by_plan(lambda x, plan: mm.join_rows([x[:2], x[2:]], plan)),
        [2, 0, 1, 1, 2, 1, 0, 2, 3],
        PLAN,
        [3, 1, 2],
        "mmops::join_rows: the plan's slot and source disagree about key 0 and packed row 2",
    ),
    "kOtherKeys": Fault(
        lambda x, keys: mm.gather_rows(x, keys[:3], 0, mm.route_plan(keys[3:], 3)),
        [2, 0, 0, 2, 0, 1],
        [2, 0, 0, 2, 0, 0],
        [3, 1, 1],
        "mmops::gather_rows: the plan does not fit index: it was made of other keys, or its capacity dropped some",
    ),
    "kIndex": Fault(
        lambda x, index: mm.index_put(x, [index], x, accumulate=True),
        [0, -4, 0],
        [0, -1, 0],
        [5, 2, 5],
        "mmops::index_put: index -4 is out of range for size 3",
    ),
    "kOffset": Fault(
        mm.segment_reduce, [0, 1, 4], [0, 1, 3], [1, 5], "mmops::segment_reduce: offset 4 is outside 0..3"
    ),
    "kOffsetOrder": Fault(
        mm.segment_reduce,
        [0, 2, 1],
        [0, 2, 3],
        [3, 3],
        "mmops::segment_reduce: offsets decrease, from 2 to 1",
    ),
    "kGroupSize": Fault(
        lambda x, plan: by_plan(mm.split_rows, [2, 1])(x, plan)[0],
        [*PLAN[:6], 0, 3, 3],
        PLAN,
        [2, 3],
        "mmops::split_rows: a group has 3 rows, but its part holds 2",
    ),
    "kMaskCount": Fault(
        lambda x, mask: mm.masked_scatter_rows(x, mask, x[:2]),
        [False, False, True],
        [False, True, True],
        [1, 1, 2],
        "mmops::masked_scatter_rows: the mask has 1 true entries, but 2 are needed",
    ),
    "kMaskOverflow": Fault(
        lambda x, mask: mm.masked_select_rows(x, mask, 2),
        [True, True, True],
        [False, False, True],
        [3, 0],
        "mmops::masked_select_rows: the mask has 3 true entries, but size is 2",
    ),
    "kBinCount": Fault(
        lambda x, bins: mm.grouped_scatter_add(x[:1], x, bins[None, :1], bins[None, None, 1:]),
        [3, 1, 2],
        [2, 1, 2],
        [6],
        "mmops::grouped_scatter_add: count 3 is outside 0..2",
    ),
    "kGrid": Fault(
        lambda x, grid: mm.patch_positions(grid[None], 4)[:, 1],
        [1, 2, 3],
        [1, 2, 2],
        [0, 1, 0, 1],
        "mmops::patch_positions: grid 0 must have sizes from 1 to 65,535, and its height and width must be multiples of 2; a video must also have enough frames to merge",
    ),
    "kGridTotal": Fault(
        lambda x, grid: mm.frame_offsets(grid[None], 2),
        [3, 2, 2],
        [2, 2, 2],
        [0, 4, 8],
        "mmops::frame_offsets: the grids make 3, but the size given is 2",
    ),
    "kGridTokens": Fault(
        lambda x, values: mm.mrope_positions(values[None, :3], values[None, 3:])[0][2, 0],
        [0, 1, 0, 1, 2, 4],
        [0, 1, 1, 1, 2, 4],
        [0, 1, 2],
        "mmops::mrope_positions: the image or video tokens do not match their grids, at flat position 1",
    ),
    "kLength": Fault(
        lambda x, offsets: attend(x, offsets, 2),
        [0, 0, 3],
        [0, 1, 3],
        [1, 2.5, 2.5],
        "mmops::varlen_attention: a sequence has 3 rows, but max_length is 2",
    ),
    "kBrokenSpan": Fault(
        lambda x, values: attend(x, values[:2], 3, causal=True, window=1, spans=values[2:]),
        [0, 3, 4, -1, 4],
        [0, 3, -1, 4, 4],
        [1, 2.5, 2.5],
        "mmops::varlen_attention: span 4 is not one run of tokens in the sequence that starts at row 0",
    ),
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


def test_every_kind_of_fault_is_listed():
    header = (Path(__file__).parents[2] / "csrc/common/base/faults.h").read_text()
    assert re.findall(r"^  (k\w+),", header, re.MULTILINE) == list(FAULTS)


@each_fault
def test_a_call_works_after_a_fault(fault, device):
    for _ in range(2):
        assert fault_of(fault.call, *fault.arguments(fault.bad, device)) == fault.message
        assert fault.call(*fault.arguments(fault.good, device)).tolist() == fault.result


@each_fault
@pytest.mark.caching_allocator
def test_a_replay_works_after_a_fault(fault, cuda):
    x, values = fault.arguments(fault.good, cuda)
    graph, out = capture(lambda: fault.call(x, values))
    for _ in range(2):
        values.copy_(torch.tensor(fault.bad))
        assert fault_of(graph.replay) == fault.message
        values.copy_(torch.tensor(fault.good))
        graph.replay()
        assert out.tolist() == fault.call(x, values).tolist() == fault.result


class Client:
    """One thread's requests, on data and a stream of its own. It never waits for the device until the end."""

    def __init__(self, device, seed):
        self.rng, self.raised = random.Random(seed), []
        self.stream = torch.cuda.Stream() if device == "cuda" else None
        self.faulty = [(fault.call, fault.arguments(fault.bad, device)) for fault in FAULTS.values()]
        self.requests = []
        for entry in ENTRIES:
            n = self.rng.choices([9, 300, 4500], [4, 4, 1])[0]
            args = entry.sample(Maker(device, n=n, row=(4,), seed=seed))
            results = entry.pure(*args)
            entry.check(results, entry.expected(args))
            self.requests.append((entry, args, results))
        self.wrong = torch.zeros(len(ENTRIES), dtype=torch.int64, device=device)

    def call(self, function, args):
        """A call that raises an earlier fault, which may be any thread's, has done nothing: try it again."""
        while True:
            try:
                return function(*args)
            except IndexError as error:
                message, is_earlier, _ = str(error).partition(". This fault is from an earlier call")
                self.raised.append(message)
                if not is_earlier:
                    return None

    def serve(self):
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            for count in range(1, CALLS // THREADS + 1):
                if count % FAULT_EVERY == 0:
                    self.call(*self.rng.choice(self.faulty))
                    continue
                i = self.rng.randrange(len(ENTRIES))
                entry, args, expected = self.requests[i]
                for got, want in zip(self.call(entry.pure, args), expected, strict=True):
                    self.wrong[i].add_((got != want).sum())


def allocated_bytes(device):
    gc.collect()
    if device == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # it keeps one for each thread and stream
    return torch.cuda.memory_allocated()


@pytest.mark.caching_allocator
def test_many_threads_with_some_faulty_calls(device):
    clients = [Client(device, seed) for seed in range(THREADS)]
    mm.check_errors()  # which also waits for the samples
    allocated = allocated_bytes(device)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(Client.serve, clients))
    clients[0].call(mm.check_errors, ())

    assert allocated_bytes(device) == allocated
    wrong = sum(client.wrong for client in clients).tolist()
    assert not [str(entry) for entry, count in zip(ENTRIES, wrong, strict=True) if count]
    raised = [message for client in clients for message in client.raised]
    assert set(raised) <= {fault.message for fault in FAULTS.values()}
    # CUDA drops a fault that comes while another waits to be raised.
    assert (1 if device == "cuda" else CALLS // FAULT_EVERY) <= len(raised) <= CALLS // FAULT_EVERY
