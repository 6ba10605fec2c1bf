"""A forward and a backward of each model, against stock. Those that take grids run with each choice of options."""

import copy

import pytest
import torch

from torch_mmops.transformers import patch
from torch_mmops.transformers.sequences import kernels

import batches
import tiny_models
from batches import ROWS, image, prompt
from helpers import OpNames, count_syncs
from tiny_models import (
    BOTH,
    ERNIE,
    GRIDDED,
    MOE,
    OPTIONS,
    TILED,
    assert_close,
    assert_same_step,
    stock_and_patched,
    versions,
    with_gradients,
)

QWEN = [name for name in GRIDDED if name != ERNIE]
each_model = pytest.mark.parametrize("name", GRIDDED)


def assert_same_training(name, device, batch, by_token=("logits",), **arguments):
    stock, *patched = (model.train() for model in versions(name, device))
    mask = batch.get("attention_mask")
    expected = stock(**batch, use_cache=False, **arguments)
    expected_gradients = with_gradients(stock, expected.loss, expected.loss)
    for model, options in zip(patched, OPTIONS, strict=True):
        out = model(**batch, use_cache=False, **arguments)
        assert_close(with_gradients(model, out.loss, out.loss), expected_gradients)
        assert set(out.keys()) == set(expected.keys()) - ({"logits"} if options["skip_logits"] else set())
        for key in set(by_token) & set(out.keys()):
            for got, want in zip(
                *([t] if torch.is_tensor(t) else t for t in (out[key], expected[key])), strict=True
            ):
                assert got.shape == want.shape and got.isfinite().all()
                is_compared = (
                    mask.bool().flatten()
                    if options["skip_padding"] and mask is not None and mask.dim() == 2
                    else slice(None)
                )
                assert_close(got.flatten(0, -2)[is_compared], want.flatten(0, -2)[is_compared])


@each_model
@pytest.mark.parametrize("rows", ROWS)
def test_training(name, rows, device):
    assert_same_training(name, device, batches.build(name, ROWS[rows], device))


@pytest.mark.parametrize("name", TILED)
@pytest.mark.parametrize("images", [True, False], ids=["images", "only-text"])
def test_training_on_tiles(name, images, device):
    assert_same_step(*stock_and_patched(name, device), tiny_models.batch(name, device, images=images))


@each_model
@pytest.mark.parametrize("rows", ROWS)
def test_position_ids_are_stock(name, rows, device):
    stock, patched = versions(name, device)[:2]
    batch = prompt(batches.build(name, ROWS[rows], device))
    torch.testing.assert_close(patched.model.get_rope_index(**batch), stock.model.get_rope_index(**batch))


def without(batch, *keys):
    return {key: value for key, value in batch.items() if key not in keys}


def hide_a_feature(batch, model):
    positions, _ = model.model.get_rope_index(**prompt(batch))
    return batch | {
        "attention_mask": batch["attention_mask"].index_fill(1, batch["labels"].new_tensor([6]), 0),
        "position_ids": positions,
    }


def square_mask(batch, model):
    mask = batch["attention_mask"].bool()
    positions, _ = model.model.get_rope_index(**prompt(batch))
    causal = torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool, device=mask.device).tril()
    return batch | {"attention_mask": mask[:, None, None] & causal, "position_ids": positions}


CHANGES = {
    "no-mask": lambda batch, _: without(batch, "attention_mask"),
    "numbered-mask": lambda batch, _: (
        batch | {"attention_mask": batch["attention_mask"] * (1 + (batch["attention_mask"].cumsum(1) > 12))}
    ),
    "square-mask": square_mask,
    "hidden-feature": hide_a_feature,
    "a-row-without-labels": lambda batch, _: (
        batch | {"labels": batch["labels"].index_fill(0, batch["labels"].new_zeros(1), -100)}
    ),
    "shift-labels": lambda batch, _: (
        batch | {"shift_labels": batch["labels"].contiguous(), "num_items_in_batch": 50}
    ),
    "embeddings": lambda batch, model: (
        without(batch, "input_ids")
        | {"inputs_embeds": model.get_input_embeddings()(batch["input_ids"]).detach()}
    ),
}


@each_model
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_other_arguments(name, change, device):
    batch = batches.build(name, ROWS["right-padding"], device)
    assert_same_training(name, device, CHANGES[change](batch, versions(name, device)[0]))


@each_model
def test_no_labels_at_all(name, device):
    """The loss is the mean of nothing, and no gradient may take up its NaN."""
    batch = batches.build(name, ROWS["right-padding"], device) | {"use_cache": False}
    batch["labels"].fill_(-100)
    for model in versions(name, device):
        loss = model.train()(**batch).loss
        assert loss.isnan() and not any(grad.any() for grad in with_gradients(model, None, loss)[1:])


