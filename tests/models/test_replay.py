"""`cuda_graphs` on the batches that a data loader gives. Each test also shows which calls were replayed."""

import copy
import gc
import os
import pickle
import random
import sys
import threading
import weakref

import graph_stand_in
import language_models
import pytest
import torch
from language_models import step
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_mmops
from torch_mmops.transformers import patch, report, token_log_probs, unpatch
from torch_mmops.transformers.replay import buckets, buffers, capture, frozen
from torch_mmops.transformers.replay import graphs as layer_graphs

import batches
import tiny_models
from helpers import run_python
from replayed import (
    KIND,
    calls,
    chats,
    eagerly,
    reasons,
    recordings,
    same_step,
    text,
    warm,
    with_graphs,
    with_lora,
)

pytestmark = pytest.mark.caching_allocator


def tiny(name, device, **options):
    """On a GPU our experts can be captured only in 16-bit floats, which `test_a_run_follows_stock` has."""
    if device == "cuda" and name in tiny_models.MOE:
        pytest.skip("its experts sync in float32")
    return tiny_models.model(name, device, **options).train()


def test_it_needs_skip_padding():
    model = language_models.model()
    with pytest.raises(ValueError, match="cuda_graphs needs skip_padding"):
        patch(model, cuda_graphs=True)
    assert not any(report(model).patched.values())


def test_it_does_nothing_on_the_cpu():
    stock, ours = with_graphs(language_models.model())
    assert [same_step(stock, ours, text([9, 4], "cpu")) for _ in range(2)] == [0, 0]
    assert report(ours).patched[KIND] == ["model.layers.0", "model.layers.1"] and not reasons(ours)


@pytest.mark.parametrize("name", sorted({*tiny_models.NAMES} - {"qwen2_vl", "smolvlm"}))
def test_towers_and_language_models_train_and_prefill(name, graphs):
    stock, ours = with_graphs(tiny(name, graphs))
    batch = tiny_models.batch(name, graphs, video=False)
    assert [same_step(stock, ours, batch) for _ in range(3)] == [0, 5, 5]
    expected = tiny_models.generate(stock, batch)
    for _ in range(3):
        assert torch.equal(tiny_models.generate(ours, batch), expected)
    assert report(ours).calls[KIND] == 20


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_batches_of_many_sizes(name, checkpoints, graphs):
    stock, ours = with_graphs(tiny(name, graphs), skip_logits=True)
    if checkpoints:
        ours.gradient_checkpointing_enable()
    for seed in range(7):
        batch = chats(name, graphs, seed)
        stock.model.rope_deltas = ours.model.rope_deltas = None
        assert same_step(stock, ours, batch) == (0 if seed == 0 else 3 + 2 * ("pixel_values" in batch))


@pytest.mark.parametrize("rows", ["left-padding", "no-padding", "only-text", "videos-and-images"])
def test_kinds_of_batch(rows, graphs):
    stock, ours = with_graphs(tiny("qwen3_vl", graphs))
    batch = batches.build("qwen3_vl", batches.ROWS[rows], graphs)
    same_step(stock, ours, batch)
    assert same_step(stock, ours, batch) == {"only-text": 3, "videos-and-images": 7}.get(rows, 5)


def test_tokens_just_under_at_and_just_over_a_bucket(graphs):
    stock, ours = warm(graphs)
    for tokens in 31, 32, 33, 3:
        assert same_step(stock, ours, text([tokens - 1, 1], graphs, seed=tokens)) == 2
    assert sorted(each.bucket for each in recordings(ours.model.layers[0])) == [32, 64]


def test_tokens_beyond_the_largest_bucket(graphs, monkeypatch):
    monkeypatch.setattr(layer_graphs, "_WORK_OF_A_MODULE", 250)
    stock, ours = warm(graphs)
    assert same_step(stock, ours, text([300, 4], graphs)) == 0 and layer_graphs.LARGE in reasons(ours)
    with monkeypatch.context() as changes:
        changes.delattr(frozen.Snapshot, "holds")  # a second one is turned away unchecked
        assert same_step(stock, ours, text([100, 4], graphs)) == 0
    assert same_step(stock, ours, text([9, 4], graphs)) == 2


def test_a_layer_whose_calls_were_too_large_is_checked_again(graphs, monkeypatch):
    monkeypatch.setattr(layer_graphs, "_WORK_OF_A_MODULE", 250)
    monkeypatch.setattr(layer_graphs, "_UNCHECKED_CALLS", 1)
    stock, ours = warm(graphs)
    batch = text([90, 4], graphs)
    assert same_step(stock, ours, batch) == 0
    ours.gradient_checkpointing_enable()  # under which Python takes longer
    assert [same_step(stock, ours, batch) for _ in range(3)] == [0, 0, 2]


