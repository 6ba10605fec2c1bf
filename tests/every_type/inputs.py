"""Derives batches from a model's signature and config."""

import inspect

import torch
from torch.nn.functional import pad

from .configs import FIRST_WORD, IMAGE, PATCH, QUERIES, VOCABULARY, WIDTH

GRIDS = (4, 4), (4, 8)  # the height and width of each row's image, in patches
UNNAMED = FIRST_WORD - 1  # the placeholder where the config names none


def parameters(function):
    return inspect.signature(function).parameters


def setting(config, *names, default=None):
    """The first of these settings in the config or, failing that, in its parts."""
    parts = [getattr(config, name, None) for name in ("vision_config", *config.sub_configs)]
    values = (getattr(part, name, None) for part in (config, *parts) for name in names)
    return next((value for value in values if value is not None), default)


def layouts(config, height, width):
    """The ways in which processors lay out one image. The model's signature and a trial choose among them."""
    patches, frames = height * width, setting(config, "temporal_patch_size", "patch_temporal", default=1)
    merge = setting(config, "spatial_merge_size", default=2)
    grid = {"image_grid_thw": [[1, height, width]]}
    size = {"image_sizes": [[height * PATCH, width * PATCH]]}
    yield {"pixel_values": torch.randn(patches, 3 * PATCH**2), "image_merge_sizes": [merge], **grid}
    yield {"pixel_values": torch.randn(patches, 3 * frames * PATCH**2), **grid}
    yield {"pixel_values": torch.randn(patches, 3 * PATCH**2), **grid}
    yield {"pixel_values": torch.randn(patches, 3, PATCH, PATCH), **grid}
    yield {"pixel_values": torch.randn(patches, frames, PATCH, PATCH, 3), **grid}
    yield {
        "pixel_values": torch.randn(1, patches, 3 * PATCH**2),
        "spatial_shapes": [[height, width]],
        "pixel_attention_mask": [[1] * patches],
    }
    places = torch.cartesian_prod(torch.arange(height), torch.arange(width))[None]
    yield {"pixel_values": torch.rand(1, patches, 3 * PATCH**2), "image_position_ids": places.flip(-1)}
    yield {"pixel_values": torch.rand(1, patches, 12 * PATCH**2), "image_position_ids": places.flip(-1)}
    yield {"flattened_patches": torch.cat([places + 1, torch.randn(1, patches, WIDTH)], -1)}
    yield {"pixel_values": torch.randn(1, 3, PATCH, patches * PATCH), "target_sizes": [[height, width]]}
    yield {
        "pixel_values": torch.randn(1, 1, 4, 3, IMAGE, IMAGE),
        "aspect_ratio_ids": [[1]],
        "aspect_ratio_mask": [[[1, 0, 0, 0]]],
    }
    yield {
        "pixel_values": torch.randn(1, 3, IMAGE, IMAGE),
        "high_res_pixel_values": torch.randn(1, 3, IMAGE, IMAGE),
    }
    yield {
        "pixel_values": torch.randn(1, 1, 3, IMAGE, IMAGE),
        "pixel_attention_mask": [[True]],
        **actions(config),
    }
    yield {"pixel_values": torch.randn(1, 3, height * PATCH, width * PATCH), **size}
    yield {"pixel_values": torch.randn(1, 3, 3, IMAGE, IMAGE), **size}
    yield {"pixel_values_images": torch.randn(1, 3, IMAGE, IMAGE)}
    yield {"pixel_values": torch.randn(1, 3, IMAGE, IMAGE)}
    yield {"pixel_values": torch.randn(1, 1, 3, IMAGE, IMAGE)}
    yield {"pixel_values": torch.randn(patches // 4, frames, PATCH, PATCH, 3)}
    yield {"image_patches": torch.randn(1, patches, 3 * PATCH**2)}


def actions(config):
    shape = 1, getattr(config, "chunk_size", 1), getattr(config, "max_action_dim", 1)
    state = torch.randn(1, getattr(config, "max_state_dim", 1))
    return {"state": state, "actions": torch.randn(shape), "noise": torch.randn(shape), "timestep": [0.5]}


def image_pairs(model):
    for pair in zip(*(layouts(model.config, *grid) for grid in GRIDS), strict=True):
        if pair[0].keys() <= parameters(model.forward).keys():
            yield [{name: torch.as_tensor(value) for name, value in image.items()} for image in pair]


def placeholder(config):
    return setting(config, "image_token_id", "image_token_index", "video_token_id")


def count_placeholders(model, image):
    owner = next(
        (module for module in (model.base_model, *model.modules()) if hasattr(module, "get_image_features")),
        None,
    )
    if owner is None or placeholder(model.config) is None:
        return setting(model.config, "num_query_tokens", "latent_query_num", default=0)
    _, *names = parameters(owner.get_image_features)
    pixels = next(iter(image.values()))
    try:
        output = owner.get_image_features(pixels, **{name: image[name] for name in names if name in image})
    except TypeError:
        return QUERIES
    return sum(features[..., 0].numel() for features in getattr(output, "pooler_output", output))


def concatenate(tensors, padding):
    """Joins along the first dimension, and pads the others."""
    shape = torch.tensor([tensor.shape for tensor in tensors]).amax(0).tolist()
    gaps = [
        [gap for dim in range(t.ndim - 1, 0, -1) for gap in (0, shape[dim] - t.shape[dim])] for t in tensors
    ]
    return torch.cat([pad(tensor, gap, value=padding) for tensor, gap in zip(tensors, gaps, strict=True)])


def words(count):
    return torch.randint(FIRST_WORD, VOCABULARY, (count,)).tolist()


def image_tokens(config, count):
    start = setting(config, "vision_start_token_id", "image_start_token_id", "boi_token_id")
    end = setting(config, "vision_end_token_id", "image_end_token_id", "eoi_token_id")
    tokens = [start, *[placeholder(config) or UNNAMED] * count, end] if count else []
    return [token for token in tokens if token is not None]


def text(model, counts):
    config = model.config
    rows = [words(2) + image_tokens(config, counts[0]) + words(4)]
    rows += [words(3) + image_tokens(config, counts[1]) + words(6)]
    length = max(map(len, rows))
    input_ids = torch.tensor([[0] * (length - len(row)) + row for row in rows])
    real, is_image = input_ids != 0, input_ids == (placeholder(config) or UNNAMED)
    follows_padding = pad(~real[:, :-1], (1, 0))
    batch = {
        "input_ids": input_ids,
        "attention_mask": real.long(),
        "labels": input_ids.masked_fill(~real | is_image | follows_padding, -100),
    }
    extras = {
        "mm_token_type_ids": is_image.long(),
        "moe_mm_token_type_ids": is_image.long(),
        "token_type_ids": is_image.long(),
        "image_embeds_position_mask": is_image.long(),
        "image_attention_mask": real[..., None].long(),
        "cross_attention_mask": real[..., None, None] * torch.tensor([1, 0, 0, 0]),
        "bbox": torch.rand(*real.shape, 2).repeat(1, 1, 2),
        "qformer_input_ids": torch.tensor([words(3), words(3)]),
    }
    return batch | {name: value for name, value in extras.items() if name in parameters(model.forward)}


def image_batch(model, pair):
    counts = [count_placeholders(model, image) for image in pair]
    images = {
        name: concatenate([image[name] for image in pair], -1 if "position" in name else 0)
        for name in pair[0]
    }
    if "target_sizes" in images:  # one strip of patches holds all the images
        images["pixel_values"] = torch.cat([image["pixel_values"] for image in pair], -1)
    return text(model, counts) | images
