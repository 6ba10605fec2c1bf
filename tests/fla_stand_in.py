"""flash-linear-attention's two variable-length kernels on the CPU, with no sync.

As the real ones do, they go by the list of chunks. A token that is not in exactly one chunk gets NaN.
"""

import sys
import threading
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from torch_mmops.transformers.sequences import fla


def places_of(tokens, cu_seqlens, chunk_indices):
    """Each token's place in its sequence, and a factor that is NaN where the chunks are wrong."""
    owners, numbers = chunk_indices.T[..., None]
    places = torch.arange(tokens) - cu_seqlens[owners]
    is_inside = (places // 64 == numbers) & (places < cu_seqlens.diff()[owners])
    is_right = (is_inside.sum(0) == 1) & is_inside.any(1).all()
    return (places * is_inside).sum(0), torch.where(is_right, 1, torch.nan)


def causal_conv1d(x, weight, bias, activation, **layout):
    assert bias is None and activation == "silu"
    places, factors = places_of(x.shape[1], **layout)
    taps = (x.roll(back, 1).where(places[:, None] >= back, 0) * weight[:, -1 - back] for back in range(4))
    return F.silu(sum(taps)) * factors[:, None], None


def chunk_gated_delta_rule(q, k, v, g, beta, output_final_state, use_qk_l2norm_in_kernel, **layout):
    """It solves one triangular system for the whole row."""
    assert use_qk_l2norm_in_kernel and not output_final_state
    places, factors = places_of(q.shape[1], **layout)
    q, k, v, g, beta = (x[0].transpose(0, 1) for x in (q, k, v, g.double(), beta[..., None]))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(len(v) // len(k), 0) for x in (q, k))  # newer releases leave that to it
    back = torch.arange(len(places))[:, None] - torch.arange(len(places))
    logs = g.cumsum(1)[..., None] - g.cumsum(1)[:, None]
    decays = logs.where((back >= 0) & (back <= places[:, None]), -torch.inf).exp().float()
    written = torch.linalg.solve_triangular(
        beta * k @ k.mT * decays, beta * v, upper=False, unitriangular=True
    )
    out = (q @ k.mT * decays) @ written * q.shape[-1] ** -0.5
    return (out * factors[:, None]).transpose(0, 1)[None], None


def install(monkeypatch):
    kernels = SimpleNamespace(causal_conv1d=causal_conv1d, chunk_gated_delta_rule=chunk_gated_delta_rule)
    for name in "fla.modules.causal_conv1d", "fla.ops.gated_delta_rule":
        monkeypatch.setitem(sys.modules, name, kernels)
    monkeypatch.setattr(fla, "_is_installed", lambda: True)
    # As on a GPU, they do not serve a twin, whose probe has a thread of its own.
    monkeypatch.setattr(fla, "serves", lambda x: threading.current_thread() is threading.main_thread())
