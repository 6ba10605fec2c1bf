"""`generate()` from a paged cache, against stock. On the CPU a stand-in replays the graphs."""

import copy
import gc
import inspect
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

import accelerate
import language_models
import peft
import pytest
import tokenizers
import torch
import transformers
from torch import nn
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from torch_mmops.transformers import patch, report, unpatch
from torch_mmops.transformers.core import counts
from torch_mmops.transformers.generation import fused_layers, pages, running_ahead, states, steps, trial
from torch_mmops.transformers.generation.batches import Batch
from torch_mmops.transformers.generation.step_cache import PAGE_SIZE, Buffers

import batches
import every_type
import tiny_models
from tiny_models import assert_close

SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 20, "repetition_penalty": 1.3}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
WINDOW = {"name": "mistral", "sliding_window": 6}
SMALL_STATES = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 16}


@pytest.fixture(autouse=True)
def runs_ahead(monkeypatch):
    monkeypatch.setitem(running_ahead.STEPS_AHEAD, "cpu", 2)


@pytest.fixture
def rows_by_step(monkeypatch):
    """The rows of each step's graph."""
    rows, step = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda batch: (step(batch), rows.append(len(batch.buffers.firsts)))[0])
    return rows


def pair(device, name="qwen3", dtype=torch.float32, **settings):
    stock = language_models.model(name, device, eos_token_id=None, **settings).eval().to(dtype)
    stock.generation_config.pad_token_id = language_models.PAD
    return language_models.with_patch(stock, skip_padding=False)


def prompts(device, *lengths):
    return language_models.batch([[0] * (max(lengths) - n) + [1] * n for n in lengths], device, labels=None)


def taken(model):
    """The calls that took our path, and the reasons of those that did not, since this was last asked."""
    model = getattr(model, "get_base_model", lambda: model)()
    found = [reason for (kind, reason), n in counts.of(model).items() if kind == "generate" for _ in range(n)]
    counts.forget(model)
    return found


def random_state(model):
    return torch.cuda.get_rng_state() if model.device.type == "cuda" else torch.get_rng_state()


def check(stock, patched, inputs, reason=None, each=dict, **options):
    """Returns both results. `each()` makes arguments of which each model needs its own."""
    results, states = [], []
    for model in stock, patched:
        torch.manual_seed(1)
        results.append(model.generate(**inputs, **{"max_new_tokens": 6} | options | each()))
        states.append(random_state(model))
    expected, got = results
    assert type(got) is type(expected) and torch.equal(*states)
    if isinstance(got, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    else:
        assert got.keys() == expected.keys()
        assert_close(
            *({k: v for k, v in out.items() if k not in ("past_key_values", "cache")} for out in results)
        )
    (path,) = taken(patched)
    assert path is None if reason is None else reason in path, path
    return expected, got


def runner_of(model):
    return model._mmops_runners._idle[-1]


@pytest.mark.parametrize("length", [1, PAGE_SIZE - 1, PAGE_SIZE, PAGE_SIZE + 1])
@pytest.mark.parametrize("settings", [{}, WINDOW | {"sliding_window": PAGE_SIZE + 1}], ids=["full", "window"])
def test_prompts_and_answers_at_the_ends_of_pages(length, settings, graphs):
    check(*pair(graphs, **settings), prompts(graphs, length, 1), max_new_tokens=PAGE_SIZE + 3, **EVERYTHING)


@pytest.mark.parametrize("padding", ["right", "hole", "empty-row", "none"])
def test_pads_anywhere(padding, graphs):
    inputs = language_models.batch(padding, graphs, labels=None)
    check(*pair(graphs), inputs)
    reason = "pad on the left" if padding in ("right", "hole") else None
    check(*pair(graphs, **WINDOW), inputs, reason)


def test_a_window_frees_its_old_pages_and_a_table_grows(graphs, monkeypatch):
    held, grow = [], pages.Pages.grow
    monkeypatch.setattr(steps, "_LEAST_COLUMNS", 2)
    monkeypatch.setattr(pages.Pages, "grow", lambda p, rows: (grow(p, rows), held.append(len(p._slabs[0]))))
    stock, patched = pair(graphs, **WINDOW)
    check(stock, patched, prompts(graphs, 9, 3), max_new_tokens=3 * PAGE_SIZE + 2)
    assert held == [2] * 4 and sorted(runner_of(patched)._steps) == [(2, 2), (2, 4), (2, 8)]


@pytest.mark.parametrize(
    ("name", "settings", "fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, 2),
        ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}, 2),
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}, 2),
        ("smollm3", {"no_rope_layers": [1, 0]}, 2),
        ("llama4_text", {"attention_chunk_size": 4, "floor_scale": 2, "no_rope_layers": [1, 0]}, 0),
        ("granite", {"residual_multiplier": 0.5}, 0),
        ("qwen3_moe", {"mlp_only_layers": [0, 1]}, 2),
        ("cohere", {}, 0),
        ("olmo2", {}, 0),
        ("phi3", {"pad_token_id": 0}, 0),
        ("gpt_neox", {}, 0),
    ],
)
def test_layers_are_fused_by_their_structure(name, settings, fused, graphs):
    if name == "llama4_text":
        settings = settings | {"intermediate_size_mlp": 16, "moe_layers": []}
    if name == "gemma2" and not transformers.Gemma2ForCausalLM._supports_sdpa:
        pytest.skip('this transformers gives Gemma 2 no "sdpa", under which alone we serve its windows')
    stock, patched = pair(graphs, name, **settings)
    check(stock, patched, prompts(graphs, 9, 4, 2), max_new_tokens=9, **EVERYTHING)
    assert len(runner_of(patched).program.fused) == fused


