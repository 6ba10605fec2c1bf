"""Generated tokens and the caches behind them, against stock."""

import pytest
import torch
from transformers import DynamicCache

import batches
import tiny_models
from batches import ROWS, prompt
from tiny_models import (
    ERNIE,
    GRIDDED,
    PAD,
    TILED,
    assert_close,
    generate,
    stock_and_patched,
    versions,
)

each_model = pytest.mark.parametrize("name", GRIDDED)


@pytest.mark.parametrize("name", TILED)
def test_generating_from_tiles(name, device):
    stock, patched = stock_and_patched(name, device)
    batch = tiny_models.batch(name, device)
    assert torch.equal(generate(patched, batch), generate(stock, batch))


@each_model
@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_generating_again_and_again(name, device):
    """Each call has another batch size or other kinds of input than the one before."""
    stock, plain, _, unpadded, _ = (model.eval() for model in versions(name, device))
    for rows, arguments in (
        (ROWS["left-padding"], {}),
        ([[-3, 6], [9], [-1, 8]], {}),
        (ROWS["only-video"], {}),
        (ROWS["left-padding"], {"num_beams": 2}),
        (ROWS["left-padding"], {"cache_implementation": "static", "disable_compile": True}),
    ):
        batch = prompt(batches.build(name, rows, device))
        expected, *results = (
            model.generate(**batch, max_new_tokens=3, do_sample=False, **arguments)
            for model in (stock, plain, unpadded)
        )
        assert all(torch.equal(tokens, expected) for tokens in results)


@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_ernie_generates_text_without_a_cache(device):
    """Stock does not lengthen the token types, so the steps after the first keep their padding."""
    batch = prompt(batches.build(ERNIE, [[-2, 7], [9]], device)) | {"max_new_tokens": 3, "use_cache": False}
    assert torch.equal(
        *(model.generate(**batch) for model in stock_and_patched(ERNIE, device, skip_padding=True))
    )


class CountingCache(DynamicCache):
    def update(self, keys, *args, **kwargs):
        self.seen = keys.shape[2]
        return super().update(keys, *args, **kwargs)


@pytest.mark.parametrize("rows", ["no-padding", "left-padding"])
@pytest.mark.parametrize("kind", [None, DynamicCache, CountingCache])
@pytest.mark.parametrize("has_grad", [False, True])
@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_a_prefill_leaves_a_cache_in_stocks_state(has_grad, kind, rows, device):
    stock, *_, patched = (model.eval() for model in versions("qwen3_vl", device))
    batch = prompt(batches.build("qwen3_vl", ROWS[rows], device))
    is_real = batch["attention_mask"].bool()
    with torch.set_grad_enabled(has_grad):
        got, want = (
            model(**batch, past_key_values=kind and kind(config=model.config)).past_key_values
            for model in (patched, stock)
        )
    assert kind is not CountingCache or got.seen == is_real.shape[1]
    for layers in zip(got.layers, want.layers, strict=True):
        ours, theirs = (dict(vars(layer)) for layer in layers)
        for name in "keys", "values":
            assert ours[name].stride() == theirs[name].stride()
            assert_close(*(state.pop(name).transpose(1, 2)[is_real] for state in (ours, theirs)))
        assert ours == theirs


@each_model
@torch.no_grad()
def test_a_cache_has_stocks_layout_and_takes_several_more_tokens(name, device):
    stock, *_, patched = (model.eval() for model in versions(name, device))
    batch = prompt(batches.build(name, ROWS["left-padding"], device))
    is_real, more = batch["attention_mask"].bool(), batch["input_ids"][:, -3:]
    results = []
    for model in patched, stock:
        cache = DynamicCache(config=model.config)
        model(**batch, past_key_values=cache)
        held = [
            tensor.transpose(1, 2)[is_real] for layer in cache.layers for tensor in (layer.keys, layer.values)
        ]
        mask = torch.cat([is_real, more != PAD], 1)
        positions = (mask.cumsum(1) - 1 + model.model.rope_deltas)[:, -3:].expand(3, -1, -1)
        results.append(
            [*held, model(more, attention_mask=mask, position_ids=positions, past_key_values=cache).logits]
        )
    assert_close(*results)
