"""The patch beside tools that offload, adapt, replicate or quantize a model, applied before them and after."""

import copy
import warnings
from types import MethodType

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize
from transformers.integrations import finegrained_fp8

from torch_mmops.transformers import patch, unpatch

import tiny_models
from helpers import OpNames
from tiny_models import (
    ERNIE,
    MOE,
    ORDERS,
    assert_same_step,
    banks_of,
    generate,
    is_ours,
    stock_and_patched,
    with_lora,
    wrapped,
)

each_moe = pytest.mark.parametrize("name", MOE)
each_order = pytest.mark.parametrize("order", ORDERS)


def offload_layer(model, where, folder, device):
    """As `from_pretrained` does with a device map that names one layer."""
    layer = "model.language_model.layers.1"
    parents = "", "model", "model.language_model", "model.language_model.layers"
    if not hasattr(model.model, "language_model"):
        layer, *parents = (name.replace("language", "text") for name in (layer, *parents))
    parts = [
        name
        for name, _ in model.named_modules()
        if name.rpartition(".")[0] in parents and name not in parents
    ]
    device_map = dict.fromkeys(parts, 0 if device == "cuda" else device) | {layer: where}
    return accelerate.dispatch_model(model, device_map, offload_dir=str(folder))


@each_order
@pytest.mark.parametrize("where", ["disk", "cpu"])
@pytest.mark.parametrize("name", [*MOE, "smolvlm"])
def test_offloading(name, where, order, device, tmp_path):
    def offload(model):
        if where == "cpu":
            return accelerate.cpu_offload(model, torch.device(device))
        return offload_layer(model, where, tmp_path / str(id(model)), device)

    def step(model):
        pixels = batch["pixel_values"].detach().requires_grad_()
        out = model(**batch | {"pixel_values": pixels})
        return out.logits, *torch.autograd.grad(out.loss, pixels)

    batch = tiny_models.batch(name, device)
    stock, patched = (wrapped(tiny_models.model(name, device), offload, o) for o in ("stock", order))
    assert any(parameter.is_meta for parameter in patched.parameters())
    torch.testing.assert_close(step(patched), step(stock), rtol=1e-3, atol=2e-5)
    assert is_ours(patched, name, device) == (name in MOE)

    unpatch(patched)
    assert not is_ours(patched, name, device)
    torch.testing.assert_close(step(patched), step(stock))


@each_order
def test_a_removed_hook_leaves_no_stale_method(order):
    def hook_and_unhook(model):
        for module in model.modules():
            accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
        accelerate.hooks.remove_hook_from_submodules(model)

    model = wrapped(tiny_models.model(ERNIE, "cpu"), hook_and_unhook, order)
    assert is_ours(model, ERNIE) and is_ours(copy.deepcopy(model), ERNIE)
    unpatch(model)
    assert not is_ours(model, ERNIE)


@each_order
@each_moe
def test_lora_on_the_experts(name, order, device):
    stock, patched = (wrapped(tiny_models.model(name, device), with_lora, o) for o in ("stock", order))
    batch = tiny_models.batch(name, device)
    assert_same_step(stock, patched, batch)
    assert is_ours(patched, name, device)
    assert torch.equal(generate(patched, batch), generate(stock, batch))
    assert is_ours(patched.merge_and_unload(), name, device)


@each_order
@each_moe
def test_a_parametrization_outlives_the_patch(name, order):
    def squash(model):
        for bank in banks_of(model):
            parametrize.register_parametrization(bank, "down_proj", nn.Softsign())

    stock, patched = (wrapped(tiny_models.model(name, "cpu"), squash, o) for o in ("stock", order))
    batch = tiny_models.batch(name, "cpu")
    assert is_ours(patched, name)
    assert_same_step(stock, patched, batch)
    unpatch(patched)
    assert_same_step(stock, patched, batch)
    for bank, stock_bank in zip(banks_of(patched), banks_of(stock), strict=True):
        assert type(parametrize.remove_parametrizations(bank, "down_proj")) is type(stock_bank).__bases__[0]


def replicate(module, factor):
    """What `nn.DataParallel` makes for a device, but with scaled weights, which tell it from the original."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: child and replicate(child, factor) for name, child in module._modules.items()}
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter * factor)
    return replica


def text_models_and_inputs(name, device):
    """Stock Qwen's vision tower cannot be replicated."""
    batch = tiny_models.batch(name, device)
    inputs = {key: batch[key] for key in ("input_ids", "moe_mm_token_type_ids") if key in batch}
    return *(model.get_decoder() for model in stock_and_patched(name, device)), inputs


