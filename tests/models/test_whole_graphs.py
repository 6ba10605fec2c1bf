"""Whole models in one graph: compiled or exported on one batch, and compared with stock on others."""

import ast
import copy
import re
import subprocess
import sys

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import statically_known_true

import torch_mmops as mm
from torch_mmops.transformers import patch
from torch_mmops.transformers.layers import gelu_mlp
from torch_mmops.transformers.multimodal import pieces
from torch_mmops.transformers.sequences import alignment

import batches
import tiny_models
from batches import image, prompt, video
from tiny_models import BOTH, ERNIE, GRIDDED, MOE, PATCH, assert_close, with_gradients

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch_mmops runs this call")]

# No two sizes of the first are equal by chance, which torch would take for a rule. For each model, only some
# lengths are multiples of 8.
ROWS = [
    [[3, image(4, 6), 4, image(2, 4), image(2, 2), -7], [2, image(6, 4), image(4, 10), 12]],
    [[-3, 2, image(10, 6), 1], [6], [image(2, 2), 3]],
    [[image(2, 10), image(6, 2), 2, image(4, 4)], [image(6, 10), 2, -5]],
    [[1, image(2, 2), 2]] * 4 + [[image(12, 14), 9, image(2, 4), image(4, 2)]],
]
WITH_VIDEOS = [
    [*rows, [4], [1, *[video(2, 4, 2 + 2 * i), 2] * (5 - i), video(4, 2, 4), 1]]
    for i, rows in enumerate(ROWS)
]
# Later releases checkpoint in a way that cannot be traced, and keep stock's position ids for some videos.
IS_OLDEST = transformers.__version__.startswith("5.17.")
NAMES = [*GRIDDED, "llava", "gemma3", "internvl"]
# On CUDA, 16-bit floats reach the fast kernels of attention and of experts. Stock, the oracle, is in float32.
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}


def models(name, device="cpu", **options):
    text = {"num_hidden_layers": 1 + (name == ERNIE)}  # its first is dense
    if name in MOE and DTYPES[device] != torch.float32:  # all experts, or rounding could change the choice
        text["moe_k" if name == ERNIE else "num_experts_per_tok"] = 8
    stock = tiny_models.model(name, device, DTYPES[device], text)
    patched = copy.deepcopy(stock)
    patch(patched, **options)
    return stock.float(), patched


def batch_of(name, rows, device="cpu"):
    if name in GRIDDED:
        batch = batches.build(name, rows, device, DTYPES[device])
        if "second_per_grid_ts" in batch:
            batch["second_per_grid_ts"] = torch.arange(len(batch["video_grid_thw"]), device=device) + 0.5
        return batch
    tile = image(8, 8) if name == "llava" else image(4, 4)  # as many tokens as the model makes of one
    rows = [[part if isinstance(part, int) else tile for part in row] for row in rows]
    batch = batches.build(name, rows, device)
    images, types = len(batch.pop("image_grid_thw")), batch.pop("mm_token_type_ids")
    batch["pixel_values"] = torch.randn(images, 3, 4 * PATCH, 4 * PATCH).to(device, DTYPES[device])
    return batch | ({"token_type_ids": types} if name == "gemma3" else {})


def in_float32(batch):
    return {name: value.float() if "pixel" in name else value for name, value in batch.items()}


def assert_agree(ours, theirs, device, mask=None):
    """Compares lists of tensors. In 16 bits, those with a `mask` are compared at real tokens, as kernels differ at pads."""
    if DTYPES[device] == torch.float32:
        return assert_close(ours, theirs)
    if mask is not None:
        ours, theirs = ([tensor[mask.bool()] for tensor in tensors] for tensors in (ours, theirs))
    floor = 1e-3 * max(tensor.norm() for tensor in theirs)  # some gradients, as of the keys' bias, are noise
    for own, other in zip(ours, theirs, strict=True):
        assert (own - other).norm() <= 0.06 * other.norm() + floor


def compiled_whole(model, backend="eager"):
    """Returns the model's call, which fails if it would compile a second graph, and the record of its graphs."""
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)

    def call(**batch):
        with torch.compiler.set_stance("fail_on_recompile" if counter.graphs else "default"):
            return compiled(**batch)

    return call, counter


