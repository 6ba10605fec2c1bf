"""The fusions round attention's heads and projections, and those of a layer's scales and first norm."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_mmops.transformers import patch

import tiny_models
from helpers import OpNames, capture
from tiny_models import assert_close, stock_and_patched, with_gradients


def nodes_of(loss):
    """Counts the nodes of a graph by name."""
    seen, counts = [loss.grad_fn], {}
    known = set(seen)
    for node in seen:  # the list grows as the loop finds more
        counts[node.name()] = counts.get(node.name(), 0) + 1
        following = {other for other, _ in node.next_functions if other is not None} - known
        known |= following
        seen += following
    return {
        name[len("Mmops") : -len("Backward")]: n for name, n in counts.items() if name.startswith("Mmops")
    }


def models_of(name, device):
    """Their norms, biases and scales are not the plain ones that a new model has."""
    models = stock_and_patched(name, device)
    for model in models:
        torch.manual_seed(0)
        for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
            vector.data += 0.2 * torch.randn_like(vector)
    return models


def fused_in_a_step(name, device, stock, patched):
    batch = tiny_models.batch(name, device, video=False)
    tiny_models.assert_same_step(stock, patched, batch)
    with torch.no_grad():
        assert_close(patched(**batch).logits, stock(**batch).logits)
    return nodes_of(patched(**batch).loss)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "qwen3_vl",
            {"NormRotary": 6, "SplitRotary": 2, "GeluProjection": 2, "NormAndInput": 5, "Projections": 12},
        ),
        ("qwen2_5_vl", {"SplitRotary": 2, "NormAndInput": 5, "Projections": 12}),
        ("gemma3", {"NormRotary": 6, "GeluProjection": 2, "NormAndInput": 5, "Projections": 13}),
        ("internvl", {"ScaledSum": 4, "GeluProjection": 2, "NormAndInput": 5, "Projections": 13}),
    ],
)
def test_the_fusions_run_and_agree_with_stock(name, expected, device):
    counts = fused_in_a_step(name, device, *models_of(name, device))
    assert {kind: counts.get(kind) for kind in expected} == expected


def shift(module):
    module.register_forward_hook(lambda _, args, out: out + out[..., :1].detach().cos())


@pytest.mark.parametrize(
    ("part", "kind", "left"),
    [
        ("language_model.layers.0.self_attn.q_norm", "NormRotary", 4),
        ("language_model.layers.0.self_attn.k_norm", "NormRotary", 4),
        ("language_model.layers.0.self_attn.k_proj", "Projections", 11),
        ("language_model.layers.1.mlp.up_proj", "Projections", 11),
        ("language_model.layers.1.input_layernorm", "NormAndInput", 4),
        ("visual.blocks.0.attn.qkv", "SplitRotary", 2),
        ("visual.blocks.0.mlp.linear_fc1", "GeluProjection", 1),
        ("visual.blocks.0.mlp.act_fn", "GeluProjection", 1),
    ],
)
def test_a_fusion_yields_to_a_hook(part, kind, left, device):
    models = models_of("qwen3_vl", device)
    for model in models:
        shift(model.model.get_submodule(part))
    assert fused_in_a_step("qwen3_vl", device, *models)[kind] == left


@pytest.mark.parametrize("change", [None, shift, lambda table: setattr(table, "padding_idx", 0)])
def test_a_towers_positions_are_one_weighted_sum(change, device):
    models = models_of("qwen3_vl", device)
    for model in models if change else ():
        change(model.model.visual.pos_embed)
    assert ("SegmentSum" in fused_in_a_step("qwen3_vl", device, *models)) == (change is None)


@pytest.mark.parametrize(
    ("watched", "fused"),
    [
        (None, 3),
        ("self_attn", 3),
        ("mlp.up_proj", 3),
        ("post_attention_layernorm", 2),
        ("mlp", 2),
        ("mlp.down_proj", 2),
    ],
)
def test_the_last_product_adds_into_a_stream_that_no_hook_has_seen(watched, fused, device):
    results = []
    for model in models_of("qwen3_vl", device):
        held = []
        if watched:
            part = model.get_decoder().layers[1].get_submodule(watched)
            part.register_forward_hook(lambda _, args, out, held=held: held.append((args, out)))
        with torch.no_grad(), OpNames() as seen:
            out = model(**tiny_models.batch("qwen3_vl", device), output_hidden_states=True)
        results.append((out.hidden_states, held))
    assert_close(*results)
    assert seen.counts["aten::addmm_"] == fused + seen.counts["mmops::_add_layer_norm_and_shift"]


@pytest.mark.parametrize("watched", [None, "norm", "mlp", "first", "second"])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_towers_last_product_adds_into_its_stream_with_its_bias(name, watched, device):
    results = []
    for model in models_of(name, device):
        torch.manual_seed(0)
        blocks = tiny_models.blocks_of(model)
        for block in blocks:
            first, second = (part for part in block.mlp.children() if isinstance(part, nn.Linear))
            nn.init.normal_(second.bias)
        norm, held = getattr(block, "norm2", None) or block.layer_norm2, []
        if part := {"norm": norm, "mlp": block.mlp, "first": first, "second": second}.get(watched):
            part.register_forward_hook(lambda _, args, out, held=held: held.append((args, out)))
        with torch.no_grad(), OpNames() as seen:
            results.append((model(**tiny_models.batch(name, device, video=False)).logits, held))
    assert_close(*results)
    assert seen.counts["mmops::_add_layer_norm_and_shift"] == len(blocks) - bool(watched)


def test_the_heads_stay_fused_under_lora(device):
    models = [
        tiny_models.with_lora(model, target_modules="all-linear", target_parameters=None)
        for model in models_of("qwen3_vl", device)
    ]
    counts = fused_in_a_step("qwen3_vl", device, *models)
    assert (counts["NormRotary"], counts["SplitRotary"], counts["NormAndInput"]) == (6, 2, 4)


@pytest.mark.parametrize("only", ["norm", "rotary"])
def test_the_heads_are_fused_only_if_both_kinds_are_asked_for(only):
    stock, patched = models_of("qwen3_vl", "cpu")
    patch(patched, only=[only])
    assert "NormRotary" not in fused_in_a_step("qwen3_vl", "cpu", stock, patched)


@pytest.mark.parametrize("name", ["qwen3_vl", "internvl"])
def test_float32_weights_under_autocast(name, device):
    results = []
    for model in models_of(name, device):
        with torch.autocast(device, torch.bfloat16):
            out = model(**tiny_models.batch(name, device))
        results.append(with_gradients(model, out.logits, out.loss))
    assert [tensor.dtype for tensor in results[0]] == [tensor.dtype for tensor in results[1]]
    stock, ours = (torch.cat([gradient.flatten() for gradient in result[1:]]) for result in results)
    assert (ours - stock).norm() < 0.05 * stock.norm()


def test_the_gradient_at_a_layers_input_is_whole(device):
    results = []
    for model in models_of("qwen3_vl", device):
        out = model(**tiny_models.batch("qwen3_vl", device), output_hidden_states=True)
        results.append(torch.autograd.grad(out.loss, out.hidden_states))
    assert_close(*results)


def test_a_checkpoint_does_not_repeat_its_last_projection():
    counts = []
    for model in models_of("qwen3_vl", "cpu"):
        mlp = model.model.visual.blocks[0].mlp
        x = torch.randn(6, mlp.linear_fc1.in_features, requires_grad=True)
        with OpNames() as seen:
            checkpoint(mlp, x, use_reentrant=False).sum().backward()
        counts.append((seen.counts["aten::addmm"], seen.counts["aten::mm"]))
    assert counts[0] == counts[1] == (3, 4)


def test_a_frozen_tower_has_its_gelu_as_an_epilogue(cuda):
    stock, patched = (
        model.model.visual.blocks[0].mlp.requires_grad_(False)
        for model in stock_and_patched("qwen3_vl", cuda, torch.bfloat16)
    )
    x = torch.randn(6, stock.linear_fc1.in_features, device=cuda, dtype=torch.bfloat16)
    with OpNames() as seen:
        torch.testing.assert_close(patched(x), stock(x), atol=0.02, rtol=0.02)
    assert "aten::_addmm_activation" in seen.names and patched(x.requires_grad_()).requires_grad


@pytest.mark.caching_allocator
def test_a_fused_layer_is_captured(cuda):
    layer = models_of("qwen3_vl", cuda)[1].get_decoder().layers[0]
    x = torch.randn(2, 9, 64, device=cuda, requires_grad=True)
    tables = tuple(torch.randn(2, 2, 9, 16, device=cuda))

    def step():
        out = layer(x, position_embeddings=tables)
        assert nodes_of(out)["NormRotary"] == 2
        return with_gradients(layer, out.detach(), out.square().mean())

    graph, replayed = capture(step)
    x.data.normal_()
    graph.replay()
    assert_close(replayed, step())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x, attention_mask=None):
        first = self.a(x)
        return first * self.b(x) + self.c(x)


class Rebinds(Attention):
    def forward(self, x, attention_mask=None):
        x = self.a(x) * self.b(x)
        return self.c(x)


class RebindsInABranch(Attention):
    def forward(self, x, attention_mask=None):
        first = self.a(x)
        if attention_mask is None:
            x = x.sin()
        return first * self.b(x)


class WritesToItsInput(Attention):
    def forward(self, x, attention_mask=None):
        first = self.a(x).detach()
        x *= 2
        return first * self.b(x)


class MaySkipOne(Attention):
    def forward(self, x, attention_mask=None):
        first = self.a(x)
        return first if attention_mask is None else self.b(x)


@pytest.mark.parametrize(
    ("cls", "fused"),
    [(Attention, 1), (Rebinds, 1), (RebindsInABranch, 0), (WritesToItsInput, 0), (MaySkipOne, 0)],
)
def test_projections_share_only_what_is_surely_one_input(cls, fused):
    stock, x = cls(), torch.randn(3, 8, requires_grad=True)
    patch(nn.ModuleList([patched := copy.deepcopy(stock), Scales()]))
    outs = [module(x.clone()) for module in (patched, stock)]
    assert nodes_of(outs[0]).get("Projections", 0) == fused
    assert_close(*((out, *torch.autograd.grad(out.square().sum(), x)) for out in outs))


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.scale = nn.LayerNorm(8), nn.Parameter(torch.randn(8))

    def forward(self, x, residual):
        x = self.norm(x)
        if self.scale is not None:
            x = self.scale * x
        x = residual + x
        return x


@pytest.mark.parametrize("case", ["plain", "no scale", "wider scale", "broadcast", "transposed"])
def test_a_layers_scale(case, device):
    stock = Scales().to(device)
    patch(patched := copy.deepcopy(stock))
    x, residual = torch.randn(2, 8, 8, device=device)
    residual = {"broadcast": residual[0], "transposed": residual.T}.get(case, residual)
    results = []
    for module in patched, stock:
        if case.endswith("scale"):
            module.scale = nn.Parameter(module.scale.double()) if case == "wider scale" else None
        out = module(x, residual)
        assert ("ScaledSum" in nodes_of(out)) == (module is patched and case == "plain")
        results.append(with_gradients(module, out, out.square().mean()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5, check_stride=True)
