"""Under `skip_padding` and `skip_logits`, whatever a model, a hook or an adapter reads is stock's."""

import copy
import warnings
import weakref

import language_models as lm
import pytest
import torch
import transformers
from language_models import assert_same_step, reasons, with_patch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.loss.loss_utils import ForCausalLMLoss

from torch_mmops.transformers import patch, report, unpatch

import batches
import tiny_models
from helpers import OpNames, count_syncs

pytestmark = pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
each_logits = pytest.mark.parametrize("skip_logits", [False, True], ids=["logits", "no-logits"])


@each_logits
@pytest.mark.parametrize(
    ("padding", "labels", "is_dropped"),
    [
        ("left", "usual", True),
        ("right", "usual", True),
        ("both", "usual", True),
        ("empty-row", "usual", True),
        ("left", "ids", True),
        ("right", "ids", False),
        ("hole", "usual", False),
    ],
)
def test_the_loss_for_any_labels(padding, labels, is_dropped, skip_logits, device):
    models = with_patch(lm.model(device=device), skip_logits=skip_logits)
    assert assert_same_step(*models, lm.batch(padding, device, labels)) == is_dropped


@pytest.mark.parametrize("name", tiny_models.GRIDDED)
def test_a_left_padded_batch_with_images(name, device):
    models = tiny_models.stock_and_patched(name, device, text={"pad_token_id": None}, skip_padding=True)
    inputs = batches.build(name, batches.ROWS["left-padding"], device) | {"use_cache": False}
    inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)
    assert assert_same_step(*models, inputs)


def test_a_left_padded_batch_in_bfloat16(cuda):
    """A pad that attends to nothing gets zeros. torch 2.11's cuDNN kernel lets it see its whole row instead."""
    stock, patched = with_patch(lm.model(device=cuda, head_dim=64).bfloat16())
    inputs = lm.batch([[1] * 200, [0] * 130 + [1] * 70], cuda, labels=None)
    ours = patched(**inputs).logits[1, 129].float()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        for dtype in torch.bfloat16, torch.float32:
            theirs = stock.to(dtype)(**inputs).logits[1, 129].float()
            assert (ours - theirs).norm() < 0.04 * theirs.norm()
    assert report(patched).calls["skip_padding"] == 1


def test_a_loss_that_the_user_computes_from_the_logits(device):
    """As `Trainer` does under label smoothing. The model is not shown the labels."""
    inputs = lm.batch("left", device)
    labels, losses = inputs.pop("labels"), []
    for model in with_patch(lm.model(device=device)):
        losses.append(nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:]))
    torch.testing.assert_close(*losses)
    assert report(model).calls["skip_padding"] == 1


@pytest.mark.parametrize("labels", ["usual", "ids"])
def test_shift_labels(labels, device):
    inputs = lm.batch("right", device, labels)
    inputs["shift_labels"] = inputs["labels"].clone()
    assert assert_same_step(*with_patch(lm.model(device=device)), inputs) == (labels == "usual")


@pytest.mark.parametrize("labels", ["usual", "ids"])
def test_a_head_that_is_not_patched_itself(labels):
    stock = lm.model()
    patch((patched := copy.deepcopy(stock)).model, skip_padding=True)
    assert assert_same_step(stock, patched, lm.batch("right", labels=labels)) == (labels == "usual")


def test_eager_attention(device):
    """It spreads a left pad's attention over the whole row, and it has a double backward."""
    models = with_patch(lm.model(device=device, attn_implementation="eager"))
    assert not assert_same_step(*models, lm.batch("left", device))
    assert assert_same_step(*models, lm.batch("right", device))
    results = []
    for model in models:
        weight = model.bfloat16().model.layers[0].self_attn.q_proj.weight
        (grad,) = torch.autograd.grad(model(**lm.batch("right", device)).loss, weight, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), weight)[0].float())
    assert (results[1] - results[0]).norm() < 0.1 * results[0].norm()


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(
    ("padding", "is_dropped"), [("left", True), ("hole", True), ("right", False), ("both", False)]
)
def test_generating_under_any_padding(padding, is_dropped, use_cache, device):
    stock, patched = (model.eval() for model in with_patch(lm.model(device=device)))
    inputs = lm.batch(padding, device, labels=None) | {"use_cache": use_cache, "pad_token_id": lm.PAD}
    inputs |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (model.generate(**inputs) for model in (patched, stock))
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=3e-5)
    assert ("pad on the left" not in reasons(patched)) == is_dropped