def assert_has_our_ops(name, code):
    positions = ["patch_positions", "frame_offsets", "varlen_attention", "mrope_positions"] * (
        name in GRIDDED
    )
    rotary = "_norm_rotary" if name.startswith(("qwen3", "gemma3")) else "rotary"
    for op in "rms_norm", "add_rms_norm", rotary, *positions, *["grouped_mlp"] * (name in MOE):
        assert f"mmops.{op}" in code


class Prefill(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, batch):
        return self.model(**batch, use_cache=False).logits


def exported(model, batch):
    shapes = {name: {0: Dim.AUTO} for name in batch}
    shapes |= {name: [Dim.AUTO] * 2 for name in batch if name.endswith(("_ids", "_mask"))}
    return torch.export.export(Prefill(model), (batch,), dynamic_shapes=[shapes])


@pytest.fixture
def with_aligned_masks(monkeypatch):
    """Masks are filled up on the CPU too."""
    monkeypatch.setattr(alignment, "_is_guarded", lambda q: True)


def assert_masks_are_aligned(graph):
    """Whatever the length, or Inductor would guard it on a GPU."""
    parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    masks = [mask for part in parts for node in part.graph.nodes if (mask := node.kwargs.get("attn_mask"))]
    assert masks and all(
        statically_known_true(mask.meta["example_value"].shape[-1] % 8 == 0) for mask in masks
    )


@pytest.mark.usefixtures("with_aligned_masks")
@pytest.mark.parametrize("name", NAMES)
def test_trains_in_one_graph_under_every_option(name, device):
    stock, patched = (model.train() for model in models(name, device, **BOTH, cuda_graphs=True))
    if name == "qwen2_5_vl" and IS_OLDEST:  # its tower's blocks have RMSNorms too
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    call, counter = compiled_whole(patched)
    for rows in ROWS:
        batch = batch_of(name, rows, device) | {"use_cache": False}
        ours, loss = call(**batch).loss, stock(**in_float32(batch)).loss
        assert_agree(with_gradients(patched, ours, ours), with_gradients(stock, loss, loss), device)
    code = counter.graphs[-1].print_readable(print_output=False)  # with its checkpointed parts
    assert_has_our_ops(name, code)
    assert "mmops.linear_cross_entropy" in code
    assert_masks_are_aligned(counter.graphs[-1])
    # On a GPU, Inductor would compile again or fail without these.
    assert "functional.layer_norm" not in code and ("mmops.layer_norm" in code) == (name != "qwen2_5_vl")
    if name == "internvl":
        assert re.search(rf'pixel_values_: "\w+\[s\d+, \w+, {4 * PATCH}, {4 * PATCH}\]', code)


def test_the_deepstack_features_of_images_and_videos_are_joined_by_our_op():
    stock, patched = (model.train() for model in models("qwen3_vl"))
    call, counter = compiled_whole(patched)
    batch = batch_of("qwen3_vl", WITH_VIDEOS[0]) | {"use_cache": False}
    ours, loss = call(**batch).loss, stock(**batch).loss
    assert_close(with_gradients(patched, ours, ours), with_gradients(stock, loss, loss))
    assert "mmops.masked_scatter_rows_" in counter.graphs[-1].code


@torch.no_grad()
@pytest.mark.usefixtures("with_aligned_masks")
def test_prefills_images_and_videos_in_one_graph(device):
    name = "qwen3_vl"  # which also joins the deepstack features of both
    stock, patched = (model.eval() for model in models(name, device))
    call, counter = compiled_whole(patched)
    for rows in WITH_VIDEOS:
        batch = prompt(batch_of(name, rows, device))
        ours, expected = (
            [out.logits, out.past_key_values.layers[0].keys.transpose(1, 2)]
            for out in (call(**batch), stock(**in_float32(batch)))
        )
        assert_agree(ours, expected, device, batch["attention_mask"])
        assert torch.equal(patched.model.rope_deltas, stock.model.rope_deltas)
    assert_has_our_ops(name, counter.graphs[-1].code)
    assert_masks_are_aligned(counter.graphs[-1])


