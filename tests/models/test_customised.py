"""Models that a user or another tool has hooked, or whose code it has replaced. Each change acts as on stock."""

import copy
import functools
import sys
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import DynamicCache, DynamicLayer, Qwen3Config, Qwen3ForCausalLM, masking_utils
from transformers import modeling_flash_attention_utils as flash
from transformers.activations import SiLUActivation
from transformers.integrations import flash_attention
from transformers.integrations.neftune import activate_neftune
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch_mmops.transformers import patch, report
from torch_mmops.transformers.sequences import kernels

import batches
import every_type
import tiny_models
from batches import ROWS, prompt
from tiny_models import assert_close, assert_same_step, stock_and_patched

pytestmark = pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
NAME = "qwen3_vl"


def assert_same(stock, patched, batch):
    is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    ours, theirs = (model(**batch, use_cache=False).logits[is_real] for model in (patched, stock))
    assert_close(ours, theirs)
    return theirs


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        out = function(*args, **kwargs)
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    return wrapper


def assert_same_after(change, models, batch):
    """The change must matter, too."""
    before = tiny_models.train_step(models[0], batch)[0]
    for model in models:
        change(model)
    assert not torch.allclose(tiny_models.train_step(models[0], batch)[0], before, atol=1e-4)
    assert_same_step(*models, batch)


def sees_everything(_):
    return lambda inputs_embeds, **_: inputs_embeds.new_zeros(1, 1, *[inputs_embeds.shape[1]] * 2)


@pytest.mark.parametrize("is_before", [False, True], ids=["after", "before"])
@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("Qwen3VLTextAttention.forward", doubled),
        ("Qwen3VLVisionAttention.forward", doubled),
        ("Qwen3VLTextRMSNorm.forward", doubled),
        ("Qwen3VLTextMLP.forward", doubled),
        ("Qwen3VLModel.get_rope_index", doubled),
        ("Qwen3VLModel.get_vision_position_ids", doubled),
        ("apply_rotary_pos_emb", doubled),
        ("apply_rotary_pos_emb_vision", lambda _: lambda q, k, cos, sin: (1000 * q, k)),
        ("create_causal_mask", sees_everything),
    ],
)
def test_an_assignment_to_a_class_or_its_module_wins(path, change, is_before, monkeypatch):
    stock, patched = stock_and_patched(NAME, "cpu", skip_padding=not is_before)
    batch = batches.build(NAME, ROWS["right-padding"], "cpu")
    before = assert_same(stock, patched, batch)
    *classes, name = path.split(".")
    holder = functools.reduce(getattr, classes, sys.modules[type(stock).__module__])
    monkeypatch.setattr(holder, name, change(getattr(holder, name)))
    if is_before:
        with pytest.warns(UserWarning, match=f"its {name} has been replaced, by .*test_customised"):
            patch(patched := copy.deepcopy(stock))
    assert not torch.allclose(assert_same(stock, patched, batch), before, atol=1e-3)


@pytest.mark.parametrize("rows", ["right-padding", "no-padding"])
def test_a_registered_attention_is_called(rows, monkeypatch):
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", doubled(ALL_ATTENTION_FUNCTIONS["sdpa"])
    )
    models, batch = stock_and_patched(NAME, "cpu", skip_padding=True), batches.build(NAME, ROWS[rows], "cpu")
    assert_same(*models, batch)
    assert_same(*models, {"input_ids": batch["input_ids"][:, :3]})


def with_a_window(mask_function, **arguments):
    window = masking_utils.and_masks(mask_function, masking_utils.sliding_window_overlay(4))
    return masking_utils.sdpa_mask(mask_function=window, **arguments | {"allow_is_causal_skip": False})


@pytest.mark.parametrize("rows", ["right-padding", "no-padding", "packed"])
@pytest.mark.parametrize("part", ["mask", "sdpa", "flash"])
def test_a_replaced_part_of_attention_is_called(part, rows, monkeypatch):
    """As sequence parallelism replaces them. Our fallback calls sdpa too, but on other lengths."""
    models = stock_and_patched(NAME, "cpu", skip_padding=True)
    batch = (
        batches.build(NAME, ROWS[rows], "cpu") if rows in ROWS else batches.packed(models[0], NAME, "cpu")[0]
    )
    before, sdpa = assert_same(*models, batch), F.scaled_dot_product_attention
    if part == "mask":
        monkeypatch.setitem(masking_utils.AttentionMaskInterface._global_mapping, "sdpa", with_a_window)
    elif part == "sdpa":
        scaled = lambda q, *args, **kwargs: q.shape[2] * sdpa(q, *args, **kwargs)  # noqa: E731
        monkeypatch.setattr(F, "scaled_dot_product_attention", scaled)
    else:
        monkeypatch.setattr(flash_attention, "_flash_attention_forward", lambda q, *args, **kwargs: q)
        for model in models:
            model.config.text_config._attn_implementation_internal = "flash_attention_2"
    assert not torch.allclose(assert_same(*models, batch), before, atol=1e-3)


@pytest.mark.parametrize("is_before", [False, True], ids=["after", "before"])
@pytest.mark.parametrize(("holder", "name"), [(loss_utils, "fixed_cross_entropy"), (F, "cross_entropy")])
def test_a_replaced_cross_entropy_is_called(holder, name, is_before, monkeypatch):
    stock, patched = (model.train() for model in stock_and_patched(NAME, "cpu", skip_logits=True))
    batch = batches.build(NAME, ROWS["right-padding"], "cpu")
    before = stock(**batch).loss
    monkeypatch.setattr(holder, name, doubled(getattr(holder, name)))
    if is_before:
        with pytest.raises(ValueError, match=f"its {name} has been replaced, by .*test_customised"):
            patch(patched := copy.deepcopy(stock), skip_logits=True)
    torch.testing.assert_close(patched(**batch).loss, 2 * before)


