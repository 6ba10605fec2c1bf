"""Each supported model, patched, against stock."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch

import torch_mmops
from torch_mmops.transformers import patch, unpatch

import tiny_models
from helpers import OpNames, no_sync, run_python
from tiny_models import (
    ERNIE,
    GRIDDED,
    IMAGE,
    NAMES,
    assert_same_step,
    generate,
    state_of,
    stock_and_patched,
    train_step,
    with_gradients,
)

each_model = pytest.mark.parametrize("name", NAMES)
LENIENT = "idefics3", "smolvlm"  # they allow features to be left over


def miscounted(batch, surplus):
    """With one placeholder too many, or one too few."""
    ids = batch["input_ids"].clone()
    ids[0, -2 if surplus else 11] = IMAGE if surplus else 3
    return batch | {"input_ids": ids}


@each_model
def test_logits_gradients_and_generated_tokens_are_stock(name, device):
    stock, patched = stock_and_patched(name, device)
    batch = tiny_models.batch(name, device)
    assert_same_step(stock, patched, batch)
    assert_same_step(stock, patched, tiny_models.batch(name, device, images=False))
    assert torch.equal(generate(patched, batch), generate(stock, batch))


@each_model
def test_our_ops_run_until_unpatch(name, device):
    def ops_and_results(model):
        with OpNames() as seen:
            return seen.names, train_step(model, tiny_models.batch(name, device, video=False))

    stock, patched = stock_and_patched(name, device)
    ops, _ = ops_and_results(patched)
    assert "aten::masked_scatter" not in ops
    assert ("mmops::combine" if name in LENIENT else "mmops::masked_scatter_rows") in ops
    assert ("mmops::permute" in ops) == (name in (*LENIENT, "internvl"))
    assert ("mmops::dispatch" in ops) >= name.endswith("moe")

    unpatch(patched)
    (ops, results), (stock_ops, expected) = ops_and_results(patched), ops_and_results(stock)
    assert ops == stock_ops
    assert state_of(patched) == state_of(stock)
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("name", ["qwen3_vl", "llava", "idefics3"])
def test_embeddings_in_place_of_ids(name, device):
    stock, patched = stock_and_patched(name, device)
    batch = tiny_models.batch(name, device)
    batch["inputs_embeds"] = stock.get_input_embeddings()(batch.pop("input_ids")).detach()
    assert_same_step(stock, patched, batch)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "internvl", "idefics3"])
def test_autocast_and_checkpointing(name, device):
    models = stock_and_patched(name, device, text={"num_experts_per_tok": 8})  # rounding cannot tip a router
    models[1].gradient_checkpointing_enable()
    with torch.autocast(device, torch.bfloat16):
        outs = [model(**tiny_models.batch(name, device), use_cache=False) for model in models]
    stock, patched = (
        torch.cat([t.flatten() for t in with_gradients(model, out.logits, out.loss)[1:]])
        for model, out in zip(models, outs, strict=True)
    )
    assert outs[0].logits.dtype == outs[1].logits.dtype
    assert (patched - stock).norm() < 0.03 * stock.norm()


@pytest.mark.parametrize("surplus", [True, False], ids=["more-tokens", "fewer-tokens"])
@each_model
def test_a_count_mismatch_fails_its_own_request_only(name, surplus, device):
    stock, patched = stock_and_patched(name, device)
    batch = tiny_models.batch(name, device, video=False)
    bad = miscounted(batch, surplus)
    if name == "idefics3" and not surplus:
        assert torch.equal(generate(patched, bad), generate(stock, bad))
        return
    with pytest.raises(IndexError, match="mmops::"):
        generate(patched, bad)
    assert torch.equal(generate(patched, batch), generate(stock, batch))
    with pytest.raises(IndexError, match="mmops::"):
        patched(**bad)
        torch_mmops.check_errors()


def test_a_mismatch_names_both_counts(device):
    with pytest.raises(IndexError, match=r"do not match their placeholder tokens.* 33 true entries, but 32"):
        generate(stock_and_patched("llava", device)[1], miscounted(tiny_models.batch("llava", device), True))


def test_forward_polls_for_its_fault(cuda):
    model, batch = stock_and_patched("llava", cuda)[1], tiny_models.batch("llava", cuda)
    model.model.language_model.register_forward_hook(lambda *_: torch.cuda.synchronize())  # the GPU keeps up
    with pytest.raises(IndexError, match="do not match their placeholder tokens"):
        model(**miscounted(batch, True))
    assert model(**batch).loss.isfinite()


@pytest.mark.parametrize("name", LENIENT)
def test_features_may_be_left_over(name, device):
    stock, patched = stock_and_patched(name, device)
    pixels = tiny_models.batch(name, device)["pixel_values"]
    assert_same_step(stock, patched, tiny_models.batch(name, device, images=False) | {"pixel_values": pixels})


@each_model
def test_what_is_replaced_makes_no_sync(name, cuda):
    model = stock_and_patched(name, cuda, torch.bfloat16)[1].model
    ids = tiny_models.batch(name, cuda)["input_ids"]
    data = lambda *shape: torch.randn(shape, device=cuda, dtype=torch.bfloat16, requires_grad=True)  # noqa: E731
    embeds, features = data(*ids.shape, 64), data(2, int((ids == IMAGE).sum()) // 2, 64)
    with no_sync():
        if name in LENIENT:
            out = model.inputs_merger(ids, embeds, model.connector(data(2, 16, 16)))
        else:
            mask = model.get_placeholder_mask(ids, embeds, features)
            out = embeds.masked_scatter(mask[0] if name in GRIDDED else mask, features)
        if name.startswith("qwen3"):
            out = model.language_model._deepstack_process(out, ids == IMAGE, features.flatten(0, 1))
            out = model.language_model.layers[0].mlp(out)
        if name == "internvl":
            out = out + model.pixel_shuffle(data(2, 4, 4, 16)).sum()
        out.sum().backward()
    assert embeds.grad.any()


def test_compiles_into_one_graph(device):
    stock, patched = stock_and_patched("llava", device)
    batch = tiny_models.batch("llava", device)
    patched(**batch)  # transformers installs its own hooks on the first call, under a lock
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(stock, patched, batch)


def test_exports(device):
    stock, patched = stock_and_patched("internvl", device)
    batch = tiny_models.batch("internvl", device) | {"use_cache": False}
    program = torch.export.export(patched.eval(), (), batch)
    assert "mmops.masked_scatter_rows" in program.graph_module.code
    torch.testing.assert_close(program.module()(**batch).logits, stock.eval()(**batch).logits)


@pytest.mark.parametrize("name", [ERNIE, "qwen3_vl_moe"])
def test_patch_is_local_copyable_and_reversible(name):
    model, other = tiny_models.model(name, "cpu"), tiny_models.model(name, "cpu")
    keys, pristine, batch = list(model.state_dict()), state_of(other), tiny_models.batch(name, "cpu")
    assert {"", "model", "model.language_model"} < set(patch(model))
    assert patch(model) == []
    assert list(model.state_dict()) == keys
    assert state_of(other) == pristine

    for duplicate in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert patch(duplicate) == []
        assert list(map(type, duplicate.modules())) == list(map(type, model.modules()))
        assert torch.equal(generate(duplicate, batch), generate(model, batch))
        unpatch(duplicate)
        assert state_of(duplicate) == pristine != state_of(model)


@pytest.mark.parametrize(
    ("method", "stand_in", "reason"),
    [
        ("_deepstack_process", None, "it has no method _deepstack_process"),
        ("_deepstack_process", lambda self, x: x, r"_deepstack_process takes \(x\) rather than"),
        ("forward", lambda self, x: x, "its forward does not use _deepstack_process"),
    ],
)
def test_a_missing_patch_point_changes_nothing(method, stand_in, reason, monkeypatch):
    model = tiny_models.model("qwen3_vl", "cpu")
    before, cls = state_of(model), type(model.model.language_model)
    monkeypatch.setattr(cls, method, stand_in) if stand_in else monkeypatch.delattr(cls, method)
    with pytest.raises(RuntimeError, match=rf"cannot patch Qwen3VLTextModel of transformers 5\S+: {reason}"):
        patch(model)
    assert state_of(model) == before


def test_an_override_is_not_lost():
    model = tiny_models.model("internvl", "cpu").model
    model.__class__ = type("Custom", (type(model),), {"pixel_shuffle": lambda self, x: x})
    with pytest.raises(RuntimeError, match="Custom overrides pixel_shuffle"):
        patch(model)


def test_nothing_to_patch():
    with pytest.raises(ValueError, match=r"nothing to patch in Linear; supported modules: .*LlavaModel"):
        patch(torch.nn.Linear(1, 1))


@pytest.mark.slow
def test_the_package_does_not_import_transformers():
    code = "import sys, torch_mmops; print('transformers' in sys.modules, torch_mmops.transformers.patch.__name__)"
    assert run_python(code) == "False patch\n"


@each_model
def test_a_model_is_freed_without_the_collector(name):
    model = stock_and_patched(name, "cpu")[1]
    generate(model, tiny_models.batch(name, "cpu"))
    gc.disable()
    try:
        parameters = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(parameter() is not None for parameter in parameters)
    finally:
        gc.enable()


@each_model
def test_names_and_signatures_are_stock(name, tmp_path):
    def looks(model):
        methods = [model.generate, *(module.forward for module in model.modules())]
        return [str(type(module)) for module in model.modules()], list(map(inspect.signature, methods))

    stock, patched = stock_and_patched(name, "cpu")
    assert looks(patched) == looks(stock)
    patched.save_pretrained(tmp_path)
    assert patched.config.architectures == [type(stock).__name__]
    assert state_of(type(patched).from_pretrained(tmp_path))[0][0] is type(stock)
