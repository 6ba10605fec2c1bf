"""Training as people do it: checkpointing, autocast, LoRA and trainers. The oracle is stock's run."""

import json
import runpy
from pathlib import Path

import language_models
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from torch_mmops.transformers import patch, report

import batches
import tiny_models
from batches import ROWS
from helpers import OpNames
from tiny_models import (
    BOTH,
    GRIDDED,
    IMAGE,
    ORDERS,
    PATCH,
    stock_and_patched,
    with_gradients,
    wrapped,
)
from trainers import assert_same_runs, settings, tiny_tokenizer


def step(model, batch):
    loss = model.train()(**batch, use_cache=False).loss
    loss.backward()
    return loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)


def error_of(results, expected):
    got, want = (torch.cat([t.flatten().float() for t in tensors]) for tensors in (results, expected))
    return (got - want).norm() / want.norm()


@pytest.mark.parametrize("name", GRIDDED)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(name, reentrant, device):
    batch, results = batches.build(name, ROWS["right-padding"], device), []
    for model in stock_and_patched(name, device, **BOTH):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        results.append(step(model, batch))
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=3e-5)


@pytest.mark.parametrize("name", GRIDDED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(name, dtype, device):
    all_experts = {"num_experts_per_tok": 8, "moe_k": 8}  # so that rounding cannot tip a router
    stock, patched = (model.train() for model in stock_and_patched(name, device, text=all_experts, **BOTH))
    batch = batches.build(name, ROWS["right-padding"], device)

    def gradients(model, is_cast):
        with torch.autocast(device, dtype, is_cast):
            loss = model(**batch, use_cache=False).loss
        assert loss.dtype == torch.float32
        return with_gradients(model, loss, loss)

    exact = gradients(stock, False)
    assert error_of(gradients(patched, True), exact) < 2 * error_of(gradients(stock, True), exact)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "internvl", "idefics3"])
def test_autocast_and_checkpointing(name, device):
    models = stock_and_patched(name, device, text={"num_experts_per_tok": 8})  # rounding cannot tip a router
    models[1].gradient_checkpointing_enable()
    with torch.autocast(device, torch.bfloat16):
        outs = [model(**tiny_models.batch(name, device), use_cache=False) for model in models]
    stock, patched = (
        torch.cat([t.flatten() for t in with_gradients(model, out.logits, out.loss)[1:]])
        for model, out in zip(models, outs, strict=True)
    )
    assert outs[0].logits.dtype == outs[1].logits.dtype
    assert (patched - stock).norm() < 0.03 * stock.norm()


def with_lora(model):
    return tiny_models.with_lora(model, target_modules="all-linear", target_parameters=None)


def stock_and_both_orders(build, wrap):
    return (wrapped(build(), wrap, order, **BOTH) for order in ("stock", *ORDERS))


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_lora(name, device):
    batch = batches.build(name, ROWS["right-padding"], device)
    versions = stock_and_both_orders(lambda: tiny_models.model(name, device), with_lora)
    expected = step(next(versions), batch)
    for model in versions:
        with OpNames() as seen:
            assert error_of(step(model, batch), expected) < 1e-3
        assert {"mmops::unpad", "mmops::gated_activation", "mmops::_class_losses"} <= seen.names