@pytest.mark.parametrize(
    ("name", "settings", "normalises"),
    [
        ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 3, "norm_topk_prob": False}, False),
        ("mixtral", {}, True),
        ("qwen2_moe", {"num_experts_per_tok": 2}, None),  # it has a shared expert
    ],
)
def test_a_plain_router_is_fused(name, settings, normalises, graphs):
    """On a GPU, only 16-bit experts can be captured."""
    dtype = torch.float32 if graphs == "cpu" else torch.float16
    stock, patched = pair(graphs, name, dtype, moe_intermediate_size=16, **settings)
    inputs = prompts(graphs, 9, 4, 2) | {"max_new_tokens": 3, "suppress_tokens": [*range(95)]} | EVERYTHING
    theirs, ours = (torch.stack(model.generate(**inputs).logits) for model in (stock, patched))
    assert (ours - theirs).norm() < 20 * torch.finfo(dtype).eps * theirs.norm()
    halves = [layer.second for layer in runner_of(patched).program.fused.values()]
    assert [half.routing.normalises if hasattr(half, "routing") else None for half in halves] == [
        normalises
    ] * 2


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("qwen3_vl", torch.bfloat16), ("qwen3_vl_moe", torch.bfloat16), ("gemma3", torch.float16)],
    ids=str,
)
def test_sixteen_bits_are_as_near_to_float32_as_stocks(name, dtype, is_fused, graphs, monkeypatch):
    if not is_fused:
        monkeypatch.setattr(fused_layers, "plan", lambda *trial: {})
    stock, patched = tiny_models.stock_and_patched(name, graphs, dtype, text={"num_experts_per_tok": 8})
    inputs = batches.prompt(tiny_models.batch(name, graphs, dtype))
    force = [lambda ids, scores: scores.index_fill(1, ids[0, :1] + 3 + ids.shape[1], math.inf)]
    exact, theirs, ours = (
        torch.stack(
            model.eval().generate(**inputs, max_new_tokens=6, logits_processor=force, **EVERYTHING).logits
        )
        for model in (copy.deepcopy(stock).float(), stock, patched)
    )
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()
    assert taken(patched) == [None] and len(runner_of(patched).program.fused) == 3 * is_fused