def test_neftune_keeps_the_size_of_its_noise():
    """That follows the padded length."""
    stock = Qwen3ForCausalLM(Qwen3Config(**tiny_models.TEXT)).train()
    patch(patched := copy.deepcopy(stock), skip_padding=True)
    batch, losses = batches.build(NAME, ROWS["only-text"], "cpu"), []
    for model in patched, stock:
        activate_neftune(model, 5.0)
        torch.manual_seed(0)
        losses.append(model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss)
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("rows", ["right-padding", "no-padding"])
@pytest.mark.parametrize("place", ["subclass", "cache", "layer", "class", "class-of-a-cache-not-given"])
@torch.no_grad()
def test_attention_gets_what_a_changed_cache_returns(rows, place, monkeypatch):
    """As from one that simulates quantization."""

    class Doubling(DynamicCache):
        update = doubled(DynamicCache.update)

    def logits(model):
        cache = (Doubling if place == "subclass" else DynamicCache)(config=model.config)
        if place in ("cache", "layer"):
            holder = cache if place == "cache" else cache.layers[-1]
            holder.update = doubled(holder.update)
        out = model.eval()(**batch, past_key_values=None if "not-given" in place else cache)
        return out.logits[batch["attention_mask"].bool()]

    stock, patched = stock_and_patched(NAME, "cpu", skip_padding=True)
    batch = prompt(batches.build(NAME, ROWS[rows], "cpu"))
    before = assert_same(stock, patched, batch)
    if place.startswith("class"):
        monkeypatch.setattr(DynamicLayer, "update", doubled(DynamicLayer.update))
    expected = logits(stock)
    assert not torch.allclose(expected, before, atol=1e-3)
    assert_close(logits(patched), expected)


def test_flash_attention_keeps_packed_samples_apart_under_a_mask_of_ones(monkeypatch):
    """transformers' own wrapper, round kernels in plain PyTorch."""

    def dense(*tensors, **_):
        heads = (tensor.transpose(1, 2) for tensor in tensors)
        return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)

    def varlen(*tensors, cu_seqlens_q, **_):
        parts = zip(*(tensor[None].split(cu_seqlens_q.diff().tolist(), 1) for tensor in tensors), strict=True)
        return torch.cat([dense(*part)[0] for part in parts])

    kernels = dense, varlen, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *args, **kwargs: kernels)
    for name in [name for name in vars(flash) if name.endswith(("_fn", "_loaded_implementation"))]:
        monkeypatch.setattr(flash, name, getattr(flash, name))  # it keeps what it has loaded
    models = stock_and_patched(NAME, "cpu", skip_padding=True)
    batch, _ = batches.packed(models[0], NAME, "cpu")
    for model in models:
        model.config.text_config._attn_implementation_internal = "flash_attention_2"
    assert_same(*models, batch | {"attention_mask": torch.ones_like(batch["input_ids"])})


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@pytest.mark.parametrize(
    "change",
    [
        lambda decoder: [setattr(layer.self_attn, "is_causal", False) for layer in decoder.layers],
        lambda decoder: setattr(decoder, "embed_tokens", Wrapper(decoder.embed_tokens)),
        lambda decoder: decoder.layers.append(Wrapper(decoder.layers.pop(-1))),
    ],
    ids=["bidirectional", "wrapped-embedding", "wrapped-layer"],
)
def test_changed_submodules(change, device):
    models = stock_and_patched(NAME, device, skip_padding=True)
    for model in models:
        change(model.get_decoder())
    assert_same(*models, {"input_ids": torch.randint(3, 80, (2, 9), device=device)})


def test_subclasses():
    stock = tiny_models.model(NAME, "cpu").train()

    class Top(type(stock)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    class Inner(type(stock.model)):
        def get_placeholder_mask(self, *args, **kwargs):
            return super().get_placeholder_mask(*args, **kwargs)

        def get_vision_position_ids(self, *args, **kwargs):
            return 2 * super().get_vision_position_ids(*args, **kwargs)

    stock.__class__, stock.model.__class__ = Top, Inner
    patched = copy.deepcopy(stock)
    patch(patched, skip_logits=True)
    found, batch = report(patched), batches.build(NAME, ROWS["no-padding"], "cpu")
    assert found.left["positions"] == {"model": "its results are not those of multimodal RoPE"}
    assert found.patched["skip_logits"] == [""] and "model" in found.patched["merge"]
    torch.testing.assert_close(patched(**batch).loss, stock(**batch).loss)
    assert_same(stock.eval(), patched.eval(), batch)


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
    changed = doubled(getattr(holder, method))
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


def test_rows_that_are_not_packed_keep_stocks_mask():
    model, batch = every_type.build("llama")
    patch(model)
    masks, attention = [], model.model.layers[0].self_attn
    attention.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model(batch["input_ids"], use_cache=False)
    assert masks == [None]


def test_global_backward_hooks_see_the_projection():
    mlp, seen = stock_and_patched("qwen3_vl", "cpu")[1].get_decoder().layers[0].mlp, []
    with nn.modules.module.register_module_full_backward_hook(lambda module, *_: seen.append(module)):
        mlp(torch.randn(2, mlp.up_proj.in_features, requires_grad=True)).sum().backward()
    assert mlp.down_proj in seen and mlp.act_fn in seen
