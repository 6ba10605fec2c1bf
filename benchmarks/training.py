"""A training step of two whole models, stock and patched: real widths, reduced depth, random weights.

A step is forward, backward and fused AdamW, all in bfloat16. Each row of a batch is half image and half text.
"""

from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks import experts, report
from benchmarks.memory import peak_bytes
from benchmarks.timing import call_time, count_syncs
from torch_mmops.transformers import patch, unpatch

DEPTH = 4  # of the language model and of the vision tower
ROWS, LENGTH, GRID = (1, 8), 2048, 64  # an image of 64 x 64 patches makes 1,024 tokens


def configs() -> dict[str, Any]:
    depth = {"num_hidden_layers": DEPTH}
    attention = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    return {
        "ERNIE-4.5-VL-28B-A3B": transformers.Ernie4_5_VLMoeConfig(
            text_config=depth, vision_config={"depth": DEPTH}
        ),
        "Qwen3-VL-30B-A3B": transformers.Qwen3VLMoeConfig(
            text_config=experts.WIDTHS | attention | depth,
            vision_config={"depth": DEPTH, "out_hidden_size": 2048, "deepstack_visual_indexes": [0, 1, 2]},
        ),
    }


def make_batch(config: Any, rows: int) -> dict[str, Tensor]:
    is_ernie = isinstance(config, transformers.Ernie4_5_VLMoeConfig)
    ids = torch.randint(1000, 100_000, (rows, LENGTH))
    ids[:, 16 : 16 + GRID**2 // 4] = config.image_token_id
    is_image = ids == config.image_token_id
    patch_size = 3 * config.vision_config.patch_size**2 * (1 if is_ernie else 2)
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(is_image, -100),
        "pixel_values": torch.randn(rows * GRID**2, patch_size, dtype=torch.bfloat16),
        "image_grid_thw": torch.tensor([[1, GRID, GRID]] * rows),
        **dict.fromkeys(["mm_token_type_ids", *["moe_mm_token_type_ids"] * is_ernie], is_image.int()),
    }


def measure(model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, Tensor]) -> dict[str, Any]:
    def step() -> Tensor:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    loss, ms, peak, syncs = {}, {}, {}, {}
    for name, prepare in ("stock", unpatch), ("patched", patch):
        prepare(model)
        loss[name] = step().item()
        ms[name] = call_time(step, "cuda") / 1e3
        peak[name] = (torch.cuda.memory_allocated() + peak_bytes(step)) / 1e9
        syncs[name] = count_syncs(step)
    assert abs(loss["patched"] - loss["stock"]) < 0.01 * loss["stock"], "wrong result"
    return {"ms": ms, "peak_gb": peak, "syncs": syncs, "speedup": ms["stock"] / ms["patched"], "missed": []}


def run_model(name: str, config: Any) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        batches = [make_batch(config, rows) for rows in ROWS]
    # The weights stay as they are, so that both versions route alike.
    optimizer, results = torch.optim.AdamW(model.parameters(), lr=0, fused=True), []
    for batch in batches:
        results.append(
            {"name": f"{name}, {batch['input_ids'].numel()} tokens"} | measure(model, optimizer, batch)
        )
        print(report.comparison(results[-1]), flush=True)
    return results


def run(inductor: bool) -> list[dict[str, Any]]:
    return [result for name, config in configs().items() for result in run_model(name, config)]
