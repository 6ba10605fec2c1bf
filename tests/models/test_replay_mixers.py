"""`cuda_graphs` on layers that have linear attention, or that share their keys and values, against stock."""

import random
from itertools import accumulate

import fla_stand_in
import graph_stand_in
import language_models as lm
import pytest
import torch
from patterned_models import MODELS, keep_stock_off_kernels

from torch_mmops.transformers import report
from torch_mmops.transformers.sequences import fla
from torch_mmops.transformers.sequences.layout import Sequences

import tiny_models
from replayed import KIND, calls, eagerly, reasons, same_step, text, with_graphs, with_lora

pytestmark = pytest.mark.caching_allocator
LENGTHS = [9, 4], [3, 10], [64, 1, 65, 2], [63, 64, 5, 70], [70], [66], [20, 20]


def test_a_graphs_chunks_are_those_of_its_sequences(device):
    draw = random.Random(0)
    for _ in range(200):
        count = draw.choice([1, 2, 4, 8, fla.MOST_IN_A_GRAPH])
        lengths = draw.choices(draw.sample([0, 1, 63, 64, 65, 128, 200], 2), k=count)
        tokens = max(sum(lengths) + draw.choice([0, 1, 63, 64, 65]), 1)
        given = Sequences.of_lengths(lengths, torch.device(device))._replace(lengths=None)
        row, found = fla.for_a_graph(torch.ones(1, tokens, 1, device=device), given)
        offsets, sizes = found.offsets.tolist(), found.offsets.diff().tolist()
        assert offsets[: count + 1] == [0, *accumulate(lengths)] and offsets[-1] == row.shape[1]
        assert found.offsets.dtype == found.chunks.dtype == torch.int32 and min(sizes) >= 0
        assert found.chunks.tolist() == [
            [s, n] for s, size in enumerate(sizes) for n in range(-(-size // 64))
        ]


@pytest.fixture
def delta_net(monkeypatch):
    """A model whose first layer has linear attention, on the stand-ins for graphs and for its kernels."""
    model = lm.model("qwen3_5_text", use_cache=False, **MODELS["qwen3_5_text"])
    torch.nn.init.uniform_(model.model.layers[0].linear_attn.A_log, -6, 0)  # a state that lasts
    fla_stand_in.install(monkeypatch)
    with graph_stand_in.installed(monkeypatch):
        yield model


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lora", [False, True])
def test_linear_attention(side, lora, delta_net):
    if lora:
        delta_net.gradient_checkpointing_enable()
    stock, ours = with_graphs(with_lora(delta_net) if lora else delta_net)
    replays = [same_step(stock, ours, text(lengths, "cpu", side)) for lengths in LENGTHS]
    assert replays == [0] + [2] * (len(LENGTHS) - 1)


@eagerly
@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        (lm.batch("hole"), "stock's mask"),
        (lm.batch("left"), "a bias may give a state"),
        (text([2] * 63 + [1], "cpu"), "more than 63 sequences"),
        (text([9, 4], "cpu") | {"use_cache": True}, "has a cache"),
    ],
    ids=["hole", "bias", "many", "cache"],
)
def test_linear_attention_that_runs_eagerly(batch, reason, delta_net):
    if "bias" in reason:
        delta_net.model.layers[0].linear_attn.in_proj_qkv.bias = torch.nn.Parameter(torch.randn(64))
    stock, ours = with_graphs(delta_net)
    assert [same_step(stock, ours, batch) for _ in range(2)] == [0, 1] and reason in reasons(ours)


@eagerly
def test_linear_attention_needs_its_kernels(graphs, monkeypatch):
    monkeypatch.setattr(fla, "_is_installed", lambda: False)
    model = lm.model("qwen3_5_text", graphs, use_cache=False, **MODELS["qwen3_5_text"])
    keep_stock_off_kernels(model, monkeypatch)
    stock, ours = with_graphs(model)
    assert [same_step(stock, ours, text([9, 4], graphs)) for _ in range(2)] == [0, 1]
    assert fla.WANTED in reasons(ours)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [False, True])