@pytest.mark.parametrize("side", ["left", "right"])
def test_what_the_last_batch_left_reaches_nothing(side, graphs):
    stock, ours = warm(graphs)
    poisoned = text([20, 11], graphs, side)
    embeds = torch.full((2, 20, 64), torch.nan, device=graphs, requires_grad=True)
    ours(inputs_embeds=embeds, attention_mask=poisoned["attention_mask"]).logits.sum().backward()
    assert calls(ours) == 4 and embeds.grad.isnan().any()
    assert same_step(stock, ours, text([5, 3], graphs, side)) == 2


def test_a_batch_with_no_label(graphs):
    stock, ours = with_graphs(language_models.model("llama", graphs), skip_logits=True)
    batch = text([9, 4], graphs)
    for _ in range(2):
        same_step(stock, ours, batch)
    batch["labels"].fill_(-100)
    torch.testing.assert_close(step(ours, batch)["loss"], step(stock, batch)["loss"], equal_nan=True)
    assert calls(ours) == 4 and all(p.grad is not None and not p.grad.any() for p in ours.parameters())


@pytest.mark.parametrize("mask", [None, "ones", "packed"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_rows_with_no_padding(name, mask, graphs):
    settings = {"sliding_window": 4} if name == "mistral" else {}
    stock, ours = with_graphs(language_models.model(name, graphs, **settings))
    for place, length in enumerate([9, 9, 40, 3]):
        batch = text([length] * 2, graphs, seed=place)
        if mask != "ones":
            del batch["attention_mask"]
        if mask == "packed":
            batch |= {"position_ids": torch.arange(length, device=graphs)[None] % 5, "use_cache": False}
        results = []
        for model in stock, ours:
            out = model(**batch)
            results.append(tiny_models.with_gradients(model, out.logits, out.loss))
        tiny_models.assert_close(results[1], results[0])
    assert calls(ours) == 6


@pytest.mark.parametrize("lengths", [[9, 9], [9, 4]])
def test_attention_that_numbers_its_columns(lengths, graphs):
    settings = {"moe_layers": [], "intermediate_size_mlp": 32, "no_rope_layers": [1, 0], "floor_scale": 2}
    model = language_models.model("llama4_text", graphs, attention_chunk_size=4, attn_scale=1.0, **settings)
    stock, ours = with_graphs(model)
    assert [same_step(stock, ours, text(lengths, graphs)) for _ in range(2)] == [0, 2]


def test_filler_reaches_no_expert_and_no_routers_loss(graphs, monkeypatch):
    dtype = torch.bfloat16 if graphs == "cuda" else torch.float32
    settings = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    stock, ours = with_graphs(language_models.model("mixtral", graphs, **settings).to(dtype))
    patch(stock, skip_padding=True)  # so that rounding cannot tip a router
    keys, plan = [], torch.ops.mmops._local_plan
    monkeypatch.setattr(torch.ops.mmops, "_local_plan", lambda *args: keys.append(args[0]) or plan(*args))
    for lengths in [9, 4], [20, 11], [5, 3]:
        expected, results = (step(model, text(lengths, graphs)) for model in (stock, ours))
        tolerance = 3e-2 if graphs == "cuda" else 1e-4
        assert all((results[n] - want).norm() <= tolerance * want.norm() for n, want in expected.items())
    assert calls(ours) == 4
    last = [chosen for chosen in keys if len(chosen) == 32][-1]  # a graph's own tensor, which the list holds
    assert (last[:8] < 4).all() and (last[8:] == 4).all()


def test_a_routers_loss_alone_gives_the_last_experts_no_gradient(graphs):
    dtype = torch.bfloat16 if graphs == "cuda" else torch.float32
    stock, ours = with_graphs(language_models.model("mixtral", graphs).to(dtype))
    for _ in range(2):
        results = []
        for model in stock, ours:
            model.zero_grad()
            model(**text([9, 9], graphs), output_router_logits=True).aux_loss.backward()
            results.append([name for name, weight in model.named_parameters() if weight.grad is None])
        assert results[0] == results[1] and "model.layers.1.mlp.experts.down_proj" in results[1]
    assert calls(ours) == 2


def test_a_loss_on_the_cached_keys_alone_gives_the_queries_no_gradient(graphs):
    stock, ours = with_graphs(language_models.model("llama", graphs))
    for _ in range(2):
        results = []
        for model in stock, ours:
            keys = model(**text([9, 9], graphs) | {"use_cache": True}).past_key_values.layers[1].keys
            results.append(torch.autograd.grad(keys.square().sum(), [*model.parameters()], allow_unused=True))
        tiny_models.assert_close(*results)
    assert calls(ours) == 2


def test_recomputing_leaves_out_the_last_product(monkeypatch):
    with graph_stand_in.installed(monkeypatch):
        model = with_lora(language_models.model("llama"))
        model.gradient_checkpointing_enable()
        (recording,) = recordings(warm("cpu", model)[1].get_decoder().layers[0])
    forward, backward = (
        sum("addmm" in op.name() for op, *_ in graph.steps)
        for graph in (recording.graph, recording.backward.graph)
    )
    assert (forward, backward) == (7, 6 + 7)


def test_saved_tensors_are_freed_as_in_an_eager_call(cuda):
    _, ours = warm(cuda)
    ours.zero_grad()
    batch = text([9, 4], cuda)
    before = torch.cuda.memory_allocated()
    loss = ours(**batch).loss
    assert torch.cuda.memory_allocated() > before + 32 * 64 * 4 * 8
    gradients = torch.autograd.grad(loss, [*ours.parameters()])
    kept = sum(gradient.nbytes + 512 for gradient in gradients)  # the allocator rounds each up
    assert torch.cuda.memory_allocated() <= before + kept and calls(ours) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    ],
)
def test_other_allocators(setting, cuda):
    program = """
        import torch, language_models, replayed, tiny_models
        from torch_mmops.transformers import report
        stock, ours = replayed.with_graphs(language_models.model("llama", "cuda"))
        steps = [replayed.same_step(stock, ours, replayed.text([n, 4], "cuda")) for n in (9, 9, 90)]
        batch = replayed.text([9, 4], "cuda", "left")
        assert torch.equal(*(tiny_models.generate(model, batch) for model in (stock, ours)))
        print(steps, "allocator" in str(report(ours).fallbacks.get("generate")))
    """
    name, value = setting.split("=")
    printed = run_python(program, **{name: value, "PYTHONPATH": os.pathsep.join(sys.path)})
    assert printed.strip() == ("[0, 2, 2] False" if "expandable" in value else "[0, 0, 0] True")


