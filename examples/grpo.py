"""Teaches a small language model to answer in digits by GRPO, and compares its first steps with stock's.

    python examples/grpo.py [CHECKPOINT]

One copy of the model does everything. It samples with `generate()`, scores the samples with
`token_log_probs`, and with its LoRA adapters turned off it is the reference policy. It needs transformers and
PEFT.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_mmops.transformers import patch, token_log_probs

IGNORED = -100
Scorer = Callable[..., tuple[Tensor, Tensor]]


def questions() -> Iterator[str]:
    draw = random.Random(0)
    while True:
        yield f"Name some numbers between {draw.randint(1, 9)} and {draw.randint(10, 9999)}."


def reward(answer: str) -> float:
    """The share of its characters that are digits."""
    return sum(map(str.isdigit, answer)) / max(len(answer), 1)


def from_logits(model: Any, temperature: float, labels: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """What `token_log_probs` returns, as stock computes it."""
    logs = (model(**inputs).logits[:, :-1].float() / temperature).log_softmax(-1)
    is_labelled = labels[:, 1:] != IGNORED
    picked = logs.gather(2, labels[:, 1:, None].clamp(min=0))[..., 0]
    return picked * is_labelled, -(logs.exp() * logs).sum(-1) * is_labelled


def sample(model: Any, tokenizer: Any, prompts: list[str], options: argparse.Namespace) -> tuple[Any, Tensor]:
    """Returns a batch of a group of answers to each prompt, with labels on the answers, and their rewards."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    asked = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.eval().generate(
        **asked.to(options.device),
        do_sample=True,
        temperature=options.temperature,
        top_k=0,  # the samples must come from the policy that is scored
        top_p=1.0,
        repetition_penalty=1.0,
        num_return_sequences=options.group_size,
        max_new_tokens=options.max_new_tokens,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    in_prompt = asked["attention_mask"].repeat_interleave(options.group_size, 0)
    answers = ids[:, in_prompt.shape[1] :]
    ends = (answers == tokenizer.eos_token_id).long()
    in_answer = ends.cumsum(1) == ends  # up to the first end, and that too
    batch = {
        "input_ids": ids,
        "attention_mask": torch.cat([in_prompt, in_answer], 1),
        "labels": torch.cat([torch.full_like(in_prompt, IGNORED), answers.where(in_answer, IGNORED)], 1),
    }
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    return batch, torch.tensor([reward(text) for text in texts], device=ids.device)


def grpo_loss(model: Any, score: Scorer, batch: Any, rewards: Tensor, options: argparse.Namespace) -> Tensor:
    """Each answer is pushed by how much better it is than its group's others, and held near the reference."""
    groups = rewards.view(-1, options.group_size)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    with torch.no_grad(), model.disable_adapter():
        reference, _ = score(model, options.temperature, **batch, use_cache=False)
    log_probs, _ = score(model.train(), options.temperature, **batch, use_cache=False)
    drift = reference - log_probs  # 0 where there is no label
    losses = -advantages.view(-1, 1) * log_probs + options.beta * (drift.exp() - drift - 1)
    return losses.sum() / (batch["labels"] != IGNORED).sum()


def train(options: argparse.Namespace, is_patched: bool) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward and seconds."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.checkpoint, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(options.checkpoint, dtype=options.dtype)
    model = get_peft_model(
        model.to(options.device), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )
    if is_patched:
        patch(model, skip_padding=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, prompts = torch.optim.AdamW(trained, options.learning_rate, fused=True), questions()
    while True:
        start = time.perf_counter()
        batch, rewards = sample(model, tokenizer, list(islice(prompts, options.prompts)), options)
        grpo_loss(model, token_log_probs if is_patched else from_logits, batch, rewards, options).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield rewards.mean().item(), time.perf_counter() - start  # `item` waits for the device


def main(arguments: list[str] | None = None) -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "checkpoint",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hugging Face hub, or a folder",
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--stock-steps", type=int, default=5, help="how many to compare with stock")
    parser.add_argument("--prompts", type=int, default=4, help="in a step")
    parser.add_argument("--group-size", type=int, default=8, help="answers to each prompt")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument(
        "--beta", type=float, default=0.01, help="the weight of the divergence from the reference"
    )
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--dtype", default="bfloat16" if has_gpu else "float32")
    parser.add_argument("--device", default="cuda" if has_gpu else "cpu")
    options = parser.parse_args(arguments)
    if options.group_size < 2:
        parser.error("a group needs at least 2 answers, which are compared with each other")

    stock, ratios = (
        list(islice(train(options, is_patched=False), min(options.steps, options.stock_steps))),
        [],
    )
    print("step   reward       ms  stock reward       ms")
    for step, (mean, seconds) in enumerate(islice(train(options, is_patched=True), options.steps)):
        line = f"{step:4}{mean:9.3f}{1e3 * seconds:9.1f}"
        for stock_mean, stock_seconds in stock[step : step + 1]:
            line += f"{stock_mean:14.3f}{1e3 * stock_seconds:9.1f}"
            ratios.append(stock_seconds / seconds)
        print(line, flush=True)
    if ratios:
        print(f"median speed: {statistics.median(ratios):.2f}x stock")


if __name__ == "__main__":
    main()
