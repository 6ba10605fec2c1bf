"""`experts_implementation="mmops"`, against transformers' own, and how a model comes to use it."""

import inspect

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.integrations.moe import use_experts_implementation

from torch_mmops.transformers import patch, unpatch

import tiny_models
from helpers import no_sync
from tiny_models import MOE, TEXT, banks_of, generate, is_ours, stock_and_patched, with_gradients

EXPERTS, HIDDEN, WIDTH = 5, 16, 24
KINDS = {
    "gated": {},
    "ungated": {"has_gate": False},
    "biased": {"has_bias": True},
    "ungated-transposed-biased": {"has_gate": False, "is_transposed": True, "has_bias": True},
    "learned-activation": {"activation": nn.PReLU},
}


def bank(device, activation=nn.SiLU, **kind):
    @use_experts_implementation(**kind)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, activation()
            self.norm = nn.LayerNorm(HIDDEN) if kind.get("has_post_expert_norm") else None
            up = ("gate_up_proj", 2 * WIDTH) if kind.get("has_gate", True) else ("up_proj", WIDTH)
            for name, outputs, inputs in (*up, HIDDEN), ("down_proj", HIDDEN, WIDTH):
                shape = (inputs, outputs) if kind.get("is_transposed") else (outputs, inputs)
                self.register_parameter(name, nn.Parameter(torch.randn(EXPERTS, *shape) / 4))
                if kind.get("has_bias"):
                    self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, outputs)))

        def _apply_post_expert_norm(self, rows, ids):
            return self.norm(rows) * (1 + ids.unsqueeze(1))

    return Experts(transformers.PreTrainedConfig()).to(device)


def step(experts, implementation, x, keys, weights):
    experts.config._experts_implementation = implementation
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    if implementation == "mmops":
        out = experts(x, keys, weights)
    else:
        out = experts(x, keys.clamp(max=EXPERTS - 1), weights * (keys < EXPERTS))
    return out, *torch.autograd.grad(out.square().sum(), [x, weights, *experts.parameters()])


def sample(device, tokens, ids, dtype=torch.float32):
    x, weights = (torch.rand(tokens, n, device=device, dtype=dtype) for n in (HIDDEN, 3))
    return x, torch.randint(ids, (tokens, 3), device=device), weights


@pytest.mark.parametrize("ids", [EXPERTS, EXPERTS + 1], ids=["local", "padded"])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients(kind, ids, device, deterministic):
    """Under deterministic algorithms, new memory is full of NaN."""
    experts, inputs = bank(device, **KINDS[kind]), sample(device, 11, ids)
    torch.testing.assert_close(
        step(experts, "mmops", *inputs), step(experts, "batched_mm", *inputs), rtol=1e-4, atol=1e-4
    )


@pytest.mark.skipif(
    "has_post_expert_norm" not in inspect.signature(use_experts_implementation).parameters,
    reason="this transformers has no norm after the experts",
)
def test_a_norm_after_the_experts(device, deterministic):
    experts, inputs = bank(device, has_post_expert_norm=True), sample(device, 11, EXPERTS + 1)
    torch.testing.assert_close(
        step(experts, "mmops", *inputs), step(experts, "batched_mm", *inputs), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("kind", KINDS)
def test_selective_checkpointing_that_saves_the_products(kind, device):
    experts, inputs = bank(device, **KINDS[kind]), sample(device, 11, EXPERTS)
    expected, plain = step(experts, "batched_mm", *inputs), experts.forward
    products = [torch.ops.mmops._grouped_product.default, torch.ops.mmops._experts.default]
    contexts = lambda: create_selective_checkpoint_contexts(products)  # noqa: E731
    experts.forward = lambda *args: checkpoint(plain, *args, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(step(experts, "mmops", *inputs), expected, rtol=1e-4, atol=1e-4)


def test_no_token_for_this_rank(device):
    x, keys, weights = sample(device, 4, 2)
    assert not any(
        t.any() for t in step(bank(device, has_bias=True), "mmops", x, 0 * keys + EXPERTS, weights)
    )


def test_no_sync(cuda):
    experts, inputs = bank(cuda, has_bias=True).bfloat16(), sample(cuda, 50, EXPERTS + 1, torch.bfloat16)
    with no_sync():
        results = step(experts, "mmops", *inputs)
    for got, want in zip(results, step(experts, "batched_mm", *inputs), strict=True):
        assert (got - want).norm() < 0.05 * want.norm()


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])  # the second has biases and a gate of its own
def test_any_model_can_ask_for_it(name, device):
    results, ids = [], torch.randint(96, (2, 9), device=device)
    for implementation in "mmops", "eager":
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **TEXT, num_local_experts=4, num_experts_per_tok=2)
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.2)
        out = model.to(device)(ids, labels=ids)
        results.append(with_gradients(model, out.logits, out.loss))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("choice", ["eager", "grouped_mm", {"text_config": "batched_mm"}], ids=str)
@pytest.mark.parametrize("part", ["", "model.language_model.layers.1"])
@pytest.mark.parametrize("name", MOE)
def test_a_later_choice_of_experts_wins(name, part, choice):
    model = tiny_models.model(
        name, "cpu", experts_implementation="batched_mm" if part and choice == "grouped_mm" else "grouped_mm"
    )
    patch(model.get_submodule(part))
    assert is_ours(model, name)
    model.set_experts_implementation(choice)
    assert not is_ours(model, name)
    model.set_experts_implementation("mmops")
    assert is_ours(model, name)


@pytest.mark.parametrize("name", MOE)
def test_generating_makes_no_choice_of_experts(name, device):
    """On a GPU, `generate` switches "grouped_mm" to "batched_mm" and back."""
    stock, patched = stock_and_patched(name, device)
    patched.set_experts_implementation(patched.get_experts_implementation())
    steps = []
    banks_of(patched)[0].register_forward_pre_hook(
        lambda *_: steps.append(patched.get_experts_implementation()["text_config"])
    )
    generate(patched, tiny_models.batch(name, device))
    assert steps == ["mmops"] * 4 and is_ours(patched, name, device)
    unpatch(patched)
    assert patched.get_experts_implementation() == stock.get_experts_implementation()


@pytest.mark.parametrize("name", MOE)
def test_a_model_that_shares_the_config_stays_stock(name):
    model = tiny_models.model(name, "cpu")
    other = type(model)(model.config)
    patch(model)
    assert is_ours(model, name) and not is_ours(other, name)