def test_an_idle_bank_of_experts_gets_no_gradient(graphs):
    stock, ours = with_graphs(tiny(tiny_models.ERNIE, graphs))
    batch = tiny_models.batch(tiny_models.ERNIE, graphs, images=False)
    assert [same_step(stock, ours, batch) for _ in range(2)] == [0, 3]
    ours.get_decoder().layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning):
        assert [same_step(stock, ours, batch) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_an_encoder_with_its_attention_a_level_down(name, graphs):
    stock, ours = with_graphs(language_models.model(name, graphs, "MaskedLM", pad_token_id=0).eval())
    assert [same_step(stock, ours, text(rows, graphs)) for rows in ([9, 4], [9, 4], [7, 7])] == [0, 2, 2]


def test_token_log_probs_replays(graphs):
    stock, ours = warm(graphs)
    batch = text([9, 4], graphs)
    tiny_models.assert_close(token_log_probs(ours, **batch), token_log_probs(stock, **batch))
    assert calls(ours) == 4


def test_a_cache_is_the_users_own(graphs):
    stock, ours = with_graphs(language_models.model("llama", graphs).eval())
    prompts = [
        batches.prompt(text(lengths, graphs, "left", seed)) for seed, lengths in enumerate([[9, 4]] * 3)
    ]
    with torch.inference_mode():
        caches = [[model(**prompt).past_key_values for prompt in prompts] for model in (stock, ours)]
    assert calls(ours) == 4
    is_real = prompts[0]["attention_mask"].bool()
    for expected, cache in zip(*caches, strict=True):
        for theirs, layer in zip(expected.layers, cache.layers, strict=True):
            for name in "keys", "values":
                tiny_models.assert_close(
                    *(getattr(x, name).transpose(1, 2)[is_real] for x in (layer, theirs))
                )
    stock.train(), ours.train()  # on buffers that were made in inference mode
    assert [same_step(stock, ours, text([9, 4], graphs)) for _ in range(2)] == [0, 2]


def test_gradients_accumulate_and_are_clipped(graphs):
    models, results = warm(graphs), []
    for model in models:
        kept = []
        for seed in range(6):
            if seed % 2 == 0:
                model.zero_grad(set_to_none=seed == 2)
            model(**text([9, 4 + seed], graphs, seed=seed)).loss.backward()
            kept.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            kept += [p.grad for p in model.parameters()] if seed == 1 else []
        results.append(kept + [p.grad for p in model.parameters()])
    tiny_models.assert_close(results[1], results[0])
    assert calls(models[1]) == 2 + 12


@pytest.mark.parametrize("checkpoints", [False, True])
def test_two_forwards_and_then_one_backward(checkpoints, graphs):
    model = language_models.model("llama", graphs)
    if checkpoints:
        model.gradient_checkpointing_enable()
    stock, ours = warm(graphs, model)
    results = []
    for model in stock, ours:
        chosen, rejected = (model(**text([9, n], graphs, seed=n)).loss for n in (4, 6))
        with torch.no_grad():
            model(**text([7, 7], graphs, seed=1))
        results.append(torch.autograd.grad(chosen - 2 * rejected, [*model.parameters()]))
    tiny_models.assert_close(results[1], results[0])
    assert calls(ours) == 6


class HookingItsGradient(nn.Module):
    def forward(self, x):
        out, scale = x.sin(), x.detach().cos()
        if out.requires_grad:
            out.register_hook(lambda gradient: gradient * scale)
        return out


class SavingAnAttribute(nn.Module):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.slope

    def forward(self, x):
        return self.Sine.apply(x)


@pytest.mark.parametrize("part", [HookingItsGradient, SavingAnAttribute])
def test_backward_reads_a_tensor_that_checkpointing_does_not_recompute(part, graphs):
    model = language_models.model("llama", graphs)
    model.model.layers[1].mlp.act_fn = part()
    model.gradient_checkpointing_enable()
    stock, ours = warm(graphs, model)
    results = []
    for model in stock, ours:
        chosen, rejected = (model(**text([9, n], graphs, seed=n)).loss for n in (4, 6))
        results.append(torch.autograd.grad(chosen - 2 * rejected, [*model.parameters()]))
    tiny_models.assert_close(results[1], results[0])
    assert calls(ours) == 6
    if graphs == "cuda":  # the stand-in cannot tell what is still owned
        kept = [bool(each.backward.saved) for layer in ours.model.layers for each in recordings(layer)]
        assert kept == [False, True]


def test_a_retained_graph_and_a_forward_with_no_backward(graphs):
    stock, ours = warm(graphs)
    batch, weights = text([9, 4], graphs), [*ours.parameters()]
    expected = torch.autograd.grad(stock(**batch).loss, [*stock.parameters()])
    ours(**text([6, 6], graphs, seed=1))
    loss = ours(**batch).loss
    assert calls(ours) == 6
    tiny_models.assert_close(torch.autograd.grad(loss, weights, retain_graph=True), expected)
    assert same_step(stock, ours, text([8, 5], graphs, seed=2)) == 2
    tiny_models.assert_close(torch.autograd.grad(loss, weights), expected)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_results_that_are_kept_are_not_overwritten(graphs):
    stock, ours = with_graphs(language_models.model("llama", graphs))
    prompts = [text([9, 9], graphs, seed=seed) | {"output_hidden_states": True} for seed in range(3)]
    with torch.no_grad():
        expected, kept = ([model(**prompt).hidden_states for prompt in prompts] for model in (stock, ours))
    tiny_models.assert_close(kept, expected)
    assert calls(ours) == 4


@pytest.mark.parametrize("change", ["written", "moved", "higher"])
def test_a_backward_that_would_be_wrong_raises(change, graphs):
    _, ours = warm(graphs)
    loss, weight = ours(**text([9, 4], graphs)).loss, ours.model.layers[0].mlp.up_proj.weight
    if change == "written":
        weight.detach().mul_(2)
    elif change == "moved":
        weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match=r"inplace operation|have moved|no higher derivatives"):
        torch.autograd.grad(loss, weight, create_graph=change == "higher")


