"""What users wrote against the first release, or stored with it, still works. record_format.py made format1/."""

import gzip
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import tiny_models
from helpers import needs_script, stored_schemas
from system.record_format import PICKLED_MODELS, public_parameters
from table.entry import data_of, gradients, with_grad

FOLDER = Path(__file__).parent / "format1"
API = json.loads((FOLDER / "api.json").read_text())


def read(name):
    return gzip.decompress((FOLDER / f"{name}.gz").read_bytes())


PROGRAMS = torch.load(io.BytesIO(read("programs.pt")), weights_only=False)
each_program = pytest.mark.parametrize("stored", PROGRAMS.values(), ids=list(PROGRAMS))


def test_functions_only_gain_optional_parameters():
    functions = public_parameters()
    for name, old in API["functions"].items():
        assert functions[name][: len(old)] == old
        assert all("=" in parameter for parameter in functions[name][len(old) :]), name


def test_schemas_only_gain_optional_arguments():
    current = {schema.name: schema for schema in map(torch._C.parse_schema, stored_schemas())}
    for old in map(torch._C.parse_schema, API["schemas"]):
        assert current[old.name].is_backward_compatible_with(old), old


def check(stored, function):
    args = with_grad(stored["args"])
    results = tree_leaves(function(*args))
    torch.testing.assert_close(results, stored["results"])
    torch.testing.assert_close(gradients(results, args) if data_of(args) else (), stored["gradients"])


@needs_script
@each_program
def test_a_scripted_program(stored):
    scripted = torch.jit.load(io.BytesIO(stored["scripted"]))

    def pure(*args):
        args = [arg.clone() if i in stored["writes"] else arg for i, arg in enumerate(args)]
        results = scripted(*args)
        return [args[i] for i in stored["writes"]] or results

    check(stored, pure)


@each_program
def test_an_exported_program(stored):
    check(stored, torch.export.load(io.BytesIO(stored["exported"])).module())


@pytest.mark.parametrize("name", [name for name, stored in PROGRAMS.items() if stored["gradients"]])
def test_an_exported_backward(name):
    stored = PROGRAMS[name]
    program = torch.export.load(io.BytesIO(stored["exported with backward"])).module()
    torch.testing.assert_close(program(*data_of(stored["args"])), [*stored["results"], *stored["gradients"]])


@pytest.mark.skipif(
    not transformers.__version__.startswith("5.17."), reason="a model's pickle needs the release that made it"
)
@pytest.mark.parametrize("name", PICKLED_MODELS)
def test_a_pickled_model(name):
    stock, fresh = tiny_models.stock_and_patched(name, "cpu")
    model = pickle.loads(read(f"{name}.pickle"))
    model.to_empty(device="cpu").tie_weights()
    for ours, theirs in zip(*([*m.parameters(), *m.buffers()] for m in (model, stock)), strict=True):
        ours.detach().copy_(theirs)
    assert tiny_models.state_of(model) == tiny_models.state_of(fresh)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    tiny_models.assert_same_step(stock, model, tiny_models.batch(name, "cpu"))
