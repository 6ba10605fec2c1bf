import torch
import torch.nn.functional as F

import torch_mmops as mm

from table.entry import FLOATS, Entry

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
}
CLASSES = 13


def wider(m):
    return torch.float32 if m.dtype in FLOATS[:2] else None


def width(m):
    return m.row[-1] if m.row else 3


def last_dim(m, *leading, factor=1):
    """Rows, or a vector each if they are scalars."""
    return m.data(*leading, *m.row[:-1], factor * width(m))


def rotary_reference(x, cos, sin, interleaved=False):
    head, tail = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    pairs = head.unflatten(-1, (cos.shape[-1] // 2, 2) if interleaved else (2, cos.shape[-1] // 2))
    a, b = pairs.unbind(-1 if interleaved else -2)
    return torch.cat(
        [head * cos + torch.stack([-b, a], -1 if interleaved else -2).flatten(-2) * sin, tail], -1
    )


def rotary(interleaved, partial, dtype):
    def sample(m):
        x = last_dim(m, m.n, 5, factor=2)
        shape = m.n, *[1] * (x.dim() - 2), 2 * (width(m) // 2 if partial else width(m))
        return x, m.data(*shape, dtype=dtype(m)), m.data(*shape, dtype=dtype(m)), interleaved

    return sample


def norm_reference(x, weight=None, eps=1e-6, offset=0.0):
    normal = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normal if weight is None else normal * (offset + weight)


def layer_norm_reference(x, weight=None, bias=None, eps=1e-5):
    normal = norm_reference(x - x.mean(-1, keepdim=True), weight, eps)
    return normal if bias is None else normal + bias


def adding(reference):
    return lambda x, residual, *args: (reference(x + residual, *args), x + residual)


def summands(m):
    """Multiples of 1/16, whose sum needs no rounding."""
    rows = last_dim(m, m.n), last_dim(m, m.n)
    for tensor in rows:
        own = tensor[..., :1] if m.layout == "expanded" else tensor
        own.copy_((own * 16).round().clamp(-64, 64) / 16)
    return rows


def gate_reference(gate, up=None, activation="silu"):
    gate, up = gate.unflatten(-1, (2, gate.shape[-1] // 2)).unbind(-2) if up is None else (gate, up)
    return ACTIVATIONS[activation](gate) * up


def linear_reference(gate, up, weight, bias=None, activation="silu"):
    return F.linear(gate_reference(gate, up, activation), weight, bias)


def gated_linear(are_halves, activation):
    def sample(m):
        gate = last_dim(m, m.n, factor=1 + are_halves)
        weight = m.place(m.data(5, width(m)).cpu() * max(width(m), 1) ** -0.5)
        return (
            gate,
            None if are_halves else last_dim(m, m.n),
            weight,
            m.data(5) if are_halves else None,
            activation,
        )

    return sample


def loss_reference(input, weight, target, bias=None, reduction="mean", ignore_index=-100, softcap=None):
    logits = F.linear(input, weight, bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = F.cross_entropy(
        logits.view(-1, len(weight)), target.flatten().long(), reduction=reduction, ignore_index=ignore_index
    )
    return loss.view(target.shape) if reduction == "none" else loss


def loss(biased, reduction, softcap):
    def sample(m):
        input = last_dim(m, m.n)
        # Logits of about 1, whatever the width, since they are rounded to the dtype.
        weight = m.place(m.data(CLASSES, width(m)).cpu() / max(width(m), 1) ** 0.5)
        return (
            input,
            weight,
            m.ints(-1, CLASSES, *input.shape[:-1]),
            m.data(CLASSES) if biased else None,
            reduction,
            -1,
            softcap,
        )

    return sample


def computes(function, sample, reference, variant, **options):
    return Entry(function, sample, reference, variant, FLOATS, sums=True, is_linear=False, **options)


ENTRIES = [
    computes(mm.rotary, rotary(False, False, lambda m: None), rotary_reference, "halves"),
    computes(mm.rotary, rotary(True, True, wider), rotary_reference, "interleaved-partial"),
    computes(mm.rms_norm, lambda m: (last_dim(m, m.n), m.data(width(m))), norm_reference, "weight"),
    computes(
        mm.rms_norm,
        lambda m: (last_dim(m, m.n), m.data(width(m), dtype=wider(m)), 0.5, 1.0),
        norm_reference,
        "offset",
    ),
    computes(mm.rms_norm, lambda m: (last_dim(m, m.n),), norm_reference, "bare"),
    computes(
        mm.layer_norm,
        lambda m: (last_dim(m, m.n), m.data(width(m)), m.data(width(m), dtype=wider(m)), 0.01),
        layer_norm_reference,
        "affine",
    ),
    computes(mm.layer_norm, lambda m: (last_dim(m, m.n), None, None, 0.5), layer_norm_reference, "bare"),
    computes(
        mm.add_rms_norm,
        lambda m: (*summands(m), m.data(width(m)), 0.01, 1.0),
        adding(norm_reference),
        "offset",
    ),
    computes(
        mm.add_layer_norm,
        lambda m: (*summands(m), m.data(width(m), dtype=wider(m)), m.data(width(m)), 0.01),
        adding(layer_norm_reference),
        "affine",
    ),
    computes(mm.gated_activation, lambda m: (last_dim(m, m.n), last_dim(m, m.n)), gate_reference, "silu"),
    computes(
        mm.gated_activation,
        lambda m: (last_dim(m, m.n, factor=2), None, "gelu_tanh"),
        gate_reference,
        "halves",
    ),
    computes(mm.gated_linear, gated_linear(False, "silu"), linear_reference, "silu", multiplies=True),
    computes(mm.gated_linear, gated_linear(True, "gelu"), linear_reference, "halves-biased", multiplies=True),
    computes(mm.linear_cross_entropy, loss(False, "mean", None), loss_reference, "mean", multiplies=True),
    computes(
        mm.linear_cross_entropy, loss(True, "none", 2.0), loss_reference, "biased-capped", multiplies=True
    ),
]