@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
@pytest.mark.parametrize("options", [{}, {"skip_padding": True, "cuda_graphs": True}], ids=str)
def test_an_image_then_text_then_another_batch_size(options, graphs):
    stock, patched = (m.eval() for m in tiny_models.stock_and_patched("qwen3_vl", graphs))
    patch(patched, **options)
    left = batches.ROWS["left-padding"]
    for rows in left, [[-3, 6], [9], [-1, 8]], batches.ROWS["only-video"], left:
        check(stock, patched, batches.prompt(batches.build("qwen3_vl", rows, graphs)))
    assert len(patched._mmops_runners._idle) <= 3  # the last call found the first one's graphs


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 0},
        SAMPLING | {"min_p": 0.1},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_p": 0.001},
        {"do_sample": True, "top_p": 0.8},
        {
            "repetition_penalty": 1.5,
            "suppress_tokens": [*range(40)],
            "begin_suppress_tokens": [*range(40, 80)],
        },
        {"do_sample": True, "typical_p": 0.5, "no_repeat_ngram_size": 2},
    ],
    ids=lambda options: "-".join(options)[:40],
)
def test_the_same_seed_draws_the_same_and_leaves_the_generator_as_stock_does(options, graphs):
    """The calls end early, when steps have been queued past their end."""
    stock, patched = pair(graphs)
    inputs = prompts(graphs, 9, 4, 7)
    tokens, _ = check(stock, patched, inputs, **options)
    stopped, _ = check(stock, patched, inputs, eos_token_id=tokens[:, 11].tolist(), **options)
    assert stopped.shape[1] <= 12


def test_stop_tokens(graphs):
    stock, patched = pair(graphs)
    inputs = prompts(graphs, 9, 4, 7)
    made = stock.generate(**inputs, max_new_tokens=6)[:, 9:].tolist()
    firsts = [row[0] for row in made]
    assert check(stock, patched, inputs, eos_token_id=firsts)[1].shape == (3, 10)
    check(stock, patched, inputs, eos_token_id=[made[0][1], made[2][3]])
    check(stock, patched, inputs, eos_token_id=[made[0][1], made[2][3]], **EVERYTHING)
    check(stock, patched, inputs, eos_token_id=firsts, min_new_tokens=3)
    check(stock, patched, inputs, eos_token_id=firsts, min_length=11)
    check(stock, patched, inputs | {"input_ids": inputs["input_ids"].int()})


def test_filler_rows_stay_inside_a_table_of_positions(graphs):
    models = pair(graphs, "biogpt", max_position_embeddings=16)
    for lengths in (9, 9, 9, 9), (9, 4, 6), (2, 3, 1), (2, 3, 1), (2, 3, 1), (2, 3, 1):
        check(*models, prompts(graphs, *lengths))


def test_no_step_runs_ahead_past_the_last_position(graphs):
    models = pair(graphs, "biogpt", max_position_embeddings=12)
    stops = {"min_new_tokens": 3, "max_new_tokens": 20, "eos_token_id": list(range(1, 96))}
    assert check(*models, prompts(graphs, 9), repetition_penalty=100.0, **stops)[1].shape == (1, 13)


def test_a_model_that_prepares_its_later_steps_otherwise(graphs):
    models = pair(graphs, "phi3", original_max_position_embeddings=14, max_position_embeddings=64)
    check(*models, prompts(graphs, 9, 4), max_new_tokens=6)
    check(*models, prompts(graphs, 9, 4), "cache's length", max_new_tokens=7)


def test_a_call_without_no_grad_has_stocks_gradients(graphs):
    stock, patched = pair(graphs)
    for model in stock, patched:
        out = inspect.unwrap(type(stock).generate)(
            model, **prompts(graphs, 9, 4), max_new_tokens=3, **EVERYTHING
        )
        out.logits[-1].square().mean().backward()
    assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in (patched, stock)))
    assert taken(patched) == ["it records gradients"]


@pytest.mark.parametrize("name", ["multinomial", "argmax"])
def test_a_replaced_draw_is_called(name, graphs, monkeypatch):
    models = pair(graphs)
    monkeypatch.setattr(torch, name, lambda x, **options: x.argmin(-1, keepdim=name == "multinomial"))
    check(*models, prompts(graphs, 9, 4), do_sample=name == "multinomial")


