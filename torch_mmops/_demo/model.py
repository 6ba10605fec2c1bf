"""A training step of a small Qwen3-VL with random weights, stock and patched."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torch_mmops import check_errors
from torch_mmops._demo import table
from torch_mmops.transformers import patch

VOCABULARY, WIDTH, PATCH_SIDE = 16_384, 256, 16
PAD, IMAGE, FIRST_WORD, IGNORED = 0, 1, 2, -100
# For each chat: its image's height and width in tokens, and the words of its question and of its answer.
CHATS = [(12, 12, 40, 72), (8, 10, 24, 24), (8, 8, 32, 48), (10, 12, 16, 32)]
GPU_SCALE = 16  # how many times as many chats a GPU is given
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the gradients; the loss has a tenth of that


def make_model(dtype: torch.dtype) -> Any:
    text = {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 4,
        "hidden_size": WIDTH,
        "intermediate_size": 3 * WIDTH,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]},
    }
    vision = {
        "depth": 2,
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_heads": 2,
        "patch_size": PATCH_SIDE,
        "out_hidden_size": WIDTH,
        "deepstack_visual_indexes": [0],
    }
    config = transformers.AutoConfig.for_model(
        "qwen3_vl", text_config=text, vision_config=vision, image_token_id=IMAGE
    )
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).train()


def make_batch(chats: list[tuple[int, int, int, int]]) -> dict[str, Tensor]:
    """Returns the chats padded to one length, with labels on their answers alone."""
    rows, labels = [], []
    for height, width, question, answer in chats:
        words = torch.randint(FIRST_WORD, VOCABULARY, (question + answer,))
        rows.append(torch.cat([words[:1], torch.full((height * width,), IMAGE), words[1:]]))
        labels.append(torch.cat([torch.full((height * width + question,), IGNORED), words[question:]]))
    ids = pad_sequence(rows, batch_first=True, padding_value=PAD)
    # A token is 2 x 2 patches, and a patch is two frames of three colours.
    grids = torch.tensor([[1, 2 * height, 2 * width] for height, width, _, _ in chats])
    return {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "mm_token_type_ids": (ids == IMAGE).int(),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        "pixel_values": torch.randn(int(grids.prod(1).sum()), 2 * 3 * PATCH_SIDE**2),
        "image_grid_thw": grids,
    }


def describe(batch: dict[str, Tensor]) -> str:
    chats, length = batch["input_ids"].shape
    padding = (batch["input_ids"] == PAD).float().mean()
    labelled = (batch["labels"] != IGNORED).float().mean()
    return f"The batch is {chats} chats of {length} tokens: {padding:.0%} padding, {labelled:.0%} labelled."


def step(model: Any, batch: dict[str, Tensor]) -> Tensor:
    model.zero_grad()
    loss: Tensor = model(**batch, use_cache=False).loss
    loss.backward()
    return loss.detach()


def gradients(model: Any) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).float()


def check(what: str, ours: Tensor, stock: Tensor, tolerance: float) -> None:
    error = float((ours - stock).norm() / stock.norm())
    if not error <= tolerance:
        raise AssertionError(f"the patched model's {what} is off stock's by {error:.2%}")


def show(device: str) -> None:
    has_bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    with torch.device(device):
        stock, batch = make_model(dtype), make_batch(CHATS * (GPU_SCALE if device == "cuda" else 1))
    patched = copy.deepcopy(stock)
    patch(patched, skip_padding=True, skip_logits=True)

    stock_loss, loss = step(stock, batch), step(patched, batch)
    check_errors()
    check("loss", loss, stock_loss, TOLERANCES[dtype] / 10)
    check("gradient", gradients(patched), gradients(stock), TOLERANCES[dtype])

    table.print_heading("patch(model, skip_padding=True, skip_logits=True)", "stock", "patched")
    label = f"a training step of a random Qwen3-VL, {stock.num_parameters() / 1e6:.0f}M parameters"
    table.print_times(label, lambda: step(stock, batch), lambda: step(patched, batch))
    print(f"  {describe(batch)}")
    print(f"  Its loss is {stock_loss:.4f} stock, and {loss:.4f} patched.")