@pytest.mark.parametrize("name", ["llava", "idefics3"])
def test_embeddings_in_place_of_ids(name, device):
    stock, patched = stock_and_patched(name, device)
    batch = tiny_models.batch(name, device)
    batch["inputs_embeds"] = stock.get_input_embeddings()(batch.pop("input_ids")).detach()
    assert_same_step(stock, patched, batch)


@pytest.mark.parametrize("seconds", [[1.9999999999], torch.tensor([[2.0]])], ids=["list", "column"])
def test_loosely_typed_inputs(seconds):
    batch = batches.build("qwen2_5_vl", ROWS["only-video"], "cpu")
    batch |= {"second_per_grid_ts": seconds, "mm_token_type_ids": batch["mm_token_type_ids"].float()}
    assert_same_step(*stock_and_patched("qwen2_5_vl", "cpu"), batch)


def test_eager_attention_keeps_its_double_backward(device):
    batch, results = batches.build("qwen2_vl", ROWS["no-padding"], device), []
    for model in stock_and_patched("qwen2_vl", device, attn_implementation="eager"):
        weight = model.model.visual.blocks[0].attn.qkv.weight
        (grad,) = torch.autograd.grad(model(**batch, use_cache=False).loss, weight, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), weight))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-6)


@each_model
def test_packed_samples_do_not_see_one_another(name, device):
    stock, patched = versions(name, device)[:2]
    batch, lengths = batches.packed(stock, name, device)
    bounds = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    assert_same_training(name, device, batch, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
    other = batch | {"input_ids": batch["input_ids"].index_fill(1, bounds[:1].long(), 5)}
    first, second = (patched(**inputs, use_cache=False).logits[0].split(lengths) for inputs in (batch, other))
    assert [torch.allclose(a, b, atol=1e-5) for a, b in zip(first, second, strict=True)] == [
        False,
        True,
        True,
    ]


@each_model
@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_hidden_states_and_router_logits(name, device):
    """Under `skip_padding`, hidden states that need gradients keep the padding, and router logits do not."""
    batch = batches.build(name, ROWS["both-sides-and-a-hole"], device)
    routers = {"output_router_logits": True} if name in MOE else {}
    assert_same_training(name, device, batch, ("hidden_states",), output_hidden_states=True)
    assert_same_training(name, device, batch, ("router_logits",), **routers)


@pytest.mark.filterwarnings("ignore:torch_mmops runs this call")
def test_attention_weights_and_dropout_take_stocks_path(device):
    stock, patched = stock_and_patched(
        "qwen3_vl", device, text={"attention_dropout": 0.5}, attn_implementation="eager", skip_padding=True
    )
    batch = batches.build("qwen3_vl", ROWS["right-padding"], device)
    for is_training in False, True:
        outs = []
        for model in patched, stock:
            torch.manual_seed(0)
            outs.append(model.train(is_training)(**batch, output_attentions=not is_training, use_cache=False))
        assert_close((outs[0].logits, outs[0].attentions or ()), (outs[1].logits, outs[1].attentions or ()))


@each_model
def test_micro_batches_add_up_to_their_batch(name, device):
    stock, *_, patched = (model.train() for model in versions(name, device))
    batch = batches.build(name, ROWS["only-text"], device)
    count, whole = (batch["labels"][:, 1:] != -100).sum(), stock(**batch).loss
    parts = sum(
        patched(**{key: value[[row]] for key, value in batch.items()}, num_items_in_batch=count).loss
        for row in range(2)
    )
    assert_close(with_gradients(patched, parts, parts), with_gradients(stock, whole, whole))


@each_model
def test_what_runs(name, device):
    with OpNames() as seen:
        versions(name, device)[-1].train()(**batches.build(name, ROWS["right-padding"], device))
    ours = (
        "rotary rms_norm _class_losses unpad masked_select_rows mrope_positions patch_positions frame_offsets"
    )
    assert {f"mmops::{op}" for op in ours.split()} <= seen.names
    assert ("mmops::_experts" if name.endswith("moe") else "mmops::gated_activation") in seen.names
    assert (
        not {"aten::convolution", "aten::rsqrt", "aten::silu", "aten::neg", "aten::_log_softmax"} & seen.names
    )


def test_tuples_and_positional_arguments(device):
    stock, *_, patched = (model.train() for model in versions("qwen3_vl", device))
    batch = batches.build("qwen3_vl", ROWS["only-text"], device)

    def call(model):
        return model(
            batch["input_ids"], batch["attention_mask"], None, None, None, batch["labels"], return_dict=False
        )

    assert_close(call(patched)[0], call(stock)[0])
    ours, theirs = (
        m.get_decoder()(batch["input_ids"], batch["attention_mask"], return_dict=False)[0]
        for m in (patched, stock)
    )
    assert_close(ours[batch["attention_mask"].bool()], theirs[batch["attention_mask"].bool()])


def test_logits_come_back_outside_training(device):
    stock, *_, patched = (model.eval() for model in versions("qwen2_vl", device))
    batch = batches.build("qwen2_vl", ROWS["no-padding"], device)
    assert_close(patched(**batch).logits, stock(**batch).logits)


@each_model
def test_a_hundred_steps_follow_stocks_loss_curve(name, device):
    data, curves = (
        [batches.build(name, ROWS[rows], device) for rows in ("right-padding", "a-row-of-text")],
        [],
    )
    every_expert = {"num_experts_per_tok": 8, "moe_k": 8}  # so that rounding cannot tip a router
    for model in stock_and_patched(name, device, text={"num_hidden_layers": 2, **every_expert}, **BOTH):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=5e-4, eps=1e-5, fused=True), []
        for step in range(100):
            losses.append(model(**data[step % 2], use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses).detach())
    torch.testing.assert_close(curves[1], curves[0], rtol=0.01, atol=0)
    assert curves[0][-1] < curves[0][1] / 3


