"""Tiny language models with any head, padded batches for them, and a comparison of one step with stock's."""

import copy

import torch
import transformers

from torch_mmops.transformers import patch, report

from helpers import OpNames
from tiny_models import TEXT

PAD = 5  # its embedding is not zero, which would hide a mistake at a padded place
MASKS = {
    "left": [[1] * 9, [0] * 5 + [1] * 4],
    "right": [[1] * 9, [1] * 4 + [0] * 5],
    "both": [[0, 0, 1, 1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 1, 1, 1, 1]],
    "hole": [[1, 1, 0, 0, 1, 1, 1, 1, 1], [1] * 9],
    "empty-row": [[1] * 9, [0] * 9],
    "none": [[1] * 9] * 2,
}
SETTINGS = {
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "mistral": {"sliding_window": None},
}


def model(name="llama", device="cpu", head="CausalLM", **settings):
    torch.manual_seed(0)
    settings = TEXT | {"pad_token_id": None, "num_hidden_layers": 2} | SETTINGS.get(name, {}) | settings
    config = transformers.AutoConfig.for_model(name, **settings)
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    return auto.from_config(config).to(device).train()


def with_patch(stock, **options):
    """Returns `stock` and a patched copy, with `skip_padding` unless the options say otherwise."""
    patched = copy.deepcopy(stock)
    patch(patched, **{"skip_padding": True} | options)
    return stock, patched


def batch(padding, device="cpu", labels="usual"):
    """The "usual" labels are -100 at the pads only. With "ids", the pads are labelled too."""
    mask = torch.tensor(MASKS[padding] if isinstance(padding, str) else padding)
    ids = torch.randint(6, 80, mask.shape, generator=torch.Generator().manual_seed(0)).where(mask > 0, PAD)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if labels:
        inputs["labels"] = ids.clone() if labels == "ids" else ids.where(mask > 0, -100)
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def step(model, inputs):
    """Returns the loss and its gradients, and the logits of real tokens or of whole rows."""
    model.zero_grad()
    inputs = {name: value.clone() if torch.is_tensor(value) else value for name, value in inputs.items()}
    out = model(**inputs)
    out.loss.backward()
    results = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    results["loss"] = out.loss.detach()
    if (logits := out.get("logits")) is not None:
        mask = inputs["attention_mask"].bool()
        results["logits"] = logits.detach()[mask] if logits.shape[:2] == mask.shape else logits.detach()
    return results


def assert_same_step(stock, patched, inputs):
    """Returns whether the patched model dropped the padding."""
    expected = step(stock, inputs)
    with OpNames() as seen:
        results = step(patched, inputs)
    if "logits" not in results:  # under skip_logits
        expected.pop("logits", None)
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=3e-5)
    return "mmops::unpad" in seen.names


def reasons(model, kind="skip_padding"):
    """Returns why calls took stock's path, as one text."""
    return " ".join(report(model).fallbacks[kind])