@pytest.mark.usefixtures("with_aligned_masks")
def test_a_mask_of_floats_keeps_its_gradient_and_its_rows_that_see_nothing(device):
    stock, patched = (model.get_decoder() for model in models("llava", device))
    call, counter = compiled_whole(patched)
    for length in 11, 24, 7:
        ids, bias = (
            torch.randint(5, (3, length), device=device),
            torch.randn(3, 1, length, length, device=device),
        )
        bias[0, 0, 1] = -1e4
        masks = [bias.to(model.dtype, copy=True).requires_grad_() for model in (patched, stock)]
        results = []
        for model, mask in zip((call, stock), masks, strict=True):
            out = model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
            results.append([out, *torch.autograd.grad(out.sin().sum(), mask)])
        assert_agree(*results, device)
    assert_masks_are_aligned(counter.graphs[-1])


@pytest.mark.parametrize("name", NAMES)
def test_exports_one_program_for_any_images(name, device):
    stock, patched = models(name, device)
    has_videos = name in ("qwen2_5_vl", ERNIE) and IS_OLDEST
    prompts = [prompt(batch_of(name, rows, device)) for rows in (WITH_VIDEOS if has_videos else ROWS)]
    program = exported(patched, prompts[0])
    assert_has_our_ops(name, program.graph_module.code)
    for module in program.module(), Prefill(patched):  # the export has left the model as it was
        for batch in prompts:
            expected = Prefill(stock)(in_float32(batch))
            assert_agree([module(batch)], [expected], device, batch["attention_mask"])


@pytest.fixture(params=NAMES)
def for_inductor(request, device):
    """The name of a model. Inductor takes about a minute for each, so the CPU has one unless all are asked for."""
    if device == "cpu" and request.param != "qwen3_vl" and not request.config.getoption("--large"):
        pytest.skip("slow to compile: pass --large")
    return request.param


def rows_for_inductor(name):
    """Qwen3-VL joins the deepstack features of images and videos, and ERNIE pairs a video's frames."""
    return WITH_VIDEOS if name == "qwen3_vl" or (name == ERNIE and IS_OLDEST) else ROWS


def many_rows(name):
    """In a tower of width 16, these pass each size at which Inductor would choose other kernels for a GPU."""
    return [[2, image(32, 32), 3]] * 330 if name in GRIDDED else [[2, *[image(4, 4)] * 8, 3]] * 2600


def test_trains_under_inductor(for_inductor, device):
    stock, patched = (model.train() for model in models(for_inductor, device, **BOTH))
    call, _ = compiled_whole(patched, "inductor")
    batches_of_rows = rows_for_inductor(for_inductor)
    if device == "cuda":
        batches_of_rows = [*batches_of_rows, batches_of_rows[0] + many_rows(for_inductor)]
    for rows in batches_of_rows:
        batch = batch_of(for_inductor, rows, device) | {"use_cache": False}
        ours, loss = call(**batch).loss, stock(**in_float32(batch)).loss
        assert_agree(with_gradients(patched, ours, ours), with_gradients(stock, loss, loss), device)


@torch.no_grad()
def test_a_program_runs_under_aot_inductor(for_inductor, device, tmp_path):
    stock, patched = models(for_inductor, device)
    prompts = [prompt(batch_of(for_inductor, rows, device)) for rows in rows_for_inductor(for_inductor)]
    checks_indices = (for_inductor, device) != ("gemma3", "cpu")  # in torch 2.11, that code does not compile
    package = torch._inductor.aoti_compile_and_package(
        exported(patched, prompts[0]),
        package_path=str(tmp_path / "prefill.pt2"),
        inductor_configs={"assert_indirect_indexing": checks_indices},
    )
    run = torch._inductor.aoti_load_package(package)
    for batch in prompts:
        assert_agree([run(batch)], [Prefill(stock)(in_float32(batch))], device, batch["attention_mask"])


@pytest.fixture
def with_epilogues(device, monkeypatch):
    """A tower's GELU goes to our op on the CPU too."""
    if device == "cpu":
        monkeypatch.setattr(gelu_mlp, "_has_epilogue", lambda x: True)


