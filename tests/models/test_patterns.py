"""`skip_padding` and packed samples under windows, chunks, spans, encoders and recurrences, against stock."""

import copy
import dataclasses
import importlib
import inspect
import sys

import language_models as lm
import pytest
import torch
import transformers
from language_models import assert_same_step, reasons, with_patch
from patterned_models import MODELS, keep_stock_off_kernels
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_outputs import BaseModelOutputWithPast

from torch_mmops.transformers import patch, report
from torch_mmops.transformers.proof import runner
from torch_mmops.transformers.sequences import fla, plans

import every_type
import tiny_models
from helpers import OpNames, count_syncs

RECURRENT = "qwen3_5_text", "lfm2"
each_model = pytest.mark.parametrize("name", MODELS)
may_keep_its_padding = pytest.mark.filterwarnings("ignore:torch_mmops runs this call")


def models_of(name, device, **options):
    return with_patch(lm.model(name, device, **MODELS[name]), **options)


def drops_columns(model):
    """Whether its last layers compute only the columns of `logits_to_keep`."""
    takes_it = "logits_to_keep" in inspect.signature(model.model.forward).parameters
    return takes_it and model.config.num_kv_shared_layers > 0


@each_model
@pytest.mark.parametrize("padding", ["left", "right", "both", "none"])
def test_training(name, padding, device):
    models = models_of(name, device)
    assert assert_same_step(*models, lm.batch(padding, device) | {"use_cache": False}) == (padding != "none")


@each_model
@may_keep_its_padding
def test_a_window_counts_the_pads_between_tokens(name, device):
    mask = [[1, 1, 0, 0, 1, 1, 1, 1, 1], [1] * 7 + [0] * 2]
    inputs = lm.batch(mask, device) | {"use_cache": False}
    inputs["labels"][0, 4] = -100
    assert assert_same_step(*models_of(name, device), inputs) == (name in RECURRENT)


