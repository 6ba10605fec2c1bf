"""`linear_log_probs` and `linear_kl_div`, on the inputs that break other implementations."""

from functools import partial

import pytest
import torch

import torch_mmops as mm

from helpers import fault_of, message_of
from rounding import assert_rounds_once, each_tuned, with_gradients
from table.entry import with_grad
from table.heads import divergence_reference, log_probs_reference

each_direction = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


def linear(device, dtype=torch.float32, rows=40, width=32, classes=1003):
    x, weight = torch.randn(rows, width, device=device), torch.randn(classes, width, device=device)
    return x.to(dtype), (weight / width**0.5).to(dtype)


def head(*args, **kwargs):
    x, weight = linear(*args, **kwargs)
    target = torch.randint(len(weight), (len(x),), device=x.device)
    target[::5], target[-1] = -100, len(weight) - 1
    return x, weight, target


def picking(results, function):
    """`function`, with these of its results stacked."""
    return lambda *args: torch.stack(function(*args)[results])


def taught_by(teacher, function, *options):
    return lambda x, weight: function(x, weight, *(tensor.to(x.dtype) for tensor in teacher), *options)


OURS, REFERENCE = picking(slice(2), mm.linear_log_probs), picking(slice(2), log_probs_reference)


@each_tuned
@pytest.mark.parametrize(("temperature", "softcap"), [(1.0, None), (0.7, 1.5)])
@pytest.mark.parametrize("results", [slice(1), slice(1, 2), slice(2)], ids=["log_probs", "entropy", "both"])
def test_log_probs_scale_row_by_row(device, dtype, results, temperature, softcap):
    x, weight, target = head(device, dtype, classes=9001)
    args = x, weight, target, torch.randn_like(weight[:, 0]), temperature, -100, softcap
    assert_rounds_once(
        picking(results, mm.linear_log_probs), picking(results, log_probs_reference), *args, roundings=4
    )


@each_tuned
@each_direction
def test_divergences_scale_row_by_row(device, dtype, reverse):
    teacher = linear(device, dtype, width=48, classes=9001)
    ours, reference = (taught_by(teacher, f, 0.7, reverse) for f in (mm.linear_kl_div, divergence_reference))
    assert_rounds_once(ours, reference, *linear(device, dtype, classes=9001), roundings=4)


