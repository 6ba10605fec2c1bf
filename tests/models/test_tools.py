"""What works on stock works patched, at our speed or with the reason in `report`."""

import copy
import importlib.util
import os
import sys
from collections import Counter
from types import SimpleNamespace

import language_models as lm
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from language_models import assert_same_step, reasons, with_patch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.overrides import TorchFunctionMode

import torch_mmops
from torch_mmops.transformers import patch, report, unpatch

import tiny_models
from helpers import OpNames, needs_script, run_python
from tiny_models import ORDERS

pytestmark = pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
BOTH = {"skip_padding": True, "skip_logits": True}


class Halving(TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        return out / 2 if func is self.function else out


@pytest.mark.parametrize(
    "function", [F.linear, F.silu, torch.rsqrt, F.cross_entropy], ids=lambda f: f.__name__
)
def test_a_function_mode_sees_every_call(function, device):
    models = with_patch(lm.model(device=device), **BOTH)
    with Halving(function):
        assert not assert_same_step(*models, lm.batch("left", device))
    assert "TorchFunctionMode" in reasons(models[1], "norm")


def test_a_default_device_keeps_our_kernels(device):
    models, inputs = with_patch(lm.model(device=device), **BOTH), lm.batch("left", device)
    with torch.device(device):
        assert assert_same_step(*models, inputs)
    assert not any(report(models[1]).fallbacks.values())


@pytest.mark.parametrize("is_before", [False, True], ids=["after", "before"])
@pytest.mark.parametrize(("holder", "name"), [(torch, "rsqrt"), (torch.Tensor, "mean"), (torch, "cat")])
@pytest.mark.filterwarnings("ignore:torch_mmops leaves")
def test_any_function_of_torch_may_be_replaced(holder, name, is_before, monkeypatch):
    stock, patched = with_patch(lm.model(), skip_padding=False)
    function = getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *args, **kwargs: function(*args, **kwargs) / 2)
    if is_before:
        patch(patched)
    assert_same_step(stock, patched, lm.batch("none") | {"use_cache": False})


@pytest.mark.parametrize("name", ["qwen3_vl", "llava"])
@pytest.mark.slow
def test_generate_batch(name, device):
    generation = transformers.GenerationConfig(
        max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    sizes = {"num_blocks": 8, "max_batch_tokens": 32, "use_cuda_graph": False}
    tokens = []
    for model in tiny_models.stock_and_patched(name, device, **BOTH):
        batching = transformers.ContinuousBatchingConfig(**sizes)
        outs = model.eval().generate_batch([[5, 6, 7, 8], [9, 10]], generation, batching, progress_bar=False)
        assert [out.error for out in outs.values()] == [None, None]
        tokens.append([out.generated_tokens for out in outs.values()])
    assert tokens[0] == tokens[1] and len(tokens[0][0]) == 3


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite"])  # the last two cap and scale their logits
def test_training_without_logits_compiles_whole(name, device):
    stock, patched = with_patch(lm.model(name, device), skip_padding=name != "gemma2", skip_logits=True)
    graphs = []
    patched.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    inputs = lm.batch("left", device) | {"use_cache": False}
    ours, theirs = lm.step(patched, inputs), lm.step(stock, inputs)
    del theirs["logits"]
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=3e-5)
    assert "mmops.linear_cross_entropy" in graphs[0] and "mmops.rms_norm" in graphs[0]
    assert name == "gemma2" or "compile or capture its layers instead" in reasons(patched)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask, use_cache=False).logits


