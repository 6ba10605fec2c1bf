"""The layer ops on the inputs that break other implementations, and at the widths of real models."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import torch_mmops as mm
from torch_mmops._plain.layers import ACTIVATIONS

from helpers import OpNames, assert_same_bits, fault_of, message_of, on_threads
from rounding import assert_rounds_once, each_tuned, with_gradients
from table.entry import with_grad
from table.heads import loss_reference
from table.layers import gate_reference, norm_reference, rotary_reference


def test_partial_rotary(device):
    x, zeros = torch.arange(1.0, 6, device=device), torch.zeros(2, device=device)
    assert mm.rotary(x, zeros, zeros + 1).tolist() == [-2, 1, 3, 4, 5]
    assert mm.rotary(x, zeros[:0], zeros[:0]).tolist() == x.tolist()


@each_tuned
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("width", "turned"), [(14, 6), (72, 72), (80, 80), (96, 96), (128, 128), (128, 32), (256, 64)]
)
def test_rotary_on_a_fused_projection(device, dtype, interleaved, width, turned):
    """Every entry of the tables differs: between halves, and between rows unless they broadcast."""
    qkv = torch.randn(2, 9, 3, 6, width, device=device, dtype=dtype)
    for x in qkv[:, :, 1].transpose(1, 2), qkv[:, :, :2].permute(0, 2, 3, 1, 4):
        for rows, table_dtype in (2, dtype), (1, torch.float32):
            cos, sin = torch.randn(2, rows, *[1] * (x.dim() - 3), 9, turned, device=device, dtype=table_dtype)
            assert_rounds_once(mm.rotary, rotary_reference, x, cos, sin, interleaved)
        assert mm.rotary(x, cos, sin).stride() == torch.empty_like(x).stride()


@each_tuned
@pytest.mark.parametrize(
    ("rows", "width"),
    [(5000, 64), (700, 128), (1300, 1280), (600, 2048), (9, 5120), (3, 16384), (3, 40_000), (2500, 77)],
)
def test_rms_norm_at_real_widths(device, dtype, rows, width):
    x, weight = torch.randn(rows, width, device=device, dtype=dtype), torch.randn(width, device=device)
    assert_rounds_once(mm.rms_norm, norm_reference, x, weight.to(dtype))
    assert_rounds_once(mm.rms_norm, norm_reference, x, weight, 1e-5, 1.0)


def test_rms_norm_of_large_and_zero_rows(device):
    x = torch.tensor([[300.0], [0]], device=device, dtype=torch.float16).repeat(1, 64)
    out, *grads = with_gradients(mm.rms_norm, (x, torch.ones_like(x[0])))
    assert out.tolist() == [[1] * 64, [0] * 64]
    assert all(grad.isfinite().all() for grad in grads)


def test_a_weights_gradient_does_not_depend_on_the_threads():
    args, grads = (torch.randn(3000, 96), torch.randn(96)), []
    for threads in 1, 2, 3:
        with on_threads(threads):
            grads.append(with_gradients(mm.rms_norm, args)[2])
    assert_same_bits(grads[0], grads[1]), assert_same_bits(grads[0], grads[2])


@each_tuned
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(device, dtype, activation):
    for width in 64, 3420:
        both = 3 * torch.randn(5, 2 * width, device=device, dtype=dtype)
        assert_rounds_once(mm.gated_activation, gate_reference, both, None, activation)
        assert_rounds_once(
            mm.gated_activation, gate_reference, *(half.clone() for half in both.chunk(2, -1)), activation
        )
    args = with_grad((torch.randn(2, 6, device=device, dtype=torch.float64),))
    assert torch.autograd.gradgradcheck(
        lambda x: mm.gated_activation(x, None, activation), args, check_fwd_over_rev=True
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_saturated_gate(device, activation):
    gate = torch.tensor([-100, 100, -torch.inf, torch.nan, 0], device=device, dtype=torch.float16)
    args = gate, torch.full_like(gate, 2), activation
    torch.testing.assert_close(
        with_gradients(mm.gated_activation, args), with_gradients(gate_reference, args), equal_nan=True
    )


def test_a_gate_saves_only_its_inputs(device):
    args, saved = with_grad(tuple(torch.randn(2, 3, 8, device=device))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda _: None):
        mm.gated_activation(*args)
    assert saved == [arg.data_ptr() for arg in args]


def head(device, dtype, rows=40, width=32, classes=1003):
    x, weight = (
        torch.randn(rows, width, device=device),
        torch.randn(classes, width, device=device) / width**0.5,
    )
    target = torch.randint(classes, (rows,), device=device)
    target[::5], target[-1] = -100, classes - 1
    return x.to(dtype), weight.to(dtype), target


@each_tuned
@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_scales_row_by_row(device, dtype, reduction, softcap):
    x, weight, target = head(device, dtype, classes=9001)
    bias = torch.randn_like(weight[:, 0])
    assert_rounds_once(
        mm.linear_cross_entropy,
        loss_reference,
        x,
        weight,
        target,
        bias,
        reduction,
        -100,
        softcap,
        roundings=4,
    )


def test_a_loss_in_several_blocks_of_classes(device):
    """The logits pass the size of a block. A second backward, and one with none of them kept, agree."""
    x, weight, target = head(device, torch.float32, rows=700, width=8, classes=100_003)
    x, weight = with_grad((x, weight))
    loss, stock = (
        mm.linear_cross_entropy(x, weight, target, None, "sum"),
        loss_reference(x, weight, target, None, "sum"),
    )
    unkept = torch.ops.mmops._class_losses(x, weight, None, target, -100, 0.0, False)[0].sum()
    expected = stock, *torch.autograd.grad(stock, [x, weight])
    for total in loss, loss, unkept:
        torch.testing.assert_close(
            (total, *torch.autograd.grad(total, [x, weight], retain_graph=True)),
            expected,
            rtol=1e-4,
            atol=1e-4,
        )


@pytest.mark.parametrize("rows", [0, 3])
def test_a_mean_of_nothing(device, rows):
    x, weight, _ = head(device, torch.float32)
    loss, *grads = with_gradients(
        mm.linear_cross_entropy, (x[:rows], weight, torch.full((rows,), -100, device=device), weight[:, 0])
    )
    assert loss.isnan() and not any(grad.any() for grad in grads)


def test_logits_of_minus_infinity(device):
    x, weight, target = head(device, torch.float32)
    bias = torch.zeros_like(weight[:, 0]).masked_fill(torch.arange(1003, device=device) < 900, -torch.inf)
    args = x, weight, target.clamp(min=900), bias
    torch.testing.assert_close(
        with_gradients(mm.linear_cross_entropy, args), with_gradients(loss_reference, args)
    )


def test_small_gradients_survive_until_the_scale_arrives(device):
    x, weight, target = head(device, torch.float16, rows=8192, width=8, classes=300)
    scale = torch.tensor(2.0**14, device=device)
    got = with_gradients(mm.linear_cross_entropy, (x, weight, target), scale)
    want = with_gradients(loss_reference, (x.double(), weight.double(), target), scale)
    assert all((a - b).norm() < 2e-3 * b.norm() for a, b in zip(got, want, strict=True))


def test_a_tied_head(device):
    _, weight, target = head(device, torch.float32)
    ids = target.clamp(min=0).flip(0)
    ours, stock = (
        with_gradients(lambda w, f=f: f(F.embedding(ids, w), w, target), (weight,))
        for f in (mm.linear_cross_entropy, loss_reference)
    )
    torch.testing.assert_close(ours, stock)


@pytest.mark.caching_allocator
def test_more_than_2_31_logits_in_bounded_memory(cuda):
    x, weight, target = head(cuda, torch.bfloat16, rows=16_000, width=64, classes=151_936)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    losses, x_grad, _ = with_gradients(mm.linear_cross_entropy, (x, weight, target, None, "none"))
    assert torch.cuda.max_memory_allocated() - before < 2e9
    expected = with_gradients(loss_reference, (x[-9:].float(), weight.float(), target[-9:], None, "none"))
    torch.testing.assert_close((losses[-9:], x_grad[-9:].float()), expected[:2], rtol=0.02, atol=0.02)


@pytest.mark.parametrize("bad", [-1, 1003])
def test_a_target_out_of_range_is_a_fault(device, bad):
    x, weight, target = head(device, torch.float32)
    target[1] = bad
    assert (
        fault_of(mm.linear_cross_entropy, x, weight, target)
        == f"mmops::linear_cross_entropy: index {bad} is out of range for size 1003"
    )
    jvp = torch.func.jvp, lambda x: mm.linear_cross_entropy(x, weight, target), (x,), (x,)
    assert f"index {bad} is out of range" in fault_of(*jvp)


@pytest.mark.parametrize("ignore_index", [2**40, 2**32 + 3, -(2**63)])
def test_an_ignore_index_past_int32_ignores_no_row(ignore_index, device):
    x, weight, target = head(device, torch.float32)
    target = target.abs() % 5
    torch.testing.assert_close(
        with_gradients(mm.linear_cross_entropy, (x, weight, target.int(), None, "mean", ignore_index)),
        with_gradients(loss_reference, (x, weight, target)),
    )


@pytest.mark.parametrize(("dtype", "exponent"), [(torch.float32, 63), (torch.float64, 511)], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_softcap_is_right_or_refused(dtype, exponent, sign, device):
    x, weight, target = head(device, dtype)
    options, softcap = (target, None, "mean", -100), 2.0 ** (sign * exponent)
    torch.testing.assert_close(
        with_gradients(mm.linear_cross_entropy, (x, weight, *options, softcap)),
        with_gradients(loss_reference, (x.double(), weight.double(), *options, softcap)),
        check_dtype=False,
        rtol=1e-4,
        atol=1e-5,
    )
    for wrong in softcap * 2.0**sign, torch.inf, torch.nan:
        assert "expected softcap to be" in message_of(mm.linear_cross_entropy, x, weight, *options, wrong)


def test_an_eps_is_right_or_refused(device):
    x, limits = torch.zeros(2, 8, device=device), torch.finfo(torch.float32)
    x[1] = 3
    for eps in limits.tiny, limits.max:
        assert_rounds_once(mm.rms_norm, norm_reference, x, x[1] / 16, eps)
    for eps in 1e-50, 1e39, -1.0, torch.nan:
        assert "expected eps to be 0, or from" in message_of(mm.rms_norm, x, None, eps)
    assert not mm.rms_norm(x.double(), None, 1e-50)[0].any()
    for offset in 1e39, torch.nan:
        assert "expected offset to be within" in message_of(mm.rms_norm, x, x[1], 1e-6, offset)


def test_errors():
    x, target = torch.ones(3, 4), torch.zeros(3).long()
    for expected, call in {
        "rotary: expected cos to have an even number of channels": lambda: mm.rotary(x, x[:, :3], x[:, :3]),
        "and no more than x has, but they have shapes [3, 4] and [3, 2]": lambda: mm.rotary(x[:, :2], x, x),
        "rotary: expected cos to broadcast against x": lambda: mm.rotary(x[:1], x, x),
        "rotary: expected sin to have shape [3, 4]": lambda: mm.rotary(x, x, x[:1]),
        "rotary: expected cos to have the dtype of x, Half, or float32": lambda: mm.rotary(
            x.half(), x.double(), x.double()
        ),
        "rms_norm: expected x to be float16, bfloat16, float32 or float64": lambda: mm.rms_norm(x.int()),
        "rms_norm: expected weight to have shape [4]": lambda: mm.rms_norm(x, x[:, 0]),
        "expected gate to have an even last dimension": lambda: mm.gated_activation(x.T),
        "expected up to have shape [3, 4]": lambda: mm.gated_activation(x, x[0]),
        "one of [silu, gelu, gelu_tanh, quick_gelu, sigmoid], but it is 'relu'": lambda: mm.gated_activation(
            x, x, "relu"
        ),
        "expected linear_weight to have rows of shape [4]": lambda: mm.linear_cross_entropy(x, x.T, target),
        "expected linear_weight to have at least one class": lambda: mm.linear_cross_entropy(
            x, x[:0], target
        ),
        "expected target to have shape [3]": lambda: mm.linear_cross_entropy(x, x, target[:2]),
        "expected reduction to be 'mean', 'sum' or 'none'": lambda: mm.linear_cross_entropy(
            x, x, target, reduction="max"
        ),
        "expected softcap to be positive": lambda: mm.linear_cross_entropy(x, x, target, softcap=0.0),
    }.items():
        assert expected in message_of(call)


def test_each_backward_is_one_op(device):
    x = torch.randn(5, 16, dtype=torch.bfloat16, device=device)
    for function, args in (
        (lambda q: mm.rotary(q, x.cos(), x.sin()), [x]),
        (mm.rms_norm, [x, x[0]]),
        (mm.gated_activation, [x, x]),
        (mm.gated_activation, [x]),
        (lambda logits: mm.segment_softmax(logits, torch.tensor([0, 2, 5], device=device)), [x]),
    ):
        out = function(*(args := with_grad(args)))
        upstream = torch.ones_like(out)
        with OpNames() as seen:
            torch.autograd.grad(out, args, upstream)
        assert [name.split("::")[0] for name in seen.counts.elements() if name != "aten::detach"] == ["mmops"]


HEADS = {
    "loss": lambda x, weight: mm.linear_cross_entropy(x, weight, x.argmax(1) % 3),
    "log_probs": lambda x, weight: sum(mm.linear_log_probs(x, weight, x.argmax(1) % 3)[:2]).sum(),
    "kl_div": lambda x, weight: mm.linear_kl_div(x, weight, x.flip(0), weight).sum(),
}


@pytest.mark.parametrize("weights", ["wanted", "unasked", "frozen"])
@pytest.mark.parametrize("name", HEADS)
def test_a_weights_gradient_is_computed_only_if_it_is_wanted(name, weights, device):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **(kwargs or {}))
            if op.name() == "mmops::_norm_backward" or op.name().endswith("_gradients"):
                sizes.append(results[1].numel())
            return results

    x = torch.randn(5, 8, device=device, requires_grad=True)
    scale, head = (
        torch.randn(shape, device=device, requires_grad=weights != "frozen") for shape in (8, (3, 8))
    )
    loss, sizes = HEADS[name](mm.rms_norm(x, scale), head), []
    with Sizes():
        torch.autograd.grad(loss, [x, scale, head] if weights == "wanted" else [x])
    assert sizes == ([24, 8] if weights == "wanted" else [0, 0])


@pytest.mark.parametrize("is_wanted", [False, True])
def test_gated_linear_gates_again_only_for_its_weights_gradient(is_wanted, device):
    gate, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 16), (3, 8)))
    loss = mm.gated_linear(gate, None, weight).sum()
    with OpNames() as seen:
        torch.autograd.grad(loss, [gate, weight] if is_wanted else [gate])
    assert (seen.counts["aten::mm"], "mmops::_gate_and_backward" in seen.names) == (1 + is_wanted, is_wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [64, 36, 7])
def test_gating_again_in_backward_agrees_with_the_gate_and_its_gradients(width, dtype, device):
    grad, gate, up = torch.randn(3, 21, width + 8, device=device, dtype=dtype)[..., :width]
    out, *gradients = with_gradients(mm.gated_activation, (gate, up), grad)
    assert_rounds_once(mm.gated_activation, gate_reference, gate, up)
    torch.testing.assert_close(torch.ops.mmops._gate_and_backward(grad, gate, up, "silu"), (*gradients, out))