def test_a_tensor_may_be_written_to_before_a_backward_that_does_not_read_it(graphs):
    """DDP writes to every buffer at each forward, and a teacher's adapter may follow the student's."""
    model = with_lora(language_models.model("llama", graphs))
    model.add_adapter("teacher", copy.deepcopy(model.peft_config["default"]))
    model.get_decoder().layers[0].register_buffer("unread", torch.zeros(3, device=graphs))
    stock, ours = warm(graphs, model)
    results = []
    for model in stock, ours:
        model.zero_grad()
        loss = model(**text([9, 4], graphs)).loss
        for name, tensor in model.state_dict().items():
            if "teacher" in name or "unread" in name:
                tensor.mul_(0.5)
        loss.backward()
        results.append([weight.grad for weight in model.parameters()])
    tiny_models.assert_close(*results)
    assert calls(ours) == 4

    loss = ours(**text([9, 4], graphs)).loss
    ours.get_decoder().layers[1].mlp.up_proj.base_layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("checkpoints", [False, True])
def test_dropout_draws_anew_and_backward_has_forwards_masks(checkpoints, graphs):
    model = with_lora(language_models.model("llama", graphs), lora_dropout=0.5, target_modules=["down_proj"])
    if checkpoints:
        model.gradient_checkpointing_enable()
    _, ours = with_graphs(model.train())
    batch, weight = text([9, 4], graphs), next(p for name, p in ours.named_parameters() if "lora_A" in name)
    assert len({ours(**batch).loss.item() for _ in range(4)}) == 4 and calls(ours) == 6

    def loss():
        torch.manual_seed(0)
        return ours(**batch).loss

    (gradient,) = torch.autograd.grad(loss(), weight)
    after_backward = torch.rand(1, device=graphs)
    loss()
    assert torch.rand(1, device=graphs) == after_backward
    ends, size = [], 1e-2
    for shift in size, -2 * size:
        weight.detach().add_(gradient / gradient.norm(), alpha=shift)
        ends.append(loss().item())
    assert (ends[0] - ends[1]) / (2 * size) == pytest.approx(gradient.norm().item(), rel=0.02)