@pytest.mark.parametrize("case", ["log_probs", "forward", "reverse"])
def test_several_blocks_of_classes(device, case):
    """Only a few rows are compared, since the reference holds all their logits."""
    sizes = {"rows": 700, "width": 4, "classes": 110_003}
    x, weight, target = head(device, **sizes)
    teacher_x, teacher_weight = linear(device, **sizes)
    rows = torch.tensor([1, 333, 699], device=device)

    def results(log_probs, kl_div, picked, x, weight):
        if case == "log_probs":
            *floats, argmax = log_probs(x[picked], weight, target[picked], None, 0.5)
            return torch.stack([*floats, argmax / len(weight)], 1)
        return kl_div(x[picked], weight, teacher_x[picked], teacher_weight, 0.5, case == "reverse")

    ours = partial(results, mm.linear_log_probs, mm.linear_kl_div, slice(None))
    torch.testing.assert_close(
        with_gradients(lambda *args: ours(*args)[rows], (x, weight)),
        with_gradients(partial(results, log_probs_reference, divergence_reference, rows), (x, weight)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("case", ["log_probs", "teacher-partly-kept", "student-partly-kept"])
@pytest.mark.caching_allocator
def test_a_backward_that_overwrites_the_kept_logits_agrees_with_one_that_retains_them(cuda, case):
    """Some logits are past the budget, so their blocks borrow the place of others."""
    rows = 4000 if case == "student-partly-kept" else 7000
    x, weight, target = with_grad(head(cuda, torch.bfloat16, rows, 64, 151_001))
    teacher = linear(cuda, torch.bfloat16, rows, 64, 151_001)
    out = OURS(x, weight, target) if case == "log_probs" else mm.linear_kl_div(x, weight, *teacher)
    retained, last = (
        torch.autograd.grad(out.sum(), (x, weight), retain_graph=keeps) for keeps in (True, False)
    )
    torch.testing.assert_close(last, retained, rtol=0, atol=0)
    with torch.no_grad():
        unkept = OURS(x, weight, target) if case == "log_probs" else mm.linear_kl_div(x, weight, *teacher)
    torch.testing.assert_close(out, unkept, rtol=1e-3, atol=1e-3)


def test_a_backward_that_has_overwritten_its_logits_is_not_run_again(device):
    x, weight, target = with_grad(head(device))
    loss = mm.linear_cross_entropy(x, weight, target, reduction="sum")
    node = loss.grad_fn.next_functions[0][0]
    handle = node.register_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    handle.remove()
    assert "modified by an inplace operation" in message_of(loss.backward)


@each_direction
@pytest.mark.caching_allocator
def test_a_divergence_over_more_than_2_31_logits_in_bounded_memory(cuda, reverse):
    student, teacher = (linear(cuda, torch.bfloat16, 16_000, width, 151_936) for width in (64, 96))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, x_grad, _ = with_gradients(taught_by(teacher, mm.linear_kl_div, 1.0, reverse), student)
    assert torch.cuda.max_memory_allocated() - before < 2.3e9
    reference = taught_by((teacher[0][-9:], teacher[1]), divergence_reference, 1.0, reverse)
    expected = with_gradients(reference, (student[0][-9:].float(), student[1].float()))
    torch.testing.assert_close((out[-9:], x_grad[-9:].float()), expected[:2], rtol=0.02, atol=0.02)


@each_tuned
def test_the_first_of_equal_classes_is_the_likeliest(device, dtype):
    """They lie in one vector, in different threads and tiles, and in different blocks."""
    firsts, classes = torch.tensor([0, 3, 255, 2050, 8191, 9000, 140_000], device=device), 150_001
    weight = torch.zeros(classes, len(firsts), device=device, dtype=dtype)
    for gap in 0, 1, 8, 2040, 8192, 80_000, classes:
        weight[(firsts + gap).clamp(max=classes - 1), torch.arange(len(firsts))] = 1
    x = torch.eye(len(firsts), device=device, dtype=dtype).repeat(1 if device == "cpu" else 160, 1)
    argmax = mm.linear_log_probs(x, weight, torch.zeros_like(x[:, 0]).long())[2]
    assert (argmax.view(-1, len(firsts)) == firsts).all()


@pytest.mark.parametrize("temperature", [0.5, 1.0])
@pytest.mark.parametrize("lowest", [-torch.inf, torch.finfo(torch.float32).min])
def test_classes_that_cannot_occur_add_no_entropy(device, lowest, temperature):
    """A gradient of more than 1 times the lowest float overflows."""
    x, weight, target = head(device, classes=9001)
    bias = torch.zeros_like(weight[:, 0]).masked_fill(torch.arange(9001, device=device) < 8900, lowest)
    args, upstream = (x, weight, target.clamp(min=8900), bias, temperature), x.new_full((2, len(x)), 2)
    torch.testing.assert_close(
        with_gradients(OURS, args, upstream), with_gradients(REFERENCE, args, upstream), rtol=1e-4, atol=2e-4
    )


def test_an_ignored_row_gives_zeros_and_minus_one(device):
    x, weight, target = head(device)
    x[0] = torch.nan
    assert [result[0].item() for result in mm.linear_log_probs(x, weight, target)] == [0, 0, -1]
    assert not with_gradients(OURS, (x, weight, target))[1][0].any()


def test_a_row_of_nan_gives_nan_and_a_class(device):
    x, weight, target = head(device)
    x[1] = torch.nan
    log_probs, entropy, argmax = mm.linear_log_probs(x, weight, target)
    divergences = mm.linear_kl_div(x, weight, x.nan_to_num(), weight)
    assert all(result.isnan().nonzero().tolist() == [[1]] for result in (log_probs, entropy, divergences))
    assert 0 <= argmax[1] < len(weight)


@pytest.mark.parametrize("temperature", [2.0**-63, 1e-6, 2.0**63])
def test_an_extreme_temperature(device, temperature):
    x, weight, _ = head(device)
    best = (x @ weight.T).argmax(1)
    log_probs, entropy, argmax = mm.linear_log_probs(x, weight, best, temperature=temperature)
    expected = torch.full_like(entropy, len(weight) if temperature > 1 else 1).log()
    torch.testing.assert_close((-log_probs, entropy, argmax), (expected, expected, best))


@each_direction
def test_a_common_offset_of_the_logits_costs_no_precision(device, reverse):
    """The logits are exact, and the teacher's are the student's plus 4,096."""
    x, weight = (torch.randint(-2, 3, (n, 8), device=device) / 2 for n in (9, 9001))
    teacher = (torch.cat([tensor, torch.full_like(tensor[:, :1], 64)], 1) for tensor in (x, weight))
    assert mm.linear_kl_div(x, weight, *teacher, reverse=reverse).abs().max() < 1e-6


def test_the_teacher_may_have_another_dtype_and_gets_no_gradient(device):
    student, teacher = with_grad((linear(device), linear(device, torch.bfloat16, width=8)))
    out = mm.linear_kl_div(*student, *teacher)
    expected = divergence_reference(*student, *(tensor.float() for tensor in teacher))
    torch.testing.assert_close(out, expected, rtol=0.01, atol=0)
    out.sum().backward()
    assert [tensor.grad is None for tensor in (*student, *teacher)] == [False, False, True, True]


def test_a_target_out_of_range_is_a_fault_of_log_probs(device):
    x, weight, target = head(device)
    target[1] = 1003
    expected = "mmops::linear_log_probs: index 1003 is out of range for size 1003"
    assert fault_of(mm.linear_log_probs, x, weight, target) == expected


def test_higher_derivatives_are_refused():
    x, weight, target = with_grad(head("cpu"))
    for function in lambda x: OURS(x, weight, target), lambda x: mm.linear_kl_div(x, weight, x, weight):
        (grad,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            grad.sum().backward()
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))


def test_errors_of_the_heads():
    x, target = torch.ones(3, 4), torch.zeros(3).long()
    for expected, (function, *args) in {
        "linear_log_probs: expected target to have shape [3]": (mm.linear_log_probs, x, x, target[:2]),
        "linear_log_probs: expected temperature to be positive": (
            mm.linear_log_probs,
            x,
            x,
            target,
            None,
            0.0,
        ),
        "expected softcap to be positive": (mm.linear_log_probs, x, x, target, None, 1.0, -100, -1.0),
        "linear_kl_div: expected temperature to be positive": (mm.linear_kl_div, x, x, x, x, torch.nan),
        "expected teacher_input to have shape [3, 4]": (mm.linear_kl_div, x, x, x[:2], x),
        "expected teacher_weight to have shape [3, 4]": (mm.linear_kl_div, x, x, x, x[:2]),
        "expected teacher_weight to have rows of shape [2]": (mm.linear_kl_div, x, x, x[:, :2], x),
    }.items():
        assert expected in message_of(function, *args)
