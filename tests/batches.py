"""Batches of the kinds that have broken other implementations, for the tiny models that take grids."""

import torch
import torch.nn.functional as F

from tiny_models import ERNIE, IMAGE, IMAGE_END, IMAGE_START, PAD, PATCH, VIDEO, VIDEO_END, VIDEO_START


def image(h, w):
    return IMAGE, (1, h, w)


def video(t, h, w):
    return VIDEO, (t, h, w)


# In a row, a number is that many words, or that much padding if it is negative.
ROWS = {
    "right-padding": [[3, image(4, 6), 4, -7], [2, image(6, 4), 12]],
    "left-padding": [[-7, 3, image(4, 6), 4], [2, image(6, 4), 12]],
    "both-sides-and-a-hole": [[-2, 3, image(4, 6), 2, -3, 2, -2], [2, image(6, 4), 12]],
    "no-padding": [[3, image(4, 6), 4], [2, image(6, 4), 5]],
    "adjacent-first-and-last": [[image(2, 10), image(6, 2), 2, image(4, 4)], [image(6, 10), 2, -1]],
    "a-row-of-text": [[6, -9], [2, image(6, 4), 5]],
    "only-text": [[6, -3], [9]],
    "videos-and-images": [
        [2, video(4, 4, 2), 1, image(2, 6), 3],
        [1, image(4, 4), 2],
        [2, video(2, 2, 6), 2],
    ],
    "only-video": [[2, video(2, 4, 6), 3]],
}


def build(name, rows, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    grids, tokens = {IMAGE: [], VIDEO: []}, []
    for row in rows:
        tokens.append([])
        for part in row:
            if isinstance(part, int):
                tokens[-1] += [PAD] * -part + torch.randint(
                    3, IMAGE, (max(part, 0),), generator=generator
                ).tolist()
                continue
            kind, (t, h, w) = part
            grids[kind].append((t, h, w))
            frames = t // 2 if name == ERNIE and kind == VIDEO else t
            spans = [h * w // 4] * t if name.startswith("qwen3") else [frames * h * w // 4]
            start, end = (IMAGE_START, IMAGE_END) if kind == IMAGE else (VIDEO_START, VIDEO_END)
            tokens[-1] += [token for span in spans for token in (start, *[kind] * span, end)]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, tokens)), True, PAD)
    # A label there is predicted from a pad, which after a hole would make a call keep its padding.
    follows_padding = F.pad(ids[:, :-1] == PAD, (1, 0))
    batch = {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "labels": torch.where((ids == PAD) | (ids >= IMAGE) | follows_padding, -100, ids),
        "mm_token_type_ids": (ids == IMAGE).int() + 2 * (ids == VIDEO).int(),
    }
    for kind, names in (
        (IMAGE, ("pixel_values", "image_grid_thw")),
        (VIDEO, ("pixel_values_videos", "video_grid_thw")),
    ):
        if grids[kind]:
            sizes = torch.tensor(grids[kind])
            pixels = torch.randn(
                int(sizes.prod(1).sum()), (3 if name == ERNIE else 6) * PATCH**2, generator=generator
            )
            batch |= dict(zip(names, (pixels.to(dtype), sizes), strict=True))
    if name == "qwen2_5_vl" and grids[VIDEO]:
        batch["second_per_grid_ts"] = torch.tensor([2.5, 0.5])[: len(grids[VIDEO])]
    if name == ERNIE:
        batch["moe_mm_token_type_ids"] = (ids >= IMAGE).int()
    return {key: tensor.to(device) for key, tensor in batch.items()}


def prompt(batch):
    return {key: tensor for key, tensor in batch.items() if key != "labels"}


def packed(model, name, device, dtype=torch.float32):
    """Three samples in one row, with no mask, and positions that start again with each. Also returns their lengths."""
    rows = [[2, image(4, 6), 3], [7], [1, image(2, 4), 2]]
    batch, padded = (
        build(name, [[part for row in rows for part in row]], device, dtype),
        build(name, rows, device, dtype),
    )
    mask = padded["attention_mask"].bool()
    spatial, _ = model.model.get_rope_index(**prompt(padded))
    del batch["attention_mask"]
    return batch | {
        "position_ids": torch.cat([mask.cumsum(1)[None] - 1, spatial])[:, mask][:, None]
    }, mask.sum(1).tolist()
