"""A tiny stock model and a batch for every image-text-to-text type of the installed transformers."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from .configs import tiny_config
from .inputs import candidates

TYPES = list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
CLASS_NAMES = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MAX_PARAMETERS = 20_000_000
CANNOT_GENERATE = {"pi0", "pi05"}  # they predict a robot's actions, and have no `generate`


def build(model_type, device="cpu", dtype=torch.float32):
    """A model that has never run, and keyword arguments for it: two rows, the first padded on the left."""
    torch.manual_seed(0)
    check_size(model_type)
    trial = tiny_model(model_type)
    vary_constants(trial)
    batch = working_batch(trial)
    model = tiny_model(model_type, dtype)  # a forward pass leaves state, such as rope deltas
    model.load_state_dict(trial.state_dict())
    batch = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in batch.items()}
    return model.to(device), batch


def has_image(batch):
    return any("pixel_values" in name or name.endswith("_patches") for name in batch)


def generate(model, batch):
    """Each row with three greedy new tokens."""
    prompt = {name: value for name, value in batch.items() if name != "labels"}
    prompt = copy.deepcopy(prompt)  # BLIP writes to its ids
    if hasattr(model.config, "canvas_length"):
        # A diffusion model draws its tokens. Its usual 48 steps would make any rounding grow into other ones.
        torch.manual_seed(0)
        prompt["max_denoising_steps"] = 3
    out = model.eval().generate(**prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False)
    return out if torch.is_tensor(out) else out.sequences


def tiny_model(model_type, dtype=torch.float32):
    model_class = getattr(transformers, CLASS_NAMES[model_type])
    return model_class._from_config(tiny_config(model_class.config_class, model_type), dtype=dtype)


def check_size(model_type):
    with torch.device("meta"):
        size = tiny_model(model_type).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{size} parameters are left after shrinking")


@torch.no_grad()
def vary_constants(model):
    """Norms, biases and gates start at one value, which would hide a mistake in their use."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.min() == parameter.max():
            parameter += torch.empty_like(parameter).uniform_(-0.2, 0.2)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx].normal_(std=0.1)  # zeros give some norms a NaN gradient


@torch.no_grad()
def working_batch(model):
    errors = []
    for batch in candidates(model):
        try:
            model(**batch)
        except Exception as error:
            errors.append(error)
        else:
            return batch
    raise ValueError(f"no batch runs: {errors}")
