"""Nothing that was proved or counted outlives a change: of a tensor, a part, a setting, or the code in a pickle."""

import copy
import gc
import pickle
import pickletools
import threading
import weakref

import language_models as lm
import pytest
import torch
from language_models import assert_same_step, reasons, with_patch
from torch import nn
from torch.nn.utils import parametrize
from transformers.models.llama import modeling_llama

import torch_mmops as mm
from torch_mmops.transformers import patch, register, registry, report, unpatch

import tiny_models
from helpers import OpNames
from tiny_models import ERNIE, stock_and_patched

pytestmark = pytest.mark.filterwarnings("ignore:torch_mmops runs this call")


class Switch(nn.Module):
    def __init__(self, inner, mixes):
        super().__init__()
        self.inner, self.mixes = inner, mixes

    def forward(self, x):
        return self.inner(x + x.roll(1, 1) if self.mixes else x)


class MixingMLP(Switch):
    """Its name does not make it an MLP."""


class InTraining(Switch):
    def forward(self, x):
        return super().forward(x) if self.training else self.inner(x)


class MixingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x + x.roll(1, 1))


def put_in_mlp(model, mixes, cls=Switch):
    model.model.layers[1].mlp = cls(model.model.layers[1].mlp, mixes)


def put_in_dynamic_rope(model):
    config = copy.deepcopy(model.config)
    config.max_position_embeddings, config.rope_parameters = (
        4,
        {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    )
    model.model.rotary_emb = modeling_llama.LlamaRotaryEmbedding(config).to(model.device)


def put_in_an_adapter_that_mixes(model):
    import peft

    torch.manual_seed(1)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False), model)
    adapters = model.model.layers[0].mlp.up_proj.lora_dropout
    adapters["default"] = Switch(nn.Identity(), True)


CHANGES = {
    "mixing-part": lambda model: put_in_mlp(model, True),
    "named-like-an-mlp": lambda model: put_in_mlp(model, True, MixingMLP),
    "mixing-projection": lambda model: setattr(model.model.layers[0].mlp.up_proj, "__class__", MixingLinear),
    "mixing-adapter": put_in_an_adapter_that_mixes,
    "mixes-in-training": lambda model: put_in_mlp(model, True, InTraining),
    "dynamic-rope": put_in_dynamic_rope,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_part_that_is_put_in_after_the_patch(change, device):
    models, inputs = (
        with_patch(lm.model(device=device)),
        lm.batch([[1] * 6 + [0] * 3, [0] * 2 + [1] * 4 + [0] * 3], device),
    )
    assert assert_same_step(*models, inputs), reasons(models[1])
    for model in models:
        CHANGES[change](model)
    assert not assert_same_step(*models, inputs)
    assert "it has changed since the patch" in reasons(models[1])
    with pytest.raises(ValueError, match="cannot take skip_padding"):
        patch(models[0], skip_padding=True)


def test_a_harmless_part_is_proved_at_its_first_call_and_again_when_it_is_set_otherwise():
    models, inputs = with_patch(lm.model()), lm.batch("left")
    for model in models:
        put_in_mlp(model, False)
    assert assert_same_step(*models, inputs)
    for model in models:
        model.model.layers[1].mlp.mixes = True
    assert not assert_same_step(*models, inputs)


def test_code_that_mixes_tokens_is_assigned_to_a_class(monkeypatch):
    models, forward = with_patch(lm.model()), modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, x: forward(mlp, x + x.roll(1, 1)))
    assert not assert_same_step(*models, lm.batch("left"))