@eagerly
@pytest.mark.parametrize("how", ["by-hand", "checkpoint"])
def test_a_pass_that_is_repeated_under_its_seed_has_the_same_masks(how, graphs):
    model = with_lora(language_models.model("llama", graphs), lora_dropout=0.5, target_modules=["down_proj"])
    _, ours = with_graphs(model.train())
    for length in 60, 60, 9:
        ours(**text([length, 4], graphs)).loss.backward()
    losses, batch = [], text([9, 4], graphs)

    def loss(scale):
        losses.append(scale * ours(**batch).loss)
        return losses[-1]

    for seed in range(2):
        torch.manual_seed(seed)
        if how == "checkpoint":
            checkpoint(loss, torch.ones((), device=graphs, requires_grad=True), use_reentrant=True).backward()
        else:
            torch.no_grad()(loss)(1)
            torch.manual_seed(seed)
            loss(1).backward()
        assert losses[-1] == losses[-2]
    assert calls(ours) == 4


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, KeyboardInterrupt, ValueError])
@eagerly
def test_an_error_in_a_capture(error, graphs, monkeypatch):
    stock, ours = warm(graphs)
    lane = capture.lane_of(ours.device)
    capture_of_stock, failures = lane.capture, [error] * (2 if error is torch.OutOfMemoryError else 1)

    def failing(function, pool):
        def fail():
            result = function()
            if failures:
                raise failures.pop()("planted")
            return result

        return capture_of_stock(fail, pool)

    monkeypatch.setattr(lane, "capture", failing, raising=False)
    longer = text([50, 4], graphs)
    if not issubclass(error, RuntimeError):
        with pytest.raises(error, match="planted"):
            step(ours, longer)
    assert same_step(stock, ours, longer) == (2 if error is KeyboardInterrupt else 1)
    assert (layer_graphs.NO_MEMORY in reasons(ours)) == (error is torch.OutOfMemoryError)


class Syncing(nn.SiLU):
    def forward(self, x):
        return super().forward(x) * (1 if x.sum().item() else 1.0)


@eagerly
def test_a_layer_that_syncs_runs_eagerly(graphs):
    model = language_models.model("llama", graphs)
    model.model.layers[0].mlp.act_fn = Syncing()
    stock, ours = with_graphs(model)
    assert [same_step(stock, ours, text([9, 4], graphs)) for _ in range(3)] == [0, 1, 1]
    assert "its capture failed" in reasons(ours)
    assert torch.rand(4, device=graphs).unique().numel() == 4


