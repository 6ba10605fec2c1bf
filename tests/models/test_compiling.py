"""Patched models under `torch.compile`, `torch.export` and `torch.jit.trace`."""

import copy

import pytest
import torch

import batches
import tiny_models
from batches import ROWS, prompt
from helpers import needs_script
from tiny_models import (
    BOTH,
    ERNIE,
    assert_close,
    assert_same_step,
    stock_and_patched,
    with_gradients,
)


def test_compiles_into_one_graph(device):
    stock, patched = stock_and_patched("llava", device)
    batch = tiny_models.batch("llava", device)
    patched(**batch)  # transformers installs its own hooks on the first call, under a lock
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(stock, patched, batch)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_layers_compile_with_no_graph_break(name, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    patched = stock_and_patched(name, device, dtype, **BOTH)[1].train()
    compiled = copy.deepcopy(patched)
    for layer in *compiled.get_decoder().layers, *compiled.model.visual.blocks:
        layer.compile(fullgraph=True, backend="aot_eager")
    batch = batches.build(name, ROWS["right-padding"], device, dtype)
    ours, eager = (
        with_gradients(model, loss := model(**batch, use_cache=False).loss, loss)
        for model in (compiled, patched)
    )
    for compiled_result, expected in zip(ours, eager, strict=True):  # their LayerNorms round differently
        error = (compiled_result - expected).norm()
        assert error <= (1e-3 if device == "cpu" else 0.04) * expected.norm() + 1e-5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_a_model_that_is_compiled_as_a_whole_trains_without_logits(device):
    """As under `Trainer`'s `torch_compile`."""
    stock, patched = (model.train() for model in stock_and_patched("qwen3_vl", device, **BOTH))
    compiled = torch.compile(patched, backend="eager")
    for rows in "only-text", "right-padding":
        batch = batches.build("qwen3_vl", ROWS[rows], device) | {"use_cache": False}
        out, loss = compiled(**batch), stock(**batch).loss
        assert out.logits is None
        assert_close(with_gradients(patched, out.loss, out.loss), with_gradients(stock, loss, loss))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_a_static_cache_under_transformers_own_compile(name, device):
    from transformers import CompileConfig

    stock, patched = (model.eval() for model in stock_and_patched(name, device, **BOTH))
    config = CompileConfig(
        fullgraph=True, **({"backend": "aot_eager", "mode": None} if device == "cpu" else {})
    )
    config._compile_all_devices = True
    batch = prompt(batches.build(name, ROWS["left-padding"], device)) | {
        "max_new_tokens": 5,
        "do_sample": False,
    }
    assert torch.equal(
        patched.generate(**batch, cache_implementation="static", compile_config=config),
        stock.generate(**batch),
    )
    assert patched._compiled_call is not None


@pytest.mark.parametrize(
    ("tokens", "has_grad", "has_our_ops"), [(1, False, False), (1, True, True), (2**14, False, True)]
)
def test_a_small_compiled_step_is_left_to_the_compiler(tokens, has_grad, has_our_ops):
    stock, patched = (model.get_decoder() for model in stock_and_patched("qwen3_vl", "cpu"))
    x, graphs = torch.randn(tokens, 1, stock.config.hidden_size), []
    tables = stock.rotary_emb(x, torch.ones(3, tokens, 1, dtype=torch.long))
    layer = torch.compile(
        patched.layers[0], fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    with torch.set_grad_enabled(has_grad):
        torch.testing.assert_close(layer(x, tables), stock.layers[0](x, tables), atol=1e-4, rtol=1e-4)
    assert [f"mmops.{op}" in graphs[0] for op in ("rms_norm", "_norm_rotary", "gated_activation")] == [
        has_our_ops
    ] * 3


def test_exports(device):
    stock, patched = stock_and_patched("internvl", device)
    batch = tiny_models.batch("internvl", device) | {"use_cache": False}
    program = torch.export.export(patched.eval(), (), batch)
    assert "mmops.masked_scatter_rows" in program.graph_module.code
    torch.testing.assert_close(program.module()(**batch).logits, stock.eval()(**batch).logits)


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