@pytest.mark.slow
def test_qlora(device, tmp_path):
    pytest.importorskip("bitsandbytes")
    import peft

    tiny_models.model("qwen3_vl", "cpu", text={"intermediate_size": 64}).save_pretrained(tmp_path)
    batch = batches.build("qwen3_vl", ROWS["right-padding"], device)

    def build():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return transformers.AutoModelForImageTextToText.from_pretrained(
            tmp_path, quantization_config=config, device_map=device
        )

    versions = stock_and_both_orders(
        build, lambda model: with_lora(peft.prepare_model_for_kbit_training(model))
    )
    expected, *results = (step(model, batch) for model in versions)
    assert max(error_of(result, expected) for result in results) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_trainer_with_gradient_accumulation(name, device, tmp_path):
    kinds = ["right-padding", "only-text", "a-row-of-text", "videos-and-images"]
    data = [batches.build(name, ROWS[rows], "cpu") for rows in kinds]
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    stock, patched = (
        transformers.Trainer(
            model,
            transformers.TrainingArguments(**settings(device, tmp_path), **sizes),
            lambda rows: rows[0],
            data,
        )
        for model in stock_and_patched(name, device, **BOTH)
    )
    assert_same_runs(stock, patched)
    assert patched.evaluate(data)["eval_loss"] == pytest.approx(stock.evaluate(data)["eval_loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_sft_trainer(packing, device, tmp_path):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    data = datasets.Dataset.from_dict(
        {"input_ids": [torch.randint(3, IMAGE, (n,)).tolist() for n in range(3, 19)]}
    )

    def trainer(model):
        config = trl.SFTConfig(
            **settings(device, tmp_path), per_device_train_batch_size=2, packing=packing, max_length=32
        )
        return trl.SFTTrainer(model, config, train_dataset=data, processing_class=tiny_tokenizer())

    stock, patched = stock_and_patched("qwen3_vl", device, **BOTH)
    patched_last = trainer(tiny_models.model("qwen3_vl", device))
    patch(patched_last.model, **BOTH)
    assert_same_runs(trainer(stock), trainer(patched), patched_last)


@pytest.mark.slow
def test_the_finetuning_example(device, tmp_path, capsys):
    images = Qwen2VLImageProcessorPil(patch_size=PATCH, size={"shortest_edge": 16, "longest_edge": 256})
    for part in tiny_models.model("qwen3_vl", "cpu"), tiny_tokenizer(), images:
        part.save_pretrained(tmp_path)
    for width in 8, 20:
        Image.new("RGB", (width, 8), "red").save(tmp_path / f"{width}.png")
    lines = [{"image": f"{width}.png", "question": "4 5", "answer": f"{width} 7"} for width in (8, 20)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune.py"))["main"]

    def losses(*arguments):
        main(
            [*map(str, arguments), "--device", device, "--dtype=float32", "--steps=4", "--learning-rate=1e-3"]
        )
        _, *steps, speed = capsys.readouterr().out.splitlines()
        assert speed.endswith("x stock")
        ours, stock = ([float(line.split()[column]) for line in steps] for column in (1, 3))
        assert ours == pytest.approx(stock, rel=1e-2) and ours[-1] < ours[0]
        return ours

    losses(tmp_path)
    losses(tmp_path, "--lora=4", "--data", tmp_path / "chats.jsonl")
    data = "--data", tmp_path / "chats.jsonl"
    before = losses(tmp_path, *data, "--output", tmp_path / "tuned")
    assert losses(tmp_path / "tuned", *data)[0] < before[-1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_trainers_with_a_reference_model(method, device, tmp_path):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    language_models.model().save_pretrained(tmp_path)
    texts = [" ".join(map(str, torch.randint(3, IMAGE, (n,)).tolist())) for n in range(2, 10)]
    answers = {"chosen": [f" {t}" for t in texts[::-1]], "rejected": [f" {t} 7" for t in texts]}
    data = datasets.Dataset.from_dict({"prompt": texts} | (answers if method == "DPO" else {}))

    def trainer(is_patched):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        options = settings(device, tmp_path) | {"per_device_train_batch_size": 4, "beta": 0.1}
        given = {"train_dataset": data, "processing_class": tiny_tokenizer()}
        if method == "DPO":
            made = trl.DPOTrainer(model, args=trl.DPOConfig(**options), **given)
        else:
            config = trl.GRPOConfig(**options, num_generations=2, max_completion_length=4)
            made = trl.GRPOTrainer(model, count_of_ones, config, **given)
        for each in (made.model, made.ref_model) * is_patched:
            patch(each, skip_padding=True)
        return made

    patched = trainer(is_patched=True)
    assert_same_runs(trainer(is_patched=False), patched, atol=1e-5)
    assert all(report(each).calls["skip_padding"] for each in (patched.model, patched.ref_model))


def count_of_ones(completions, **_):
    return [float(text.count("1")) for text in completions]


@pytest.mark.slow
def test_the_grpo_example(device, tmp_path, capsys):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = None  # as Llama's and Mistral's have none
    for part in language_models.model(), tokenizer:
        part.save_pretrained(tmp_path)
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/grpo.py"))["main"]
    main.__globals__["reward"] = lambda answer: answer.count("1") / 8
    sizes = (
        "--steps=10 --stock-steps=2 --max-new-tokens=4 --learning-rate=0.02 --dtype=float32 --group-size=16"
    )
    main([str(tmp_path), "--device", device, *sizes.split()])
    _, *steps, speed = capsys.readouterr().out.partition("stock reward")[2].splitlines()  # DeepSpeed logs too
    rewards = [float(line.split()[1]) for line in steps]
    assert speed.endswith("x stock") and sum(rewards[-3:]) > 1.2 * sum(rewards[:3])