def test_samples_that_stock_gives_different_images_share_nothing(graphs):
    stock, patched = (model.eval() for model in tiny_models.stock_and_patched("llava", graphs))
    inputs = batches.prompt(tiny_models.batch("llava", graphs))
    inputs["input_ids"] = torch.tensor([[7, *[tiny_models.IMAGE] * 32, 8], [9] * 34], device=graphs)
    del inputs["attention_mask"]
    check(stock, patched, inputs, num_return_sequences=2, **SAMPLING, **EVERYTHING)

    stock, inputs = every_type.build("qwen2_5_omni_thinker", graphs)  # its own method calls the plain one
    models = language_models.with_patch(stock.eval(), skip_padding=False)
    check(*models, batches.prompt(inputs), num_return_sequences=2, **SAMPLING, **EVERYTHING)


def test_a_model_that_gives_its_new_tokens_a_type_of_their_own(graphs):
    stock, inputs = every_type.build("paligemma", graphs)
    check(*language_models.with_patch(stock.eval(), skip_padding=False), batches.prompt(inputs), **EVERYTHING)


def test_an_assistant_drafts_what_stock_drafts(graphs):
    main = tiny_models.model("llava", graphs, text={"num_hidden_layers": 2}).eval()
    inputs = {name: x[1:] for name, x in batches.prompt(tiny_models.batch("llava", graphs)).items()}
    results = []
    for assistant in tiny_models.stock_and_patched("llava", graphs):
        torch.manual_seed(0)
        results.append(
            main.generate(**inputs, assistant_model=assistant.eval(), max_new_tokens=12, do_sample=True)
        )
    assert torch.equal(*results) and set(taken(assistant)) == {"it is another model's assistant"}


def test_stop_strings(graphs):
    words = {f"<{token}>": token for token in range(95)} | {"abcdef": 95}
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<0>"))
    vocabulary.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary)
    stock, patched = pair(graphs)
    inputs = prompts(graphs, 9, 4)
    made = stock.generate(**inputs, max_new_tokens=6)[:, 9:].tolist()
    strings = [f"{made[0][1]}><{made[0][2]}", f"<{made[1][3]}>"]
    for stop in None, 94:
        tokens, _ = check(
            stock, patched, inputs, stop_strings=strings, tokenizer=tokenizer, eos_token_id=stop
        )
        assert tokens.shape[1] <= 13


@pytest.mark.parametrize("options", [{}, {"max_time": 1e6}], ids=["running ahead", "in step"])
def test_rows_that_have_ended_stop_costing(options, graphs, rows_by_step):
    stock, patched = pair(graphs)
    inputs = prompts(graphs, *range(2, 9))
    made = stock.generate(**inputs, max_new_tokens=8)[:, 8:]
    stops = made[1:, :3][~torch.isin(made[1:, :3], made[0])].tolist()
    check(stock, patched, inputs, max_new_tokens=8, eos_token_id=stops, **options)
    assert rows_by_step[0] <= 8 and rows_by_step[-1] == 1


def test_ties_and_logits_that_are_not_finite(graphs):
    stock, patched = pair(graphs)
    inputs = prompts(graphs, 9, 4)
    for model in stock, patched:
        model.lm_head.weight.data = model.lm_head.weight.data[::4].repeat_interleave(4, 0)
        model.lm_head.bias = nn.Parameter(
            torch.zeros(96, device=graphs).index_fill(0, inputs["input_ids"][0], -math.inf)
        )
    for options in {}, {"do_sample": True, "top_k": 1}, {"do_sample": True, "top_k": 6, "top_p": 0.55}:
        check(stock, patched, inputs, **options)
    for model in stock, patched:
        model.lm_head.bias.data[[20, 30]] = math.nan
    assert check(stock, patched, inputs)[1][:, 9:].unique().tolist() == [20]
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        patched.generate(**inputs, max_new_tokens=6, do_sample=True)


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["tokens", "everything"])
def test_the_samples_of_a_prompt_share_its_tower_its_prefill_and_its_pages(options, graphs, monkeypatch):
    stock, patched = (model.eval() for model in tiny_models.stock_and_patched("qwen3_vl", graphs))
    inputs, patches, tables, step = (
        batches.prompt(tiny_models.batch("qwen3_vl", graphs, video=False)),
        [],
        [],
        Batch.step,
    )
    patched.model.visual.register_forward_pre_hook(lambda tower, args: patches.append(len(args[0])))
    monkeypatch.setattr(
        Batch, "step", lambda b: (tables.append(b.buffers.table[0, :6, 0].tolist()), step(b))[1]
    )
    check(stock, patched, inputs, num_return_sequences=3, **SAMPLING, **options)
    assert patches == [len(inputs["pixel_values"])]
    assert len(set(tables[0])) == 2