@pytest.mark.parametrize("name", tiny_models.GRIDDED)
def test_no_block_reads_the_offsets_that_its_tower_made(name, monkeypatch):
    tower, batch = stock_and_patched(name, "cpu")[1].model, tiny_models.batch(name, "cpu")
    tower = tower.vision_tower if name == ERNIE else tower.visual
    # The CPU's attention reads them. It is replaced after the patch, whose proofs need the real one.
    monkeypatch.setattr(kernels, "attend", lambda q, *_: q.transpose(1, 2))
    with OpNames() as seen:
        tower(batch["pixel_values"], batch["image_grid_thw"])
    assert "aten::_local_scalar_dense" not in seen.names


@pytest.mark.parametrize("name", QWEN)
@pytest.mark.parametrize("rows", ["right-padding", "only-video"])
def test_at_most_two_syncs(name, rows, cuda):
    model = stock_and_patched(name, cuda, torch.bfloat16, **BOTH)[1]
    batch = batches.build(name, ROWS[rows], cuda, torch.bfloat16)
    assert count_syncs(lambda: model.train()(**batch, use_cache=False).loss.backward()) == 2
    assert count_syncs(lambda: model.eval()(**prompt(batch))) == 1


REAL_TEXT = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "initializer_range": 0.02,
}


@each_model
def test_bfloat16_at_real_widths_is_as_near_float32_as_stock(name, cuda, monkeypatch):
    settings = copy.deepcopy(GRIDDED[name])
    settings["text_config"] |= REAL_TEXT | {
        "num_experts_per_tok": 8,
        "moe_k": 8,
    }  # rounding cannot tip a router
    settings["text_config"]["rope_parameters"]["mrope_section"] = [22, 22, 20]
    tower = settings["vision_config"]
    tower |= {
        "num_heads": 16,
        "intermediate_size": 3420,
        "hidden_size": 1152 if name == "qwen3_vl_moe" else 1280,
    }
    tower |= {"embed_dim": 1280, "hidden_size": 2048} if name == "qwen2_vl" else {"out_hidden_size": 2048}
    monkeypatch.setitem(GRIDDED, name, settings)
    stock = tiny_models.model(name, cuda, torch.bfloat16).train()
    exact, plain, skipping = copy.deepcopy(stock).float(), copy.deepcopy(stock), copy.deepcopy(stock)
    patch(plain), patch(skipping, **BOTH)
    batch = batches.build(
        name, [[30, image(24, 30), 200], [9, image(18, 12), image(8, 8), 70]], cuda, torch.bfloat16
    )

    def step(model):
        gradients = with_gradients(model, None, model(**batch, use_cache=False).loss)[1:]
        with torch.no_grad():
            out = model(**batch, use_cache=False, output_hidden_states=True)
        return out.hidden_states[-1][batch["attention_mask"].bool()].float(), torch.cat(
            [g.flatten().float() for g in gradients]
        )

    truth = step(exact)
    stocks, *ours = (
        [(a - b).norm() for a, b in zip(step(model), truth, strict=True)]
        for model in (stock, plain, skipping)
    )
    assert all(
        error <= 1.1 * allowed for errors in ours for error, allowed in zip(errors, stocks, strict=True)
    )
