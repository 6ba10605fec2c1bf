"""What the patch does across modules, and to layouts."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from torch_mmops.transformers import patch
from torch_mmops.transformers.layers import layer_norms

import tiny_models
from helpers import OpNames
from tiny_models import (
    GRIDDED,
    assert_close,
    stock_and_patched,
    with_gradients,
)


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


@pytest.mark.parametrize("saves_products", [False, True])
def test_checkpointing_repeats_no_more_products_than_in_stock(saves_products):
    saved, counts = [torch.ops.aten.mm.default] * saves_products, []
    for model in stock_and_patched("qwen3_vl", "cpu"):
        mlp = model.get_decoder().layers[0].mlp
        x = torch.randn(2, 3, mlp.up_proj.in_features, requires_grad=True)
        with OpNames() as seen:
            contexts = partial(create_selective_checkpoint_contexts, saved)
            checkpoint(mlp, x, use_reentrant=False, context_fn=contexts).sum().backward()
        counts.append(seen.counts["aten::mm"] + seen.counts["aten::addmm"])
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


class GeluMlpInFloat32(GeluMlp):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.down(self.act(self.up(x)))


class DecoratedGeluMlp(GeluMlp):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.down(self.act(self.up(x)))


class GatedMlpInFloat32(GeluMlp):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(64, 64)

    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return self.down(self.act(self.gate(x)) * self.up(x))


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("cls", [GeluMlpInFloat32, DecoratedGeluMlp, GatedMlpInFloat32])
def test_an_mlp_that_turns_autocast_off_is_left(cls):
    model, x = nn.Sequential(cls()), torch.randn(3, 64)
    stock = copy.deepcopy(model)
    assert "0" not in patch(model.append(GeluMlp()))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model[0](x), stock(x))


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


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
@pytest.mark.parametrize("side", [28, 33])
def test_whole_images_are_embedded_by_a_product(family, side, device):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}VisionConfig")(**sizes, image_size=28, patch_size=14)
    stock = getattr(transformers, f"{family}VisionModel")(config).to(device)
    patch(tower := copy.deepcopy(stock))
    pixels, results = torch.randn(2, 3, side, 42, device=device, requires_grad=True), []
    for model in stock, tower:
        with OpNames() as seen:
            out = model(pixels, interpolate_pos_encoding=True).pooler_output
        results.append([out, *torch.autograd.grad(out.sin().sum(), [pixels, *model.parameters()])])
    assert_close(*results)
    assert "aten::convolution" not in seen.names


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 8, 4, stride=4)

    def forward(self, pixels):
        return self.convolution(pixels).flatten(2).transpose(1, 2)


class ViewingInAHelper(Embedding):
    def forward(self, pixels):
        features = self.convolution(pixels)
        return features.flatten(2).transpose(1, 2) - self.mean_of(features)

    def mean_of(self, features):
        return features.view(-1).mean()


@pytest.mark.parametrize("cls", [Embedding, ViewingInAHelper])
def test_a_convolution_keeps_its_strides_unless_its_result_only_becomes_tokens(cls):
    patch(patched := copy.deepcopy(stock := cls()))
    expected = stock(pixels := torch.randn(2, 3, 12, 12))
    with OpNames() as seen:
        torch.testing.assert_close(patched(pixels), expected)
    assert ("aten::convolution" in seen.names) == (cls is ViewingInAHelper)


@pytest.mark.parametrize("change", ["hook", "weight"])
def test_a_convolution_whose_result_is_viewed_or_whose_weight_is_resized(change):
    patch(patched := copy.deepcopy(stock := Embedding()))
    pixels, weight = torch.randn(2, 3, 12, 12), torch.randn(8, 3, 6, 6)
    for model in stock, patched:
        if change == "hook":
            model.convolution.register_forward_hook(lambda _, args, out: out - out.view(2, -1).mean())
        else:
            model.convolution.weight = nn.Parameter(weight)
    torch.testing.assert_close(patched(pixels), stock(pixels))


@pytest.mark.parametrize("rows", [4, 600])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_an_mlp_whose_width_is_no_multiple_of_8(rows, is_hooked, cuda, monkeypatch):
    monkeypatch.setitem(GRIDDED["qwen2_5_vl"]["vision_config"], "intermediate_size", 20)
    mlps = [model.model.visual.blocks[0].mlp for model in stock_and_patched("qwen2_5_vl", cuda)]
    x, results = torch.randn(rows, 16, device=cuda), []
    for mlp in mlps:
        for linear in mlp.gate_proj, mlp.up_proj, mlp.down_proj:
            linear.bias.data.fill_(0.5)
        if is_hooked:
            mlp.up_proj.register_forward_hook(lambda _, args, out: 2 * out)
        with OpNames() as seen:
            out = mlp(x)
        results.append(with_gradients(mlp, out, out.square().mean()))
    assert_close(*results)
    assert ("aten::constant_pad_nd" in seen.names) == (rows == 600 and not is_hooked)


def ops_of_a_step(stock, patched, batch):
    tiny_models.assert_same_step(stock, patched, batch)
    with OpNames() as seen:
        tiny_models.train_step(patched, batch)
    return seen.counts


@pytest.mark.parametrize(
    ("name", "layers", "blocks"), [("qwen3_vl", 3, 4), ("gemma3", 3, 2), ("llava", 3, 2)]
)
def test_a_residual_sum_is_fused_with_the_norm_after_it(name, layers, blocks, device):
    counts = ops_of_a_step(*stock_and_patched(name, device), tiny_models.batch(name, device))
    assert (counts["mmops::add_rms_norm"], counts["mmops::add_layer_norm"]) == (layers, blocks)
    assert counts["mmops::layer_norm"] and not counts["aten::native_layer_norm"]


def double_the_input(norm):
    norm.register_forward_pre_hook(lambda _, args: 2 * args[0] + 1)


def subclass(norm):
    norm.__class__ = type("Mine", (type(norm),), {"forward": lambda self, x: x.tanh()})


@pytest.mark.parametrize("change", [double_the_input, subclass])
def test_a_fused_sum_yields_to_a_change_of_its_norm(change, device):
    models = stock_and_patched("qwen3_vl", device)
    for model in models:
        change(model.get_decoder().layers[0].post_attention_layernorm)
        change(model.model.visual.blocks[0].norm2)
    counts = ops_of_a_step(*models, tiny_models.batch("qwen3_vl", device))
    assert (counts["mmops::add_rms_norm"], counts["mmops::add_layer_norm"]) == (2, 2)


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        total = x + x.mean(0)  # which is broadcast
        return self.norm(total) + total


class WritesToItsSum(Sums):
    def forward(self, x):
        total = x + x.sin()
        normed = self.norm(total)
        total += normed.detach()
        return total


class UsesItsSumFirst(Sums):
    def forward(self, x):
        total = x + x.sin()
        return torch.relu_(total) + self.norm(total)


class ReturnsItsSum(Sums):
    """Its caller may ask for the gradient at the sum."""

    def forward(self, x):
        total = x + x.sin()
        kept = total
        return self.norm(total), kept


class ViewsItsSum(Sums):
    def forward(self, x):
        total = x.T.contiguous().T + x
        return (total + self.norm(total)).T.view(-1)


@pytest.mark.parametrize("cls", [Sums, WritesToItsSum, UsesItsSumFirst, ReturnsItsSum, ViewsItsSum])
def test_a_sum_that_cannot_be_fused(cls):
    stock, x = cls(), torch.randn(3, 8)
    patch(patched := copy.deepcopy(stock))
    with OpNames() as seen:
        torch.testing.assert_close(patched(x), stock(x))
    assert "mmops::layer_norm" in seen.names and "mmops::add_layer_norm" not in seen.names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_a_layer_norm_under_autocast(options, dtype, device):
    stock = Sums()
    stock.norm = nn.LayerNorm(8, **options)
    patch(patched := copy.deepcopy(stock.to(device)))
    x = torch.randn(3, 8, device=device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(patched.norm(x), stock.norm(x))


@pytest.fixture
def widening(device, monkeypatch, request):
    """A device whose autocast runs a LayerNorm in float32."""
    if device == "cpu":
        widened = lambda x: x.itemsize == 2 and torch.is_autocast_enabled("cpu")  # noqa: E731
        monkeypatch.setattr(layer_norms, "is_widened", widened)
        library = torch.library.Library("aten", "IMPL")

        def in_float32(*args):
            with torch.autocast("cpu", enabled=False):
                return torch.layer_norm(*(x.float() if isinstance(x, torch.Tensor) else x for x in args))

        library.impl("layer_norm", in_float32, "AutocastCPU")
        request.addfinalizer(library._destroy)
    return device


@pytest.mark.parametrize("case", ["plain", "lora", "dora", "hooked mlp", "hooked projection"])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_under_autocast_a_layer_norm_that_only_projections_read_stays_narrow(name, case, widening):
    batch, results, given = tiny_models.batch(name, widening, torch.bfloat16, video=False), [], []
    for model in stock_and_patched(name, widening, torch.bfloat16):
        mlp = tiny_models.blocks_of(model)[0].mlp
        if "hooked" in case:
            part = mlp if "mlp" in case else next(m for m in mlp.children() if isinstance(m, nn.Linear))
            part.register_forward_pre_hook(lambda _, args: given.append(args[0].dtype))
        elif case != "plain":
            options = {"target_modules": "all-linear", "target_parameters": None, "use_dora": case == "dora"}
            model = tiny_models.with_lora(model, lora_alpha=0.1, **options)
        with torch.autocast(widening, torch.bfloat16), OpNames() as seen:
            loss = model(**batch).loss
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        results.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights, materialize_grads=True)])
        )
    assert (results[1] - results[0]).norm() < 0.05 * results[0].norm() and {*given} <= {torch.float32}
    assert seen.counts["mmops::add_layer_norm"] == {"plain": 2, "lora": 2, "dora": 0}.get(case, 1)


@pytest.mark.parametrize("case", ["plain", "lora", "hooked", "frozen"])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_under_autocast_a_compiled_layer_norm_is_ours_if_it_learns(name, case, widening):
    batch, results, graphs = tiny_models.batch(name, widening, torch.bfloat16, video=False), [], []
    stock, patched = stock_and_patched(name, widening, torch.bfloat16)
    for model in stock, patched:
        block = tiny_models.blocks_of(model)[0]
        norms = nn.ModuleList(part for part in block.children() if isinstance(part, nn.LayerNorm))
        if case == "lora":
            tiny_models.with_lora(model, lora_alpha=0.1, target_modules="all-linear", target_parameters=None)
        if case == "hooked":
            block.mlp.register_forward_pre_hook(lambda _, args: None)
        norms.requires_grad_(case != "frozen")
        if model is patched:
            block.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
        with torch.autocast(widening, torch.bfloat16):
            loss = model(**batch).loss
        results.append(torch.cat([g.flatten() for g in tiny_models.with_gradients(block, loss, loss)[1:]]))
    assert (results[1] - results[0]).norm() < 0.05 * results[0].norm()
    (code,) = graphs
    assert ("mmops.layer_norm" in code, "mmops.add_layer_norm" in code) == (case != "frozen", case == "plain")


class Projecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).view(x.shape)


class Skipping(Projecting):
    def forward(self, x):
        return self.linear(x) + x


class Casting(Projecting):
    def forward(self, x):
        return self.linear(x).to(x.dtype)


class Block(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.norm, self.part = nn.LayerNorm(8), part

    def forward(self, x):
        total = x + x.sin()
        normed = self.norm(total)
        return total + self.part(x=normed)


class UsesItTwice(Block):
    def forward(self, x):
        total = x + x.sin()
        normed = self.norm(total)
        return total + self.part(normed) + normed


@pytest.mark.parametrize(
    ("block", "part"), [(Block, Projecting), (Block, Skipping), (Block, Casting), (UsesItTwice, Projecting)]
)
def test_any_other_reader_of_a_layer_norm_gets_float32(block, part, widening):
    stock, x = block(part()).to(widening, torch.bfloat16), torch.randn(3, 8, device=widening).bfloat16()
    patch(patched := copy.deepcopy(stock))
    with torch.autocast(widening, torch.bfloat16), OpNames() as seen:
        torch.testing.assert_close(patched(x), stock(x))
    assert ("mmops::add_layer_norm" in seen.names) == ((block, part) == (Block, Projecting))


class ProjectingInFloat32(Projecting):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.linear(x)


class SkippingInItsCall(Projecting):
    def __call__(self, x):
        return super().__call__(x) + x


class CallingInFloat32(Block):
    def forward(self, x):
        total = x + x.sin()
        normed = self.norm(total)
        with torch.autocast(x.device.type, enabled=False):
            return total + self.part(normed)


@pytest.mark.parametrize(
    ("block", "part"),
    [(Block, ProjectingInFloat32), (Block, SkippingInItsCall), (CallingInFloat32, Projecting)],
)
def test_a_reader_of_a_layer_norm_that_autocast_does_not_round_for(block, part, widening):
    stock, x = block(part()).to(widening), torch.randn(3, 8, device=widening).bfloat16()
    patch(patched := copy.deepcopy(stock))
    with torch.autocast(widening, torch.bfloat16):
        torch.testing.assert_close(patched(x), stock(x))


class Rebinding(Block):
    def forward(self, x):
        total = x + (x := x.sin()).cos()
        total = total + self.part(self.norm(total))
        return total


class Ending(Block):
    def forward(self, x):
        x = x + x.sin()
        x = x + self.part(self.norm(x))
        return x


@torch.no_grad()
def test_a_block_on_the_meta_device():
    block = Ending(GeluMlp())
    block.norm = nn.LayerNorm(64)
    patch(block)
    with OpNames() as seen:
        block(torch.randn(3, 64))
    assert "mmops::_add_layer_norm_and_shift" in seen.names
    assert block.to("meta")(torch.empty(3, 64, device="meta")).shape == (3, 64)


def test_a_sum_whose_second_term_assigns_to_its_first():
    stock, x = Rebinding(GeluMlp()), torch.randn(3, 64)
    stock.norm = nn.LayerNorm(64)
    patch(patched := copy.deepcopy(stock))
    torch.testing.assert_close(patched(x), stock(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_layer_norm_is_scripted_and_takes_nested_tensors():
    stock, x = Sums(), torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)])
    patch(patched := copy.deepcopy(stock))
    torch.testing.assert_close(patched.norm(x).unbind(), stock.norm(x).unbind())
    torch.testing.assert_close(torch.jit.script(patched.norm)(x[0]), stock.norm(x[0]))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_second_derivative_under_torchs_math_kernel(name, device):
    results = []
    for model in stock_and_patched(name, device):
        batch = tiny_models.batch(name, device)
        pixels = batch["pixel_values"].requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            (gradient,) = torch.autograd.grad(model(**batch).loss, pixels, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), pixels)[0])
    assert (results[1] - results[0]).norm() < 1e-3 * results[0].norm()


def test_a_rotary_embedding_that_skips_some_tokens_is_left():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    stock = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**sizes, patch_size=8)).eval()
    patch(patched := copy.deepcopy(stock))
    pixels = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(patched(pixels)[0], stock(pixels)[0], rtol=1e-3, atol=1e-4)


def test_a_tower_of_fixed_resolution_calls_our_attention(device):
    stock, patched = (
        model.model.vision_tower for model in stock_and_patched("gemma3", device, torch.bfloat16)
    )
    pixels = tiny_models.batch("gemma3", device, torch.bfloat16)["pixel_values"]
    with OpNames() as seen:
        ours = patched(pixels).last_hidden_state.float()
    assert (ours - (theirs := stock(pixels).last_hidden_state.float())).norm() < 0.02 * theirs.norm()
    assert (
        seen.counts["aten::_flash_attention_forward" if device == "cuda" else "mmops::_varlen_attention"] >= 2
    )
