"""The patch of each supported class. Classes go by name, so that no model's code is imported for nothing."""

from torch_mmops.transformers import ernie, experts, faults, merge, pixel_shuffle
from torch_mmops.transformers.patching import Patch

PATCHES: dict[str, list[Patch]] = {
    "Ernie4_5_VLMoeForConditionalGeneration": [faults.GENERATE, experts.CHOICE],
    "Ernie4_5_VLMoeModel": [merge.IMAGES_AND_VIDEOS, faults.POLL, experts.CHOICE],
    "Ernie4_5_VLMoeTextModel": [ernie.TEXT_MODEL, experts.CHOICE],
    "Ernie4_5_VLMoeMoeBlock": [ernie.BLOCK],
    "Ernie4_5_VLMoeSparseMoeBlock": [ernie.BANK],
    "Ernie4_5_VLMoeMoeExperts": [experts.EXPERTS],
    "Gemma3ForConditionalGeneration": [faults.GENERATE],
    "Gemma3Model": [merge.IMAGES, faults.POLL],
    "Idefics3ForConditionalGeneration": [faults.GENERATE],
    "Idefics3Model": [merge.IDEFICS3, faults.POLL],
    "Idefics3Connector": [pixel_shuffle.SEQUENCE],
    "InternVLForConditionalGeneration": [faults.GENERATE],
    "InternVLModel": [merge.IMAGES, faults.POLL, pixel_shuffle.GRID],
    "LlavaForConditionalGeneration": [faults.GENERATE],
    "LlavaModel": [merge.IMAGES, faults.POLL],
    "Qwen2VLForConditionalGeneration": [faults.GENERATE],
    "Qwen2VLModel": [merge.IMAGES_AND_VIDEOS, faults.POLL],
    "Qwen2_5_VLForConditionalGeneration": [faults.GENERATE],
    "Qwen2_5_VLModel": [merge.IMAGES_AND_VIDEOS, faults.POLL],
    "Qwen3VLForConditionalGeneration": [faults.GENERATE],
    "Qwen3VLModel": [merge.IMAGES_AND_VIDEOS, faults.POLL],
    "Qwen3VLTextModel": [merge.DEEPSTACK],
    "Qwen3VLMoeForConditionalGeneration": [faults.GENERATE, experts.CHOICE],
    "Qwen3VLMoeModel": [merge.IMAGES_AND_VIDEOS, faults.POLL, experts.CHOICE],
    "Qwen3VLMoeTextModel": [merge.DEEPSTACK, experts.CHOICE],
    "Qwen3VLMoeTextExperts": [experts.EXPERTS],
    "SmolVLMForConditionalGeneration": [faults.GENERATE],
    "SmolVLMModel": [merge.SMOLVLM, faults.POLL],
    "SmolVLMConnector": [pixel_shuffle.SEQUENCE],
}
