"""Settings for tiny language models with windows, chunks, shared keys and recurrences."""

import sys

import language_models as lm
import pytest
import torch

from torch_mmops.transformers.core import source
from torch_mmops.transformers.sequences import fla

LINEAR = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA_WITH_SHARED_KEYS = {
    **{"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "initializer_range": 0.05},
    **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 96},
}
MODELS = {
    "mistral": {"sliding_window": 3},
    "cohere2": {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma3_text": {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "llama4_text": {
        **{"attention_chunk_size": 3, "no_rope_layers": [1, 0], "floor_scale": 2, "attn_scale": 1.0},
        **{"intermediate_size_mlp": 32, "num_local_experts": 2},
    },
    "gemma4_text": GEMMA_WITH_SHARED_KEYS | {"global_head_dim": 32},
    "gemma3n_text": GEMMA_WITH_SHARED_KEYS
    | {"activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0], "laurel_rank": 8},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def model_for_fla(device):
    """It has Qwen3.5's heads. The library tunes its kernels for each shape of head and each dtype."""
    if not fla.is_installed():
        pytest.skip(f"needs {fla.WANTED}")
    model = lm.model("qwen3_5_text", device, layer_types=MODELS["qwen3_5_text"]["layer_types"]).bfloat16()
    mixer = model.model.layers[0].linear_attn
    torch.nn.init.uniform_(mixer.A_log, -6, 0)  # a state that lasts
    torch.nn.init.normal_(mixer.conv1d.weight, std=2)
    return model


def keep_stock_off_kernels(model, monkeypatch):
    code = sys.modules[type(model).__module__]
    for name in "torch_chunk_gated_delta_rule", "causal_conv1d_fn":
        monkeypatch.setattr(code, name, source.innermost(getattr(code, name)))