@each_moe
def test_a_replica_computes_with_its_own_weights(name, device):
    def step(model):
        out = replicate(model, 1.5)(**inputs).last_hidden_state
        return tiny_models.with_gradients(model, out, out.sin().mean())

    stock, patched, inputs = text_models_and_inputs(name, device)
    torch.testing.assert_close(step(patched), step(stock), rtol=1e-3, atol=1e-4)


@each_moe
def test_data_parallel(name, cuda):
    def step(model):
        out = nn.DataParallel(model, [0, 0])(**inputs, use_cache=False).last_hidden_state
        return tiny_models.with_gradients(model, out, out.sin().mean())

    stock, patched, inputs = text_models_and_inputs(name, cuda)
    torch.testing.assert_close(step(patched), step(stock), rtol=1e-3, atol=1e-4)


@each_order
@pytest.mark.filterwarnings("ignore:torch_mmops leaves")
def test_a_forward_assigned_to_the_instance_wins(order):
    """This is how Liger-Kernel patches."""

    def assign(model):
        for bank in banks_of(model):
            bank.forward = MethodType(lambda self, x, *_: x * self.down_proj.sum(), bank)

    name = "qwen3_vl_moe"
    stock, patched = (wrapped(tiny_models.model(name, "cpu"), assign, o) for o in ("stock", order))
    assert_same_step(stock, patched, tiny_models.batch(name, "cpu"))
    assert type(patched.model) is not type(stock.model)
    unpatch(patched)
    assert_same_step(stock, patched, tiny_models.batch(name, "cpu"))
    with pytest.warns(
        UserWarning,
        match=r"layers.0.mlp.experts and 2 like it unpatched: its forward has been replaced, by .*test_wrappers",
    ):
        assert not any(changed.endswith("experts") for changed in patch(patched))


@each_order
@pytest.mark.filterwarnings("ignore:torch_mmops leaves")
def test_liger_kernel(order, cuda, monkeypatch):
    monkeypatch.setenv("LIGER_FUSED_MOE_AUTOTUNE", "0")  # which takes two minutes
    liger = pytest.importorskip("liger_kernel.transformers")
    name = "qwen3_vl_moe"
    stock, model = (
        tiny_models.model(
            name, cuda, torch.bfloat16, text={"num_experts_per_tok": 8, "moe_intermediate_size": 64}
        )
        for _ in range(2)
    )
    source = transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe
    for key in "Qwen3VLMoeTextRMSNorm", "Qwen3VLMoeTextExperts":  # it replaces these for good
        monkeypatch.setattr(source, key, getattr(source, key))
    model = wrapped(model, lambda m: liger.apply_liger_kernel_to_qwen3_vl_moe(rope=False, model=m), order)

    batch = tiny_models.batch(name, cuda, torch.bfloat16)
    with OpNames() as seen:
        out = model(**batch)
    assert out.logits is None and "mmops::masked_scatter_rows" in seen.names
    assert all(bank.forward.__module__.startswith("liger_kernel") for bank in banks_of(model))
    ours, theirs = (
        torch.cat([t.flatten().float() for t in tiny_models.with_gradients(m, loss, loss)])
        for m, loss in ((model, out.loss), (stock, stock(**batch).loss))
    )
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.fixture
def fp8_kernel(monkeypatch):
    """The real one is downloaded, and needs a GPU."""
    kernel = lambda experts, x, keys, weights: x * experts.down_proj.float().mean()  # noqa: E731
    monkeypatch.setitem(finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS._global_mapping, "grouped_mm", kernel)


def to_fp8(model):
    kept = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    vars(model.config.text_config)["moe_intermediate_size"] = 16  # the quantizer cannot take ERNIE's two
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 16))
    finegrained_fp8.replace_with_fp8_linear(model, kept, config)
    for bank in banks_of(model):
        for parameter in bank.to_empty(device="cpu").requires_grad_(False).parameters():
            parameter.fill_(0.5)


@each_order
@each_moe
def test_quantized_experts_are_left_with_a_word(name, order, fp8_kernel):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stock, patched = (wrapped(tiny_models.model(name, "cpu"), to_fp8, o) for o in ("stock", order))
    assert any("unpatched: its weights are quantized" in str(w.message) for w in caught) == (
        order == "patch-last"
    )
    assert_same_step(stock, patched, tiny_models.batch(name, "cpu"))


def test_quantized_experts_that_ask_for_ours(fp8_kernel):
    name = "qwen3_vl_moe"
    stock, ours = (
        wrapped(tiny_models.model(name, "cpu", experts_implementation=i), to_fp8, "stock")
        for i in ("grouped_mm", "mmops")
    )
    with pytest.warns(UserWarning, match="does not run quantized experts"):
        assert_same_step(stock, ours, tiny_models.batch(name, "cpu"))
