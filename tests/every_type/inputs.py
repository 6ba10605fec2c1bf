"""Derives batches from a model's signature and config."""

import inspect

import torch

from .configs import parts
from .images import collate, layouts
from .sizes import FIRST_CODE, FIRST_WORD, PATCHES, QUERIES, VOCABULARY

GRIDS = (4, 4), (4, 8)  # the height and width of each row's image, in patches
UNNAMED = FIRST_CODE - 1  # the placeholder where the config names none


def candidates(model):
    """Batches that the model may accept. The last one has no image."""
    for pair in zip(*(layouts(*grid) for grid in GRIDS), strict=True):
        if pair[0].keys() <= accepted(model):
            for counts in placeholder_counts(model, pair):
                yield collate(*pair) | text(model, counts)
    yield text(model, (0, 0))


def parameters(function):
    return set(inspect.signature(function).parameters)


def image_reader(model):
    """The module that turns pixels into features, if one says so."""
    modules = model.base_model, *model.modules()
    return next((module for module in modules if hasattr(module, "get_image_features")), model)


def accepted(model):
    """The names of the model's inputs, with those of the image if it only passes them on."""
    names = parameters(model.forward)
    return names if "pixel_values" in names else names | parameters(image_reader(model).forward)


def setting(config, *names):
    """The first of these settings in the config or, failing that, in its parts."""
    values = (getattr(part, name, None) for part in (config, *parts(config).values()) for name in names)
    return next((value for value in values if value is not None), None)


def special_tokens(config):
    """The ids before, within and after an image. Any of them may be None."""
    return (
        setting(config, "vision_start_token_id", "image_start_token_id", "boi_token_id", "boi_token_index"),
        setting(config, "image_token_id", "image_token_index", "video_token_id"),
        setting(config, "vision_end_token_id", "image_end_token_id", "eoi_token_id", "eoi_token_index"),
    )


def placeholder_counts(model, pair):
    """Guesses at the number of placeholders in each row. Too few can go unnoticed, so more come first."""
    _, placeholder, _ = special_tokens(model.config)
    if placeholder is None and "image_embeds_position_mask" not in accepted(model):
        return [(0, 0)]
    if "cross_attention_mask" in accepted(model):
        return [(1, 1)]
    try:
        return [[count_features(image_reader(model).get_image_features, image) for image in pair]]
    except Exception:
        return [(PATCHES, PATCHES), (QUERIES, QUERIES)]


def count_features(get_image_features, image):
    (_, pixels), *others = image.items()
    output = get_image_features(
        pixels, **{name: x for name, x in others if name in parameters(get_image_features)}
    )
    features = getattr(output, "pooler_output", None)
    if features is None:
        _, features = output.deepstack_features[0]
    return sum(part[..., 0].numel() for part in features)


def words(count):
    return torch.randint(FIRST_WORD, VOCABULARY, (count,)).tolist()


def text(model, counts):
    start, placeholder, end = special_tokens(model.config)
    placeholder = placeholder or UNNAMED
    spans = [[token for token in (start, *[placeholder] * n, end) if n and token is not None] for n in counts]
    short, long = words(2) + spans[0] + words(5), words(3) + spans[1] + words(7)
    input_ids = torch.tensor([[0] * (len(long) - len(short)) + short, long])
    real, is_image = input_ids != 0, input_ids == placeholder
    names = accepted(model)
    prefix = "" if "input_ids" in names else "decoder_"
    batch = {
        f"{prefix}input_ids": input_ids,
        f"{prefix}attention_mask": real.long(),
        "labels": input_ids.masked_fill(~real, -100),  # as the usual collator makes them
    }
    extras = token_marks(model.config, input_ids, is_image) | other_inputs(model.config, names)
    if start is None and "token_type_ids" in names:  # a prefix has no labels
        batch["labels"].masked_fill_(extras["token_type_ids"] == 0, -100)
    return batch | {name: value for name, value in extras.items() if name in names}


def token_marks(config, input_ids, is_image):
    """What processors say about each token."""
    start, _, end = special_tokens(config)
    real = input_ids != 0
    is_answer = torch.arange(input_ids.shape[1], 0, -1).expand_as(input_ids) <= 3
    marks = {
        "mm_token_type_ids": is_image,
        "moe_mm_token_type_ids": is_image | (input_ids == start) | (input_ids == end),
        "token_type_ids": is_image
        if start
        else is_answer,  # a model with no start token has a prefix instead
        "image_embeds_position_mask": is_image,
        "image_attention_mask": real[..., None],
        "cross_attention_mask": (is_image.cumsum(1) > 0)[..., None, None] * torch.tensor([1, 0, 0, 0]),
    }
    boxes = torch.rand(*input_ids.shape, 2).repeat(1, 1, 2)
    return {name: mark.long() for name, mark in marks.items()} | {"bbox": boxes}


def other_inputs(config, names):
    """Inputs beside the text, and those that the model would otherwise draw at random."""
    inputs = {"qformer_input_ids": torch.tensor([words(3), words(3)])}
    if hasattr(config, "canvas_length"):
        inputs["decoder_input_ids"] = torch.tensor([words(config.canvas_length), words(config.canvas_length)])
    if "actions" in names:
        inputs["actions"], inputs["noise"] = torch.randn(2, 2, config.chunk_size, config.max_action_dim)
        inputs["timestep"] = torch.rand(2)
    if "state" in names:
        inputs["state"] = torch.randn(2, config.max_state_dim)
    return inputs