@pytest.mark.parametrize("settings", [{}, WINDOW], ids=["full", "window"])
def test_a_returned_cache_is_the_users_own_in_stocks_layout(settings, graphs):
    stock, patched = pair(graphs, **settings)
    inputs = language_models.batch("left" if settings else "hole", graphs, labels=None)
    options = {"max_new_tokens": PAGE_SIZE + 3, "num_return_sequences": 2, "do_sample": True}
    results = check(stock, patched, inputs, return_dict_in_generate=True, **options)
    check(stock, patched, prompts(graphs, 5, 9, 2))
    caches = [list(out.values())[-1] for out in results]
    assert type(caches[1]) is DynamicCache
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        theirs, ours = (dict(vars(layer)) for layer in layers)
        assert_close(*([state.pop(name) for name in ("keys", "values")] for state in (ours, theirs)))
        assert ours == theirs
    ids = results[0].sequences
    mask = nn.functional.pad(inputs["attention_mask"].repeat_interleave(2, 0), (0, PAGE_SIZE + 3), value=1)
    second = {"input_ids": ids, "attention_mask": mask}
    check(stock, patched, second, "given a cache", lambda: {"past_key_values": caches.pop(0)})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]} | SMALL_STATES),
    ],
)
def test_recurrent_states_follow_their_rows(name, settings, graphs):
    stock, patched = pair(graphs, name, **settings)
    inputs, options = prompts(graphs, 9, 4, 7), SAMPLING | {"num_return_sequences": 2}
    check(stock, patched, inputs, max_new_tokens=8, eos_token_id=[*range(30)], **options)
    results = check(stock, patched, inputs, **options, **EVERYTHING)
    assert_close(*(states.tensors(states.of(list(out.values())[-1])) for out in results))
    assert not runner_of(patched)._steps


def test_a_recurrent_model_with_dropout_draws_as_stock_does(graphs):
    models = pair(graphs, "lfm2", layer_types=["conv", "full_attention"])
    for model in models:
        model.model.embedding_norm = nn.Sequential(model.model.embedding_norm, nn.Dropout())
    check(*models, prompts(graphs, 9, 4), "random numbers", **SAMPLING, max_new_tokens=3)


class Recorder(StoppingCriteria):
    """A streamer and a stopping rule, with a logits processor."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens)

    def end(self):
        self.seen.append(None)

    def process(self, ids, scores):
        self.seen += [ids, scores]
        return scores.flip(1)

    def __call__(self, ids, scores):
        self.seen.append(ids)
        return ids[:, -1] % 5 == 0


@pytest.mark.parametrize("role", ["streamer", "logits_processor", "stopping_criteria"])
def test_a_users_code_sees_each_token_as_on_stock(role, graphs, rows_by_step):
    recorders = []

    def arguments():
        recorders.append(recorder := Recorder())
        lists = {"logits_processor": LogitsProcessorList([recorder.process]), "streamer": recorder}
        return {role: lists.get(role, StoppingCriteriaList([recorder]))}

    check(*pair(graphs), prompts(graphs, 9, 4, 6), each=arguments, eos_token_id=[*range(20)], **SAMPLING)
    assert_close(recorders[1].seen, recorders[0].seen)
    assert rows_by_step


class Steering(nn.Module):
    """Hooks a layer when it first sees 11 tokens. Its `__call__` is torch's."""

    def __init__(self, model):
        super().__init__()
        self.layers = [model.model.layers[0]]

    def forward(self, ids, result):
        if ids.shape[-1] == 11 and self.layers:
            self.layers.pop().register_forward_hook(lambda layer, args, out: -out)
        return result


