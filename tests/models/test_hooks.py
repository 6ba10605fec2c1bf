"""Hooks and replaced code inside the modules whose work the patch does. Each must act as it does on stock."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.activations import SiLUActivation

from torch_mmops.transformers import patch
from torch_mmops.transformers.sequences import kernels

import batches
import tiny_models
from batches import ROWS
from helpers import OpNames, needs_script
from tiny_models import ERNIE, assert_same_step, stock_and_patched


def assert_same_after(change, models, batch):
    """The change must matter, too."""
    before = tiny_models.train_step(models[0], batch)[0]
    for model in models:
        change(model)
    assert not torch.allclose(tiny_models.train_step(models[0], batch)[0], before, atol=1e-4)
    assert_same_step(*models, batch)


def halved(function):
    return lambda *args, **kwargs: function(*args, **kwargs) / 2


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe"])
@pytest.mark.parametrize(
    ("holder", "method"),
    [
        (nn.Linear, "forward"),
        (F, "linear"),
        (SiLUActivation, "forward"),
        (F, "silu"),
        (nn.Conv3d, "_conv_forward"),
    ],
)
def test_replaced_code_of_a_part(name, holder, method, monkeypatch):
    changed = halved(getattr(holder, method))
    models, batch = stock_and_patched(name, "cpu"), tiny_models.batch(name, "cpu")
    assert_same_after(lambda _: monkeypatch.setattr(holder, method, changed), models, batch)


def doubled_positions(model, *args, **kwargs):
    return 2 * transformers.Qwen3VLModel.get_vision_position_ids(model, *args, **kwargs)


def on_the_instance(model):
    model.model.get_vision_position_ids = types.MethodType(doubled_positions, model.model)


def in_a_subclass(model):
    model.model.__class__ = type("Mine", (type(model.model),), {"get_vision_position_ids": doubled_positions})


@pytest.mark.parametrize("override", [on_the_instance, in_a_subclass])
def test_a_helper_method_that_is_overridden_after_the_patch(override):
    (stock, patched), batch = stock_and_patched("qwen3_vl", "cpu"), tiny_models.batch("qwen3_vl", "cpu")
    assert_same_after(override, (stock, patched), batch)
    assert_same_step(stock, copy.deepcopy(patched), batch)


def average_a_projection(model):
    up = model.get_decoder().layers[0].mlp.up_proj
    up.register_forward_hook(lambda _, args, out: out.mean(0, keepdim=True))


def average_the_deepstack(model):
    def hook(decoder, args, kwargs):
        kwargs["deepstack_visual_embeds"] = [
            x.mean(0, keepdim=True) for x in kwargs["deepstack_visual_embeds"]
        ]

    model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True)


@pytest.mark.parametrize("ablate", [average_a_projection, average_the_deepstack])
def test_a_mean_that_stock_broadcasts(ablate):
    assert_same_after(ablate, stock_and_patched("qwen3_vl", "cpu"), tiny_models.batch("qwen3_vl", "cpu"))


def test_a_hook_gets_stocks_mask_for_packed_rows():
    def hide_a_token(layer, args, kwargs):
        kwargs["attention_mask"] = kwargs["attention_mask"].clone()
        kwargs["attention_mask"][..., 4:, 3] = False

    def hook(model):
        model.get_decoder().layers[1].register_forward_pre_hook(hide_a_token, with_kwargs=True)

    models = stock_and_patched("qwen3_vl", "cpu")
    assert_same_after(hook, models, batches.packed(models[0], "qwen3_vl", "cpu")[0])


def test_a_hook_that_widens_a_window(monkeypatch):
    """FlashAttention would leave out the rows past the longest length that it is told."""

    def attend(q, k, v, sequences, options, real=kernels.attend):
        assert sequences.longest >= sequences.offsets.diff().max()
        return real(q, k, v, sequences, options)

    def widen(block, args, kwargs):
        kwargs["cu_seqlens"] = kwargs["cu_seqlens"][[0, -1]]

    def hook(model):
        model.model.visual.blocks[0].register_forward_pre_hook(widen, with_kwargs=True)

    models = stock_and_patched("qwen2_5_vl", "cpu")
    monkeypatch.setattr(kernels, "attend", attend)
    assert_same_after(hook, models, tiny_models.batch("qwen2_5_vl", "cpu"))


@pytest.mark.parametrize("name", tiny_models.GRIDDED)
def test_no_block_reads_the_offsets_that_its_tower_made(name, monkeypatch):
    tower, batch = stock_and_patched(name, "cpu")[1].model, tiny_models.batch(name, "cpu")
    tower = tower.vision_tower if name == ERNIE else tower.visual
    # The CPU's attention reads them. It is replaced only now, since a failed proof would be remembered.
    monkeypatch.setattr(kernels, "attend", lambda q, *_: q.transpose(1, 2))
    with OpNames() as seen:
        tower(batch["pixel_values"], batch["image_grid_thw"])
    assert "aten::_local_scalar_dense" not in seen.names


def silence_an_expert(bank, args, out):
    return out.view(bank.num_experts, -1, out.shape[-1]).index_fill(0, torch.tensor(1), 0).flatten(0, 1)


def every_expert(router, x):
    return (logits := F.linear(x, router.weight)).sigmoid(), logits


LLAMA4_CHANGES = {
    "router-hook": lambda block, _: block.router.register_forward_hook(
        lambda _, args, out: (out[1].sigmoid(), out[1])
    ),
    "router-class": lambda block, monkeypatch: monkeypatch.setattr(
        type(block.router), "forward", every_expert
    ),
    "experts-hook": lambda block, _: block.experts.register_forward_hook(silence_an_expert),
}


@pytest.mark.parametrize("change", LLAMA4_CHANGES)
def test_llama4s_router_and_experts(change, monkeypatch):
    sizes = {"intermediate_size_mlp": 32, "num_local_experts": 4, "num_experts_per_tok": 1}
    stock = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**tiny_models.TEXT | sizes))
    patch(patched := copy.deepcopy(stock))
    ids = torch.arange(3, 19).view(2, 8)

    def apply(model):
        LLAMA4_CHANGES[change](model.model.layers[0].feed_forward, monkeypatch)

    assert_same_after(apply, (stock, patched), {"input_ids": ids, "labels": ids})


@needs_script
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["qwen2_5_vl", ERNIE])
def test_a_trace_is_stocks(name):
    batch = batches.prompt(batches.build(name, ROWS["no-padding"], "cpu"))

    def traced(model):
        def logits(pixels):
            return model(**batch | {"pixel_values": pixels}, use_cache=False).logits

        model.eval().requires_grad_(False)
        return torch.jit.trace(logits, batch["pixel_values"], check_trace=False)(2 * batch["pixel_values"])

    torch.testing.assert_close(*map(traced, stock_and_patched(name, "cpu")), rtol=1e-3, atol=3e-5)