def test_a_fault_in_a_replay_is_raised_once(cuda):
    _, ours = with_graphs(tiny("qwen3_vl", cuda).eval())
    block, x = ours.model.visual.blocks[0], torch.randn(8, 16, device=cuda)
    tables = (torch.ones(8, 8, device=cuda),) * 2

    @torch.no_grad()
    def call(*offsets):
        out = block(x, cu_seqlens=x.new_tensor(offsets, dtype=torch.int32), position_embeddings=tables)
        torch_mmops.check_errors()
        return out

    expected = call(0, 3, 8)
    tiny_models.assert_close(call(0, 3, 8), expected)
    with pytest.raises(IndexError, match="offsets decrease"):
        call(0, 5, 3, 8)
    tiny_models.assert_close(call(0, 3, 8), expected)
    assert calls(ours) == 3


def test_another_thread_pins_memory_during_a_capture(cuda):
    stock, ours = warm(cuda)
    stop, pinned = threading.Event(), []

    def load():
        while not stop.wait(1e-3):
            pinned.append(torch.empty(len(pinned) + 1, 256).pin_memory())

    thread = threading.Thread(target=load)
    thread.start()
    try:
        assert [same_step(stock, ours, text([n, 4], cuda)) for n in (40, 80, 160)] == [2] * 3
    finally:
        stop.set()
        thread.join()


def test_threads_and_streams_share_a_model(graphs):
    stock, ours = with_graphs(language_models.model("llama", graphs).eval())
    prompts = [batches.prompt(text([9 + 10 * seed] * 2, graphs, seed=seed)) for seed in range(4)]
    results = {}

    @torch.no_grad()
    def serve(place):
        with torch.cuda.stream(torch.cuda.Stream() if graphs == "cuda" else None):
            results[place] = [ours(**prompts[place]).logits.cpu() for _ in range(3)]

    expected = [stock(**prompt).logits.detach().cpu() for prompt in prompts]
    serve(0)
    threads = [threading.Thread(target=serve, args=(place,)) for place in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    tiny_models.assert_close(results, {place: [logits] * 3 for place, logits in enumerate(expected)})
    assert calls(ours) == 4 + 24


@pytest.mark.parametrize("how", ["unpatch", "del", "to"])
def test_everything_is_freed(how, graphs):
    def reserved():
        torch.cuda.empty_cache()
        pools = (
            [s for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"])] if graphs == "cuda" else []
        )
        return sum(segment["total_size"] for segment in pools)

    warm(graphs)  # cuBLAS keeps its workspace
    gc.collect()
    before, (_, ours) = reserved(), warm(graphs)
    assert reserved() > before or graphs == "cpu"
    held = [
        weakref.ref(each)
        for each in (*recordings(ours.model.layers[0]), buffers.of(capture.lane_of(ours.device)))
    ]
    if how == "unpatch":
        unpatch(ours)
    elif how == "to":
        with ours.model.layers[0].register_forward_hook(lambda *_: None), pytest.warns(UserWarning):
            torch.no_grad()(ours)(**text([9, 9], graphs))
        ours.to(torch.float64)
    else:
        del ours
    assert [reference() for reference in held] == [None, None] and reserved() == before


def test_weights_that_are_offloaded_by_hand_are_freed(cuda):
    _, ours = warm(cuda)
    weights, before = [*ours.model.layers.parameters()], torch.cuda.memory_allocated()
    for weight in weights:
        weight.data = weight.data.cpu()
    assert torch.cuda.memory_allocated() <= before - sum(weight.nbytes for weight in weights)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_graphs_of_its_own(duplicate, graphs):
    stock, ours = warm(graphs)
    assert b"replay" not in pickle.dumps(ours)
    other = duplicate(ours)
    ours.model.layers[0].mlp.up_proj.weight.detach().zero_()
    assert [same_step(stock, other, text([9, 4], graphs)) for _ in range(2)] == [0, 2]


def test_buckets_hold_their_calls_and_stop_growing():
    draw, chooser, captured, counts = random.Random(0), buckets.Buckets(1, 4000), set(), []
    tokens = filler = 0
    for _ in range(4000):
        size = int(draw.lognormvariate(6.5, 0.4))
        captured.add(bucket := chooser.choose(size, captured))
        assert bucket >= size
        tokens, filler = tokens + size, filler + bucket - size
        counts.append(len(captured))
    assert counts[99] <= 16 and counts[-1] <= 32 and filler < 0.1 * tokens


@pytest.mark.parametrize("tokens_each", [1, 4, 729])
def test_a_bucket_is_near_its_size(tokens_each):
    for size in range(1, 5000):
        bucket = buckets.round_up(size, tokens_each)
        assert bucket == buckets.round_up(bucket, tokens_each)
        assert 0 <= bucket - size < max(size / 16, 32 / tokens_each, 1)
