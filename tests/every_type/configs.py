"""Shrinks a default config by rules on the names of its settings."""

import copy
import inspect
import math
import re
import sys

from transformers import PreTrainedConfig

WIDTH, HEADS, VOCABULARY = 64, 4, 128
PATCH, IMAGE, QUERIES, CODES = 4, 16, 4, 16
FIRST_WORD = 48  # special tokens lie below

# The first pattern that matches a whole name gives its value.
SIZES = {
    r"vocab_size(_per_layer_input)?|(unpadded|output)_vocab_size": VOCABULARY,
    r"indexer_kv_heads": 1,
    r".*(key_value|_kv|linear_num_key)_heads|n_groups": 2,
    r".*heads": HEADS,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r"indexer_head_dim": 32,
    r".*head_dim|d_kv|.*dim_head|query_pre_attn_scalar|ssm_state_size": 16,
    r".*rank|hidden_size_per_layer_input": 16,
    r"merged_hidden_size": 4 * WIDTH,
    r"(moe|share).*_(size|dim)": 32,
    r".*(intermediate_size.*|ffn_dim|mlp_dim)|d_ff": 96,
    r".*(hidden_size|(embed|hidden|proj|projection|input|output|_in|_out)_dims?)|d_model": WIDTH,
    r"(output|downsample|post_conv_.*)_channels": WIDTH,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok|top_k_experts|moe_k|moe_topk": 2,
    r"n_group|topk_group|first_k_dense_replace|num_res_blocks|insert_layer_id": 1,
    r"(en|de)coder_layers|.*_depth|num_(global|decoder)_layers|.*_num_(hidden_|add_)?layers": 2,
    r"patch_size": PATCH,
    r"image_size|resolution": IMAGE,
    r"num_position_embeddings|num_patches": (IMAGE // PATCH) ** 2,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num|.*_latents|max_value_projector.*": QUERIES,
    r"sliding_window(_size)?|attention_chunk_size|index_topk|indexer_budget": 8,
    r"base_channels|.*latent_channels": 32,
    r"codebook_size|num_embeddings": CODES,
    r"pooling_kernel_size|indexer_compress_ratio": 2,
    r"max_position_embeddings": 512,
}
UNSET = r"head_dim|indexer_(.*heads|head_dim|budget|compress_ratio)|num_experts.*|top_k_experts|moe_intermediate_size"
RANDOMNESS = r".*(dropout|drop_path|layerdrop|jitter).*"
TOKEN = r".*_(token_id|token_index|(start|end|newline|patch|res|loc|subpatch|mask)_id)"
DEPTH = ("num_hidden_layers", "depth", "num_layers", "n_layers", "layers")
LAYER_INDICES = (
    r".*(_indexes|_idxs|_layer_ids|layers_indices)|(moe|cross_attention|mlp_only|rope_scaling)_layers"
)

# Given to the config class, before shrinking.
MISSING = {
    "cohere_compass": {
        "text_config": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
    },
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense"] + ["sparse"] * 31}},
    "fast_vlm": {"vision_config": {"model_type": "vitdet"}},
    "granite4_vision": {
        "text_config": {"model_type": "granite4_vision_text"},
        "vision_feature_select_strategy": "full",
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
    },
    "qwen2_5_omni_thinker": {"vision_start_token_id": 1},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "udop": {"decoder_start_token_id": 0},
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit"},
        "decoder": {"model_type": "trocr"},
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
    },
}

# Set after shrinking.
WIDTHS = {
    "llama4": {"vision_config": {"intermediate_size": 4 * WIDTH}},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
}


def tiny_config(model_class, model_type):
    config = model_class.config_class(**copy.deepcopy(MISSING.get(model_type, {})))
    tokens = {"pad": 0, "bos": 1, "eos": 2}
    return type(config)(**update(shrink(config, tokens), WIDTHS.get(model_type, {})))


def update(settings, changes):
    for name, value in changes.items():
        settings[name] = update(settings[name], value) if isinstance(value, dict) else value
    return settings


