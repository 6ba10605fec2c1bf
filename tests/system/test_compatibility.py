"""What users wrote against a release, or stored with it, still works. record_format.py made each format*/."""

import gzip
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

from torch_mmops.transformers import patch, report

import tiny_models
from helpers import needs_script, stored_schemas
from system.record_format import stock_and_patched, stored_parameters
from table.entry import data_of, gradients, with_grad

FOLDERS = sorted(Path(__file__).parent.glob("format*"))
APIS = {folder.name: json.loads((folder / "api.json").read_text()) for folder in FOLDERS}


def read(path):
    return gzip.decompress(path.read_bytes())


PROGRAMS = {
    f"{folder.name}-{name}": stored
    for folder in FOLDERS
    for name, stored in torch.load(io.BytesIO(read(folder / "programs.pt.gz")), weights_only=False).items()
}
PICKLES = [path for folder in FOLDERS for path in sorted(folder.glob("*.pickle.gz"))]
each_api = pytest.mark.parametrize("api", APIS.values(), ids=list(APIS))
each_program = pytest.mark.parametrize("stored", PROGRAMS.values(), ids=list(PROGRAMS))


@each_api
def test_functions_only_gain_optional_parameters(api):
    functions = stored_parameters()
    for name, old in api["functions"].items():
        if name.startswith("torch_mmops."):  # a private recipe that format 2's pickles name
            continue
        assert functions[name][: len(old)] == old
        assert all("=" in parameter for parameter in functions[name][len(old) :]), name


@each_api
def test_schemas_only_gain_optional_arguments(api):
    current = {schema.name: schema for schema in map(torch._C.parse_schema, stored_schemas())}
    for old in map(torch._C.parse_schema, api["schemas"]):
        assert current[old.name].is_backward_compatible_with(old), old


def check(stored, function):
    args = with_grad(stored["args"]) if stored["gradients"] else stored["args"]
    results = tree_leaves(function(*args))
    torch.testing.assert_close(results, stored["results"])
    torch.testing.assert_close(gradients(results, args) if stored["gradients"] else (), stored["gradients"])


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


# A format 2 pickle holds each module's own patches. These classes have gained a kind since, and load without it.
GAINED_SINCE = {
    "format2": {"LayerNorm", "CLIPAttention", "SiglipAttention", "Gemma3Attention", "Gemma3TextModel"}
    | {"InternVLVisionMLP", "LlavaMultiModalProjector", "Conv2d"}
    | {f"{model}VisionAttention" for model in ("Idefics3", "InternVL", "SmolVLM")}
}


@pytest.mark.skipif(
    not transformers.__version__.startswith("5.17."), reason="a model's pickle needs the release that made it"
)
@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_pickled_model(path):
    name, has_options, _ = (stem := path.name.split(".")[0]).partition("+")
    stock, fresh = stock_and_patched(stem, "cpu")
    model = pickle.loads(read(path))
    model.to_empty(device="cpu").tie_weights()
    for ours, theirs in zip(*([*m.parameters(), *m.buffers()] for m in (model, stock)), strict=True):
        ours.detach().copy_(theirs)
    ours, today = report(model).patched, report(fresh).patched
    if path.parent.name == "format2":  # no class had this kind then
        del today["generate"]
    differing = {stock.get_submodule(part) for kind in today for part in {*ours[kind]} ^ {*today[kind]}}
    assert {type(part).__name__ for part in differing} <= GAINED_SINCE.get(path.parent.name, set())
    again = pickle.loads(pickle.dumps(model))  # in today's format
    assert report(again).patched == ours
    patch(again, skip_padding=bool(has_options), skip_logits=bool(has_options))
    assert tiny_models.state_of(again) == tiny_models.state_of(fresh)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    tiny_models.assert_same_step(fresh if has_options else stock, model, tiny_models.batch(name, "cpu"))
