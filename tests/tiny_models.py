"""Small vision-language models with random weights, and batches for them. Nothing is downloaded."""

import copy
import functools

import torch
import transformers

from torch_mmops.transformers import patch

from helpers import runs_our_experts

PAD, IMAGE, VIDEO, IMAGE_START, IMAGE_END, VIDEO_START, VIDEO_END = 0, *range(89, 95)
PATCH = 2
TEXT = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}


def on_grids(text=None, vision=None, **options):
    """A model that takes images and videos of any size, as a list of patches and their grids."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": PATCH}
    return {
        "text_config": TEXT | {"rope_parameters": rope} | (text or {}),
        "vision_config": tower | (vision or {}),
        "video_token_id": VIDEO,
        "vision_start_token_id": IMAGE_START,
        "image_start_token_id": IMAGE_START,
        "video_start_token_id": VIDEO_START,
        **options,
    }


def on_tiles(language, **options):
    """A model that takes images of 4 x 4 patches."""
    tower = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return {
        "text_config": TEXT | {"model_type": language},
        "vision_config": tower | {"patch_size": PATCH, "image_size": 4 * PATCH},
        **options,
    }


DEEPSTACK = {"out_hidden_size": 64, "num_position_embeddings": 9, "deepstack_visual_indexes": [0, 1]}
ERNIE = "ernie4_5_vl_moe"
GRIDDED = {
    ERNIE: on_grids({"moe_intermediate_size": [32, 16], "moe_num_experts": 8, "moe_k": 2}),
    "qwen2_vl": on_grids(vision={"embed_dim": 16, "hidden_size": 64}),
    "qwen2_5_vl": on_grids(vision={"out_hidden_size": 64, "window_size": 8, "fullatt_block_indexes": [1]}),
    "qwen3_vl": on_grids(vision=DEEPSTACK),
    "qwen3_vl_moe": on_grids(
        {"moe_intermediate_size": 16, "num_experts": 8, "num_experts_per_tok": 2}, DEEPSTACK
    ),
}
TILED = {
    "llava": on_tiles("llama"),
    "idefics3": on_tiles("llama", scale_factor=2, pad_token_id=PAD),
    "smolvlm": on_tiles("llama", scale_factor=2, pad_token_id=PAD),
    "internvl": on_tiles("qwen2"),
    "gemma3": on_tiles("gemma3_text", mm_tokens_per_image=4),
}
NAMES = [*GRIDDED, *TILED]
MOE = [ERNIE, "qwen3_vl_moe"]
ORDERS = ["patch-first", "patch-last"]
OPTIONS = [
    {"skip_padding": padding, "skip_logits": logits} for padding in (False, True) for logits in (False, True)
]
BOTH = OPTIONS[-1]


def model(name, device, dtype=torch.float32, text=None, **options):
    torch.manual_seed(0)
    settings = copy.deepcopy((GRIDDED | TILED)[name])
    settings["text_config"] |= text or {}
    config = transformers.AutoConfig.for_model(name, **settings)
    config.image_token_id = IMAGE
    if name in MOE:  # later releases choose by themselves, and then fail on a bank with no tokens
        options.setdefault("experts_implementation", "grouped_mm")
    built = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype, **options)
    if name == "gemma3":  # it starts at zero, which would hide the image
        torch.nn.init.normal_(built.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    return built.to(device)


def stock_and_patched(*args, skip_padding=False, skip_logits=False, **options):
    stock = model(*args, **options)
    patched = copy.deepcopy(stock)
    patch(patched, skip_padding=skip_padding, skip_logits=skip_logits)
    return stock, patched


@functools.cache
def built_versions(name, device):
    stock = model(name, device)
    copies = [copy.deepcopy(stock) for _ in OPTIONS]
    for patched, options in zip(copies, OPTIONS, strict=True):
        patch(patched, **options)
    return stock, *copies


def versions(name, device):
    """A stock model that takes grids, and then a copy for each of OPTIONS. Tests share them."""
    for version in built_versions(name, device):
        version.model.rope_deltas = None  # a forward pass leaves them
    return built_versions(name, device)


def batch(name, device, dtype=torch.float32, *, images=True, video=True):
    """Two rows with an image each, the first padded. The second also has a video, if the model takes one."""
    generator = torch.Generator().manual_seed(0)
    words = lambda n: torch.randint(3, IMAGE, (n,), generator=generator).tolist()  # noqa: E731
    pixels = lambda *shape: torch.randn(shape, generator=generator).to(dtype)  # noqa: E731
    video = video and images and name in GRIDDED

    per_image = 6 if name in GRIDDED else 16 if name == "llava" else 4
    image = [IMAGE_START, *[IMAGE] * per_image, IMAGE_END] * images
    clip = [VIDEO_START, *[VIDEO] * 4, VIDEO_END] if video else words(6)
    ids = torch.tensor(
        [[PAD] * 5 + words(5) + image + words(4), words(2) + image + words(3) + clip + words(3)]
    )
    is_any = lambda tokens: torch.isin(ids, torch.tensor(tokens)).int()  # noqa: E731
    inputs = {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "labels": torch.where((ids == PAD) | (ids >= IMAGE), -100, ids),
    }
    if name in GRIDDED:
        inputs["mm_token_type_ids"] = is_any([IMAGE]) + 2 * is_any([VIDEO])
        width, frames = (3 * PATCH**2, 2) if name == ERNIE else (6 * PATCH**2, 1)
        if images:
            inputs |= {
                "pixel_values": pixels(48, width),
                "image_grid_thw": torch.tensor([[1, 4, 6], [1, 6, 4]]),
            }
        if video:
            inputs["pixel_values_videos"] = pixels(16 * frames, width)
            inputs["video_grid_thw"] = torch.tensor([[frames, 4, 4]])
    elif images:
        inputs["pixel_values"] = pixels(2, *[1] * (name in ("idefics3", "smolvlm")), 3, 4 * PATCH, 4 * PATCH)
    if name == ERNIE:
        inputs["moe_mm_token_type_ids"] = is_any(image) + 2 * is_any([VIDEO_START, VIDEO, VIDEO_END])
    if name == "gemma3":
        inputs["token_type_ids"] = is_any([IMAGE])
    return {key: tensor.to(device) for key, tensor in inputs.items()}


def with_gradients(module, out, loss):
    parameters = [p for p in module.parameters() if p.requires_grad]
    return out, *torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)


def train_step(model, batch):
    out = model(**batch, use_cache=False)
    return with_gradients(model, out.logits, out.loss)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=3e-5)


def assert_same_step(stock, patched, batch):
    torch.testing.assert_close(train_step(patched, batch), train_step(stock, batch), rtol=1e-3, atol=2e-5)


def generate(model, batch):
    prompt = {key: tensor for key, tensor in batch.items() if key != "labels"}
    return model.eval().generate(**prompt, max_new_tokens=4, do_sample=False)


def with_lora(model, **options):
    """On the experts, with updates that are not zero."""
    import peft  # slow to import

    torch.manual_seed(1)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = {"r": 2, "target_modules": [], "target_parameters": targets, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**config | options))


def blocks_of(model):
    """Those of its tower."""
    return [
        module for module in model.modules() if hasattr(module, "norm2") or hasattr(module, "layer_norm2")
    ]


def banks_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def is_ours(model, name, device="cpu"):
    """Whether our experts run."""
    return runs_our_experts(lambda: model(**batch(name, device)))


def wrapped(model, wrap, order, **options):
    """`wrap(model)`: stock, or with the patch applied before or after."""
    if order == "patch-first":
        patch(model, **options)
    model = wrap(model) or model
    if order == "patch-last":
        patch(model, **options)
    return model


def state_of(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


def is_lenient(name):
    """Whether stock allows features to be left over."""
    try:
        return bool(model(name, "cpu")(**with_spare_features(name, "cpu")))
    except ValueError:
        return False


def with_spare_features(name, device):
    images = {
        key: value
        for key, value in batch(name, device, video=False).items()
        if "pixel" in key or "grid" in key
    }
    return batch(name, device, images=False) | images
