"""Stock, its peers and ours. The peers get FlashAttention: torch's kernel, through transformers' registry."""

import re
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.models.configs import GEMMA3, GLM4V, QWEN3_5, config_of
from torch_mmops.transformers import patch

FLASH = "torch_flash"  # towers make one call for all their images if the name has "flash" in it
OWN_MASKS = GEMMA3, QWEN3_5  # the peers keep "sdpa" for their image spans and linear attention
WITH_FLA = "stock with fla"


class RealTokens(NamedTuple):
    places: Tensor
    offsets: Tensor
    longest: int


def find_real_tokens(attention_mask: Tensor | None = None, **_: Any) -> RealTokens | None:
    """Once for all layers, which is kinder to the peers than transformers' own FlashAttention path."""
    if attention_mask is None or attention_mask.all():
        return None
    offsets = F.pad(attention_mask.sum(1).cumsum(0), (1, 0)).int()
    return RealTokens(attention_mask.flatten().nonzero()[:, 0], offsets, attention_mask.shape[1])


def flash_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: RealTokens | None,
    scaling: float,
    **options: Any,
) -> tuple[Tensor, None]:
    def kernel(tensors: Any, offsets: Tensor | None, *longest: int) -> Tensor:
        arguments = *tensors, offsets, offsets, *longest, 0.0, module.is_causal, False
        return torch.ops.aten._flash_attention_forward(*arguments, scale=scaling)[0]

    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if "cu_seq_lens_q" in options:
        return kernel((q[0], k[0], v[0]), options["cu_seq_lens_q"], *[options["max_length_q"]] * 2), None
    if attention_mask is None:
        return kernel((q, k, v), None, q.shape[1], k.shape[1]), None
    places, offsets, longest = attention_mask
    out = kernel(
        [tensor.flatten(0, 1).index_select(0, places) for tensor in (q, k, v)], offsets, longest, longest
    )
    return out.new_zeros(q.shape).flatten(0, 1).index_copy(0, places, out), None


def build(name: str, variant: str) -> Any:
    if (name, variant) == (QWEN3_5, "stock"):  # transformers looks for fla when it loads a model's code
        assert sys.modules.setdefault("fla", None) is None  # type: ignore[arg-type]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForImageTextToText.from_config(config_of(name), dtype=torch.bfloat16)
    if variant in ("liger", "compiled") and name not in OWN_MASKS:
        transformers.AttentionInterface.register(FLASH, flash_attention)
        transformers.AttentionMaskInterface.register(FLASH, find_real_tokens)
        model.config._attn_implementation = FLASH
    if variant == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        has_rotary = name != GLM4V
        _apply_liger_kernel_to_instance(
            model, rope=has_rotary, rms_norm=True, swiglu=True, fused_linear_cross_entropy=True
        )
    elif variant == "compiled":
        for layer in *model.get_decoder().layers, *model.model.visual.blocks:
            layer.compile(dynamic=True)
    elif variant not in ("stock", WITH_FLA):
        has_options = variant != "no options"
        patch(model, skip_padding=has_options, skip_logits=has_options, cuda_graphs=variant == "graphs")
    return model


def with_lora(model: Any, is_4_bit: bool = False, **options: Any) -> Any:
    """Adds float32 adapters to every linear layer of the tower's blocks and the language model's layers."""
    import peft

    in_a_layer = re.compile(r"\.(blocks|layers)\.\d+\.")
    linears = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear) and in_a_layer.search(n)}
    if is_4_bit:
        from bitsandbytes.nn import Linear4bit

        for name, linear in linears.items():
            sizes = linear.in_features, linear.out_features, linear.bias is not None
            quantized = Linear4bit(*sizes, torch.bfloat16, quant_type="nf4", device="meta")
            quantized.weight = type(quantized.weight)(
                linear.weight.data, False, quant_type="nf4", module=quantized
            )
            quantized.bias = linear.bias
            model.set_submodule(name, quantized.cuda())
        model.is_loaded_in_4bit = True
    model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 16} | options, target_modules=[*linears]))
