"""The patch of each supported class. Classes go by name, so that no model's code is imported for nothing."""

from torch import nn
from transformers.activations import QuickGELUActivation

from torch_mmops.transformers import (
    attention,
    ernie,
    experts,
    faults,
    layers,
    loss,
    merge,
    padding,
    pixel_shuffle,
    positions,
    sizes,
    vision,
)
from torch_mmops.transformers.patches import Patch

# Of the patches that wrap one method, the later is the outer.
_TOP = [faults.GENERATE, loss.WITHOUT_LOGITS]
_MERGED = [merge.IMAGES_AND_VIDEOS, faults.POLL]
_TEXT = [padding.PACKED, padding.UNPADDED]
_ATTENTION = [layers.ROTARY, attention.SEQUENCES]
_VISION_ATTENTION = [layers.VISION_ROTARY, vision.ATTENTION]

PATCHES: dict[str, list[Patch]] = {
    "Ernie4_5_VLMoeForConditionalGeneration": [*_TOP, experts.CHOICE],
    "Ernie4_5_VLMoeModel": [*_MERGED, positions.CLIPS, experts.CHOICE],
    "Ernie4_5_VLMoeTextModel": [ernie.TEXT_MODEL, *_TEXT, experts.CHOICE],
    "Ernie4_5_VLMoeTextAttention": [layers.INTERLEAVED_ROTARY, attention.SEQUENCES],
    "Ernie4_5_VLMoeRMSNorm": [layers.NORM],
    "Ernie4_5_VLMoeMLP": [layers.MLP],
    "Ernie4_5_VLMoeMoeBlock": [ernie.BLOCK],
    "Ernie4_5_VLMoeSparseMoeBlock": [ernie.BANK],
    "Ernie4_5_VLMoeMoeExperts": [experts.EXPERTS],
    "Ernie4_5_VLMoeVisionTransformerPretrainedModel": [vision.TOWER],
    "Ernie4_5_VLMoeVisionAttention": _VISION_ATTENTION,
    "Gemma3ForConditionalGeneration": [faults.GENERATE],
    "Gemma3Model": [merge.IMAGES, faults.POLL],
    "Idefics3ForConditionalGeneration": [faults.GENERATE],
    "Idefics3Model": [merge.IDEFICS3, faults.POLL],
    "Idefics3Connector": [pixel_shuffle.SEQUENCE],
    "InternVLForConditionalGeneration": [faults.GENERATE],
    "InternVLModel": [merge.IMAGES, faults.POLL, pixel_shuffle.GRID],
    "LlavaForConditionalGeneration": [faults.GENERATE],
    "LlavaModel": [merge.IMAGES, faults.POLL],
    "Qwen2VLForConditionalGeneration": _TOP,
    "Qwen2VLModel": [*_MERGED, positions.CLIPS, sizes.READ_ONCE],
    "Qwen2VLTextModel": _TEXT,
    "Qwen2VLAttention": _ATTENTION,
    "Qwen2VLRMSNorm": [layers.NORM],
    "Qwen2MLP": [layers.MLP],
    "Qwen2VisionTransformerPretrainedModel": [vision.TOWER],
    "VisionAttention": _VISION_ATTENTION,
    "Qwen2_5_VLForConditionalGeneration": _TOP,
    "Qwen2_5_VLModel": [*_MERGED, positions.TIMED_CLIPS, sizes.READ_ONCE],
    "Qwen2_5_VLTextModel": _TEXT,
    "Qwen2_5_VLAttention": _ATTENTION,
    "Qwen2_5_VLRMSNorm": [layers.NORM],
    "Qwen2_5_VLMLP": [layers.VISION_MLP],
    "Qwen2_5_VisionTransformerPretrainedModel": [vision.WINDOWED_TOWER],
    "Qwen2_5_VLVisionAttention": _VISION_ATTENTION,
    "Qwen3VLForConditionalGeneration": _TOP,
    "Qwen3VLModel": [*_MERGED, positions.FRAMES, sizes.READ_ONCE],
    "Qwen3VLTextModel": [merge.DEEPSTACK, *_TEXT],
    "Qwen3VLTextAttention": _ATTENTION,
    "Qwen3VLTextRMSNorm": [layers.NORM],
    "Qwen3VLTextMLP": [layers.MLP],
    "Qwen3VLVisionModel": [vision.INTERPOLATING_TOWER],
    "Qwen3VLVisionAttention": _VISION_ATTENTION,
    "Qwen3VLMoeForConditionalGeneration": [*_TOP, experts.CHOICE],
    "Qwen3VLMoeModel": [*_MERGED, positions.FRAMES, sizes.READ_ONCE, experts.CHOICE],
    "Qwen3VLMoeTextModel": [merge.DEEPSTACK, *_TEXT, experts.CHOICE],
    "Qwen3VLMoeTextAttention": _ATTENTION,
    "Qwen3VLMoeTextRMSNorm": [layers.NORM],
    "Qwen3VLMoeTextMLP": [layers.MLP],
    "Qwen3VLMoeTextExperts": [experts.EXPERTS],
    "Qwen3VLMoeVisionModel": [vision.INTERPOLATING_TOWER],
    "Qwen3VLMoeVisionAttention": _VISION_ATTENTION,
    "SmolVLMForConditionalGeneration": [faults.GENERATE],
    "SmolVLMModel": [merge.SMOLVLM, faults.POLL],
    "SmolVLMConnector": [pixel_shuffle.SEQUENCE],
}

# The packages in which those names mean those classes. Others reuse some of them.
PACKAGES = {
    f"transformers.models.{name}"
    for name in [
        "ernie4_5_vl_moe",
        "gemma3",
        "idefics3",
        "internvl",
        "llava",
        "qwen2_vl",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_vl_moe",
        "smolvlm",
    ]
}

# Classes of general use, which are patched only inside a vision tower of ours.
IN_TOWERS: dict[type, list[Patch]] = {
    nn.Conv3d: [vision.PATCH_EMBEDDING],
    QuickGELUActivation: [layers.QUICK_GELU],
}
