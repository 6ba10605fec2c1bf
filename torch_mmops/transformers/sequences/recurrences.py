"""The patch that lets linear attention or a convolution take `Sequences` as its mask.

Such a module carries a state along a row, and has no notion of a sequence's start. So it is given each
sequence in a row of its own, and runs its own code, with `flash-linear-attention` if transformers has found
that.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.core import modules, source
from torch_mmops.transformers.core.patch import Method, Patch, recipe
from torch_mmops.transformers.core.subclasses import by_name, parameters_of
from torch_mmops.transformers.sequences.layout import Sequences

# What a collator of packed samples passes on for kernels that take one long row.
_OF_ONE_ROW = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"


def takes_a_mask(module: nn.Module) -> bool:
    return "attention_mask" in source.method_parameters(modules.own_class(module))


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """Groups neighbouring samples, so that padding each group to its longest at most doubles its tokens."""
    group: list[int] = []
    longest = total = 0
    for length in lengths:
        longest, total = max(longest, length), total + length
        if (len(group) + 1) * longest > 2 * total:
            yield group
            group, longest, total = [], length, length
        group.append(length)
    yield group


def _in_rows(call: Method, tokens: Tensor, is_token: Tensor, mask: Tensor | None) -> Tensor:
    """Puts `[T, H]` into the true places of a batch, and takes those places from the result of `call`."""
    return mm.masked_select_rows(call(mm.repad(tokens, is_token), mask), is_token, len(tokens))


def _forward(stock: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    named = by_name(module, args, kwargs)
    if not isinstance(sequences := named.get("attention_mask"), Sequences):
        return stock(module, *args, **kwargs)
    x, lengths = named[name := parameters_of(module)[0]], sequences.lengths or []

    def call(rows: Tensor, mask: Tensor | None) -> Tensor:
        unused = {key: None for key in _OF_ONE_ROW if key in named}
        return stock(module, **named | unused | {name: rows, "attention_mask": mask})

    if padding := sequences.padding:  # stock's own batch, and so stock's state in a cache
        return _in_rows(call, x[0], padding.is_computed.to(x.device), padding.mask.to(x.device))[None]
    if len(lengths) == len(x):
        return call(x, None)
    groups, outs = list(_batches(lengths)), []
    for group, tokens in zip(groups, x.flatten(0, 1).split(list(map(sum, groups))), strict=True):
        is_token = torch.arange(max(group), device="cpu") < torch.tensor(group, device="cpu")[:, None]
        outs.append(_in_rows(call, tokens, is_token.to(x.device, non_blocking=True), None))
    return torch.cat(outs).unflatten(0, x.shape[:2])


@recipe
def row_by_row() -> Patch:
    return Patch("skip_padding", wraps={"forward": _forward})
