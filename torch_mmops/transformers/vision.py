"""A vision tower's attention over all its images in one call, and its patch embedding as a matrix product."""

from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from torch_mmops.transformers import attention, probe, source, towers, twins
from torch_mmops.transformers.attention import Sequences
from torch_mmops.transformers.patches import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import own_class
from torch_mmops.transformers.wrappers import is_jit_tracing, is_traced

_WHAT = "attention within each image"
_IS_FLASH, _BLOCK_MASK = "is_flash_attention_requested", "generate_block_attention_mask"
_OF_PACKED_TEXT = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


def _attend_by_offsets(
    stock: Method, module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if not attention.is_sdpa(module.config):
        return stock(module, q, k, v, *args, **options)
    if v.requires_grad:  # attention saves it, and a view would keep the unturned q and k too
        v = v.transpose(1, 2).contiguous().transpose(1, 2)
    offsets = options["cu_seq_lens_q"]
    if attention.needs_static_shapes():
        longest = q.shape[2] if options["max_length_q"] is None else options["max_length_q"]
    else:  # "sdpa" ignores `max_length_q`, so a hook that changes the offsets leaves it stale
        longest = towers.longest_in(offsets) or int(offsets.diff().max())  # a sync, as in stock's loop
    sequences = Sequences(offsets.int(), longest, is_causal=False)
    return attention.attend(q, k, v, sequences, options), None


def _attention_forward(stock: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if attention.drops_out(module) or kwargs.get("attention_mask") is not None or is_jit_tracing():
        return type(module)._mmops_own_class.forward(module, *args, **kwargs)
    if attention.is_sdpa(module.config):  # which ignores them
        kwargs = {name: value for name, value in kwargs.items() if name not in _OF_PACKED_TEXT}
    return stock(module, *args, **kwargs)


@recipe
def in_one_call() -> Patch:
    """Stock loops over the images unless it has FlashAttention. So under "sdpa" it is told that it has."""
    calls: dict[str, Method] = {
        _IS_FLASH: lambda stock: lambda config: attention.is_sdpa(config) or stock(config),
        attention.REGISTRY: partial(attention.Registry, _attend_by_offsets),
    }
    return Patch(("vision",), {"forward": _attention_forward}, calls=calls)


@probe.proof()
def _prove_attention(module: Any) -> Patch:
    twin, names = twins.twin(module), source.method_parameters(own_class(module))
    width = next(part.in_features for part in twin.modules() if isinstance(part, twins.Projection))
    head = getattr(twin, "head_dim", None) or width // twin.num_heads
    offsets, tables = torch.tensor([0, 2, 7], dtype=torch.int32), tuple(twins.draw(2, 7, head))
    given = {"cu_seqlens": offsets, "max_seqlen": 5, "position_embeddings": tables}
    given = {name: value for name, value in given.items() if name in names}

    def output(*args: Any, **kwargs: Any) -> Tensor:
        out = twin(*args, **kwargs)
        return out[0] if isinstance(out, tuple) else out  # "sdpa" has no attention weights

    # Some take a batch of one, and some hand a mask on.
    for leading, mask in product(((7,), (1, 7)), ({}, {"attention_mask": None})):
        trial = partial(probe.observe, partial(output, **given, **mask), twins.draw(*leading, width))
        with suppress(RuntimeError, ValueError, IndexError, TypeError):
            trial()
            break
    return probe.choose(_WHAT, twin, [in_one_call()], [trial], probe.LOOSE)


def _block_mask(stock: Method, lengths: list[Any], tokens: Tensor) -> Sequences:
    return Sequences.of_lengths(lengths, tokens.device, is_causal=False)


def _masked_tower_forward(
    stack: tuple[str, str], stock: Method, tower: Any, /, *args: Any, **kwargs: Any
) -> Any:
    layers, name = tower.get_submodule(stack[0]), stack[1]
    is_served = not is_traced() and attention.is_sdpa(tower.config)
    is_served = is_served and attention.take_sequences(layers, name, is_causal=False)
    if is_served and not attention.shows_mask_to_a_hook(layers, name):
        return stock(tower, *args, **kwargs)
    return type(tower)._mmops_own_class.forward(tower, *args, **kwargs)


@recipe
def without_mask(stack: tuple[str, str]) -> Patch:
    """Pixtral's tower keeps its images apart by a mask of all their patches squared."""
    calls = {_BLOCK_MASK: lambda stock: partial(_block_mask, stock)}
    return Patch(("vision",), {"forward": partial(_masked_tower_forward, stack)}, calls=calls)


@probe.proof()
def _prove_masked_tower(tower: Any, stack: tuple[str, str]) -> Patch:
    twin, side = twins.twin(tower), tower.patch_size
    sizes = [(side, 2 * side), (2 * side, 2 * side)]
    trial = partial(probe.observe, lambda x: twin(x, sizes)[0], twins.draw(2, 3, 2 * side, 2 * side))
    parts = [getattr(layer, stack[1]) for layer in twin.get_submodule(stack[0])]
    with probe.patched((part, attention.over_sequences("vision")) for part in parts):
        return probe.choose(_WHAT, twin, [without_mask(stack)], [trial], probe.LOOSE)


def recognise_attention(module: nn.Module) -> Found:
    own = own_class(module)
    names = source.reach(own).names
    if _BLOCK_MASK in names:
        stack = attention.stack_of(module)
        yield module, _prove_masked_tower(module, stack)
        for layer in module.get_submodule(stack[0]).children():
            yield getattr(layer, stack[1]), attention.over_sequences("vision")
    elif attention.REGISTRY in names and "cu_seqlens" in source.method_parameters(own):
        if _IS_FLASH not in names:
            raise Unfit("it has no path for FlashAttention")
        yield module, _prove_attention(module)


def _embed_patches(stock: Method, conv: Any, /, input: Tensor) -> Tensor:
    """A convolution whose input is the size of its kernel is a matrix product."""
    is_unpadded = conv.padding == "valid" or (conv.padding != "same" and not any(conv.padding))
    if not (is_unpadded and input.shape[2:] == conv.kernel_size and max(conv.dilation) == conv.groups == 1):
        return stock(conv, input)
    # Not by its name in `F`: what a tool puts there is not meant for a convolution.
    out = torch._C._nn.linear(input.flatten(1), conv.weight.flatten(1), conv.bias)
    return out.view(*out.shape, *[1] * len(conv.kernel_size))


@recipe
def patch_embedding() -> Patch:
    return Patch(("vision",), {"forward": _embed_patches}, knows=("forward", "_conv_forward"))


def recognise_embedding(module: nn.Module) -> Found:
    """A tower that takes grids is given its images already cut into patches."""
    if towers.takes_grids(module):
        for part in module.modules():
            if own_class(part) in (nn.Conv2d, nn.Conv3d) and part.stride == part.kernel_size:
                yield part, patch_embedding()


def _as_rows(stock: Method, embeddings: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    out = stock(embeddings, *args, **kwargs)
    return out.contiguous() if isinstance(out, Tensor) and out.dim() == 3 else out


@recipe
def tokens_as_rows() -> Patch:
    """SigLIP's tokens are a transposed view of a convolution. Each residual sum would keep those strides."""
    return Patch(("vision",), {"forward": _as_rows})


def recognise_transposed_embedding(module: nn.Module) -> Found:
    """It needs no proof, since no value changes."""
    parts = map(twins.unwrapped, module.children())
    if any(isinstance(part, nn.Conv2d) and part.stride == part.kernel_size != (1, 1) for part in parts):
        names = source.reach(own_class(module)).names
        if {"flatten", "transpose"} <= names and "cls_token" not in names and "class_embedding" not in names:
            yield module, tokens_as_rows()
