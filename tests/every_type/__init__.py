"""A tiny stock model and a batch for every image-text-to-text type of the installed transformers."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as CLASS_NAMES

from .configs import tiny_config
from .inputs import image_batch, image_pairs, text

TYPES = list(CLASS_NAMES)
MAX_PARAMETERS = 20_000_000


class Unbuildable(Exception):
    """The type cannot be built or run here."""


def build(model_type, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    try:
        model = tiny_model(model_type)
        batch = working_batch(model)
    except Exception as error:
        raise Unbuildable(f"{model_type}: {error!r}") from error
    batch = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in batch.items()}
    return model.to(device, dtype), batch


def has_image(batch):
    return any("pixel_values" in name or name.endswith("_patches") for name in batch)


def generate(model, batch):
    prompt = {name: value for name, value in batch.items() if name != "labels"}
    was_training = model.training
    try:
        return model.eval().generate(**prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False)[:, -3:]
    except Exception:
        return None
    finally:
        model.train(was_training)


def tiny_model(model_type):
    model_class = getattr(transformers, CLASS_NAMES[model_type])
    with torch.device("meta"):
        size = model_class(tiny_config(model_class, model_type)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{size} parameters are left after shrinking")
    model = model_class(tiny_config(model_class, model_type))
    vary_constants(model)
    return model


@torch.no_grad()
def vary_constants(model):
    """Norms, biases and gates start at one value, which would hide a mistake in their use."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.min() == parameter.max():
            parameter += torch.empty_like(parameter).uniform_(-0.2, 0.2)


@torch.no_grad()
def working_batch(model):
    for pair in image_pairs(model):
        try:
            batch = image_batch(model, pair)
            model(**batch)
            return batch
        except Exception:
            continue
    batch = text(model, (0, 0))
    model(**batch)
    return batch
