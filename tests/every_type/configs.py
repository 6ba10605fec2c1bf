"""Shrinks a default config by rules on the names of its settings."""

import copy
import inspect
import re
import sys

from transformers import PreTrainedConfig, SiglipVisionConfig

from .overrides import AFTER_SHRINKING, BEFORE_SHRINKING
from .sizes import FIRST_CODE, FIRST_WORD, HEADS, REQUIRED, SIZES, WIDTH

TOKEN = r".*_(token_id|token_index|(start|end|(sub)?patch|res|loc|mask)_id)|(.*_)?newline_id"
DEPTHS = "num_hidden_layers", "depth", "num_layers", "n_layers", "layers"
LAYER_NUMBERS = (
    r".*(_indexes|_idxs|_layer_ids|layers_indices)"
    r"|(moe|cross_attention|mlp_only|rope_scaling|kv_source)_layers"
)


def tiny_config(config_class, model_type):
    default = config_class(**copy.deepcopy(BEFORE_SHRINKING.get(model_type, {})))
    settings = shrink(default, tokens={"pad": 0, "bos": 1, "eos": 2})
    config = config_class(**update(settings, AFTER_SHRINKING.get(model_type, {})))
    if hasattr(getattr(config, "vision_config", None), "model_args"):  # the arguments of a timm model
        vars(config)["vision_config"] = tower_without_timm(config.vision_config)  # assignment checks the type
    return config


def update(settings, changes):
    for name, value in changes.items():
        settings[name] = update(settings[name], value) if isinstance(value, dict) else value
    return settings


def tower_without_timm(timm_config):
    """SigLIP with as many patches as channels, so that its output can be read in either order."""
    kept = {name: value for name, value in vars(timm_config).items() if name.startswith(("vocab_", "rms_"))}
    settings = shrink(SiglipVisionConfig(patch_size=2), tokens={})
    return SiglipVisionConfig(**settings, **kept, model_args={"embed_dim": WIDTH})


def shrink(config, tokens):
    """The tiny settings of a config and its parts. `tokens` gathers the special tokens' ids by name."""
    if "vision_config" in config.sub_configs and config.vision_config is None:
        config.vision_config = config.sub_configs["vision_config"]()
    default = config.to_dict()
    settings = shrink_settings(default | fewer_layers(default), tokens)
    settings |= {name: shrink(part, tokens) for name, part in parts(config).items()}
    if "kv_lora_rank" in settings:
        fit_latent_attention(settings, default)
    if settings.get("rope_parameters") and "vocab_size" in settings and reads(config, "mrope_section"):
        split_rope(settings)
    return settings


def parts(config):
    return {name: part for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}


def shrink_settings(settings, tokens):
    return {name: shrink_value(name, value, tokens) for name, value in settings.items()}


def shrink_value(name, value, tokens):
    if re.fullmatch(TOKEN, name):
        return tokens.setdefault(re.sub(r"^_|_token_(id|index)$", "", name), len(tokens))
    if name == "vocabulary_map":
        return image_vocabulary(tokens)
    if name in ("initializer_range", "init_std"):
        return 0.1
    if name == "per_layer_config" and value:
        return {layer: shrink_settings(own, tokens) for layer, own in value.items()}
    if re.fullmatch("vision_feature_layers?", name) and isinstance(value, list):
        return [-2, -1]
    if name == "head_dim" and value and value > 128:  # only a part of such a head is rotary
        return 32
    return resize(name, value)


def resize(name, value):
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
    if size is None or isinstance(value, bool | str):
        return value
    if value is None:
        return size if re.fullmatch(REQUIRED, name) else None
    if isinstance(size, list | dict):
        return copy.deepcopy(size)
    return [min(size, item) for item in value] if isinstance(value, list) else min(size, value)


def image_vocabulary(tokens):
    """The tokens of a quantised image, under both of the spellings in use."""
    vocabulary = {}
    for code, token in enumerate(range(FIRST_CODE, FIRST_WORD)):
        letters = "".join("ABCDEFGHIJ"[int(digit)] for digit in str(code))
        vocabulary[f"<|visual token {code:06}|>"] = token
        vocabulary[f"IMGIMG{letters}Z"] = token  # last, for the model that inverts the map
    vocabulary["<image>"] = tokens.setdefault("image", len(tokens))
    vocabulary["<|extra_200|>"] = tokens.setdefault("end_of_line", len(tokens))
    return vocabulary


def fewer_layers(settings):
    """Keeps the first layer of each kind, and renumbers the settings that list layers."""
    layers = range(next((settings[name] for name in DEPTHS if settings.get(name)), 0))
    if len(layers) <= 4:
        return {}
    lists = {name: value for name, value in settings.items() if isinstance(value, list)}
    numbers = {name: value for name, value in lists.items() if re.fullmatch(LAYER_NUMBERS, name)}
    columns = {name: lists[name] for name in lists.keys() - numbers.keys() if len(lists[name]) == len(layers)}
    kinds = [[column[i] for column in columns.values()] + [i in n for n in numbers.values()] for i in layers]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else [0, 1]
    changes = {name: len(kept) for name in DEPTHS if name in settings}
    changes |= {name: [column[i] for i in kept] for name, column in columns.items()}
    changes |= {name: [kept.index(i) for i in kept if i in listed] for name, listed in numbers.items()}
    if own := settings.get("per_layer_config"):
        changes["per_layer_config"] = {kept.index(int(i)): own[i] for i in own if int(i) in kept}
    return changes


def fit_latent_attention(settings, default):
    """Latent attention has no groups of heads. Its `head_dim` is the rotary part, or twice that."""
    rotary = settings["qk_rope_head_dim"]
    only_rotary = default.get("head_dim") == default["qk_rope_head_dim"]
    for own in (settings, *(settings.get("per_layer_config") or {}).values()):
        own["num_key_value_heads"] = HEADS
        if "head_dim" in own:
            own["head_dim"] = rotary if only_rotary else rotary + settings["qk_nope_head_dim"]
    for rope in ropes(settings):
        if "partial_rotary_factor" in rope and not only_rotary:
            rope["partial_rotary_factor"] = 0.5


def ropes(settings):
    """The rotary settings, which may differ by kind of layer."""
    rope = settings.get("rope_parameters") or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def reads(config, name):
    """Whether the code of the config's model mentions the name."""
    module = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    return module is not None and name in inspect.getsource(module)


def split_rope(settings):
    """Shares the rotary frequencies among time, height and width."""
    head_dim = settings.get("qk_rope_head_dim") or settings.get("head_dim") or WIDTH // HEADS
    for rope in ropes(settings):
        frequencies = int(head_dim * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [(frequencies + i) // 3 for i in (2, 1, 0)]