def test_one_warning_says_how_to_get_the_speed_back():
    patched, inputs = with_patch(lm.model())[1], lm.batch("right", labels="ids")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            patched(**inputs)
        patched.generate(**lm.batch("left", labels=None), max_new_tokens=3, pad_token_id=lm.PAD)
    (warning,) = (str(each.message) for each in caught if "torch_mmops" in str(each.message))
    assert "without skip_padding" in warning and "label the padding -100" in warning


def added_at(index, vector):
    def hook(module, args, out):
        out = out.clone()
        out[index] += vector
        return out

    return hook


HOOKS = {
    "last-column": lambda m, v: m.model.layers[0].register_forward_hook(added_at((slice(None), -1), v[0, 0])),
    "third-column": lambda m, v: m.model.layers[0].register_forward_hook(added_at((slice(None), 2), v[0, 0])),
    "each-row": lambda m, v: m.model.layers[0].register_forward_hook(lambda _, args, out: out + v),
    "last-norm": lambda m, v: m.model.norm.register_forward_hook(lambda _, args, out: out + v),
    "projection": lambda m, v: m.model.layers[1].mlp.up_proj.register_forward_pre_hook(lambda _, x: x[0] + v),
    "gradient": lambda m, v: m.model.layers[1].mlp.register_full_backward_hook(lambda _, x, y: (x[0] * v,)),
    "language-model": lambda m, v: m.model.register_forward_hook(
        lambda _, args, out: type(out)(out[0] + out[0].mean(1, keepdim=True))
    ),
    "head": lambda m, v: m.lm_head.register_forward_pre_hook(lambda _, x: x[0] + x[0][:, -1:]),
    "assigned": lambda m, v: setattr(
        mlp := m.model.layers[0].mlp, "forward", lambda x, forward=mlp.forward: forward(x) + v
    ),
}


@each_logits
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_sees_stocks_batch(hook, skip_logits, device):
    models, vectors = (
        with_patch(lm.model(device=device), skip_logits=skip_logits),
        torch.randn(2, 1, 64).to(device),
    )
    for model in models:
        HOOKS[hook](model, vectors)
    assert not assert_same_step(*models, lm.batch("right", device))
    assert "remove the hook" in reasons(models[1])


def test_the_speed_is_back_once_a_hook_is_gone():
    models, inputs = with_patch(lm.model()), lm.batch("left")
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not assert_same_step(*models, inputs)
    assert assert_same_step(*models, inputs)


def test_a_hook_on_the_embedding_costs_no_speed(device):
    models, vectors = with_patch(lm.model(device=device)), torch.randn(2, 1, 64, device=device)
    for model in models:
        model.get_input_embeddings().register_forward_hook(lambda _, args, out: out + vectors)
    assert assert_same_step(*models, lm.batch("left", device))