@pytest.mark.parametrize(
    "given_as",
    [
        lambda steer: {"logits_processor": [lambda ids, scores: steer(ids, scores)]},
        lambda steer: {"logits_processor": [steer]},
        lambda steer: {"prefix_allowed_tokens_fn": lambda row, ids: steer(ids, [*range(96)])},
        lambda steer: {"stopping_criteria": [StoppingCriteriaList([lambda ids, scores: steer(ids, False)])]},
    ],
    ids=["function", "module", "callback", "nested"],
)
def test_a_model_that_a_processor_changes_goes_on_as_stock(given_as, graphs):
    inputs = prompts(graphs, 9, 4) | {"max_new_tokens": 6} | EVERYTHING
    stock, patched = pair(graphs)
    assert_close(*(m.generate(**inputs, **given_as(Steering(m))).logits for m in (patched, stock)))
    assert taken(patched) == [None, "it was changed while it was generating"]


def test_calls_that_are_not_served_take_stocks_path_and_report_says_why(graphs):
    stock, patched = pair(graphs)
    inputs = prompts(graphs, 9)
    for reason, options in {
        "beams": {"num_beams": 2},
        "an assistant": {"prompt_lookup_num_tokens": 2},
        "the name of one": {"cache_implementation": "static", "disable_compile": True},
        "no cache": {"use_cache": False},
        "one token": {"max_new_tokens": 1},
        "hidden states": {"output_hidden_states": True, "return_dict_in_generate": True},
    }.items():
        check(stock, patched, inputs, reason, **options)
    patched.generate(**inputs, max_new_tokens=2)
    patched.generate(**inputs, max_new_tokens=2, num_beams=2)
    found = report(patched)
    assert found.patched["generate"] == [""] and found.calls["generate"] == 1
    assert found.fallbacks["generate"] == {"it searches with beams": 1}
    assert "generate            1  ours" in str(found)


@pytest.mark.parametrize(
    ("options", "is_served"),
    [({"only": ["generate"]}, True), ({"skip": ["generate"]}, False), ({"skip": ["positions"]}, False)],
)
def test_only_and_skip(options, is_served, graphs):
    stock, patched = pair(graphs)
    patch(patched, **options)
    assert torch.equal(
        *(model.generate(**prompts(graphs, 9, 4), max_new_tokens=3) for model in (stock, patched))
    )
    assert taken(patched) == [None] * is_served


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class Peeking(nn.Linear):
    def forward(self, x):
        return super().forward(x) * x.abs().max().item()


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


class Mixing(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Counting, "changes an object"),
        (Peeking, "waits for the host"),
        (Noisy, "random"),
        (Mixing, "depend on the others"),
        (Doubled, None),
    ],
)
def test_code_that_a_graph_would_miss(cls, reason, graphs):
    stock, patched = pair(graphs)
    check(stock, patched, prompts(graphs, 9, 4))
    stock.lm_head.__class__ = patched.lm_head.__class__ = cls
    check(stock, patched, prompts(graphs, 9, 4), reason, **EVERYTHING)


@pytest.mark.parametrize("path", ["", "model", "model.embed_tokens", "model.layers.1.mlp.up_proj", "lm_head"])
def test_a_hook_runs_for_every_token(path, graphs):
    stock, patched = pair(graphs)
    inputs, calls = prompts(graphs, 9, 4), []
    check(stock, patched, inputs)
    with patched.get_submodule(path).register_forward_hook(lambda *args: calls.append(1)):
        check(stock, patched, inputs, "has a hook")
    assert len(calls) == 6
    check(stock, patched, inputs)


def test_a_model_that_is_offloaded(graphs, tmp_path):
    stock, patched = pair(graphs)
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], graphs)
    places |= {"model.layers.0": graphs, "model.layers.1": "disk"}
    accelerate.dispatch_model(patched, places, graphs, offload_dir=tmp_path)
    check(stock, patched, prompts(graphs, 9, 4), "")


def test_a_model_that_is_quantized():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    stock, patched = pair("cpu")
    for model in stock, patched:
        weight, model.lm_head = model.lm_head.weight.data, bitsandbytes.nn.Linear4bit(64, 96, bias=False)
        model.lm_head.weight = bitsandbytes.nn.Params4bit(weight, requires_grad=False, quant_type="nf4").to(
            "cpu"
        )
    check(stock, patched, prompts("cpu", 9, 4), "bitsandbytes")


def test_prompt_tuning_takes_stocks_path(graphs):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    models = [(torch.manual_seed(0), peft.get_peft_model(model, config).eval())[1] for model in pair(graphs)]
    check(*models, prompts(graphs, 9, 4), "prepare_inputs_for_generation")


