"""The patch of each supported class. Classes go by name, so that no model's code is imported for nothing."""

from dataclasses import replace

from torch_mmops.transformers import ernie, experts, faults, merge, pixel_shuffle
from torch_mmops.transformers.patching import Patch

PATCHES: dict[str, Patch] = {
    "Ernie4_5_VLMoeForConditionalGeneration": faults.GENERATE,
    "Ernie4_5_VLMoeModel": merge.IMAGES_AND_VIDEOS,
    "Ernie4_5_VLMoeTextModel": ernie.TEXT_MODEL,
    "Ernie4_5_VLMoeMoeBlock": ernie.BLOCK,
    "Gemma3ForConditionalGeneration": faults.GENERATE,
    "Gemma3Model": merge.IMAGES,
    "Idefics3ForConditionalGeneration": faults.GENERATE,
    "Idefics3Model": merge.IDEFICS3,
    "Idefics3Connector": pixel_shuffle.SEQUENCE,
    "InternVLForConditionalGeneration": faults.GENERATE,
    "InternVLModel": replace(merge.IMAGES, replaces={**merge.IMAGES.replaces, **pixel_shuffle.GRID.replaces}),
    "LlavaForConditionalGeneration": faults.GENERATE,
    "LlavaModel": merge.IMAGES,
    "Qwen2VLForConditionalGeneration": faults.GENERATE,
    "Qwen2VLModel": merge.IMAGES_AND_VIDEOS,
    "Qwen2_5_VLForConditionalGeneration": faults.GENERATE,
    "Qwen2_5_VLModel": merge.IMAGES_AND_VIDEOS,
    "Qwen3VLForConditionalGeneration": faults.GENERATE,
    "Qwen3VLModel": merge.IMAGES_AND_VIDEOS,
    "Qwen3VLTextModel": merge.DEEPSTACK,
    "Qwen3VLMoeForConditionalGeneration": faults.GENERATE,
    "Qwen3VLMoeModel": merge.IMAGES_AND_VIDEOS,
    "Qwen3VLMoeTextModel": merge.DEEPSTACK,
    "Qwen3VLMoeTextExperts": experts.EXPERTS,
    "SmolVLMForConditionalGeneration": faults.GENERATE,
    "SmolVLMModel": merge.SMOLVLM,
    "SmolVLMConnector": pixel_shuffle.SEQUENCE,
}
