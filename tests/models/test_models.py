"""Each supported model, patched, against stock."""

import copy
import gc
import inspect
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch

import torch_mmops
from torch_mmops.transformers import patch, report, unpatch

import tiny_models
from helpers import OpNames, no_sync, run_python
from tiny_models import (
    ERNIE,
    IMAGE,
    NAMES,
    assert_same_step,
    generate,
    is_lenient,
    state_of,
    stock_and_patched,
    train_step,
    with_gradients,
    with_spare_features,
)

each_model = pytest.mark.parametrize("name", NAMES)
IDEFICS = "idefics3", "smolvlm"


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
    assert ("mmops::combine" if is_lenient(name) else "mmops::masked_scatter_rows") in ops
    assert ("mmops::permute" in ops) == (name in (*IDEFICS, "internvl"))
    assert ("mmops::_experts" in ops) == name.endswith("moe")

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
    if name == "idefics3" and is_lenient(name) and not surplus:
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


@pytest.mark.parametrize("name", IDEFICS)
def test_features_may_be_left_over(name, device):
    stock, patched = stock_and_patched(name, device)
    if not is_lenient(name):
        pytest.skip("this transformers counts them")
    assert_same_step(stock, patched, with_spare_features(name, device))


@pytest.mark.parametrize("name", ["qwen3_vl", "llava", "idefics3", "smolvlm", "internvl"])
def test_the_merge_makes_no_sync(name, device):
    """The tower and the language model's masks have syncs of their own, so they are taken out."""
    model = tiny_models.model(name, device, torch.bfloat16).model
    patch(model, only="merge")  # another patch of its forward would stand back for the override below
    batch = tiny_models.batch(name, device, torch.bfloat16, video=False)
    images = {key: value for key, value in batch.items() if key in ("pixel_values", "image_grid_thw")}
    features = model.get_image_features(**images, return_dict=True)
    model.get_image_features = lambda *args, **kwargs: features
    rows, length = batch["input_ids"].shape
    positions = torch.arange(length, device=device).expand(rows, -1)
    mask = torch.ones(rows, 1, length, length, dtype=torch.bool, device=device).tril()
    with no_sync() if mask.is_cuda else nullcontext(), OpNames() as seen:
        out = model(batch["input_ids"], attention_mask=mask, position_ids=positions, **images)
        out.last_hidden_state.sum().backward()
    assert {"mmops::masked_scatter_rows", "mmops::combine"} & seen.names
    assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_scatter"} & seen.names
    assert model.get_input_embeddings().weight.grad.any()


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
    ("override", "reason"),
    [
        (lambda self, x: x, "its _deepstack_process has other parameters than ours"),
        (
            lambda self, hidden_states, visual_pos_masks, visual_embeds: hidden_states,
            "are not those of a merge",
        ),
    ],
)
def test_a_patch_point_that_differs_is_left_and_the_rest_applies(override, reason):
    model = tiny_models.model("qwen3_vl", "cpu")
    decoder = model.model.language_model
    decoder.__class__ = type("Custom", (type(decoder),), {"_deepstack_process": override})
    patch(model)
    assert report(model).patched["merge"] == ["model"]
    assert reason in report(model).left["merge"]["model.language_model"]


def test_an_override_is_not_lost():
    stock = tiny_models.model("internvl", "cpu")
    shuffle = type(stock.model).pixel_shuffle
    override = lambda self, vision_features, scale_factor=0.5: -shuffle(self, vision_features, scale_factor)  # noqa: E731
    stock.model.__class__ = type("Custom", (type(stock.model),), {"pixel_shuffle": override})
    patch(patched := copy.deepcopy(stock))
    assert report(patched).left["vision"] == {"model": "its results are not those of a pixel shuffle"}
    assert_same_step(stock, patched, tiny_models.batch("internvl", "cpu"))


def test_nothing_to_patch():
    with pytest.raises(ValueError, match="nothing to patch in Linear; the kinds are merge, "):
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


def test_only_a_fault_of_the_merge_is_blamed_on_the_features(device):
    model, batch = stock_and_patched("llava", device)[1], tiny_models.batch("llava", device)

    def misuse(_, args, output):
        torch_mmops.gather_rows(torch.ones(2, 1, device=device), torch.tensor([2], device=device))
        torch_mmops.check_errors()

    model.model.language_model.register_forward_hook(misuse)
    with pytest.raises(IndexError, match=r"^mmops::gather_rows"):
        model(**batch)