def test_a_capture_that_fails_leaves_the_device_usable(cuda, monkeypatch):
    """The trial does not see this sync."""
    stock, patched = pair(cuda)
    advance, inputs = Buffers.advance, prompts(cuda, 9, 4)
    with monkeypatch.context() as changes:
        changes.setattr(Buffers, "advance", lambda b: (advance(b), torch.cuda.current_stream().synchronize()))
        check(stock, patched, inputs, "cannot be captured", **SAMPLING)
    check(stock, copy.deepcopy(patched), inputs, **SAMPLING)


def test_weights_and_settings_that_change_between_calls_are_seen(graphs):
    def other(model):
        return {name: tensor.flip(0) for name, tensor in model.state_dict().items()}

    stock, patched = pair(graphs)
    for change, keeps_graphs in (
        (lambda model: None, None),
        (lambda model: model.load_state_dict(other(model)), True),
        (lambda model: model.train().eval().enable_input_require_grads(), True),
        (lambda model: model.load_state_dict(other(model), assign=True), False),
        (lambda model: setattr(model.model.layers[1].self_attn, "scaling", 2.0), False),
        (lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 0.5), False),
        (lambda model: setattr(model.model, "layers", model.model.layers[::-1]), False),
        (lambda model: model.double(), False),
    ):
        before = None if keeps_graphs is None else runner_of(patched)
        change(stock), change(patched)
        check(stock, patched, prompts(graphs, 9, 4), **EVERYTHING)
        assert (runner_of(patched) is before) == bool(keeps_graphs)


@pytest.mark.parametrize("rows", [2, 17])
def test_unmerged_lora_and_its_switches(rows, graphs):
    def adapted(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(
            r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, config)
        model.add_adapter("other", copy.deepcopy(config))
        return model.eval()

    stock, patched = map(adapted, pair(graphs))
    inputs = prompts(graphs, 9, *[4] * (rows - 1))
    check(stock, patched, inputs, **EVERYTHING)
    assert len(runner_of(patched).program.fused) == 2
    if rows == 2:
        with stock.disable_adapter(), patched.disable_adapter():
            check(stock, patched, inputs, **EVERYTHING)
        for change in lambda model: model.set_adapter("other"), lambda model: model.merge_adapter():
            change(stock), change(patched)
            check(stock, patched, inputs, **EVERYTHING)


def test_embeddings_inference_mode_and_then_training(graphs):
    stock, patched = pair(graphs)
    inputs = prompts(graphs, 9, 4)
    embeds = {"inputs_embeds": stock.get_input_embeddings()(inputs["input_ids"]).detach()}
    with torch.inference_mode():
        check(stock, patched, inputs, **SAMPLING)
        check(stock, patched, embeds | {"attention_mask": inputs["attention_mask"]}, repetition_penalty=1.2)
    check(stock, patched, inputs, **SAMPLING)
    language_models.assert_same_step(stock.train(), patched.train(), language_models.batch("left", graphs))


def test_accelerates_mixed_precision_is_no_hook(graphs):
    stock, patched = pair(graphs)
    for model in stock, patched:
        forward = torch.autocast(graphs, torch.bfloat16)(type(model).forward)
        model.forward = MethodType(accelerate.utils.convert_outputs_to_fp32(forward), model)
    check(stock, patched, prompts(graphs, 9, 4), suppress_tokens=[*range(95)])


def test_autocast(graphs):
    stock, patched = pair(graphs)
    inputs = prompts(graphs, 9, 4) | {"max_new_tokens": 3, "suppress_tokens": [*range(95)]} | EVERYTHING
    for _ in range(2):  # the second call must not find the first one's casts
        with torch.autocast(graphs, torch.bfloat16):
            theirs, ours = (torch.stack(model.generate(**inputs).logits) for model in (stock, patched))
        assert (ours - theirs).norm() < 0.03 * theirs.norm() and taken(patched) == [None]
        for model in stock, patched:
            model.lm_head.weight.data.neg_()


@pytest.mark.parametrize("options", [{}, {"max_time": 1e6}], ids=["running ahead", "in step"])
def test_threads_share_no_buffers(options, graphs):
    stock, patched = pair(graphs)
    calls = [prompts(graphs, 9, *range(2, n)) | options | {"max_new_tokens": 8} for n in (3, 4, 5, 3, 7, 4)]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda call: patched.generate(**call), calls))
    assert all(torch.equal(got, stock.generate(**call)) for got, call in zip(results, calls, strict=True))
    assert taken(patched) == [None] * len(calls)


