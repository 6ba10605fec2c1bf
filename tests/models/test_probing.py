"""A probe leaves no trace, needs no weights, and finds what differs in a whole model."""

import contextlib
import copy
import functools
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch_mmops.transformers import patch, report
from torch_mmops.transformers.core.subclasses import patches_of
from torch_mmops.transformers.multimodal import sizes
from torch_mmops.transformers.proof import runner

import every_type
import tiny_models
from tiny_models import state_of


@pytest.fixture(autouse=True)
def probes_afresh(monkeypatch):
    monkeypatch.setattr(runner, "_OUTCOMES", {})


class Unreadable(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError(f"{op} reads a weight")


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl"])
def test_no_weight_hook_or_random_state_is_touched(name):
    expected = report(tiny_models.model(name, "cpu"))
    runner._OUTCOMES.clear()
    model, calls = tiny_models.model(name, "cpu"), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(1))
        for tensors in module._parameters, module._buffers:
            for key, tensor in tensors.items():
                tensors[key] = (
                    None if tensor is None else Unreadable._make_wrapper_subclass(Unreadable, tensor.shape)
                )
    before = torch.get_rng_state(), state_of(model), model.config.to_dict()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        assert report(model).left == expected.left
    # Some releases make a function a module, which every model shares.
    assert all(type(module).__name__ == "Func" for module in calls)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (state_of(model), model.config.to_dict()) == before[1:]


class Counting(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.counts, self.log = inner, SimpleNamespace(calls=0), {"rows": []}

    def forward(self, x):
        self.counts.calls += 1
        self.log["rows"].append(len(x))
        return self.inner(x)


def test_a_twin_keeps_its_own_records():
    model, _ = every_type.build("llama")
    counting = model.model.layers[0].mlp = Counting(model.model.layers[0].mlp)
    assert report(model).left["skip_padding"] == {"model": "it fits, but was not asked for"}
    assert (counting.counts.calls, counting.log) == (0, {"rows": []})


class Mixing(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx

    def forward(self, x):
        return x.cumsum(1) if self.layer_idx == 2 else x


def test_a_layer_that_goes_by_its_index_is_probed():
    model = tiny_models.model("llava", "cpu")
    for i, layer in enumerate(model.get_decoder().layers):
        layer.mlp = Mixing(i)
    with pytest.raises(ValueError, match="something other than attention mixes its tokens"):
        patch(model, skip_padding=True)


class Builtin(nn.Module):
    forward = pixel_shuffle = staticmethod(torch.relu)
    rope_type = None


@pytest.mark.parametrize(
    "make",
    [
        Builtin,
        lambda: nn.LazyLinear(2),
        lambda: nn.LazyBatchNorm1d(),
        lambda: torch.jit.trace(nn.Linear(1, 1), torch.ones(1)),
    ],
)
def test_any_module_may_be_in_a_model(make):
    stock, batch = every_type.build("llama")
    model = copy.deepcopy(stock)
    model.model.layers[0].extra = make()
    patch(model)
    assert len(report(model).patched["norm"]) == 5
    torch.testing.assert_close(model(**batch).logits, stock(**batch).logits)


def test_rows_that_are_not_packed_keep_stocks_mask():
    model, batch = every_type.build("llama")
    patch(model)
    masks, attention = [], model.model.layers[0].self_attn
    attention.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model(batch["input_ids"], use_cache=False)
    assert masks == [None]


def test_a_global_hook_lets_no_wrong_form_through():
    class Swapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.act = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 4), nn.SiLU()

        def forward(self, x):
            return self.c(self.a(x) * self.act(self.b(x)))

    stock, x = Swapped(), torch.randn(3, 4)
    patched = copy.deepcopy(stock)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert patch(patched) == [""]
    torch.testing.assert_close(patched(x), stock(x))


def test_a_probe_that_only_reaches_stocks_code_proves_nothing(monkeypatch):
    model = tiny_models.model("qwen2_vl", "cpu")
    sdpa = functools.partial(ALL_ATTENTION_FUNCTIONS["sdpa"])
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", sdpa)
    assert report(model).left["vision"]["model.visual.blocks.0.attn"] == "the probe does not reach our code"


def test_the_callers_modes_do_not_matter():
    model = tiny_models.model("qwen3_vl_moe", "cpu")
    expected = report(model).left
    runner._OUTCOMES.clear()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), default_dtype(torch.bfloat16):
        assert report(model).left == expected


