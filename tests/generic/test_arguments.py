"""Every op on tensors that it cannot take."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

import torch_mmops as mm

from helpers import message_of
from table import each_entry
from table.entry import Maker


def shrunk(tensor, kept):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(int(kept * tensor.nbytes))
    return tensor


SPOILERS = {
    "freed": (lambda t: shrunk(t, 0), "the storage of {} to hold"),
    "shrunk": (lambda t: shrunk(t, 0.5), "the storage of {} to hold"),
    "none": (lambda t: None, "{} to be a tensor, but it is None"),
    "quantized": (
        lambda t: torch.quantize_per_tensor(t.float(), 1, 0, torch.qint8),
        "{} not to be quantized",
    ),
    "sparse": (lambda t: t.to_sparse(), "{} to be dense"),
}
# The parts of a plan that an op does not look at.
UNUSED = {
    mm.dispatch: ["offsets"],
    mm.combine: ["offsets"],
    mm.gather_rows: ["slot"],
    mm.segment_reduce: ["source", "offsets"],
}


@each_entry
@pytest.mark.parametrize("kind", SPOILERS)
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_the_error_names_the_argument(entry, kind, device):
    spoil, expected = SPOILERS[kind]
    parameters = list(inspect.signature(entry.function).parameters.values())
    paths, spec = tree_flatten_with_path(entry.sample(Maker(device)))
    leaves, tried = [leaf for _, leaf in paths], 0
    for i, ((position, *within), leaf) in enumerate(paths):
        parameter = parameters[position.idx]
        if not torch.is_tensor(leaf) or (kind == "none" and "None" in str(parameter.annotation)):
            continue
        if kind == "none" and "list" in str(parameter.annotation):  # the dispatcher refuses this itself
            assert f"'{parameter.name}'" in message_of(
                entry.function, *tree_unflatten([*leaves[:i], None, *leaves[i + 1 :]], spec)
            )
            tried += 1
            continue
        name = (
            getattr(within[0], "name", None) or f"{parameter.name}{within[0]}" if within else parameter.name
        )
        if within and name in UNUSED.get(entry.function, ()):
            continue
        args = tree_unflatten([*leaves[:i], spoil(leaf), *leaves[i + 1 :]], spec)
        assert f"mmops::{entry.function.__name__}: expected {expected.format(name)}" in message_of(
            entry.function, *args
        )
        tried += 1
    assert tried


def test_a_freed_tensor_is_not_promoted(device):
    tensors = [torch.ones(4, device=device), shrunk(torch.ones(4, device=device).half(), 0)]
    assert "expected the storage of tensors[1] to hold 8 bytes, but it holds 0" in message_of(
        mm.stack, tensors
    )
