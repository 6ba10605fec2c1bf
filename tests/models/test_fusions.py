"""What the patch does across modules, and to layouts."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import DynamicCache

from torch_mmops.transformers import patch

import tiny_models
from helpers import OpNames
from tiny_models import stock_and_patched


class GeluMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.act, self.up = nn.Linear(64, 64), nn.GELU("tanh"), nn.Linear(64, 64)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Residual(GeluMlp):
    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Clamped(GeluMlp):
    def forward(self, x):
        return self.down(self.act(self.up(x).clamp(max=1e4)))


class Dropping(GeluMlp):
    def forward(self, x):
        return self.down(F.dropout(self.act(self.up(x)), 0.5, self.training))


def kept_bytes(model, batch):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(**batch).loss
    return sum(kept.values()), loss


def test_the_gates_result_is_kept_only_for_a_projection_that_is_not_plain(device):
    model, batch = stock_and_patched("qwen3_vl", device)[1].train(), tiny_models.batch("qwen3_vl", device)
    lean, loss = kept_bytes(model, batch)
    inputs = []
    for layer in model.get_decoder().layers:
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, args: inputs.append(args[0].nbytes))
    full, same_loss = kept_bytes(model, batch)
    assert full - lean == sum(inputs) > 0 and loss == same_loss


def test_global_backward_hooks_see_the_projection():
    mlp, seen = stock_and_patched("qwen3_vl", "cpu")[1].get_decoder().layers[0].mlp, []
    with nn.modules.module.register_module_full_backward_hook(lambda module, *_: seen.append(module)):
        mlp(torch.randn(2, mlp.up_proj.in_features, requires_grad=True)).sum().backward()
    assert mlp.down_proj in seen and mlp.act_fn in seen


@pytest.mark.parametrize("saves_products", [False, True])
def test_checkpointing_repeats_no_more_products_than_in_stock(saves_products):
    saved, counts = [torch.ops.aten.mm.default] * saves_products, []
    for model in stock_and_patched("qwen3_vl", "cpu"):
        mlp = model.get_decoder().layers[0].mlp
        x = torch.randn(2, 3, mlp.up_proj.in_features, requires_grad=True)
        with OpNames() as seen:
            contexts = partial(create_selective_checkpoint_contexts, saved)
            checkpoint(mlp, x, use_reentrant=False, context_fn=contexts).sum().backward()
        counts.append(seen.counts["aten::mm"])
    assert counts[0] == counts[1] > 0


def test_a_backward_under_autocast_of_a_forward_outside_it(device):
    grads = []
    for model in stock_and_patched("qwen3_vl", device):
        mlp = model.get_decoder().layers[0].mlp
        loss = mlp(torch.ones(2, mlp.up_proj.in_features, device=device)).sum()
        with torch.autocast(device, torch.bfloat16):
            grads.append(torch.autograd.grad(loss, mlp.up_proj.weight)[0])
    assert (grads[0] - grads[1]).norm() < 0.02 * grads[0].norm()


def test_only_a_plain_chain_is_an_mlp_with_a_gelu():
    assert patch(nn.ModuleList([Residual(), GeluMlp(), Clamped(), Dropping()])) == ["1"]


@pytest.mark.parametrize("case", ["inference", "training", "hooked", "autocast", "float32"])
def test_a_gelu_is_fused_in_plain_inference(case, cuda):
    stock = GeluMlp().to(cuda, torch.float32 if case in ("float32", "autocast") else torch.bfloat16)
    patch(mlp := copy.deepcopy(stock))
    if case == "hooked":
        mlp.up.register_forward_hook(lambda *_: None)
    x = torch.randn(5, 3, 64).to(stock.up.weight).transpose(0, 1)
    with torch.set_grad_enabled(case == "training"), torch.autocast(cuda, enabled=case == "autocast"):
        with OpNames() as seen:
            out = mlp(x)
        torch.testing.assert_close(out, stock(x), atol=0.02, rtol=0.02)
    assert ("aten::_addmm_activation" in seen.names) == (case == "inference")


def test_siglips_tokens_become_rows(device):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    stock = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes, image_size=32)).to(device)
    patch(tower := copy.deepcopy(stock))
    pixels = torch.randn(2, 3, 32, 32, device=device)
    got, want = (model(pixels, output_hidden_states=True).hidden_states for model in (tower, stock))
    torch.testing.assert_close(got, want)
    assert all(states.is_contiguous() for states in got) and not want[0].is_contiguous()


class CountingCache(DynamicCache):
    def update(self, keys, *args, **kwargs):
        self.seen = keys.shape[2]
        return super().update(keys, *args, **kwargs)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("kind", [DynamicCache, CountingCache])
@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_a_prefill_fills_a_cache_as_stock_does(kind, is_padded, device):
    stock, patched = stock_and_patched("qwen3_vl", device, skip_padding=True)
    ids = torch.randint(8, (2, 6), device=device)
    mask = F.pad(torch.ones_like(ids[:, :4]), (2, 0), value=0 if is_padded else 1)
    got, want = (
        model(input_ids=ids, attention_mask=mask, past_key_values=kind(config=model.config)).past_key_values
        for model in (patched, stock)
    )
    assert kind is DynamicCache or got.seen == 6
    for ours, theirs in zip(got.layers, want.layers, strict=True):
        for a, b in (ours.keys, theirs.keys), (ours.values, theirs.values):
            assert a.stride() == b.stride()
            torch.testing.assert_close(
                *(t.transpose(1, 2)[mask.bool()] for t in (a, b)), atol=1e-4, rtol=1e-4
            )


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
    assert [f"mmops.{op}" in graphs[0] for op in ("rms_norm", "rotary", "gated_activation")] == [
        has_our_ops
    ] * 3
