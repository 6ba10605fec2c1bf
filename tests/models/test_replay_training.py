"""Whole runs under `cuda_graphs`, in one's own loop and under trainers. The oracle is stock's run."""

import copy

import pytest
import torch
import transformers

from torch_mmops.transformers import patch, report
from torch_mmops.transformers.replay import fitness

import every_type
import tiny_models
from every_type import survey
from replayed import KIND, calls, chats, eagerly, reasons, same_step, text, with_graphs, with_lora
from trainers import assert_same_runs, settings, tiny_tokenizer

pytestmark = pytest.mark.caching_allocator


def losses(model, name, device, steps, dtype, scaler=None):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, found = torch.optim.AdamW(weights, 3e-4), []
    scaler = scaler or torch.amp.GradScaler(device, enabled=False)
    for step in range(steps):
        with torch.autocast(device, dtype, dtype != torch.float32):
            loss = model(**chats(name, device, step % 50), use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [4, pytest.param(200, marks=pytest.mark.large)])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_moe"])
def test_a_run_follows_stock(name, lora, steps, graphs):
    dtype = torch.bfloat16 if graphs == "cuda" else torch.float32  # which experts need, to be captured
    model = tiny_models.model(name, graphs, text={"num_experts_per_tok": 8, "num_hidden_layers": 2}).train()
    if lora:
        model.gradient_checkpointing_enable()
        model = with_lora(model, target_modules=["q_proj", "v_proj", "o_proj", "qkv", "linear_fc1"])
    stock, ours = with_graphs(model, skip_logits=True)
    expected, found = (losses(each, name, graphs, steps, dtype) for each in (stock, ours))
    assert (found - expected).abs().max() < (0.05 if graphs == "cuda" else 1e-3)
    assert steps < 100 or found[-50:].mean() < found[:50].mean() - 0.02
    assert calls(ours) >= 2 * (steps - 1) and set(report(ours).fallbacks[KIND].values()) == {4}


def test_a_grad_scaler_skips_and_recovers(graphs):
    stock, ours = with_graphs(tiny_models.model("qwen3_vl", graphs).train())
    scalers = [torch.amp.GradScaler(graphs, 2.0**30, backoff_factor=2.0**-10) for _ in range(2)]
    expected, found = (
        losses(m, "qwen3_vl", graphs, 5, torch.float16, s)
        for m, s in zip((stock, ours), scalers, strict=True)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0.02)
    assert scalers[1].get_scale() == scalers[0].get_scale() == 2.0**10 and calls(ours) >= 12


@pytest.mark.parametrize("checkpoints", [False, True])
def test_trainer(checkpoints, graphs, tmp_path):
    data = [chats("qwen3_vl", "cpu", seed) for seed in range(4)]
    options = settings(graphs, tmp_path) | {
        "per_device_train_batch_size": 1,
        "gradient_checkpointing": checkpoints,
    }
    models = with_graphs(tiny_models.model("qwen3_vl", graphs), skip_logits=True)
    arguments = transformers.TrainingArguments(**options)
    assert_same_runs(
        *(transformers.Trainer(model, arguments, lambda rows: rows[0], data) for model in models),
        sees_ops=False,
    )
    assert len(report(models[1]).fallbacks[KIND]) == 1 and calls(models[1]) > 10


@pytest.mark.parametrize("packing", [False, True])
def test_sft_trainer(packing, graphs, tmp_path):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    data = datasets.Dataset.from_dict(
        {"input_ids": [torch.randint(3, 80, (n,)).tolist() for n in range(3, 19)]}
    )
    config = trl.SFTConfig(
        **settings(graphs, tmp_path), per_device_train_batch_size=2, packing=packing, max_length=32
    )
    models = with_graphs(
        with_lora(tiny_models.model("qwen3_vl", graphs), target_modules=["q_proj", "down_proj"])
    )
    assert_same_runs(
        *(trl.SFTTrainer(m, config, train_dataset=data, processing_class=tiny_tokenizer()) for m in models),
        sees_ops=False,
    )
    assert len(report(models[1]).fallbacks[KIND]) == 1 and calls(models[1]) > 10


@pytest.fixture
def one_process(graphs, tmp_path):
    backend = "nccl" if graphs == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield graphs
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("views", [False, True])
def test_ddp(views, one_process):
    stock, ours = with_graphs(tiny_models.model("qwen3_vl", one_process).train())
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": views}
    wrapped, reduced = torch.nn.parallel.DistributedDataParallel(ours, **options), []

    def reduce(state, bucket):
        reduced.append(bucket.buffer().clone())
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    wrapped.register_comm_hook(None, reduce)
    for seed in range(4):
        stock.model.rope_deltas = ours.model.rope_deltas = None
        reduced.clear()
        assert same_step(stock, Named(wrapped), chats("qwen3_vl", one_process, seed)) >= 3 * bool(seed)
        gradients = [p.grad.flatten() for p in stock.parameters() if p.grad is not None]
        torch.testing.assert_close(torch.cat(reduced).norm(), torch.cat(gradients).norm(), rtol=1e-3, atol=0)


class Named:
    """A wrapper whose parameters have the names that they have without it."""

    def __init__(self, wrapper):
        self.wrapper = wrapper

    def __call__(self, **batch):
        return self.wrapper(**batch)

    def __getattr__(self, name):
        return getattr(self.wrapper.module, name)


@eagerly
@pytest.mark.parametrize("unit", ["layers", "model"])
def test_fsdp2_runs_eagerly(unit, one_process):
    from torch.distributed.fsdp import fully_shard

    stock, ours = with_graphs(tiny_models.model("qwen3_vl", one_process).train())
    mesh = torch.distributed.init_device_mesh(one_process, (1,))
    for part in *(ours.get_decoder().layers if unit == "layers" else ()), ours:
        fully_shard(part, mesh=mesh)
    expected, found = (losses(model, "qwen3_vl", one_process, 3, torch.float32) for model in (stock, ours))
    tiny_models.assert_close(found, expected)
    assert calls(ours) == 0 and [*report(ours).fallbacks[KIND]] == [fitness.MOVED]


@eagerly
def test_offloading_runs_eagerly(graphs):
    stock, ours = with_graphs(tiny_models.model("qwen3_vl", graphs).eval())
    pytest.importorskip("accelerate").cpu_offload(ours, torch.device(graphs))
    batch = text([9, 9], graphs)
    with torch.no_grad():
        for _ in range(3):
            tiny_models.assert_close(ours(**batch).logits, stock(**batch).logits)
    assert calls(ours) == 0 and [*report(ours).fallbacks[KIND]] == [fitness.MOVED]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(4))
def test_every_type_that_skips_padding_agrees_with_stock(part, cuda):
    for model_type in every_type.TYPES[part::4]:
        check_type(model_type, cuda)


def check_type(model_type, device):
    stock, batch = every_type.build(model_type, device)
    ours = copy.deepcopy(stock)
    try:
        patch(ours, skip_padding=True, cuda_graphs=True)
    except ValueError:
        return None
    for _ in range(2):
        survey.assert_agree(*(survey.step(model, batch, False) for model in (ours, stock)))
    assert calls(ours) or reasons(ours), model_type
    return ours
