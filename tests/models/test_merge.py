"""The merge of features into the text's embeddings: its counts, its faults and its syncs."""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_mmops
from torch_mmops.transformers import patch

import tiny_models
from every_type.census import SYNCS
from helpers import OpNames, count_syncs, no_sync
from tiny_models import (
    IMAGE,
    NAMES,
    assert_same_step,
    generate,
    is_lenient,
    stock_and_patched,
    with_spare_features,
)

IDEFICS = "idefics3", "smolvlm"


def miscounted(batch, surplus):
    """With one placeholder too many, or one too few."""
    ids = batch["input_ids"].clone()
    ids[0, -2 if surplus else 11] = IMAGE if surplus else 3
    return batch | {"input_ids": ids}


@pytest.mark.parametrize("surplus", [True, False], ids=["more-tokens", "fewer-tokens"])
@pytest.mark.parametrize("name", NAMES)
def test_a_count_mismatch_fails_its_own_request_only(name, surplus, device):
    stock, patched = stock_and_patched(name, device)
    batch = tiny_models.batch(name, device, video=False)
    bad = miscounted(batch, surplus)
    if name == "idefics3" and is_lenient(name) and not surplus:
        assert torch.equal(generate(patched, bad), generate(stock, bad))
        return
    with pytest.raises(IndexError, match="mmops::"):
        generate(patched, bad)
    assert torch.equal(generate(patched, batch), generate(stock, batch))
    with pytest.raises(IndexError, match="mmops::"):
        patched(**bad)
        torch_mmops.check_errors()


def test_a_mismatch_names_both_counts(device):
    with pytest.raises(IndexError, match=r"do not match their placeholder tokens.* 33 true entries, but 32"):
        generate(stock_and_patched("llava", device)[1], miscounted(tiny_models.batch("llava", device), True))


def test_forward_polls_for_its_fault(cuda):
    model, batch = stock_and_patched("llava", cuda)[1], tiny_models.batch("llava", cuda)
    model.model.language_model.register_forward_hook(lambda *_: torch.cuda.synchronize())  # the GPU keeps up
    with pytest.raises(IndexError, match="do not match their placeholder tokens"):
        model(**miscounted(batch, True))
    assert model(**batch).loss.isfinite()


def test_only_a_fault_of_the_merge_is_blamed_on_the_features(device):
    model, batch = stock_and_patched("llava", device)[1], tiny_models.batch("llava", device)

    def misuse(_, args, output):
        torch_mmops.gather_rows(torch.ones(2, 1, device=device), torch.tensor([2], device=device))
        torch_mmops.check_errors()

    model.model.language_model.register_forward_hook(misuse)
    with pytest.raises(IndexError, match=r"^mmops::gather_rows"):
        model(**batch)


@pytest.mark.parametrize("name", IDEFICS)
def test_features_may_be_left_over(name, device):
    stock, patched = stock_and_patched(name, device)
    if not is_lenient(name):
        pytest.skip("this transformers counts them")
    assert_same_step(stock, patched, with_spare_features(name, device))


@pytest.mark.parametrize("name", ["qwen3_vl", "llava", "idefics3", "smolvlm", "internvl"])
def test_the_merge_alone_makes_no_sync(name, device):
    """The tower and the language model's masks have syncs of their own, so they are taken out."""
    model = tiny_models.model(name, device, torch.bfloat16).model
    patch(model, only="merge")  # another patch of its forward would stand back for the override below
    batch = tiny_models.batch(name, device, torch.bfloat16, video=False)
    images = {key: value for key, value in batch.items() if key in ("pixel_values", "image_grid_thw")}
    features = model.get_image_features(**images, return_dict=True)
    model.get_image_features = lambda *args, **kwargs: features
    rows, length = batch["input_ids"].shape
    positions = torch.arange(length, device=device).expand(rows, -1)
    mask = torch.ones(rows, 1, length, length, dtype=torch.bool, device=device).tril()
    with no_sync() if mask.is_cuda else nullcontext(), OpNames() as seen:
        out = model(batch["input_ids"], attention_mask=mask, position_ids=positions, **images)
        out.last_hidden_state.sum().backward()
    assert {"mmops::masked_scatter_rows", "mmops::combine"} & seen.names
    assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_scatter"} & seen.names
    assert model.get_input_embeddings().weight.grad.any()


class Reads(TorchDispatchMode):
    """Counts the ops that would read a tensor's values on the host."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        is_masked = name.startswith("index") and any(
            getattr(leaf, "dtype", None) == torch.bool for leaf in tree_leaves(args[1:])
        )
        self.count += is_masked or name in (*SYNCS, "equal", "is_nonzero")
        return op(*args, **(kwargs or {}))

    def profile(self, frame, event, function):
        """`tolist` runs no op."""
        self.count += event == "c_call" and function.__name__ == "tolist"


def count_reads(call):
    """As `count_syncs`, for the CPU."""
    with Reads() as reads:
        before = sys.getprofile()
        sys.setprofile(reads.profile)
        try:
            call()
        finally:
            sys.setprofile(before)
    return reads.count


@pytest.mark.parametrize("name", ["llava", *IDEFICS, "internvl"])
def test_the_merge_makes_no_sync_under_the_whole_patch(name, device):
    """Its syncs are those of a step with images, less those of the tower and of a step without images."""
    batch = tiny_models.batch(name, device, torch.bfloat16)
    pixels = batch.pop("pixel_values")

    def syncs_of_the_merge(**options):
        model = tiny_models.model(name, device, torch.bfloat16).train()
        patch(model, **options)

        def step(**images):
            model(**batch, **images, use_cache=False).loss.backward()

        def tower():
            features = model.model.get_image_features(pixels, return_dict=True).pooler_output
            torch.cat(list(features)).sum().backward()

        step(pixel_values=pixels)  # a first call may do more
        count = count_syncs if device == "cuda" else count_reads
        return count(lambda: step(pixel_values=pixels)) - count(tower) - count(step)

    assert syncs_of_the_merge() == 0
    assert syncs_of_the_merge(skip=["merge"]) > 0