@pytest.mark.slow
def test_onnx_export():
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    stock, patched = (Logits(model).eval() for model in with_patch(lm.model(), **BOTH))
    inputs = lm.batch("right", labels=None)
    program = torch.onnx.export(patched, (), kwargs=inputs, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (logits,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(logits), stock(**inputs), rtol=1e-3, atol=3e-5)


@needs_script
@pytest.mark.parametrize("part", ["norm", "layers.0.mlp"])
def test_a_module_that_scripts_still_does(part):
    stock, patched = (model.model.get_submodule(part) for model in with_patch(lm.model()))
    x = torch.randn(2, 64)
    torch.testing.assert_close(torch.jit.script(patched)(x), torch.jit.script(stock)(x))
    with OpNames() as seen:
        patched(x)
    assert any(name.startswith("mmops::") for name in seen.names)


def test_a_class_of_the_users_outlives_unpatch():
    stock, patched = (model.model.norm for model in with_patch(lm.model()))

    class Doubling(type(patched)):
        def forward(self, x):
            return 2 * super().forward(x)

    patched.__class__, x = Doubling, torch.randn(2, 64)
    unpatch(patched)
    torch.testing.assert_close(patched(x), 2 * stock(x))


def test_an_id_that_names_no_expert_is_a_fault(device):
    experts = lm.model("mixtral", device, experts_implementation="mmops").model.layers[0].mlp.experts
    x, weights = torch.randn(2, 64, device=device), torch.ones(2, 1, device=device)
    assert not experts(x, torch.full((2, 1), 4, device=device), weights).any()  # expert parallelism's padding
    for id in 99, 5, -1:
        with pytest.raises(IndexError, match=f"{id}"):
            experts(x, torch.full((2, 1), id, device=device), weights)
            torch_mmops.check_errors()


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def each_layer(wrap):
    def wrap_layers(model):
        for i, layer in enumerate(model.model.layers):
            model.model.layers[i] = wrap(layer)
        return model

    return wrap_layers


def saving(name):
    def wrap(model):
        import peft

        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["up_proj"], modules_to_save=[name], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    return wrap


def with_trainable_tokens(is_tied):
    def wrap(model):
        import peft

        if is_tied:
            model.config.tie_word_embeddings = True
            model.lm_head.weight = model.model.embed_tokens.weight
        torch.manual_seed(1)
        options = {"target_modules": ["up_proj"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(trainable_token_indices=[*range(9, 50)], **options))

    return wrap


def under_fsdp1(use_orig_params):
    def wrap(model):
        from torch.distributed.fsdp import FullyShardedDataParallel, wrap

        policy = wrap.ModuleWrapPolicy([transformers.models.llama.modeling_llama.LlamaDecoderLayer])
        device = model.device
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=device, use_orig_params=use_orig_params
        )

    return wrap


WRAPPERS = {
    "checkpoint_wrapper": each_layer(checkpoint_wrapper),
    "compile": each_layer(lambda layer: torch.compile(layer, backend="eager")),
    "saved-attention": saving("layers.0.self_attn"),
    "saved-layer": saving("layers.1"),
    "saved-head": saving("lm_head"),
    "trainable-tokens": with_trainable_tokens(False),
    "tied-trainable-tokens": with_trainable_tokens(True),
    "fsdp1": under_fsdp1(False),
    "fsdp1-own-parameters": under_fsdp1(True),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_wrapped_layers_keep_their_speed(wrapper, order, device, process_group):
    stock, patched = lm.model(device=device), lm.model(device=device)
    if order == "patch-first":
        patch(patched, **BOTH)
    stock, patched = map(WRAPPERS[wrapper], (stock, patched))
    if order == "patch-last":
        patch(patched, **BOTH)
    inputs = lm.batch("left", device) | {"use_cache": False}
    torch.testing.assert_close(
        *({k: v for k, v in lm.step(m, inputs).items() if k != "logits"} for m in (patched, stock)),
        rtol=1e-3,
        atol=3e-5,
    )
    found = report(patched)
    assert found.calls == Counter(skip_padding=1, skip_logits=1) and not any(found.fallbacks.values())
    assert not any(left for kind, left in found.left.items() if kind != "cuda_graphs")


@pytest.mark.caching_allocator
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_generating_with_trainable_tokens(is_tied, device):
    """PEFT uploads their indices at each call, which no graph may hold."""
    stock, patched = (with_trainable_tokens(is_tied)(lm.model(device=device)).eval() for _ in range(2))
    patch(patched)
    inputs = lm.batch("left", device, labels=None) | {"max_new_tokens": 5, "pad_token_id": lm.PAD}
    for _ in range(2):
        assert torch.equal(patched.generate(**inputs), stock.generate(**inputs))


ZERO3 = """
    import sys, warnings
    sys.path.insert(0, {tests!r})
    import deepspeed, torch, torch.distributed as dist
    import language_models as lm
    from helpers import OpNames
    from torch_mmops.transformers import patch, report

    warnings.filterwarnings("error", "torch_mmops")
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # which would compile for a minute
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    config = {{"train_batch_size": 2, "zero_optimization": {{"stage": 3, "stage3_param_persistence_threshold": 0}}}}
    curves = []
    for order in "stock", "patch-first", "patch-last":
        model = lm.model("qwen2_moe")
        if order == "patch-first":
            patch(model, skip_padding=True, skip_logits=True)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        if order == "patch-last":
            patch(model, skip_padding=True, skip_logits=True)
        curves.append([])
        for _ in range(3):
            with OpNames() as seen:
                curves[-1].append(engine(**lm.batch("left")).loss)
            engine.backward(curves[-1][-1])
            engine.step()
        torch.testing.assert_close(curves[-1], curves[0], rtol=1e-3, atol=0)
        if order != "stock":
            ours = {{"mmops::" + op for op in ("rms_norm", "rotary", "gated_activation", "unpad", "_local_plan")}}
            assert ours <= seen.names and "aten::silu" not in seen.names, seen.names
            assert not any(report(model).fallbacks.values()), report(model)
    print("the same")
"""


@pytest.mark.slow
def test_deepspeeds_zero3():
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    code = ZERO3.format(tests=os.path.dirname(lm.__file__))
    assert run_python(code, DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK="0", WORLD_SIZE="1").endswith(
        "the same\n"
    )


@pytest.mark.parametrize("order", ORDERS)
def test_accelerates_mixed_precision(order, device):
    """It wraps the class's `forward` as a function, which the model's copies share."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, inputs = lm.model(device=device), lm.batch("left", device)
    if order == "patch-first":
        patch(model, **BOTH)
    try:
        model = Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare_model(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    patch(model, **BOTH)
    unpatch(stock := copy.deepcopy(model))
    ours, theirs = model(**inputs), stock(**inputs)
    assert ours.logits is None and theirs.logits is not None
    torch.testing.assert_close(ours.loss, theirs.loss, rtol=0.01, atol=0)
    assert report(model).calls == Counter(skip_padding=1, skip_logits=1)


def test_a_replicas_calls_count_for_its_model():
    model = with_patch(lm.model(head=None))[1]
    replica = model._replicate_for_data_parallel()
    replica(**lm.batch("left", labels=None))
    assert report(model).calls["skip_padding"] == 1


def test_the_report_counts_calls_and_gives_their_reasons():
    model = with_patch(lm.model(), **BOTH)[1]
    model(**lm.batch("left"))
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    for _ in range(2):
        model(**lm.batch("left"))
    found, hook = (
        report(model),
        "a hook on its SiLUActivation would see the batch as one row: remove the hook",
    )
    assert found.calls == Counter(skip_padding=1, skip_logits=3)
    assert {kind: counts for kind, counts in found.fallbacks.items() if counts} == {
        "mlp": {"its activation has a hook, or has been replaced": 2},
        "skip_padding": {hook: 2},
    }
    assert str(found).splitlines()[-5:] == [
        "kind            calls  path",
        "mlp                 2  stock's, because its activation has a hook, or has been replaced",
        "skip_padding        1  ours",
        f"skip_padding        2  stock's, because {hook}",
        "skip_logits         3  ours",
    ]
    assert not any(report(copy.deepcopy(model)).calls.values())


@pytest.fixture
def hub(monkeypatch):
    """Gives the CPU the Hub's kernels for CUDA, each of which only notes its call. Returns the notes."""
    if (
        not hasattr(transformers.PreTrainedModel, "reset_kernels")
        or not transformers.utils.is_kernels_available()
    ):
        pytest.skip("this transformers fetches no kernels by default")
    import kernels
    from transformers.integrations import hub_kernels

    called, layers = [], sys.modules[kernels.use_kernel_forward_from_hub.__module__]

    def load(repository, cls):
        def forward(self, *args, **kwargs):
            called.append(repository.layer_name)
            return getattr(cls, "_mmops_own_class", cls).forward(self, *args, **kwargs)

        return SimpleNamespace(forward=forward)

    monkeypatch.setattr(layers, "_get_layer_memoize", load)
    defaults = hub_kernels.get_kernel_mapping_transformers()
    on_cpu = {name: {"cpu": defaults[name]["cuda"]} for name in ("RMSNorm", "SiLU", "rotary_pos_emb")}
    with kernels.use_kernel_mapping(on_cpu):
        yield called


@pytest.mark.filterwarnings("error:torch_mmops")
def test_ours_run_in_place_of_the_hubs_default_kernels(hub):
    stock, model, inputs = lm.model("qwen2_moe"), lm.model("qwen2_moe"), lm.batch("left")
    model.set_use_kernels(True)
    patch(model, **BOTH, cuda_graphs=True)
    for is_training in True, False, True:  # each switch assigns the kernels again
        assert assert_same_step(stock.train(is_training), model.train(is_training), inputs)
        assert not hub and not any(report(model).left.values())
    unpatch(model)
    model(**inputs)
    assert set(hub) == {"LigerRMSNorm", "Silu", "apply_rotary_transformers"}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.filterwarnings("ignore:torch_mmops leaves")
def test_a_kernel_that_the_user_chose_wins(order, hub):
    import kernels

    model, chosen = lm.model(), {"RMSNorm": "Norm", "SiLU": "Gate", "rotary_pos_emb": "Turn"}
    model.set_use_kernels(True)
    if order == "patch-first":
        patch(model, **BOTH)
    mapping = {
        name: {"cpu": kernels.LayerRepository("a/b", layer_name=n, version=1)} for name, n in chosen.items()
    }
    with kernels.use_kernel_mapping(mapping):
        model.set_use_kernels(True)
    if order == "patch-last":
        patch(model, **BOTH)
    assert assert_same_step(lm.model(), model, lm.batch("left"))
    assert set(hub) == set(chosen.values())
