"""`token_log_probs`, and `Trainer`'s evaluation without logits. The oracle is the stock model's logits."""

import copy
from concurrent.futures import ThreadPoolExecutor

import language_models
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from torch_mmops.transformers import report, token_log_probs

import batches
import every_type
import tiny_models
from helpers import OpNames
from tiny_models import BOTH, assert_close, state_of


def from_logits(model, temperature=1.0, **inputs):
    labels = inputs["labels"][:, 1:]
    logits = model(**inputs).logits[:, -labels.shape[1] - 1 : -1].float()
    logs = (logits.clamp(min=-1e4) / temperature).log_softmax(-1)  # a model may rule a class out
    picked = -F.nll_loss(logs.transpose(1, 2), labels, reduction="none")
    return picked, -(logs.exp() * logs).sum(-1) * (labels != -100)


def step(score, model, inputs, temperature=0.7):
    model.zero_grad()
    log_probs, entropy = score(model, temperature, **inputs)
    (log_probs.sin() + entropy.square()).sum().backward()
    return log_probs, entropy, [p.grad.clone() for p in model.parameters() if p.grad is not None]


def is_fused(stock, model, inputs):
    """Compares a step with stock's, and returns whether our head ran."""
    expected = step(from_logits, stock, inputs)
    with OpNames() as seen:
        torch.testing.assert_close(step(token_log_probs, model, inputs), expected, rtol=1e-3, atol=2e-4)
    return "mmops::_class_log_probs" in seen.names


def hooks_of(model):
    return [(len(part._forward_pre_hooks), len(part._forward_hooks)) for part in model.modules()]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_moe"])
@pytest.mark.parametrize("is_training", [False, True], ids=["eval", "train"])
def test_a_model_with_images_patched_or_not(name, is_training, device):
    batch = batches.build(name, batches.ROWS["right-padding"], device)
    stock, patched = (m.train(is_training) for m in tiny_models.stock_and_patched(name, device, **BOTH))
    assert is_fused(stock, stock, batch) and is_fused(stock, patched, batch)
    assert report(patched).calls["skip_padding"] == 1


@pytest.mark.parametrize("padding", ["left", "right", "empty-row"])
def test_pads_that_are_read_keep_their_values(padding, device):
    stock, patched = language_models.with_patch(language_models.model(device=device))
    assert is_fused(stock, patched, language_models.batch(padding, device))
    assert report(patched).calls["skip_padding"] == 1
    if padding == "right":
        with pytest.warns(UserWarning, match="without skip_padding"):
            assert is_fused(stock, patched, language_models.batch(padding, device, labels="ids"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("gemma2", {"final_logit_softcapping": 0.2}), ("granite", {"logits_scaling": 0.3}), ("gpt2", {})],
)
def test_a_models_own_scale_and_cap(name, settings, device):
    model = language_models.model(name, device, **settings).eval()
    assert is_fused(model, model, language_models.batch("right", device))


@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_a_model_that_rules_classes_out(temperature, device):
    """Chameleon gives its image tokens the lowest float, which is -inf at a temperature below 1."""
    model, batch = every_type.build("chameleon", device)
    ours, expected = (step(f, model.eval(), batch, temperature) for f in (token_log_probs, from_logits))
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("adapter", ["lora", "lora-on-the-head", "prompt"])
def test_peft(adapter, device):
    import peft

    targets = ["q_proj", *["lm_head"] * (adapter == "lora-on-the-head")]
    config = (
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        if adapter == "prompt"
        else peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    )
    model, batch = (
        peft.get_peft_model(language_models.model(device=device), config),
        language_models.batch("right", device),
    )
    with OpNames() as seen:
        assert is_fused(model, model, batch) == (adapter != "lora-on-the-head")
    assert "mmops::masked_select_rows" in seen.names


def test_an_adapter_for_each_row_of_the_batch():
    """PEFT hooks the head during the call."""
    model = tiny_models.with_lora(language_models.model(), target_modules=["lm_head"], target_parameters=None)
    batch = language_models.batch("right") | {"adapter_names": ["__base__", "default"]}
    assert_close(token_log_probs(model.eval(), **batch), from_logits(model, **batch))


def test_a_wrapped_head_is_given_the_labelled_rows_alone(monkeypatch):
    model, batch = (
        tiny_models.with_lora(language_models.model(), target_modules=["lm_head"], target_parameters=None),
        language_models.batch("right"),
    )
    shapes, weight = [], model.get_output_embeddings().weight
    linear = F.linear
    monkeypatch.setattr(
        F, "linear", lambda x, w, b=None: (w is weight and shapes.append(x.shape[:2])) or linear(x, w, b)
    )
    token_log_probs(model, **batch)
    assert shapes == [(1, 11)]