@each_model
def test_generating_past_the_window(name, device):
    stock, patched = (model.eval() for model in models_of(name, device))
    inputs = lm.batch("left", device, labels=None) | {"pad_token_id": lm.PAD, "min_new_tokens": 5}
    inputs |= {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(
        patched.generate(**inputs).logits, stock.generate(**inputs).logits, rtol=1e-3, atol=1e-4
    )
    assert report(patched).calls["skip_padding"] == (not drops_columns(stock))


def packed(lengths, device):
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    return {
        "input_ids": torch.randint(6, 80, positions.shape).to(device),
        "position_ids": positions,
        "use_cache": False,
    }


@pytest.mark.parametrize("name", [name for name in MODELS if name not in RECURRENT])
def test_packed_samples_with_no_option(name, device):
    stock, patched = models_of(name, device, skip_padding=False)
    inputs = packed([5, 1, 7], device)
    with OpNames() as seen:
        torch.testing.assert_close(patched(**inputs).logits, stock(**inputs).logits, rtol=1e-3, atol=3e-5)
    assert seen.counts["mmops::_varlen_attention"] == stock.config.num_hidden_layers


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("lengths", [[5, 1, 7], [30, 1, 1, 1, 1, 2, 9]], ids=str)
def test_no_state_crosses_from_one_packed_sample_to_the_next(name, lengths, device):
    """Stock's does, so the oracle is stock on each sample alone. With no option, the result stays stock's."""
    stock, patched = models_of(name, device)
    inputs = packed(lengths, device)
    alone = torch.cat([stock(ids).logits for ids in inputs["input_ids"].split(lengths, 1)], 1)
    ours, theirs = (
        tiny_models.with_gradients(model, logits, logits.square().mean())
        for model, logits in ((patched, patched(**inputs).logits), (stock, alone))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    patch(patched)
    torch.testing.assert_close(patched(**inputs).logits, stock(**inputs).logits, rtol=1e-3, atol=1e-4)


def test_gemma_3n_returns_each_stream_of_its_hidden_states():
    inputs = lm.batch("left", labels=None) | {"output_hidden_states": True}
    stock, patched = models_of("gemma3n_text", "cpu")
    with torch.no_grad():
        ours, theirs = (
            [states[..., inputs["attention_mask"] > 0, :] for states in model.eval()(**inputs).hidden_states]
            for model in (patched, stock)
        )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert report(patched).calls["skip_padding"] == 1


@pytest.mark.parametrize("cause", ["a hook on its embedding", "shares its keys"])
@may_keep_its_padding
def test_gemma_4_keeps_its_padding_for_those_who_would_see_one_row(cause):
    models, inputs = models_of("gemma4_text", "cpu"), lm.batch("right")
    inputs["return_shared_kv_states"] = "keys" in cause
    for model in models if "hook" in cause else ():
        model.get_input_embeddings().register_forward_hook(lambda _, args, out: out + out[:, :1])
    assert not assert_same_step(*models, inputs)
    assert cause in reasons(models[1])


@pytest.mark.parametrize("shared", [0, 2])
def test_gemma_4_keeps_the_last_logits(shared):
    stock, patched = with_patch(
        lm.model("gemma4_text", **MODELS["gemma4_text"] | {"num_kv_shared_layers": shared})
    )
    for inputs in lm.batch("left", labels=None), packed([5, 1, 7], "cpu"):
        ours, theirs = (model(**inputs, logits_to_keep=3).logits for model in (patched, stock))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert ("only the columns" in reasons(patched)) == drops_columns(stock)


def states_in(cache):
    """Of every layer, with what it has counted."""
    return [{k: v for k, v in vars(layer).items() if k not in ("device", "dtype")} for layer in cache.layers]


def rows_given_to_the_delta_net(model, **inputs):
    """Returns the outputs, and the rows of the widest product of its first layer's mixer."""
    weight, rows = model.model.layers[0].linear_attn.in_proj_qkv.weight, []

    class Rows(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.default and args[1].data_ptr() == weight.data_ptr():
                rows.append(len(args[0]))
            return op(*args, **(kwargs or {}))

    with Rows():
        return model(**inputs), *rows


@pytest.mark.parametrize(
    ("mask", "use_cache", "rows", "reason"),
    [
        ("left", True, 13 + 1, None),  # the pad before a first token is computed
        ([[0, 0, 0, 0, 1], [0, 0, 0, 1, 1], [1] * 5], True, 8 + 2, None),  # shorter than the convolution
        ([[1, 1], [1, 1]], True, 4, None),
        ("right", False, 13, None),
        ("empty-row", False, 9 + 1, None),
        ("right", True, 18, "pass `use_cache=False`"),
        ("hole", True, 18, "pads between its tokens"),
    ],
    ids=str,
)
def test_a_delta_net_computes_real_tokens_and_leaves_stocks_states(mask, use_cache, rows, reason, device):
    stock, patched = (model.eval() for model in models_of("qwen3_5_text", device))
    inputs = lm.batch(mask, device, labels=None) | {"use_cache": use_cache}
    (ours, computed), theirs = rows_given_to_the_delta_net(patched, **inputs), stock(**inputs)
    is_real = inputs["attention_mask"].bool()
    torch.testing.assert_close(ours.logits[is_real], theirs.logits[is_real], rtol=1e-3, atol=1e-4)
    if use_cache:
        caches = (states_in(out.past_key_values)[0] for out in (ours, theirs))
        torch.testing.assert_close(*caches, rtol=1e-3, atol=1e-4)
    assert computed == rows
    assert (reason or "") in reasons(patched)
    assert ("flash-linear-attention" in reasons(patched)) == (reason is None and not fla.is_installed())


@pytest.mark.parametrize("padding", ["left", "right"])
def test_a_bias_gives_a_delta_net_a_state_in_the_pads(padding):
    stock = lm.model("qwen3_5_text", **MODELS["qwen3_5_text"])
    convolution = stock.model.layers[0].linear_attn.conv1d
    convolution.bias = torch.nn.Parameter(torch.randn(convolution.out_channels))
    models = with_patch(stock)
    assert assert_same_step(*models, lm.batch(padding) | {"use_cache": False})
    assert ("a bias" in reasons(models[1])) == (padding == "left")


@pytest.mark.parametrize("adapter", ["Beft", "Lora"])
def test_an_adapter_may_give_a_delta_net_a_state_in_the_pads(adapter):
    peft = pytest.importorskip("peft")
    config = getattr(peft, f"{adapter}Config")(target_modules=["in_proj_qkv"])
    stock = peft.get_peft_model(lm.model("qwen3_5_text", **MODELS["qwen3_5_text"]), config)
    for weight in filter(lambda weight: weight.requires_grad, stock.parameters()):
        torch.nn.init.normal_(weight, std=0.3)
    models = with_patch(stock)
    assert assert_same_step(*models, lm.batch("left") | {"use_cache": False})
    assert ("a bias" in reasons(models[1])) == (adapter == "Beft")


def assert_near(ours, theirs):
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


@pytest.mark.slow
def test_a_delta_net_on_flash_linear_attention(model_for_fla, cuda, monkeypatch):
    """The oracle is stock's plain PyTorch in float32, on each sample alone."""
    keep_stock_off_kernels(model_for_fla, monkeypatch)
    stock, patched = with_patch(model_for_fla)
    stock.float()
    lengths = [200, 1, 64, 3, 129]
    inputs = packed(lengths, cuda)

    ours = patched(**inputs).logits
    alone = [stock(ids, use_cache=False).logits for ids in inputs["input_ids"].split(lengths, 1)]
    for part, expected in zip(ours.split(lengths, 1), alone, strict=True):
        assert_near(part, expected)
    ((ours + torch.cat(alone, 1)) * torch.randn_like(ours)).sum().backward()
    for own, other in zip(patched.parameters(), stock.parameters(), strict=True):
        assert_near(own.grad, other.grad)

    for use_cache in True, False:  # with a cache, an empty row would take stock's path
        mask = [[0] * (200 - length) + [1] * length for length in lengths + [0] * (not use_cache)]
        inputs = lm.batch(mask, cuda, labels=None) | {"use_cache": use_cache}
        with torch.no_grad(), OpNames() as seen:
            ours = patched.eval()(**inputs)
        theirs, is_real = stock.eval()(**inputs), inputs["attention_mask"].bool()
        assert_near(ours.logits[is_real], theirs.logits[is_real])
        assert "aten::linalg_solve_triangular" not in seen.names and not reasons(patched)
        for name in ("conv_states", "recurrent_states") * use_cache:
            assert_near(*(getattr(out.past_key_values.layers[0], name)[0] for out in (ours, theirs)))


@pytest.mark.slow
@pytest.mark.caching_allocator
@pytest.mark.parametrize("skip_padding", [False, True])
def test_generating_replays_flash_linear_attention(skip_padding, model_for_fla, cuda, monkeypatch):
    """Rounding may change a token, so the oracle is stock's plain PyTorch in float32, on the tokens that we chose."""
    kernels = importlib.import_module("fla.ops.gated_delta_rule.fused_recurrent")
    launch, were_captured = kernels.fused_recurrent_gated_delta_rule_fwd, []

    def noted(*args, **kwargs):
        were_captured.append(torch.cuda.is_current_stream_capturing())
        return launch(*args, **kwargs)

    monkeypatch.setattr(kernels, "fused_recurrent_gated_delta_rule_fwd", noted)
    stock, patched = with_patch(model_for_fla.eval(), skip_padding=skip_padding)
    inputs, steps = lm.batch([[0] * (70 - n) + [1] * n for n in (70, 3, 64)], cuda, labels=None), 12
    options = {"max_new_tokens": steps, "eos_token_id": None, "pad_token_id": lm.PAD}
    tokens = patched.generate(**inputs, **options)
    out = patched.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    assert torch.equal(tokens, out.sequences)
    assert report(patched).calls["generate"] == 2 and not reasons(patched, "generate")
    assert report(patched).calls["skip_padding"] == 2 * skip_padding and "padded rows" not in reasons(patched)
    assert were_captured == [False, True, True]  # the trial, and a graph for each call

    keep_stock_off_kernels(stock, monkeypatch)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
    expected = stock.float()(tokens[:, :-1], mask, use_cache=True)
    for ours, theirs in zip(out.logits, expected.logits[:, -steps:].unbind(1), strict=True):
        assert_near(ours, theirs)
    for name in "conv_states", "recurrent_states":
        assert_near(*(getattr(each.past_key_values.layers[0], name)[0] for each in (out, expected)))


@pytest.mark.parametrize("padding", ["left", "none"])
@pytest.mark.parametrize("window", [1, 3, 20])
def test_a_sliding_cache_is_filled_as_stock_fills_it(padding, window, device):
    inputs = lm.batch(padding, device, labels=None)
    models = with_patch(lm.model("mistral", device, sliding_window=window, num_hidden_layers=1).eval())
    theirs, ours = (states_in(model(**inputs).past_key_values)[0] for model in models)
    for states in ours, theirs:
        is_real = inputs["attention_mask"][:, None, -states["keys"].shape[2] :, None]
        states.update({name: states[name] * is_real for name in ("keys", "values")})
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_packed_samples_that_share_a_state_warn():
    stock, patched = models_of("lfm2", "cpu")
    patched.model.layers[0].register_forward_hook(lambda *_: None)
    inputs = packed([5, 1, 7], "cpu")
    with pytest.warns(UserWarning, match="would share a recurrent state, since a hook"):
        torch.testing.assert_close(patched(**inputs).logits, stock(**inputs).logits, rtol=1e-3, atol=1e-4)
    assert report(patched).calls["skip_padding"] == 0


def test_a_kernel_for_linear_attention_does_not_stop_the_probe(monkeypatch):
    """transformers calls `flash-linear-attention` on any device, once it is installed."""
    model = lm.model("qwen3_5_text", **MODELS["qwen3_5_text"] | {"linear_conv_kernel_dim": 3})
    function = sys.modules[type(model).__module__].torch_chunk_gated_delta_rule
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]

    def needs_a_gpu(*args, **kwargs):
        raise ValueError("Pointer argument cannot be accessed from Triton")

    cell = function.__closure__[function.__code__.co_freevars.index("implementation")]
    monkeypatch.setattr(cell, "cell_contents", needs_a_gpu)
    assert "model" in patch(model, skip_padding=True)


def with_types(name, device, types):
    """A batch of text whose token types say that some tokens see each other."""
    stock = every_type.build(name, device)[0].train()
    inputs = lm.batch([[1] * 14, [0] * 3 + [1] * 9 + [0] * 2], device) | {"use_cache": False}
    inputs["labels"][1, 3] = -100
    inputs["input_ids"].clamp_(min=lm.PAD + 1)  # that id is an image's here
    return with_patch(stock), inputs | {"token_type_ids": torch.tensor(types, device=device)}


@pytest.mark.parametrize(
    ("name", "types", "reason"),
    [
        ("gemma3", [[0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0], [0] * 5 + [1] * 4 + [0] * 5], None),
        ("gemma3", [[0] + [1] * 11 + [0] * 2, [0] * 14], "more tokens than the sliding window"),
        ("paligemma", [[0] * 6 + [1] * 8, [0] * 7 + [1] * 5 + [0] * 2], None),
        ("paligemma", [[0] * 3 + [1] * 3 + [0] * 8, [0] * 14], "do not lie together"),
    ],
)
@may_keep_its_padding
def test_tokens_that_see_each_other(name, types, reason, device):
    models, inputs = with_types(name, device, types)
    assert assert_same_step(*models, inputs) == (reason is None)
    assert (reason or "") in reasons(models[1])


@pytest.mark.parametrize("name", ["gemma3", "paligemma"])
def test_spans_are_read_with_the_mask(name, device, monkeypatch):
    (_, patched), inputs = with_types(name, device, [[0] * 6 + [1] * 8] * 2)
    check, known = plans.check_spans, []
    monkeypatch.setattr(
        plans, "check_spans", lambda wanted, mask: known.extend(wanted) or check(wanted, mask)
    )
    inputs["token_type_ids"][:, 9:] = int(name == "paligemma")
    patched(**inputs)
    assert known and all(each.spans_on_host.tolist() == each.spans.tolist() for each in known)
    if device == "cuda":
        with torch.no_grad():
            assert count_syncs(lambda: patched.eval()(**inputs | {"use_cache": True, "labels": None})) == 1


@may_keep_its_padding
def test_token_types_that_a_hook_edits_are_read_again():
    models, inputs = with_types("gemma3", "cpu", [[0, 1, 1] + [0] * 11] * 2)
    for model in models:
        types = []
        model.model.register_forward_pre_hook(
            lambda _, a, k, t=types: t.append(k["token_type_ids"]), with_kwargs=True
        )
        model.get_input_embeddings().register_forward_hook(lambda *_, t=types: t[-1].fill_(1) is None or None)
    assert not assert_same_step(*models, inputs)
    assert "more tokens than the sliding window" in reasons(models[1])


@may_keep_its_padding
def test_a_pad_in_the_prefix_sees_the_prefix(device):
    models, inputs = with_types("paligemma", device, [[0] * 6 + [1] * 8] * 2)
    inputs["labels"][1, 3] = 7
    assert not assert_same_step(*models, inputs)


def test_spans_with_no_padding_need_no_square_mask(device):
    models = tiny_models.stock_and_patched("gemma3", device, skip_padding=True)
    inputs = {name: tensor[1:] for name, tensor in tiny_models.batch("gemma3", device).items()}
    with OpNames() as seen:
        assert not assert_same_step(*(model.train() for model in models), inputs)
    assert seen.counts["mmops::_varlen_attention"] >= 3


@may_keep_its_padding
def test_a_hook_on_the_language_model_gets_stocks_masks():
    model, masks = tiny_models.stock_and_patched("gemma3", "cpu", skip_padding=True)[1], []
    model.get_decoder().register_forward_pre_hook(
        lambda _, a, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model(**tiny_models.batch("gemma3", "cpu"))
    assert all(mask.dim() == 4 for mask in masks[0].values())


def compile_in_place(outer):
    outer.language_model.compile(backend="eager")


def compile_its_forward(outer):
    outer.language_model.forward = torch.compile(outer.language_model.forward, backend="eager")


def make_it_bidirectional(outer):
    outer.config.text_config.is_causal = False


@pytest.mark.parametrize("change", [compile_in_place, compile_its_forward, make_it_bidirectional])
@may_keep_its_padding
def test_a_language_model_that_takes_no_deferred_masks(change):
    models = tiny_models.stock_and_patched("gemma3", "cpu", skip_padding=True)
    for model in models[change is not make_it_bidirectional :]:
        change(model.model)
    assert_same_step(*models, tiny_models.batch("gemma3", "cpu"))


def modern_bert(head, device):
    sizes = {
        name: tiny_models.TEXT[name]
        for name in ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
    }
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(
        **sizes, **tokens, num_hidden_layers=2, local_attention=4, initializer_range=0.2
    )
    return getattr(transformers, f"ModernBertFor{head}")(config).to(device).train()


@pytest.mark.parametrize("padding", ["left", "right", "both"])
def test_a_bidirectional_encoder(padding, device):
    assert assert_same_step(*with_patch(modern_bert("MaskedLM", device)), lm.batch(padding, device))


@pytest.mark.parametrize("padding", ["left", "right"])
@may_keep_its_padding
def test_an_encoders_classifier_reads_the_first_column(padding, device):
    inputs = lm.batch(padding, device) | {"labels": torch.tensor([0, 1], device=device)}
    models = with_patch(modern_bert("SequenceClassification", device))
    assert assert_same_step(*models, inputs) == (padding == "right")


@pytest.mark.parametrize("padding", ["left", "right", "none"])
def test_a_language_model_that_is_made_bidirectional(padding, device):
    stock = lm.model(device=device, head=None)
    stock.config.is_causal = False
    patch(patched := copy.deepcopy(stock), skip_padding=True)
    inputs = lm.batch(padding, device, labels=None)
    ours, theirs = (model(**inputs)[0][inputs["attention_mask"] > 0] for model in (patched, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=3e-5)
    assert report(patched).calls["skip_padding"] == 1


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_training_step_has_the_same_bits_every_run(name, device, deterministic, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    model = tiny_models.stock_and_patched(name, device, torch.bfloat16, skip_padding=True, skip_logits=True)[
        1
    ].train()
    inputs = tiny_models.batch(name, device, torch.bfloat16)
    words = torch.randint(3, 80, (2, 700), device=device)  # enough for several blocks of keys
    for key, tensor in inputs.items():
        if tensor.shape == (2, inputs["labels"].shape[1]) and key != "labels":
            more = words if key == "input_ids" else torch.full_like(words, key == "attention_mask")
            inputs[key] = torch.cat([tensor, more.to(tensor.dtype)], 1)
    inputs["labels"] = torch.cat([inputs["labels"], words], 1)
    first, *others = (lm.step(model, inputs) for _ in range(3))
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


def test_an_output_that_would_stay_unpadded_refuses_the_option(monkeypatch):
    @dataclasses.dataclass
    class Output(BaseModelOutputWithPast):
        before_the_norm: torch.Tensor | None = None

    model = lm.model(head=None)

    def returns_more(**fields):
        return Output(**fields, before_the_norm=fields["last_hidden_state"])

    monkeypatch.setattr(runner, "_OUTCOMES", {})
    monkeypatch.setattr(sys.modules[type(model).__module__], "BaseModelOutputWithPast", returns_more)
    with pytest.raises(ValueError, match="it returns before_the_norm"):
        patch(model, skip_padding=True)
