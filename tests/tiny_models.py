"""Small vision-language models with random weights, and batches for them. Nothing is downloaded."""

import torch
import transformers

PAD, IMAGE, VIDEO, IMAGE_START, IMAGE_END, VIDEO_START, VIDEO_END = 0, *range(90, 96)
PATCH = 2


def ernie(device, dtype=torch.float32, widths=(32, 16), **options):
    torch.manual_seed(0)
    text = {
        "vocab_size": 96,
        "hidden_size": 64,
        "intermediate_size": 32,
        "moe_intermediate_size": list(widths),
        "moe_num_experts": 8,
        "moe_k": 2,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": PAD,
        "initializer_range": 0.1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    }
    config = transformers.Ernie4_5_VLMoeConfig(
        text_config=text,
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "patch_size": PATCH,
        },
        image_token_id=IMAGE,
        image_start_token_id=IMAGE_START,
        image_end_token_id=IMAGE_END,
        video_token_id=VIDEO,
        video_start_token_id=VIDEO_START,
        video_end_token_id=VIDEO_END,
    )
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype, **options).to(device)


def ernie_batch(device, dtype=torch.float32):
    """Two rows: one with an image, and a longer one with an image and a video."""
    generator = torch.Generator().manual_seed(0)
    words = lambda n: torch.randint(3, 90, (n,), generator=generator).tolist()  # noqa: E731
    image, video = [IMAGE_START, *[IMAGE] * 6, IMAGE_END], [VIDEO_START, *[VIDEO] * 4, VIDEO_END]
    ids = torch.tensor(
        [words(5) + image + words(4) + [PAD] * 5, words(2) + image + words(3) + video + words(3)]
    )
    is_any = lambda *tokens: torch.isin(ids, torch.tensor(tokens)).int()  # noqa: E731
    batch = {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "labels": torch.where((ids == PAD) | (ids >= IMAGE), -100, ids),
        "mm_token_type_ids": is_any(IMAGE) + 2 * is_any(VIDEO),
        "moe_mm_token_type_ids": is_any(*image) + 2 * is_any(*video),
        "pixel_values": torch.randn(48, 3 * PATCH**2, generator=generator).to(dtype),
        "image_grid_thw": torch.tensor([[1, 4, 6], [1, 6, 4]]),
        "pixel_values_videos": torch.randn(32, 3 * PATCH**2, generator=generator).to(dtype),
        "video_grid_thw": torch.tensor([[2, 4, 4]]),
    }
    return {name: tensor.to(device) for name, tensor in batch.items()}
