"""Models whose code a user or another tool has changed. The patch must keep each change, or say that it cannot."""

import copy
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache, DynamicLayer, Qwen3Config, Qwen3ForCausalLM, masking_utils
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations import flash_attention
from transformers.integrations.neftune import activate_neftune
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch_mmops.transformers import patch, report

import batches
import tiny_models
from batches import ROWS, prompt
from helpers import OpNames
from tiny_models import ERNIE, stock_and_patched

pytestmark = pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
NAME = "qwen3_vl"


def assert_same(stock, patched, batch):
    is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    ours, theirs = (model(**batch, use_cache=False).logits[is_real] for model in (patched, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=3e-5)
    return theirs


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        out = function(*args, **kwargs)
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    return wrapper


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
    torch.testing.assert_close(logits(patched), expected, rtol=1e-3, atol=3e-5)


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


def test_frequencies_that_follow_the_length_refuse_skip_padding():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    with pytest.raises(ValueError, match="depend on the padded length"):
        patch(tiny_models.model(NAME, "cpu", text={"rope_parameters": rope}), skip_padding=True)


def test_eager_attention_keeps_its_double_backward(device):
    batch, results = batches.build("qwen2_vl", ROWS["no-padding"], device), []
    for model in stock_and_patched("qwen2_vl", device, attn_implementation="eager"):
        weight = model.model.visual.blocks[0].attn.qkv.weight
        (grad,) = torch.autograd.grad(model(**batch, use_cache=False).loss, weight, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), weight))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-6)


def test_a_skipped_kind_does_not_run_in_the_tower():
    stock, batch = tiny_models.model(NAME, "cpu"), batches.build(NAME, ROWS["no-padding"], "cpu")
    patch(patched := copy.deepcopy(stock), skip=["rotary"])
    with OpNames() as seen:
        assert_same(stock, patched, batch)
    assert "mmops::rotary" not in seen.names


def test_ernie_generates_text_without_a_cache(device):
    batch = prompt(batches.build(ERNIE, [[-2, 7], [9]], device)) | {"max_new_tokens": 3, "use_cache": False}
    assert torch.equal(
        *(model.generate(**batch) for model in stock_and_patched(ERNIE, device, skip_padding=True))
    )


@pytest.mark.parametrize("seconds", [[1.9999999999], torch.tensor([[2.0]])], ids=["list", "column"])
def test_loosely_typed_inputs(seconds):
    batch = batches.build("qwen2_5_vl", ROWS["only-video"], "cpu")
    batch |= {"second_per_grid_ts": seconds, "mm_token_type_ids": batch["mm_token_type_ids"].float()}
    assert_same(*stock_and_patched("qwen2_5_vl", "cpu"), batch)