def test_a_model_of_236_billion_parameters_on_the_meta_device():
    text = {"num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 4}
    text |= {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 1536}
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.Qwen3VLMoeConfig(text_config=text)
        )
    patch(model, skip_padding=True, skip_logits=True)
    found = report(model)
    assert not any(found.left.values())
    assert [len(found.patched[kind]) for kind in ("experts", "norm", "rotary")] == [94, 377, 121]
    assert len(runner._OUTCOMES) < 20  # once for each sort of module


@pytest.mark.parametrize(
    ("name", "kind", "old", "new", "reason"),
    [
        ("qwen3_vl", "vision", "is_causal=False,\n                    **kwargs", "is_causal=True,\n                    **kwargs", "attention within each image"),
        ("qwen3_vl", "positions", "position_width = torch.arange(", "position_width = 1 + torch.arange(", "multimodal RoPE"),
        ("qwen3_vl", "merge", ":] + visual_embeds", ":] - visual_embeds", "a merge of rows"),
        ("qwen3_vl_moe", "experts", "self.act_fn(gate) * up", "self.act_fn(gate.clamp(max=7)) * up", "transformers' own experts"),
        ("llama4", "experts", "routed_out = self.experts(routed_in)", "routed_out = self.experts(routed_in) + 1", "a mixture of experts"),
        ("qwen3_vl", "skip_logits", "        loss = None\n", "        logits, loss = logits.clamp(max=1e6), None\n", "more to its logits"),
        ("qwen3_vl", "skip_padding", "hidden_states = self.mlp(hidden_states)", "hidden_states = self.mlp(hidden_states.cumsum(1))", "mixes its tokens"),
        ("qwen3_vl", "skip_padding", "hidden_states = self.mlp(hidden_states)", "hidden_states = self.mlp(hidden_states) * (torch.arange(hidden_states.shape[1]) < 8192)[:, None]", "it uses arange"),
    ],
)  # fmt: skip
def test_a_near_miss_in_remote_code(name, kind, old, new, reason, tmp_path, monkeypatch):
    """The model's own file, with one thing changed, is imported as remote code would be."""
    stock, batch = every_type.build(name)
    file = sys.modules[type(stock).__module__]
    with open(file.__file__) as lines:
        code = lines.read().replace("@auto_docstring", "@(lambda *f, **_: f[0] if f else lambda f: f)")
    assert old in code
    (tmp_path / "changed.py").write_text(code.replace(old, new))
    changed = type(sys)("transformers_modules.changed")
    changed.__package__, changed.__file__ = file.__package__, str(tmp_path / "changed.py")
    monkeypatch.setitem(sys.modules, changed.__name__, changed)
    exec(compile(code.replace(old, new), changed.__file__, "exec"), vars(changed))
    for module in stock.modules():
        if type(module).__module__ == file.__name__:
            module.__class__ = getattr(changed, type(module).__name__)
    stock.set_experts_implementation("eager")

    patch(patched := copy.deepcopy(stock))
    found = report(patched)
    assert any(reason in text for text in found.left[kind].values()), found
    assert found.patched["norm"] and found.patched["rotary"] and found.patched["merge"]
    torch.testing.assert_close(patched(**batch).logits, stock(**batch).logits, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("qwen3_5", "linear attention"),
        ("lfm2_vl", "convolutions over the sequence"),
        ("llama4", "chunked attention"),
        ("paligemma", "bidirectional spans"),
        ("mllama", "cross_attention"),
    ],
)
def test_where_padding_matters_it_is_refused(name, reason):
    model, _ = every_type.build(name)
    before = state_of(model)
    with pytest.raises(ValueError, match=f"cannot take skip_padding: .*{reason}"):
        patch(model, skip_padding=True)
    assert state_of(model) == before


@pytest.mark.parametrize(
    ("name", "grids"),
    [("qwen2_5_vl", 2), ("qwen3_vl", 2), ("glm4v", 1), ("ernie4_5_vl_moe", 0)],
)
def test_grids_stay_on_the_host_only_if_no_stock_kernel_needs_them(name, grids):
    model, _ = every_type.build(name)
    patch(model)
    (form,) = (p.arguments[0] for p in patches_of(model.model) if p.recipe is sizes.read_once)
    assert form.grids == ("image_grid_thw", "video_grid_thw")[:grids]
