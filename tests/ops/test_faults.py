"""When and where a fault is raised, and what it leaves behind."""

import pytest
import torch

import torch_mmops as mm

from helpers import capture, run_python


def gather(index, device):
    return mm.gather_rows(torch.ones(2, 4, device=device), torch.as_tensor(index, device=device))


def test_on_the_cpu_nothing_is_changed():
    x, ones = torch.zeros(5000, 8), torch.ones(5000, 8)
    index, types = torch.arange(1, 5001), torch.zeros(5000).int()  # only the last index is bad
    for call in (
        lambda: mm.masked_scatter_rows_(x, types == 0, ones[1:]),
        lambda: mm.masked_scatter_rows_(x, types == 0, ones[1:], True),
        lambda: mm.text_image_gather_scatter(ones, x, x[:0], types, index, index, True),
        lambda: mm.text_image_gather_scatter(x, ones, ones, types, index, index, False),
        lambda: mm.grouped_scatter_add_(x, ones, types[None] + 1, index.view(1, -1, 1)),
        lambda: mm.index_put_(x, [index], ones),
        lambda: mm.index_put_(x, [index], ones, True),
        lambda: mm.index_put_(x.view(torch.bfloat16), [index], ones.view(torch.bfloat16), True),
    ):
        with pytest.raises(IndexError):
            call()
        assert not x.any()


def test_check_errors_does_nothing_for_the_cpu():
    assert mm.check_errors("cpu") is None


def test_a_bad_read_gives_zero_and_is_raised_once(cuda):
    assert gather([0, 7, 1], cuda)[:, 0].tolist() == [1, 0, 1]
    with pytest.raises(IndexError, match=r"mmops::gather_rows: index 7 is out of range for size 2"):
        mm.check_errors(cuda)
    mm.check_errors(0)
    assert gather([0], cuda).sum() == 4


def test_a_bad_write_is_dropped(cuda):
    buffer = torch.zeros(4, 4, device=cuda)
    mm.index_put_(buffer[1:3], [torch.tensor([2, 0], device=cuda)], buffer.new_ones(()))
    assert buffer[:, 0].tolist() == [0, 1, 0, 0]
    with pytest.raises(IndexError, match="index 2"):
        mm.check_errors()


def test_the_next_call_raises_it_and_does_no_work(cuda):
    x, mask = torch.zeros(1, 4, device=cuda), torch.ones(1, dtype=torch.bool, device=cuda)
    gather([7], cuda)
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match=r"gather_rows: index 7.*an earlier call.*another thread"):
        mm.masked_scatter_rows_(x, mask, x + 1)
    assert not x.any()
    assert mm.masked_scatter_rows_(x, mask, x + 1).all()


@pytest.mark.caching_allocator
def test_the_first_of_many_faults_is_kept(cuda):
    x, first, second = (
        torch.ones(2, 4, device=cuda),
        *(torch.full((100_000,), i, device=cuda) for i in (7, 8)),
    )
    mm.gather_rows(x, first * 0)
    torch.cuda._sleep(200_000_000)  # both are queued before either runs
    mm.gather_rows(x, first)
    mm.gather_rows(x, second)
    with pytest.raises(IndexError, match="index 7"):
        mm.check_errors()


@pytest.mark.caching_allocator
def test_every_faulty_replay_is_reported(cuda):
    x, index = torch.ones(2, 4, device=cuda), torch.zeros(1, dtype=torch.int64, device=cuda)
    graph, out = capture(lambda: mm.gather_rows(x, index))
    for bad in 5, 6:
        index.fill_(bad)
        graph.replay()
        with pytest.raises(IndexError, match=f"index {bad}"):
            mm.check_errors()
    index.fill_(1)
    graph.replay()
    assert out.all()


@pytest.mark.caching_allocator
def test_nothing_is_raised_during_capture(cuda):
    x, index = torch.ones(2, 4, device=cuda), torch.zeros(1, dtype=torch.int64, device=cuda)
    gather([7], cuda)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        mm.gather_rows(x, index)
        mm.check_errors()
    with pytest.raises(IndexError, match="index 7"):
        mm.check_errors()


@pytest.mark.slow
def test_blocking_launches_raise_in_the_faulty_call(cuda):
    printed = run_python(
        """
        import torch, torch_mmops as mm
        try:
            mm.route_plan(torch.tensor([3], device="cuda"), 2)
        except IndexError as error:
            print(error)
        """,
        CUDA_LAUNCH_BLOCKING="1",
    )
    assert printed == "mmops::route_plan: key 3 is out of range for 2 groups\n"


@pytest.mark.slow
def test_the_first_call_may_be_captured(cuda):
    printed = run_python(
        """
        import torch, torch_mmops as mm
        keys, graph = torch.tensor([1, 0], device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            plan = mm.route_plan(keys, 2)
        graph.replay()
        print(plan.slot.tolist())
        """
    )
    assert printed == "[1, 0]\n"