@pytest.mark.parametrize("through", [lambda types: types, lambda types: types.data], ids=["tensor", "data"])
def test_token_types_that_a_hook_edits_in_place(through, device):
    def edit(layer, args, kwargs):
        through(kwargs["moe_mm_token_type_ids"])[:, -4:] = 1

    results = []
    for model in stock_and_patched(ERNIE, device):
        model.get_decoder().layers[1].register_forward_pre_hook(edit, with_kwargs=True)
        results.append(tiny_models.train_step(model, tiny_models.batch(ERNIE, device)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-5)


def test_offsets_that_a_hook_edits_in_place(cuda):
    """FlashAttention would leave out the rows past the longest length that it is told."""

    def widen(block, args, kwargs):
        kwargs["cu_seqlens"][1:] = kwargs["cu_seqlens"][-1].clone()

    grids, outs = torch.tensor([[1, 12, 12]] * 2, device=cuda), []
    pixels = torch.randn(288, 24, device=cuda).bfloat16()
    for model in stock_and_patched("qwen2_vl", cuda, torch.bfloat16):
        model.model.visual.blocks[0].register_forward_pre_hook(widen, with_kwargs=True)
        outs.append(model.model.visual(pixels, grids).last_hidden_state.float())
    assert (outs[1] - outs[0]).norm() < 0.02 * outs[0].norm()


def test_a_setting_that_makes_the_loss_read_the_logits(device):
    mamba = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4, "attn_layer_indices": [1]}
    models = with_patch(lm.model("bamba", device, **mamba), skip_padding=False, skip_logits=True)
    inputs = lm.batch("none", device) | {"use_cache": False}
    assert_same_step(*models, inputs)
    for model in models:
        model.z_loss_coefficient = 0.1
    assert_same_step(*models, inputs)
    assert report(models[1]).calls["skip_logits"] == 1 and "more to its logits" in reasons(
        models[1], "skip_logits"
    )