def code_and_logits(tool, model, batch):
    if tool == "export":
        program = exported(model, batch)
        return program.graph_module.code, program.module()(batch)
    call, counter = compiled_whole(Prefill(model))
    logits = call(batch=batch)
    return counter.graphs[-1].code, logits


@torch.no_grad()
@pytest.mark.usefixtures("with_epilogues")
@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("tool", ["compile", "export"])
def test_a_graph_has_the_fusions_that_skip_no_hook(tool, is_hooked, device):
    stock, patched = both = models("qwen3_vl", device)
    for model in both if is_hooked else ():
        layer, blocks = model.get_decoder().layers[0], model.model.visual.blocks
        for part in layer.post_attention_layernorm, layer.self_attn.k_norm, *(b.mlp.act_fn for b in blocks):
            part.register_forward_hook(lambda _, args, out: out + 1)
    batch = prompt(batch_of("qwen3_vl", ROWS[0], device))
    code, logits = code_and_logits(tool, patched, batch)
    assert_agree([logits], [Prefill(stock)(in_float32(batch))], device, batch["attention_mask"])
    fused = "add_rms_norm", "_norm_rotary", "_gelu_projection"
    assert [f"mmops.{op}" in code for op in fused] == [not is_hooked] * len(fused)


@pytest.mark.usefixtures("with_epilogues")
def test_a_program_that_was_exported_without_gradients_trains_and_decomposes(device):
    stock, patched = models("qwen3_vl", device)
    batch = prompt(batch_of("qwen3_vl", ROWS[0], device))
    with torch.no_grad():
        program = exported(patched, batch)
    plain = program.run_decompositions(mm.decompositions())
    assert "mmops" not in plain.graph_module.code

    def gradients(module, batch):
        loss = module(batch)[batch["attention_mask"].bool()].float().square().mean()
        named = dict(sorted(module.named_parameters(remove_duplicate=False)))
        return [loss, *torch.autograd.grad(loss, [*named.values()], materialize_grads=True)]

    expected = gradients(Prefill(stock), in_float32(batch))
    for each in program, plain:
        assert_agree(gradients(each.module(), batch), expected, device)


def test_a_program_loads_in_a_process_without_transformers(tmp_path):
    stock, patched = models("qwen2_vl")
    first, other = (prompt(batch_of("qwen2_vl", rows)) for rows in ROWS[:2])
    torch.export.save(exported(patched, first), tmp_path / "program.pt2")
    torch.save((other, Prefill(stock)(other)), tmp_path / "case.pt")
    script = """
import sys, torch, torch_mmops
batch, expected = torch.load(sys.argv[1] + "/case.pt")
logits = torch.export.load(sys.argv[1] + "/program.pt2").module()(batch)
torch.testing.assert_close(logits, expected, rtol=1e-3, atol=3e-5)
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, str(tmp_path)], check=True)


def test_features_that_are_asked_for_directly_keep_a_piece_for_each_image():
    stock, patched = models("llava")
    pixels = batch_of("llava", ROWS[1])["pixel_values"]
    expected = stock.model.get_image_features(pixels).pooler_output
    assert_close(patched.model.get_image_features(pixels).pooler_output, expected)
    compiled = torch.compile(patched.model.get_image_features, backend="eager")
    assert_close(compiled(pixels).pooler_output, expected)


@pytest.mark.parametrize(
    ("body", "is_joined"),
    [
        ("x = torch.cat(out.pooler_output, dim=0)", True),
        ("x = out.pooler_output\n x = torch.cat(x, dim=0).float()", True),
        ("x = torch.cat(out.pooler_output, dim=1)", False),
        ("x = out.pooler_output\n n = len(x)\n x = torch.cat(x, dim=0)", False),
        ("x = out.pooler_output\n y = torch.cat(x, dim=0)\n z = x[0]", False),
        ("x = torch.cat(out.pooler_output, dim=0)\n y = out.pooler_output[0]", False),
    ],
)
def test_features_are_left_whole_only_if_forward_joins_them(body, is_joined):
    (forward,) = ast.parse(f"def forward(out):\n {body}").body
    assert pieces.only_joined(forward) == ({"pooler_output"} if is_joined else set())
