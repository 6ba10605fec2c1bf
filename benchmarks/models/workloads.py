"""The models, and batches as a data loader gives them: each with its own image sizes and lengths."""

import random
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import experts

QWEN3, QWEN2_5, QWEN3_MOE = "Qwen3-VL-2B", "Qwen2.5-VL-3B", "Qwen3-VL-30B-A3B/4"
PAD, START, END, IMAGE, VIDEO = 151643, 151652, 151653, 151655, 151656
IGNORED = -100
ROWS = {"sft": 4, "prefill": 8, "video": 1, "chat": 1}  # with 8 chats, stock training overflows 80 GB


def config_of(name: str) -> Any:
    """The MoE model has a quarter of the depth of both its halves."""
    rope = {
        "rope_type": "default",
        "rope_theta": 1e6,
        "mrope_section": [16, 24, 24] if name == QWEN2_5 else [24, 20, 20],
    }
    text: dict[str, Any] = {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "rope_parameters": rope,
        "num_attention_heads": 16,
    }
    vision: dict[str, Any] = {"num_heads": 16, "out_hidden_size": 2048}
    if name == QWEN2_5:
        kind = transformers.Qwen2_5_VLConfig
        text |= {"num_hidden_layers": 36, "intermediate_size": 11008, "num_key_value_heads": 2}
        vision |= {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "tokens_per_second": 2}
    elif name == QWEN3:
        kind = transformers.Qwen3VLConfig
        text |= {
            "num_hidden_layers": 28,
            "intermediate_size": 6144,
            "num_key_value_heads": 8,
            "head_dim": 128,
        }
        vision |= {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "deepstack_visual_indexes": [5, 11, 17],
        }
    else:
        kind = transformers.Qwen3VLMoeConfig
        text |= experts.WIDTHS | {
            "num_hidden_layers": 12,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
        }
        vision |= {
            "depth": 7,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "deepstack_visual_indexes": [2, 4, 6],
        }
    tokens = {
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": START,
        "vision_end_token_id": END,
    }
    return kind(text_config=text, vision_config=vision, tie_word_embeddings=name != QWEN3_MOE, **tokens)


class _Draw:
    def __init__(self, seed: int) -> None:
        self.random, self.grids = random.Random(seed), []

    def words(self, count: int) -> list[int]:
        return [self.random.randrange(1000, 100_000) for _ in range(count)]

    def text(self, least: int, most: int) -> list[int]:
        return self.words(self.random.randint(least, most))

    def image(self) -> list[int]:
        height, width = self.random.randint(12, 28), self.random.randint(12, 28)
        self.grids.append((1, 2 * height, 2 * width))
        return [START, *[IMAGE] * (height * width), END]

    def clip(self) -> list[int]:
        """32 frames, in pairs, each pair after its timestamp."""
        height, width = self.random.randint(10, 14), self.random.randint(16, 24)
        self.grids.append((16, 2 * height, 2 * width))
        return [
            token for _ in range(16) for token in (*self.words(5), START, *[VIDEO] * (height * width), END)
        ]

    def row(self, job: str) -> tuple[Tensor, Tensor]:
        prompt = self.text(10, 40)
        for _ in range(self.random.choice((1, 1, 2)) if ROWS[job] > 1 else 1):
            prompt += self.clip() if job == "video" else self.image()
        prompt += self.text(10, 80)
        answer = self.text(20, 400) if job == "sft" else []
        return torch.tensor(prompt + answer), torch.tensor([IGNORED] * len(prompt) + answer)


def draw_batch(config: Any, job: str, seed: int, device: str = "cuda") -> dict[str, Any]:
    """Chats to train on are padded on the right, and prompts on the left."""
    draw = _Draw(seed)
    tokens, labels = zip(*(draw.row(job) for _ in range(ROWS[job])), strict=True)
    ids = pad_sequence(list(tokens), True, PAD, "right" if job == "sft" else "left").to(device)
    grids = torch.tensor(draw.grids)
    shape = int(grids.prod(1).sum()), 6 * config.vision_config.patch_size**2
    pixels = torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed))
    batch = {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "mm_token_type_ids": (ids == IMAGE).int() + 2 * (ids == VIDEO).int(),
        "pixel_values_videos" if job == "video" else "pixel_values": pixels,
        "video_grid_thw" if job == "video" else "image_grid_thw": grids.to(device),
    }
    if job == "sft":
        return batch | {"labels": pad_sequence(list(labels), True, IGNORED).to(device), "use_cache": False}
    return batch | {"logits_to_keep": 1}