def test_logits_that_are_scaled_by_a_setting_of_a_part(device):
    mamba = {"mamba_n_heads": 4, "mamba_d_ssm": 64, "mamba_d_state": 8, "mamba_chunk_size": 4}
    model = lm.model("falcon_h1", device, lm_head_multiplier=0.5, **mamba)
    models = with_patch(model, skip_padding=False, skip_logits=True)
    assert_same_step(*models, lm.batch("none", device) | {"use_cache": False})
    assert report(models[1]).calls["skip_logits"] == 1


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(8)), 1e-6

    def forward(self, x):
        return self.weight * (x * (x.float().pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


def tripled(self, x):
    return 3 * self.weight * (x * (x.float().pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


def test_a_pickle_is_proved_for_the_code_that_loads_it(monkeypatch):
    norm, x = Norm(), torch.randn(2, 8)
    assert patch(norm) == [""]
    stored, before = pickle.dumps(norm), norm(x)
    monkeypatch.setattr(Norm, "forward", tripled)
    torch.testing.assert_close(pickle.loads(stored)(x), 3 * before)


def test_an_option_that_no_longer_holds_is_dropped_on_loading(monkeypatch):
    stock, patched = with_patch(lm.model())
    stored, forward = pickle.dumps(patched), modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, x: forward(mlp, x + x.roll(1, 1)))
    with pytest.warns(
        UserWarning, match="loads LlamaModel without skip_padding: something other than attention"
    ):
        loaded = pickle.loads(stored)
    assert not assert_same_step(stock, loaded, lm.batch("left"))
    assert report(loaded).patched["norm"]


@pytest.mark.parametrize(
    "options", [{"only": ["vision"]}, {"skip_padding": True, "skip_logits": True}], ids=str
)
@pytest.mark.parametrize("name", [ERNIE, "qwen3_vl_moe", "llava"])
def test_a_pickle_holds_only_the_arguments_of_patch(name, options):
    model = tiny_models.model(name, "cpu")
    patch(model, **options)
    unpatch(model.get_decoder().layers[0].mlp)
    stored = pickle.dumps(model, protocol=2)
    named = {str(argument) for _, argument, _ in pickletools.genops(stored) if "torch_mmops" in str(argument)}
    assert named <= {"torch_mmops.transformers.storage load"}
    assert tiny_models.state_of(pickle.loads(stored)) == tiny_models.state_of(model)


class Logger:
    def __init__(self, model):
        self.model = model

    def hook(self, *_):
        pass


@pytest.mark.parametrize("part", ["model.layers.0", "model.layers.0.self_attn"])
def test_a_pickled_part_that_refers_to_its_model(part):
    """The model then loads before the part does."""
    model = with_patch(lm.model())[1]
    model.get_submodule(part).register_forward_hook(Logger(model).hook)
    (hook,) = pickle.loads(pickle.dumps(model.get_submodule(part)))._forward_hooks.values()
    assert report(hook.__self__.model).patched == report(model).patched


def doubled(norm, x):
    return 2 * mm.rms_norm(x, norm.weight, norm.eps)


def plain(norm, x):
    return mm.rms_norm(x, norm.weight, norm.eps)


def test_a_registered_forward_is_stored_only_if_it_was_trusted(monkeypatch):
    stored, x = [], torch.randn(2, 8)
    for forward, example in (doubled, None), (plain, lambda twin: (torch.randn(2, 8),)):
        monkeypatch.setattr(registry, "ENTRIES", {})
        register(Norm, "norm", forward, example)
        norm = Norm()
        assert patch(norm) == [""]
        stored.append(pickle.dumps(norm))
    assert report(pickle.loads(stored[1])).patched["norm"] == [""]
    monkeypatch.setattr(registry, "ENTRIES", {})
    torch.testing.assert_close((loaded := pickle.loads(stored[0]))(x), doubled(loaded, x))
    with pytest.warns(UserWarning, match="`register` it before loading"), OpNames() as seen:
        pickle.loads(stored[1])(x)
    assert "mmops::rms_norm" not in seen.names


def test_a_probe_touches_no_global_generator(monkeypatch):
    """Another thread draws while the probe runs."""

    class Waiting(Norm):
        pass

    def example(twin):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(3)))
        x = torch.randn(2, 8) + nn.functional.dropout(torch.ones(8))
        thread.start(), thread.join()
        return (x,)

    monkeypatch.setattr(registry, "ENTRIES", {})
    register(Waiting, "norm", plain, example)
    norm, drawn = Waiting(), []
    torch.manual_seed(7)
    assert patch(norm) == [""]
    drawn.append(torch.rand(3))
    torch.manual_seed(7)
    torch.testing.assert_close(drawn, [torch.rand(3), torch.rand(3)])


def test_no_proof_keeps_a_parametrized_head_alive():
    model = lm.model()
    parametrize.register_parametrization(model.lm_head, "weight", nn.Softsign())
    patch(model, skip_padding=True, skip_logits=True)
    model(**lm.batch("left"))
    head = weakref.ref(model.lm_head)
    del model
    gc.collect()
    assert head() is None


def test_a_probe_that_fails_once_is_tried_again(monkeypatch):
    class Fresh(Norm):
        pass

    def out_of_memory(*args, **kwargs):
        raise MemoryError

    with monkeypatch.context() as passing:
        passing.setattr(torch.autograd, "grad", out_of_memory)
        assert patch(Fresh()) == []
    assert patch(Fresh()) == [""]


@pytest.mark.parametrize("labels", ["usual", "ids"])
@pytest.mark.parametrize("place", ["model", "model.layers.0", "model.layers.1.mlp"])
@pytest.mark.parametrize("change", ["patch", "unpatch"])
def test_another_thread_patches_or_unpatches_during_a_call(change, place, labels, monkeypatch):
    """The switch comes as the call reaches `place`. No hook makes it, since that would keep the padding."""
    stock, model = with_patch(lm.model(), skip_logits=True)
    switch = (
        unpatch if change == "unpatch" else lambda model: patch(model, skip_padding=True, skip_logits=True)
    )
    if change == "patch":
        unpatch(model)
    call, target = nn.Module._call_impl, model.get_submodule(place)

    def interrupted(module, *args, **kwargs):
        if module is target:
            (thread := threading.Thread(target=switch, args=(model,))).start()
            thread.join()
        return call(module, *args, **kwargs)

    monkeypatch.setattr(nn.Module, "_call_impl", interrupted)
    if change == "unpatch" and labels == "usual" and place != "model":
        if place.endswith("mlp"):  # the last attention has run
            assert assert_same_step(stock, model, lm.batch("right", labels=labels))
            return
        with pytest.raises(RuntimeError, match="patched, unpatched or changed while a call"):
            model(**lm.batch("right", labels=labels))
    else:
        assert_same_step(stock, model, lm.batch("right", labels=labels))


def test_another_thread_patches_during_a_compile():
    """`torch.compiler.is_compiling()` is then true in every thread."""
    model, results = lm.model(hidden_size=48, num_attention_heads=3, num_key_value_heads=3), []
    thread = threading.Thread(target=lambda: results.append(patch(model, skip_padding=True)))

    def backend(graph, inputs):
        thread.start()
        thread.join(0.5)
        results.append("compiled")
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    thread.join()
    assert results[0] == "compiled" and "model" in results[1]


@pytest.mark.parametrize("first", [True, False])
def test_a_causality_that_is_changed_after_the_patch(first, device):
    """transformers' mask functions read it, and no module does. The batch labels a token after a left pad."""
    stock = lm.model(device=device)
    stock.config.is_causal = first
    models, inputs = with_patch(stock), lm.batch("left", device)
    for is_causal in first, not first:
        for model in models:
            model.config.is_causal = is_causal
        assert assert_same_step(*models, inputs) == is_causal
