"""A stock model beside one that replays graphs, and batches of any size for both."""

import copy
import random

import language_models
import pytest
import torch

from torch_mmops.transformers import patch
from torch_mmops.transformers.core import counts
from torch_mmops.transformers.replay import layers

import batches

KIND = layers.KIND
eagerly = pytest.mark.filterwarnings("ignore:torch_mmops runs this call without")


def with_graphs(stock, **options):
    """Returns `stock` and a copy that replays."""
    ours = copy.deepcopy(stock)
    patch(ours, skip_padding=True, cuda_graphs=True, **options)
    return stock, ours


def with_lora(model, **options):
    import peft  # slow to import

    torch.manual_seed(1)
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**config))


def calls(model):
    """How many calls of layers have been replayed. `report` says so too, but matches every module again."""
    return sum(counts.of(module)[KIND, None] for module in model.modules())


def reasons(model):
    return " ".join(reason or "" for m in model.modules() for kind, reason in counts.of(m) if kind == KIND)


def recordings(layer):
    graphs = vars(layer)["_mmops_graphs"]
    families = [family for state in graphs._states.values() for family in state.families.values()]
    return [recording for family in families for recording in family.recordings.values()]


def text(lengths, device, side="right", seed=0):
    """A padded batch with rows of these lengths."""
    rows = [[1] * n + [0] * (max(lengths) - n) for n in lengths]
    batch = language_models.batch([row if side == "right" else row[::-1] for row in rows], device)
    ids = (batch["input_ids"] + 7 * seed) % 80
    return batch | {"input_ids": ids, "labels": ids.where(batch["attention_mask"] > 0, -100)}


def chats(name, device, seed):
    """One to three chats of any length, most with images."""
    draw = random.Random(seed)

    def chat():
        images = [(2 * draw.randint(1, 4), 2 * draw.randint(1, 4)) for _ in range(draw.choice([0, 1, 1, 2]))]
        return [
            draw.randint(2, 9),
            *(part for grid in images for part in (batches.image(*grid), 1)),
            draw.randint(2, 30),
        ]

    return batches.build(name, [chat() for _ in range(draw.randint(1, 3))], device)


def same_step(stock, ours, batch):
    """Compares one step, and returns how many of its layers' calls were replayed."""
    expected, before = language_models.step(stock, batch), calls(ours)
    results = language_models.step(ours, batch)
    if "logits" not in results:
        del expected["logits"]
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=3e-5)
    return calls(ours) - before


def warm(device, stock=None, **settings):
    """A tiny Llama, and a copy whose two layers have been captured for `text([9, 4])`."""
    stock, ours = with_graphs(stock or language_models.model("llama", device, **settings))
    assert [same_step(stock, ours, text([9, 4], device)) for _ in range(2)] == [0, 2]
    return stock, ours