def test_threads_sample_while_another_captures(graphs):
    _, patched = tiny_models.stock_and_patched("llava", graphs, text={"eos_token_id": None})

    def sample(rows):
        options = EVERYTHING if rows % 2 else {}
        return patched.eval().generate(
            **prompts(graphs, *[3] * rows), max_new_tokens=12, **SAMPLING, **options
        )

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(sample, [1, 2, 3, 5, 10, 17]))
    assert taken(patched) == [None] * 6


class Failing(Recorder):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def put(self, tokens):
        super().put(tokens)
        if len(self.seen) == 4:
            raise self.error


def test_the_next_call_works_after_an_interrupt_or_a_lack_of_memory(graphs, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError

    stock, patched = pair(graphs)
    inputs, states = prompts(graphs, 9, 4), []
    for model in stock, patched:
        torch.manual_seed(0)
        with pytest.raises(KeyboardInterrupt):
            model.generate(**inputs, max_new_tokens=20, streamer=Failing(KeyboardInterrupt), **SAMPLING)
        states.append(random_state(model))
    assert torch.equal(*states)
    for holder, name, rows in (pages.Pages, "grow", 2), (trial, "Buffers", 5):
        with monkeypatch.context() as changes, pytest.raises(torch.OutOfMemoryError):
            changes.setattr(holder, name, fail)
            patched.generate(**prompts(graphs, *[3] * rows), max_new_tokens=6)
        taken(patched)
        check(stock, patched, inputs)


def test_pages_grow_with_the_tokens_made_and_are_freed(graphs, monkeypatch):
    made, allocate = [], pages.Pages._allocate

    def noted(*args):
        made.append((weakref.ref(slab := allocate(*args)), slab.shape[:2].numel()))
        return slab

    monkeypatch.setattr(pages.Pages, "_allocate", noted)
    stock, patched = pair(graphs)
    options = {"min_new_tokens": 9, "eos_token_id": [*range(1, 96)], "do_sample": True}
    gc.disable()  # nothing may wait for the collector
    try:
        check(stock, patched, prompts(graphs, *[5] * 64), max_new_tokens=32768, **options)
    finally:
        gc.enable()
    assert sum(count for _, count in made) == 2 * 64 * 2 and not any(slab() is not None for slab, _ in made)


def test_the_logits_of_a_whole_prompt_are_freed_before_the_steps(graphs, monkeypatch):
    """Some models make them all, such as Qwen's Omni."""
    sizes, decode = [], running_ahead.decode

    def noted(batch, logits, *others):
        sizes.append(logits.untyped_storage().nbytes())
        return decode(batch, logits, *others)

    monkeypatch.setattr(running_ahead, "decode", noted)
    check(*pair(graphs), prompts(graphs, 9, 4), logits_to_keep=0)
    assert sizes == [2 * 96 * 4]


@pytest.mark.caching_allocator
def test_the_cache_goes_back_to_torchs_allocator(cuda):
    _, patched = pair(cuda)
    inputs = prompts(cuda, 9, 4)
    patched.generate(**inputs, max_new_tokens=2)
    before = torch.cuda.memory_allocated()
    patched.generate(**inputs, max_new_tokens=200, **SAMPLING)
    assert torch.cuda.memory_allocated() == before


def test_copies_have_graphs_of_their_own_and_a_model_is_freed(graphs):
    stock, patched = pair(graphs)
    inputs = prompts(graphs, 9, 4)
    check(stock, patched, inputs)
    copies = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    runner, weight = weakref.ref(runner_of(patched)), weakref.ref(patched.lm_head.weight)
    del patched
    gc.collect()
    assert runner() is None and weight() is None
    for clone in copies:
        check(stock, clone, inputs)
        runner = weakref.ref(runner_of(clone))
        unpatch(clone)
        assert runner() is None
