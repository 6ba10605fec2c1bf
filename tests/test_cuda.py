"""Every op on streams and in CUDA graphs."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from helpers import capture, no_sync
from op_table import each_entry
from op_table.entry import Maker, gradients, with_grad


def forward_and_backward(entry, args):
    args = with_grad(args)
    results = entry.pure(*args)
    return results, gradients(results, args) if entry.differentiable else ()


def refill(args, new_args):
    for old, new in zip(tree_leaves(args), tree_leaves(new_args), strict=True):
        if torch.is_tensor(old):
            old.copy_(new)


@each_entry
def test_no_sync(entry, cuda):
    args = entry.sample(Maker(cuda))
    with no_sync():
        results, _ = forward_and_backward(entry, args)
    entry.check(results, entry.expected(args))


@each_entry
@pytest.mark.caching_allocator
def test_graph_replays_with_new_inputs(entry, cuda):
    args = entry.sample(Maker(cuda, n=300))
    graph, (results, grads) = capture(lambda: forward_and_backward(entry, args))
    for seed in 1, 2:
        new_args = entry.sample(Maker(cuda, n=300, seed=seed))
        _, expected_grads = forward_and_backward(entry, new_args)
        refill(args, new_args)
        graph.replay()
        entry.check(results, entry.expected(new_args))
        torch.testing.assert_close(grads, expected_grads, rtol=0, atol=0)


@each_entry
def test_runs_on_the_current_stream(entry, cuda):
    args, new_args = (entry.sample(Maker(cuda, seed=seed)) for seed in (0, 1))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        refill(args, new_args)
        results = entry.run(args)
    torch.cuda.synchronize()
    entry.check(results, entry.expected(new_args))