class Wider(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Cumulative(nn.Linear):
    def forward(self, x):
        return super().forward(x.cumsum(1))


@pytest.mark.parametrize(("cls", "is_served"), [(Wider, True), (Cumulative, False)])
def test_a_head_of_the_users(cls, is_served, device):
    models = with_patch(lm.model(device=device), skip_logits=True)
    for model in models:
        model.lm_head.__class__ = cls
    assert assert_same_step(*models, lm.batch("both", device)) == is_served
    assert report(models[1]).calls["skip_logits"] == is_served


def with_two_adapters(model):
    import peft  # slow to import

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    return model.eval()


def test_an_adapter_for_each_row(device):
    inputs = lm.batch("left", device, labels=None) | {"adapter_names": ["default", "other"]}
    stock, patched = map(with_two_adapters, with_patch(lm.model(device=device)))
    torch.testing.assert_close(patched(**inputs).logits, stock(**inputs).logits, rtol=1e-3, atol=3e-5)


def test_hidden_states_get_their_gradients(device):
    inputs, grads = lm.batch("right", device), []
    for model in with_patch(lm.model(device=device)):
        out = model(**inputs, output_hidden_states=True)
        out.hidden_states[1].retain_grad()
        out.loss.backward()
        grads.append(out.hidden_states[1].grad)
    torch.testing.assert_close(*grads, rtol=1e-3, atol=3e-5)


@torch.no_grad()
def test_hidden_states_without_gradients_cost_no_speed(device):
    stock, patched = with_patch(lm.model(device=device))
    inputs = lm.batch("right", device) | {"output_hidden_states": True}
    ours, theirs = (
        torch.stack(m(**inputs).hidden_states)[:, inputs["attention_mask"] > 0] for m in (patched, stock)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=3e-5)
    assert report(patched).calls["skip_padding"] == 1


@pytest.mark.parametrize(
    "ask",
    [
        lambda logits, loss: (logits.retain_grad(), loss.backward()),
        lambda logits, loss: (logits.register_hook(print), loss.backward()),
        lambda logits, loss: torch.autograd.grad(loss, logits),
    ],
    ids=["retain", "hook", "grad"],
)
def test_a_part_of_the_routers_gradient_is_never_given(ask):
    models, inputs = with_patch(lm.model("mixtral")), lm.batch("left") | {"output_router_logits": True}
    assert assert_same_step(*models, inputs)
    out = models[1](**inputs)
    with pytest.raises(RuntimeError, match="Ask for `output_hidden_states` too"):
        ask(out.router_logits[0], out.loss)


def test_a_head_that_normalises_each_row(device):
    vlm = tiny_models.model("qwen2_vl", "cpu").config
    stock = transformers.ColQwen2ForRetrieval(transformers.ColQwen2Config(vlm_config=vlm)).to(device)
    nn.init.zeros_(stock.embedding_proj_layer.bias)
    stock, patched = with_patch(stock)
    inputs = lm.batch("right", device, labels=None)
    torch.testing.assert_close(patched(**inputs).embeddings, stock(**inputs).embeddings, rtol=1e-3, atol=3e-5)
    assert report(patched).calls["skip_padding"] == 1


@pytest.mark.parametrize(
    ("padding", "pad", "is_dropped"), [("right", lm.PAD, True), ("left", lm.PAD, True), ("right", 0, False)]
)
def test_a_sequence_classifier(padding, pad, is_dropped, device):
    models = with_patch(lm.model(device=device, head="SequenceClassification", pad_token_id=pad))
    inputs = lm.batch(padding, device) | {"labels": torch.tensor([0, 1], device=device)}
    assert assert_same_step(*models, inputs) == is_dropped


@pytest.mark.parametrize("padding", ["left", "right"])
def test_a_prompt_tuned_sequence_classifier(padding, device):
    """It is given embeddings, and so pools the last column."""
    import peft

    def tuned(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))

    models = map(
        tuned, with_patch(lm.model(device=device, head="SequenceClassification", pad_token_id=lm.PAD))
    )
    inputs = lm.batch(padding, device) | {"labels": torch.tensor([0, 1], device=device)}
    assert assert_same_step(*models, inputs) == (padding == "left")


@pytest.mark.parametrize("labels", ["usual", "ids"])
def test_a_token_classifier(labels, device):
    model = lm.model(device=device, head="TokenClassification", num_labels=80, classifier_dropout=0.0)
    assert assert_same_step(*with_patch(model), lm.batch("right", device, labels)) == (labels == "usual")


def test_question_answering(device):
    models, places = (
        with_patch(lm.model(device=device, head="QuestionAnswering")),
        torch.tensor([1, 2]).to(device),
    )
    inputs = lm.batch("right", device, labels=None) | {"start_positions": places, "end_positions": places + 1}
    assert not assert_same_step(*models, inputs)
    assert "LlamaForQuestionAnswering may read any padded place" in reasons(models[1])


