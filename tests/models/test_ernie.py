"""ERNIE 4.5 VL's mixture of experts, which has a bank for each modality."""

import contextlib
import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from torch_mmops.transformers import patch

import tiny_models
from helpers import capture, count_syncs
from tiny_models import ERNIE, stock_and_patched, with_gradients


def stock_takes_an_idle_bank():
    """Some releases fail to train a bank of experts that gets no token."""
    with contextlib.suppress(IndexError):
        return bool(tiny_models.model(ERNIE, "cpu").get_decoder().layers[1].mlp.text_moe(torch.zeros(0, 64)))


MIXES = ["mixed", "text", *["image"] * bool(stock_takes_an_idle_bank()), "none"]


def with_mix(batch, mix):
    types = batch["moe_mm_token_type_ids"]
    mixes = {"mixed": types, "text": torch.zeros_like(types), "image": torch.ones_like(types), "none": None}
    return batch | {"moe_mm_token_type_ids": mixes[mix]}


def train_step(model, batch):
    out = model(**batch, use_cache=False, output_router_logits=True)
    return *with_gradients(model, out.logits, out.loss), *out.router_logits


def assert_as_near_as_stock(ours, stock, exact):
    """For bfloat16: each result is at most twice as far from that of float32 as stock's is."""
    for got, theirs, want in zip(ours, stock, exact, strict=True):
        assert got.dtype == theirs.dtype
        assert (got - want).norm() <= 2 * (theirs - want).norm() + 1e-5 * want.norm()


def block_of(model):
    return model.model.language_model.layers[1].mlp


@pytest.mark.parametrize("mix", MIXES)
def test_logits_and_gradients_are_stock(device, mix):
    stock, patched = stock_and_patched(ERNIE, device)
    batch = with_mix(tiny_models.batch(ERNIE, device), mix)
    torch.testing.assert_close(train_step(patched, batch), train_step(stock, batch), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("mix", MIXES)
def test_the_same_parameters_get_a_gradient(device, mix):
    models = stock_and_patched(ERNIE, device)
    for model in models:
        model(**with_mix(tiny_models.batch(ERNIE, device), mix)).loss.backward()
    stock, patched = ({name for name, p in m.named_parameters() if p.grad is None} for m in models)
    assert patched == stock


@pytest.mark.parametrize(("dtype", "widths"), [(torch.float64, (32, 16)), (torch.float32, (13, 7))], ids=str)
def test_what_grouped_mm_refuses(device, dtype, widths):
    stock, patched = stock_and_patched(
        ERNIE, device, dtype, {"moe_intermediate_size": list(widths)}, experts_implementation="eager"
    )
    batch = tiny_models.batch(ERNIE, device, dtype)
    torch.testing.assert_close(train_step(patched, batch), train_step(stock, batch), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("mix", ["mixed", "text"])
def test_autocast(device, mix):
    stock, patched = map(block_of, stock_and_patched(ERNIE, device))
    x, types = (
        torch.randn(2, 22, 64, device=device),
        with_mix(tiny_models.batch(ERNIE, device), mix)["moe_mm_token_type_ids"],
    )
    with torch.autocast(device, torch.bfloat16):
        results = patched(x, types), stock(x, types)
    assert_as_near_as_stock(*results, stock(x, types))


def test_gradient_checkpointing(device):
    stock, patched = stock_and_patched(ERNIE, device)
    patched.gradient_checkpointing_enable()
    batch = tiny_models.batch(ERNIE, device)
    torch.testing.assert_close(train_step(patched, batch), train_step(stock, batch), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("aot_eager", torch.float32),
        pytest.param("inductor", torch.bfloat16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_text_model_compiles_into_one_graph_for_every_mix(backend, dtype, device):
    every_expert = {} if dtype == torch.float32 else {"moe_k": 8}  # so that rounding cannot tip a router
    stock, patched = (m.model.language_model for m in stock_and_patched(ERNIE, device, dtype, every_expert))
    counter = CompileCounterWithBackend(backend)
    compiled, exact = torch.compile(patched, fullgraph=True, backend=counter), copy.deepcopy(stock).float()
    batch, upstream = tiny_models.batch(ERNIE, device), torch.randn(2, 22, 64, device=device)

    def step(model, types):
        out = model(batch["input_ids"], moe_mm_token_type_ids=types, use_cache=False).last_hidden_state
        return with_gradients(model, out, (out * upstream).mean())

    for mix in MIXES[:-1]:
        types = with_mix(batch, mix)["moe_mm_token_type_ids"]
        results = step(compiled, types), step(stock, types)
        if dtype == torch.float32:
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
        else:
            assert_as_near_as_stock(*results, step(exact, types))
    assert counter.frame_count == 1


@pytest.mark.caching_allocator
def test_block_replays_with_a_new_mix(cuda):
    stock, patched = map(block_of, stock_and_patched(ERNIE, cuda, torch.bfloat16))
    x, types = (
        torch.randn(2, 50, 64, device=cuda).bfloat16(),
        torch.zeros(2, 50, device=cuda, dtype=torch.int32),
    )

    exact = copy.deepcopy(stock).float()

    def step(block, x=x):
        out, logits = block(x, types)
        return *with_gradients(block, out.detach(), out.square().sum()), logits.detach()

    graph, results = capture(lambda: step(patched))
    for low, high in (0, 3), (1, 2), (0, 1):
        x.normal_()
        types.random_(low, high)
        graph.replay()
        assert_as_near_as_stock(results, step(stock), step(exact, x.float()))


def test_one_sync_for_all_layers(cuda):
    model = stock_and_patched(ERNIE, cuda, torch.bfloat16)[1].model.language_model
    batch = tiny_models.batch(ERNIE, cuda)

    def syncs(types):
        return count_syncs(
            lambda: (
                model(batch["input_ids"], None, None, types, use_cache=False)
                .last_hidden_state.sum()
                .backward()
            )
        )

    assert syncs(batch["moe_mm_token_type_ids"]) == syncs(None) + 1


def test_a_block_alone():
    assert patch(block_of(tiny_models.model(ERNIE, "cpu"))) == [
        "",
        "text_moe",
        "text_moe.experts",
        "vision_moe",
        "vision_moe.experts",
        "shared_experts",
    ]


@pytest.mark.parametrize("mix", MIXES)
def test_every_module_is_called_as_in_stock(mix):
    def calls(model):
        seen = []
        for name, module in block_of(model).named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: seen.append(name))
        model(**with_mix(tiny_models.batch(ERNIE, "cpu"), mix))
        return sorted(seen)

    stock, patched = map(calls, stock_and_patched(ERNIE, "cpu"))
    assert patched == stock


def test_experts_of_another_implementation_get_no_padding(device):
    """Eager experts cannot take a key that names no expert."""
    stock, patched = stock_and_patched(ERNIE, device)
    patched.set_experts_implementation("eager")
    x, types = (
        torch.randn(2, 22, 64, device=device),
        tiny_models.batch(ERNIE, device)["moe_mm_token_type_ids"],
    )
    compiled = torch.compile(block_of(patched), backend="eager")
    torch.testing.assert_close(compiled(x, types), block_of(stock)(x, types))
