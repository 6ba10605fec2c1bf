"""The patch that lets an attention module take `Sequences` as its mask, and when it may be given one."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.integrations import flash_attention
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch_mmops.transformers.core import guards, hooks, modules, source
from torch_mmops.transformers.core.patch import Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import by_name, is_in_force
from torch_mmops.transformers.sequences import caches, kernels
from torch_mmops.transformers.sequences.layout import Sequences

REGISTRY = "ALL_ATTENTION_FUNCTIONS"
NOT_SDPA = 'its attention is not "sdpa", or another tool has replaced that'
REPLACED = "another tool has replaced its attention or its mask function"


def _calls_torchs(function: Method | None) -> bool:
    """Whether it is transformers' "sdpa" on torch's own function, which context parallelism replaces."""
    is_torchs = F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    return is_torchs and function is sdpa_attention_forward


def is_sdpa(config: Any) -> bool:
    """Whether the config leaves the choice of a kernel to torch, and so to us."""
    return config._attn_implementation == "sdpa" and _calls_torchs(ALL_ATTENTION_FUNCTIONS["sdpa"])


def is_ordinary(config: Any) -> bool:
    """Whether the config names one of transformers' own attentions and masks.

    Another tool's may do anything.
    """
    name = config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    if function is flash_attention.flash_attention_forward:
        kernel = getattr(flash_attention, "_flash_attention_forward", None)
        is_plain = guards.is_stock(function) and guards.is_stock(kernel)
    else:
        is_plain = function in (None, flex_attention_forward) or _calls_torchs(function)
    return is_plain and guards.is_stock(ALL_MASK_ATTENTION_FUNCTIONS.get(name))


class Registry:
    """Stands in for transformers' registry of attention functions.

    Looking up a function `f` gives one that calls `wrapper(f, *args, **kwargs)`.
    """

    def __init__(self, wrapper: Method, stock: Any) -> None:
        self.wrapper, self.stock = wrapper, stock

    def get_interface(self, name: str, default: Method) -> Method:
        return partial(self.wrapper, self.stock.get_interface(name, default))

    def __getitem__(self, name: str) -> Method:
        return partial(self.wrapper, self.stock[name])


def _attend(
    stock: Method, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if isinstance(attention_mask, Sequences):
        if options.get("dropout"):
            raise Unfit("its attention has dropout")
        return kernels.attend(q, k, v, attention_mask, options), None
    # In decoding, each step has a new shape, for which the default kernel would be planned anew.
    is_decoding = attention_mask is None and q.shape[2] == 1 and not options.get("dropout")
    if is_decoding and _calls_torchs(stock) and q.dtype == v.dtype and kernels.fits_flash(q, v):
        return kernels.attend_one_token(q, k, v, options.get("scaling")), None
    return stock(module, q, k, v, attention_mask, **options)


def _forward(stock: Method, attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Puts a `caches.Prefill` in the place of a cache that is to be filled from sequences."""
    mask = by_name(attention, args, kwargs).get("attention_mask")
    if not isinstance(mask, Sequences):
        return stock(attention, *args, **kwargs)
    for name, value in kwargs.items():
        if isinstance(value, Cache):
            kwargs[name] = caches.Prefill(value, mask.slots)
    if args:
        args = tuple(caches.Prefill(arg, mask.slots) if isinstance(arg, Cache) else arg for arg in args)
    return stock(attention, *args, **kwargs)


@recipe
def over_sequences(kind: str, *needed_by: str) -> Patch:
    calls = {REGISTRY: partial(Registry, _attend)}
    return Patch(kind, wraps={"forward": _forward}, calls=calls, needed_by=needed_by)


def is_attention(module: nn.Module) -> bool:
    return REGISTRY in source.reach(modules.own_class(module)).names


def drops_out(attention: Any) -> bool:
    state = attention.__dict__
    rate = state.get("attention_dropout") or state.get("dropout")
    return attention.training and isinstance(rate, float) and rate > 0


def stack_of(model: nn.Module) -> tuple[str, str]:
    """Returns the path of a model's list of layers, and the name of the attention in each layer."""

    def names_in(layer: nn.Module) -> list[str]:
        parts = modules.children(modules.unwrapped(layer))
        return [name for name, part in parts.items() if is_attention(modules.unwrapped(part))]

    lists = {path: part for path, part in model.named_modules() if isinstance(part, nn.ModuleList)}
    stacks = {(path, name) for path, layers in lists.items() for layer in layers for name in names_in(layer)}
    if len(stacks) != 1:
        raise Unfit("its layers do not each have one attention from transformers' registry")
    (stack,) = stacks
    if not all(map(names_in, lists[stack[0]])):
        raise Unfit("some of its layers have no attention")
    if set(filter(is_attention, model.modules())) - set(in_stack(model, stack)):
        raise Unfit("it has attention outside its layers")
    return stack


def in_stack(model: nn.Module, stack: tuple[str, str]) -> list[Any]:
    """Returns the attention of each layer, without its wrappers. A layer that has none gives None."""
    layers = [
        layer for outer in model.get_submodule(stack[0]).children() for layer in modules.all_unwrapped(outer)
    ]
    parts = [layer._modules.get(stack[1]) for layer in layers]
    return [
        found for part in parts for found in (modules.all_unwrapped(part) if part is not None else [None])
    ]


def obstacle(attentions: Iterable[Any], is_causal: bool) -> str | None:
    """Returns the reason why one of these attention modules cannot take `Sequences` now, if there is one."""
    for module in attentions:
        if not is_in_force(module, over_sequences):
            return "an attention is not patched, or its code has changed: call `patch` again"
        state = module.__dict__
        if state.get("sliding_window") is not None or getattr(module, "is_causal", True) != is_causal:
            return "an attention has a window, or its causality has been changed"
        if drops_out(module):
            return "its attention has dropout: set `attention_dropout` to 0"
    return None


def hook_that_sees_the_mask(model: nn.Module, stack: tuple[str, str]) -> str | None:
    """Returns the reason to keep stock's mask if a user's hook is on a layer or on its attention."""
    parts = [*model.get_submodule(stack[0]).children()]
    for part in parts:  # the list grows as the loop finds more
        if modules.is_wrapper(part):
            parts += part.children()
        elif (attention := part._modules.get(stack[1])) is not None:
            parts.append(attention)
    return f"{hook} would see its mask: remove the hook" if (hook := hooks.first_users_hook(parts)) else None