class Reward(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.backbone, self.pool = lm.model(head=None), pool

    def forward(self, input_ids, attention_mask):
        return self.pool(self.backbone(input_ids, attention_mask)[0], attention_mask[..., None])


@pytest.mark.parametrize(
    ("pool", "calls"),
    [(lambda x, mask: (x * mask).sum(1), 1), (lambda x, mask: x[:, -1], 0)],
    ids=["masked", "last"],
)
def test_a_model_of_the_users_round_the_language_model(pool, calls):
    stock, patched = with_patch(Reward(pool))
    inputs = lm.batch("right", labels=None)
    torch.testing.assert_close(patched(**inputs), stock(**inputs), rtol=1e-3, atol=3e-5)
    assert report(patched).calls["skip_padding"] == calls


def with_z_loss(outputs):
    outputs.loss = outputs.loss + outputs.logits.logsumexp(-1).square().mean()
    return outputs


def loss_with_z(logits, labels, **kwargs):
    return ForCausalLMLoss(logits, labels, **kwargs) + logits.logsumexp(-1).square().mean()


class WithZLoss(transformers.LlamaForCausalLM):
    def forward(this, input_ids, attention_mask, labels=None):
        outputs = super().forward(input_ids, attention_mask, labels=labels)
        return with_z_loss(outputs) if this.training and labels is not None else outputs


class WithTargets(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, targets=None):
        outputs = super().forward(input_ids, attention_mask)
        if targets is not None:
            outputs.loss = nn.functional.cross_entropy(outputs.logits.mT, targets)
        return outputs


class WithOtherKeywords(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels=None, **others):
        logits = self.lm_head(self.model(input_ids, attention_mask)[0])
        loss = None if labels is None else self.loss_function(logits, labels, 96, **others)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


LOSSES = {
    "loss-function": lambda m: setattr(m, "loss_function", loss_with_z),
    "round-forward": lambda m: setattr(m, "forward", lambda f=m.forward, **kwargs: with_z_loss(f(**kwargs))),
    "in-training": lambda m: setattr(m, "__class__", WithZLoss),
    "targets": lambda m: setattr(m, "__class__", WithTargets),
    "shift_labels": lambda m: setattr(m, "__class__", WithOtherKeywords),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_of_the_users_that_reads_the_padding(loss):
    models, inputs = with_patch(lm.model()), lm.batch("right")
    assert assert_same_step(*models, inputs)  # so that stock's loss has been proved
    for model in models:
        LOSSES[loss](model)
    if loss in ("targets", "shift_labels"):
        inputs[loss] = inputs["input_ids"]
    if loss == "targets":
        del inputs["labels"]
    assert not assert_same_step(*models, inputs)


class Trained(nn.Module):
    """As a LightningModule is."""

    def __init__(self, head):
        super().__init__()
        self.model = lm.model(head=head)

    def forward(self, batch):
        return self.model(**batch)[0].mean()

    def training_step(self, batch):
        large = torch.ones(1)
        loss, reference = self.model(**batch)[0].mean(), weakref.ref(large)
        del large
        assert reference() is None
        return loss


@pytest.mark.parametrize("method", ["forward", "training_step"])
@pytest.mark.parametrize("head", ["CausalLM", None])
def test_code_that_cannot_be_probed_is_a_loop_only_round_a_head(head, method):
    stock, patched = with_patch(Trained(head))
    inputs = lm.batch("right", labels="usual" if head else None)
    torch.testing.assert_close(getattr(patched, method)(inputs), getattr(stock, method)(inputs))
    assert report(patched).calls["skip_padding"] == bool(head)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("place", ["language_model", "visual"])
def test_a_mask_that_a_hook_edits_in_place(place, mode, device):
    def logits(model):
        inputs = batches.prompt(batches.build("qwen3_vl", batches.ROWS["right-padding"], device))

        def hide_a_token(module, args, kwargs):
            kwargs.get("attention_mask", inputs["attention_mask"])[0, 1] = 0

        getattr(model.model, place).register_forward_pre_hook(hide_a_token, with_kwargs=True)
        return model(**inputs).logits[inputs["attention_mask"] > 0]

    models = tiny_models.stock_and_patched("qwen3_vl", device, skip_padding=True)
    with mode():
        torch.testing.assert_close(*map(logits, models), rtol=1e-3, atol=3e-5)


def test_labels_that_a_hook_edits_in_place(device):
    losses = []
    for model in with_patch(lm.model(device=device), skip_padding=False, skip_logits=True):
        inputs = lm.batch("none", device)
        model.model.register_forward_pre_hook(
            lambda *_, labels=inputs["labels"]: labels[0].fill_(-100) is None or None
        )
        losses.append(model(**inputs).loss)
    torch.testing.assert_close(*losses)


def test_a_model_that_makes_a_mask_which_it_does_not_use(device):
    assert assert_same_step(*with_patch(lm.model("qwen2_moe", device)), lm.batch("left", device))


def test_no_refusal_quotes_an_internal_error():
    class Peeking(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
        def forward(self, hidden_states, attention_mask=None, **kwargs):
            assert attention_mask is None or attention_mask.ndim == 4
            return super().forward(hidden_states, attention_mask=attention_mask, **kwargs)

    model = lm.model()
    model.model.layers[0].__class__ = Peeking
    with pytest.raises(
        ValueError, match=r"it uses its mask or its cache outside attention\. Nothing was changed"
    ):
        patch(model, skip_padding=True)


def test_unpatching_before_a_checkpointed_backward_is_a_clear_error():
    model = with_patch(lm.model())[1]
    model.gradient_checkpointing_enable()
    loss = model(**lm.batch("left")).loss
    unpatch(model)
    with pytest.raises(RuntimeError, match="patched, unpatched or changed while a call"):
        loss.backward()


@pytest.mark.parametrize(("padding", "labels"), [("left", "usual"), ("right", "ids")])
def test_deciding_takes_no_more_syncs(padding, labels, cuda):
    stock, patched = with_patch(lm.model(device=cuda).bfloat16())
    inputs = lm.batch(padding, cuda, labels) | {"use_cache": False}
    of_stock = count_syncs(lambda: stock(**inputs)) if labels == "ids" else 0
    assert count_syncs(lambda: patched(**inputs).loss.backward()) == 1 + of_stock


def test_more_packed_samples_than_a_grid_holds(device):
    """Padding the positions with zeros makes each pad a sample. Stock's square mask would take 4 GB."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    stock, patched = with_patch(lm.model(device=device).to(dtype), skip_padding=False)

    def step(model, pads):
        positions = torch.tensor([[*range(9), *range(4), *[0] * pads]], device=device)
        ids = 6 + positions
        labels = ids.index_fill(1, torch.arange(13, 13 + pads, device=device), -100)
        loss = model(ids, position_ids=positions, labels=labels, use_cache=False).loss
        return torch.cat([t.flatten().float() for t in tiny_models.with_gradients(model, loss, loss)])

    with OpNames() as seen:
        ours = step(patched, 66_000)
    assert (ours - (expected := step(stock, 2))).norm() < (
        0.03 if device == "cuda" else 1e-4
    ) * expected.norm()
    assert "mmops::rms_norm" in seen.names


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_one_prompt_that_is_padded_on_the_right(last, device):
    """Its last place is read, so it must keep its padding, though it is read in another way than a batch."""
    stock, patched = (m.eval() for m in tiny_models.stock_and_patched("qwen3_vl", device, skip_padding=True))
    prompt = batches.prompt(batches.build("qwen3_vl", [[3, batches.image(4, 6), 6]], device))
    prompt["attention_mask"][:, -2:] = last
    with torch.no_grad():
        ours, theirs = (model(**prompt, logits_to_keep=1).logits for model in (patched, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=3e-5)
    assert report(patched).calls["skip_padding"] == last
