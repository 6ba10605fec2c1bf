"""The short way from Python to the dispatcher must be `torch.ops`, only quicker."""

import cProfile
import pstats

import pytest
import torch
from torch.overrides import TorchFunctionMode

import torch_mmops as mm

from table import each_entry
from table.entry import Maker

OPS = torch.ops.mmops


@each_entry
def test_a_plain_call_runs_no_python_of_torch_ops(entry):
    args = entry.sample(Maker("cpu"))
    with cProfile.Profile() as profile:
        entry.function(*args)
    assert not [name for file, _, name in pstats.Stats(profile).stats if file.endswith("torch/_ops.py")]


def test_modes_subclasses_and_tracers_see_the_op_itself():
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)

    x, special = torch.ones(2), torch.ones(2).as_subclass(Subclass)
    with Mode():
        mm.rms_norm(x)
    mm.rms_norm(x, special)
    mm.stack([x, special])
    traced = torch.fx.symbolic_trace(lambda x: mm.rms_norm(x))
    seen += [node.target for node in traced.graph.nodes if node.op == "call_function"]
    assert seen == [OPS.rms_norm, OPS.rms_norm, OPS.stack, OPS.rms_norm]


def test_other_spellings_of_arguments_work():
    x = torch.randn(2, 3)
    expected = mm.rms_norm(x, None, 1.0)
    for out in OPS.rms_norm(x, eps=1.0), OPS.rms_norm(x, None, 1), OPS.rms_norm.default(x, None, 1.0):
        assert torch.equal(out, expected)
    assert torch.equal(OPS.permute(x, torch.Size([1, 0])), x.T)


@pytest.mark.parametrize("args", [(), (1,), (torch.ones(1), None, "a"), (torch.ones(1), None, 1.0, 0.0, 0.0)])
def test_wrong_arguments_get_torchs_error(args):
    with pytest.raises(RuntimeError, match=r"mmops::rms_norm\(\)"):
        OPS.rms_norm(*args)


def test_an_integer_that_overflows_is_refused():
    with pytest.raises(RuntimeError, match="num_groups"):
        OPS.route_plan(torch.zeros(1, dtype=torch.long), 2**64 + 1)


def test_an_op_that_returns_no_tensor():
    assert OPS._plan_copy([4, 5], [1, 4], 4) == OPS._plan_copy.default([4, 5], [1, 4], 4)