@pytest.mark.parametrize("wrapper", ["ddp", "ddp-that-looks-for-unused", "fsdp"])
def test_data_parallel_wrappers(wrapper):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    stock, model = language_models.with_patch(language_models.model(), skip_logits=True)
    batch = language_models.batch("left")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        if wrapper == "fsdp":
            fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        else:
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=wrapper != "ddp")
        for _ in range(2):
            with OpNames() as seen:
                *results, grads = step(token_log_probs, model, batch)
            grads = [grad.full_tensor() if wrapper == "fsdp" else grad for grad in grads]
            assert_close((*results, grads), step(from_logits, stock, batch))
            assert "mmops::_class_log_probs" in seen.names
    finally:
        dist.destroy_process_group()


def test_accelerates_mixed_precision(device):
    from accelerate.utils import convert_outputs_to_fp32

    model, batch = language_models.model(device=device), language_models.batch("right", device)
    model.forward = convert_outputs_to_fp32(torch.autocast(device, torch.bfloat16)(model.forward))
    with OpNames() as seen:
        results = token_log_probs(model, **batch)
    assert "mmops::_class_log_probs" in seen.names
    torch.testing.assert_close(results, from_logits(model, **batch), rtol=1e-4, atol=1e-4)


class Doubling(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        outputs = self.model(**inputs)
        outputs.logits = outputs.logits + outputs.logits.roll(1, 1)
        return outputs


@pytest.mark.parametrize(
    "change", ["hook-on-the-head", "hook-on-the-model", "wrapper", "compiled", "checkpointed", "own-code"]
)
def test_whatever_may_read_the_logits_gets_them_all(change):
    model, batch = language_models.model(), language_models.batch("right")
    if change == "hook-on-the-head":
        model.lm_head.register_forward_hook(lambda _, args, logits: logits.cumsum(1))
    elif change == "hook-on-the-model":
        model.register_forward_hook(lambda _, args, out: out.__setitem__("logits", out.logits.cumsum(1)))
    elif change == "wrapper":
        model = Doubling(model)
    elif change == "compiled":
        model = torch.compile(model, backend="eager")
    elif change == "checkpointed":
        model = checkpoint_wrapper(model)
        batch["use_cache"] = False
    else:

        class Own(type(model)):
            def forward(self, **inputs):
                outputs = super().forward(**inputs)
                outputs.logits = outputs.logits.cumsum(1)
                return outputs

        model.__class__ = Own
    assert not is_fused(model, model, batch)


def test_the_model_is_left_as_it_was_and_other_threads_get_their_logits():
    model, batch = language_models.model(), language_models.batch("right")
    expected, before, found = model(**batch).logits, (state_of(model), hooks_of(model)), []

    def meanwhile(*_):
        handle.remove()
        with ThreadPoolExecutor() as pool:
            found.append(
                pool.submit(lambda: (model(**batch).logits, token_log_probs(model, **batch))).result()
            )

    handle = model.model.norm.register_forward_hook(meanwhile)
    assert_close((expected, token_log_probs(model, **batch)), found[0])
    with pytest.raises(ValueError, match=r"of shape \[2, 8\], but the model gives them for \[2, 9\]"):
        token_log_probs(model, **batch | {"labels": batch["labels"][:, 1:]})
    assert (state_of(model), hooks_of(model)) == before


def test_a_batch_with_no_label_gives_zeros(device):
    model, batch = language_models.model(device=device), language_models.batch("right", device)
    *results, grads = step(token_log_probs, model, batch | {"labels": torch.full_like(batch["labels"], -100)})
    assert grads and not any(tensor.any() for tensor in (*results, *grads))


def test_errors_of_token_log_probs():
    model, batch = language_models.model(), language_models.batch("right")
    for expected, changes in {
        "expected labels to be a tensor": {"labels": None},
        "expected temperature to be positive": {"temperature": 0},
        "leave out logits_to_keep": {"logits_to_keep": 1},
    }.items():
        with pytest.raises(ValueError, match=expected):
            token_log_probs(model, **batch | changes)
    with pytest.raises(ValueError, match="LlamaModel returns no logits"):
        token_log_probs(model.model, **batch)
    with pytest.raises(TypeError, match="Linear holds none"):
        token_log_probs(model.lm_head, **batch)


class ReadingLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        outputs = model(**inputs)
        return outputs.logits[:, :4].square().mean(), outputs


@pytest.mark.parametrize("use", ["loss", "metrics", "own-loss"])
def test_trainer_evaluates_without_logits_if_it_wants_the_loss_alone(use, device, tmp_path):
    batch = language_models.batch("right")
    stock, patched = language_models.with_patch(language_models.model(device=device), skip_logits=True)
    settings = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", disable_tqdm=True)
    options = {"compute_metrics": lambda p: {"top": p.predictions[:, :4].max()}} if use == "metrics" else {}

    def evaluate(model):
        cls = ReadingLogits if use == "own-loss" else transformers.Trainer
        found = cls(model, copy.copy(settings), lambda rows: dict(batch), **options).evaluate([batch])
        return found["eval_loss"], found.get("eval_top", 0)

    assert evaluate(patched) == pytest.approx(evaluate(stock), rel=1e-4)
    assert report(patched).calls["skip_logits"] == (use == "loss")
    assert patched.eval()(**language_models.batch("right", device)).logits is not None