def shrink(config, tokens):
    if "vision_config" in config.sub_configs and config.vision_config is None:
        config.vision_config = config.sub_configs["vision_config"]()
    settings = config.to_dict()
    settings |= fewer_layers(settings)
    for name, value in settings.items():
        part = vars(config).get(name)
        is_config = isinstance(part, PreTrainedConfig)
        settings[name] = shrink(part, tokens) if is_config else shrink_value(name, value, tokens)
    if "kv_lora_rank" in settings:  # latent attention has no groups, and derives its head's width
        settings["num_key_value_heads"] = HEADS
        settings.pop("head_dim", None)
    if (
        settings.get("rope_parameters")
        and "vocab_size" in settings
        and "mrope_section" in modeling_source(config)
    ):
        split_rope(settings)
    return settings


def shrink_value(name, value, tokens):
    if re.fullmatch(TOKEN, name):
        return tokens.setdefault(re.sub(r"^_|_token_(id|index)$", "", name), len(tokens))
    if name == "vocabulary_map":
        return image_vocabulary(tokens)
    if value is None and re.fullmatch(UNSET, name):
        value = math.inf
    if isinstance(value, bool) or not value:
        return value
    if re.fullmatch(RANDOMNESS, name):
        return 0.0
    if name in ("initializer_range", "init_std"):
        return 0.1
    if name == "image_grid_pinpoints":
        return [[IMAGE, 2 * IMAGE], [2 * IMAGE, IMAGE], [2 * IMAGE, 2 * IMAGE]]
    if re.fullmatch("vision_feature_layers?", name) and isinstance(value, list):
        return [-2, -1]
    if name == "channel_multiplier":
        return [1, 1, 2]
    if name == "projector_patch_to_query_dict":
        return {(IMAGE // PATCH) ** 2: QUERIES}
    if name == "per_layer_config":
        return {
            layer: {k: shrink_value(k, v, tokens) for k, v in own.items()} for layer, own in value.items()
        }
    if name == "head_dim" and 128 < value < math.inf:
        return 32
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
    if size and isinstance(value, list):
        return [min(size, item) for item in value]
    return min(size, value) if size and isinstance(value, int | float) else value


def image_vocabulary(tokens):
    """The tokens of a quantised image, under both of the spellings in use."""
    vocabulary = {"<image>": tokens.setdefault("image", len(tokens))}
    vocabulary["<|extra_200|>"] = tokens.setdefault("end_of_line", len(tokens))
    for code in range(CODES):
        letters = "".join("ABCDEFGHIJ"[int(digit)] for digit in str(code))
        vocabulary[f"IMGIMG{letters}Z"] = vocabulary[f"<|visual token {code:06}|>"] = (
            FIRST_WORD - CODES + code
        )
    return vocabulary


def fewer_layers(settings):
    """Keeps the first layer of each kind, and renumbers the settings that list layers."""
    depth = next((name for name in DEPTH if settings.get(name)), None)
    if depth is None:
        return {}
    layers = range(settings[depth])
    lists = {name: value for name, value in settings.items() if isinstance(value, list)}
    indices = {name: value for name, value in lists.items() if re.fullmatch(LAYER_INDICES, name)}
    columns = {name: value for name, value in lists.items() if len(value) == len(layers) > 4}
    columns = {name: value for name, value in columns.items() if name not in indices}
    kinds = [[c[i] for c in columns.values()] + [i in c for c in indices.values()] for i in layers]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else list(layers[:2])
    changes = {name: len(kept) for name in DEPTH if name in settings}
    changes |= {name: [column[i] for i in kept] for name, column in columns.items()}
    changes |= {name: [kept.index(i) for i in kept if i in listed] for name, listed in indices.items()}
    if own := settings.get("per_layer_config"):
        changes["per_layer_config"] = {kept.index(int(i)): own[i] for i in own if int(i) in kept}
    return changes


def modeling_source(config):
    module = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    return inspect.getsource(module) if module else ""


def split_rope(settings):
    """Shares the rotary frequencies among time, height and width."""
    rope = settings["rope_parameters"]
    head_dim = settings.get("qk_rope_head_dim") or settings.get("head_dim") or WIDTH // HEADS
    for own in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        frequencies = int(head_dim * own.get("partial_rotary_factor", 1)) // 2
        own["mrope_section"] = [(frequencies + i) // 3 for i in (2, 1, 0)]
