"""Calling the variable-length kernels of `flash-linear-attention`, which is an optional dependency."""

import importlib
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

from torch_mmops.transformers.sequences.layout import Sequences

_OLDEST = "0.6.2"
WANTED = f"flash-linear-attention>={_OLDEST}"
ACTIVATIONS = None, "silu", "swish"
"""Those that its convolution has."""

_CHUNK = 64  # the tokens that both kernels take at a time
MOST_IN_A_GRAPH = _CHUNK - 1
"""The most sequences that `for_a_graph` takes."""


@cache
def _is_installed() -> bool:
    try:
        importlib.import_module("fla.ops.gated_delta_rule")
        return Version(importlib.import_module("fla").__version__) >= Version(_OLDEST)
    except Exception:  # transformers, too, does without a copy that fails to load
        return False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_installed() -> bool:
    return _is_installed()


def serves(x: Tensor) -> bool:
    return x.is_cuda and x.dtype != torch.float64 and is_installed()


def _layout(sequences: Sequences, device: torch.device) -> dict[str, Tensor]:
    """Returns the offsets, and each chunk's sequence and number. To list those, the library would sync."""
    if (chunks := sequences.chunks) is None:
        lengths = enumerate(sequences.lengths or ())
        listed = [(s, number) for s, length in lengths for number in range(-(-length // _CHUNK))]
        chunks = torch.tensor(listed, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
    return {"cu_seqlens": sequences.offsets.to(device), "chunk_indices": chunks}


def for_a_graph(row: Tensor, sequences: Sequences) -> tuple[Tensor, Sequences]:
    """Returns a row of `[1, T, width]` with a few more tokens, and sequences that cover all of it.

    The kernels' grids follow the number of chunks, which a graph freezes. So the filler becomes a sequence,
    and the new tokens are cut into as many more as it takes to bring that number to its upper bound.
    """
    tokens, spare = row.shape[1], len(sequences.offsets)
    count = -(-tokens // _CHUNK) + spare
    numbers = torch.arange(count, dtype=torch.int32, device=row.device)

    def chunks_in(offsets: Tensor) -> Tensor:
        return (offsets.diff() + (_CHUNK - 1)) // _CHUNK

    offsets = F.pad(sequences.offsets, (0, 1), value=tokens)
    missing, steps = count - chunks_in(offsets).sum(), numbers[1 : spare + 1]
    offsets = torch.cat([offsets, tokens + steps.masked_fill(steps >= missing, spare)])
    firsts = F.pad(chunks_in(offsets).cumsum(0, dtype=torch.int32), (1, 0))
    owners = torch.searchsorted(firsts[1:], numbers, right=True, out_int32=True)
    chunks = torch.stack([owners, numbers - firsts.index_select(0, owners)], 1)
    return F.pad(row, (0, 0, 0, spare)), sequences._replace(offsets=offsets, chunks=chunks)


def convolve(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, sequences: Sequences
) -> Tensor:
    """Returns the causal convolution of each channel of `[T, channels]`, within each sequence."""
    from fla.modules.causal_conv1d import causal_conv1d  # type: ignore[import-not-found]

    layout = _layout(sequences, tokens.device)
    return causal_conv1d(tokens[None], weight, bias, activation=activation, **layout)[0].squeeze(0)


def delta_rule(tokens: list[Tensor], sequences: Sequences, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Returns the gated delta rule within each sequence, and their last states.

    Args:
        tokens: q, k, v, g and beta, each `[T, heads, ...]`.
        sequences: over those tokens.
        options: as transformers passes them. They may hold any keyword of the model's call.
    """
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # type: ignore[import-not-found]

    known = {name: options.get(name, False) for name in ("output_final_state", "use_qk_l2norm_in_kernel")}
    layout = _layout(sequences, tokens[0].device)
    out, states = chunk_gated_delta_rule(*(tensor[None] for tensor in tokens), **known, **layout)
    return out.squeeze(0), states
