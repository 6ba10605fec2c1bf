"""A model, padding, labels, options, wrappers and hooks, drawn at random. Every step must be stock's."""

import copy
import pickle
import random

import language_models as lm
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from torch_mmops.transformers import patch, report
from torch_mmops.transformers.sequences import readers
from torch_mmops.transformers.sequences.plans import Plan

import batches
import tiny_models

pytestmark = pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
SEEDS = range(60)
LANGUAGE_MODELS = "llama", "qwen3", "mistral", "qwen2_moe", "mixtral"
WITH_IMAGES = "qwen2_5_vl", "qwen3_vl"


def padded_row(draw, content):
    """As `batches.build` takes it."""
    left, hole, right = (
        draw.choice([0, 0, 1, 4][: 4 if likely else 2]) for likely in (True, draw.random() < 0.2, True)
    )
    return [-left, draw.randint(1, 5), *content, -hole, draw.randint(1, 4), -right]


def draw_batch(draw, name, device):
    with_image = lambda: [batches.image(2, 4)] * (name in WITH_IMAGES and draw.random() < 0.7)  # noqa: E731
    rows = [padded_row(draw, with_image()) for _ in range(draw.randint(1, 3))]
    batch = batches.build(name, rows, device)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    labels = draw.choice(["usual", "usual", "ids", "some"])
    batch["labels"] = ids.clone() if labels == "ids" else ids.where(mask > 0, -100)
    if labels == "some":  # any places, pads too, but at least the last
        batch["labels"] = ids.where(torch.rand(ids.shape).to(device) < 0.4, -100).index_fill(
            1, ids.new_tensor(-1), 7
        )
    if name not in WITH_IMAGES:
        del batch["mm_token_type_ids"]
    return batch | {"use_cache": False}


def with_lora(model):
    import peft  # slow to import

    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )


def with_wrapped_layer(model):
    layers = model.get_decoder().layers
    layers[0] = checkpoint_wrapper(layers[0])


def draw_hook(draw):
    """Returns a function that puts the same hook on any copy of the model."""
    place, column = (
        draw.choice(["layers.1", "layers.0.self_attn.o_proj", "norm", "embed_tokens"]),
        draw.choice([0, -1]),
    )

    def hook(module, args, out):
        return out + out[:, column, None].detach()

    def register(model):
        decoder = model.get_decoder()
        parts = {
            name.replace("._checkpoint_wrapped_module", ""): part for name, part in decoder.named_modules()
        }
        parts[place].register_forward_hook(hook)

    return register


def check(seed, device):
    """Returns whether the padding was dropped."""
    draw = random.Random(seed)
    name = draw.choice(LANGUAGE_MODELS + WITH_IMAGES)
    is_text = name in LANGUAGE_MODELS
    stock = (
        lm.model(name, device)
        if is_text
        else tiny_models.model(name, device, text={"pad_token_id": None}).train()
    )
    options = {"skip_padding": draw.random() < 0.85, "skip_logits": draw.random() < 0.5}
    wrappers = with_wrapped_layer, lambda model: model.gradient_checkpointing_enable(), with_lora
    changes = [change for change in wrappers if draw.random() < 0.3] + [draw_hook(draw)] * (
        draw.random() < 0.3
    )
    when, patched = draw.randint(0, len(changes)), copy.deepcopy(stock)
    for index, change in enumerate([*changes, lambda model: None]):
        if index == when:
            patch(patched, **options)
            patched = pickle.loads(pickle.dumps(patched)) if when == 0 and draw.random() < 0.2 else patched
        stock, patched = change(stock) or stock, change(patched) or patched
    is_dropped = lm.assert_same_step(stock, patched, draw_batch(draw, name, device))
    found = report(patched)
    assert (
        found.calls["skip_padding"] + sum(found.fallbacks["skip_padding"].values()) == options["skip_padding"]
    )
    return is_dropped


def test_every_draw_is_stocks(device):
    assert sum(check(seed, device) for seed in SEEDS) >= len(SEEDS) // 5


FAULTS = {
    "no-head-reads-a-pad": lambda patching: patching.setattr(
        readers, "of", lambda *_: readers.Reads(None, True)
    ),
    "pads-attend-to-themselves": lambda patching: patching.setattr(Plan, "is_pad", None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    with pytest.raises(AssertionError, match="are not close"):
        for seed in SEEDS:
            check(seed, "cpu")  # so that the proofs are done, or they would find the fault first
            with monkeypatch.context() as patching:
                FAULTS[fault](patching)
                check(seed, "cpu")
