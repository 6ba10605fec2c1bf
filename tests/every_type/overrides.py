"""The few settings that no rule gives."""

from .sizes import WIDTH

ROPE = {"rope_type": "default", "rope_theta": 10_000.0}

# What a default config lacks. These are arguments of the config class, and are shrunk with the rest.
BEFORE_SHRINKING = {
    "cohere_compass": {"text_config": {"rope_parameters": {"full_attention": ROPE}}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense"] + ["sparse"] * 31}},
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "granite4_vision": {
        "text_config": {"model_type": "granite4_vision_text"},
        "vision_config": {"model_type": "siglip_vision_model"},
        "vision_feature_select_strategy": "full",
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
    },
    "lfm2_vl": {"text_config": {"model_type": "lfm2", "full_attn_idxs": [2]}},  # the others are convolutions
    "qwen2_5_omni_thinker": {"vision_start_token_id": 0},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 0},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "udop": {"decoder_start_token_id": 0},
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit"},
        "decoder": {"model_type": "trocr"},
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
    },
}

# Sizes that follow from other sizes.
AFTER_SHRINKING = {
    "gemma3n": {"vision_soft_tokens_per_image": WIDTH},
    "inkling_mm_model": {"vision_config": {"n_layers": 4}},  # fewer need scipy
    "llama4": {"vision_config": {"intermediate_size": 4 * WIDTH}},
    "mllama": {"vision_config": {"vision_output_dim": 2 * WIDTH}},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "muse_spark": {"out_hidden_size": 4 * WIDTH},
}