def test_flash_linear_attention(checkpoints, model_for_fla, cuda, monkeypatch):
    """The oracle is stock's plain PyTorch in float32. Two forwards come before the first backward."""
    keep_stock_off_kernels(model_for_fla, monkeypatch)
    model_for_fla.config.use_cache = False
    stock, ours = with_graphs(model_for_fla)
    eager = lm.with_patch(stock)[1]
    stock.float()
    if checkpoints:
        ours.gradient_checkpointing_enable()
    ours(**text([9, 4], cuda))
    for seed, lengths in enumerate(LENGTHS * 2):
        batch = text(lengths, cuda, seed=seed)
        found, eagers, expected = (lm.step(model, batch) for model in (ours, eager, stock))
        for name, exact in expected.items():
            rounding = 2 * (eagers[name] - exact).norm() + 0.03 * exact.norm()
            assert (found[name] - exact).norm() < rounding, (lengths, name)
    assert calls(ours) == 4 * len(LENGTHS) and len(report(ours).fallbacks[KIND]) == 1

    embeds = torch.randn(2, 70, 64, device=cuda, dtype=torch.bfloat16)
    embeds[0] = torch.nan
    logits = ours(inputs_embeds=embeds, attention_mask=text([70, 66], cuda)["attention_mask"]).logits
    assert logits[1].isfinite().all() and calls(ours) == 4 * len(LENGTHS) + 2


def gemma(device):
    return lm.model("gemma4_text", device, **MODELS["gemma4_text"])


@pytest.mark.parametrize("checkpoints", [False, True])
def test_shared_keys(checkpoints, graphs):
    stock, ours = with_graphs(gemma(graphs))
    if checkpoints:
        ours.gradient_checkpointing_enable()
    batches = [
        text(lengths, graphs) | {"use_cache": not checkpoints} for lengths in LENGTHS[:3] + LENGTHS[-1:]
    ]
    assert [same_step(stock, ours, batch) for batch in batches] == [0, 4, 4, 4]


@eagerly
@pytest.mark.parametrize("hooked", [0, 2])
def test_keys_pass_between_replayed_and_eager_layers(hooked, graphs):
    stock, ours = with_graphs(gemma(graphs))
    ours.model.layers[hooked].mlp.register_forward_hook(lambda *_: None)
    batch = text([9, 9], graphs)
    assert [same_step(stock, ours, batch) for _ in range(3)] == [0, 3, 3]


def test_shared_keys_in_a_prefill_outlive_later_replays(graphs):
    stock, ours = with_graphs(gemma(graphs).eval())
    batch = text([9, 4], graphs, "left")
    del batch["labels"]
    options = {
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": lm.PAD,
    }
    expected = stock.generate(**batch, **options).logits
    for _ in range(3):
        tiny_models.assert_close(ours.generate(**batch, **options).logits, expected)
    assert calls(ours) >= 4  # later releases give the last two layers only the last column

    whole, ours.config.use_cache = text([9, 9], graphs)["input_ids"], False
    with torch.no_grad():
        ours.model(whole)
        kept = [model.model(whole, return_shared_kv_states=True).shared_kv_states for model in (stock, ours)]
        before = calls(ours)
        ours.model(whole + 1)
    tiny_models.assert_close(dict(kept[1]), dict(kept[0]))
    assert calls(ours) == before + 4


@eagerly
def test_reentrant_checkpointing_withholds_the_gradients_of_shared_keys(graphs):
    stock = gemma(graphs)
    stock.gradient_checkpointing_enable({"use_reentrant": True})
    stock, ours = with_graphs(stock)
    batch = text([9, 4], graphs) | {"use_cache": False}
    assert [same_step(stock, ours, batch) for _ in range(2)] == [0, 0] and "reentrant" in reasons(ours)


def test_a_keyword_that_a_users_layer_reads_reaches_its_graph(graphs):
    stock = lm.model("llama", graphs)

    class Layer(type(stock.model.layers[0])):
        def forward(self, hidden_states, attention_mask=None, position_embeddings=None, **kwargs):
            out = self.self_attn(hidden_states, position_embeddings, attention_mask, **kwargs)[0]
            return out + hidden_states * kwargs.get("num_items_in_batch", 1)

    stock.model.layers[0].__class__ = Layer
    stock, ours = with_graphs(stock)
    for count, replays in (3, 0), (5, 2), (7, 2):
        batch = text([9, 4], graphs) | {
            "num_items_in_batch": torch.tensor(count, device=graphs),
            "use_cache": False,
        }
        assert same_step(stock, ours, batch) == replays
