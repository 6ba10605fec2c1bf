"""Every op's derivatives."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_mmops as mm

from helpers import OpNames, assert_same_bits
from table import ENTRIES, each_differentiable, each_entry, each_in_place
from table.entry import Maker, data_of, gradients, of_data, with_grad


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, check_device=False, check_dtype=False, **tolerances)


@each_differentiable
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradcheck(entry, device, dtype):
    if dtype not in entry.dtypes:
        pytest.skip(f"it does not take {dtype}")
    sample = entry.sample(Maker(device, dtype, n=5, row=(2,)))
    args = [arg if i in entry.constants else with_grad(arg) for i, arg in enumerate(sample)]
    function, data = of_data(entry.pure_data, args), data_of(args)
    is_whole = entry.has_higher_derivatives
    assert torch.autograd.gradcheck(function, data, check_forward_ad=is_whole, fast_mode=True)
    assert not is_whole or torch.autograd.gradgradcheck(
        function, data, check_fwd_over_rev=True, fast_mode=True
    )


@each_differentiable
def test_gradients_match_the_reference(entry, device):
    """In the dtypes and widths that have kernels of their own."""
    for dtype, row, layout in (
        (torch.float32, (264,), None),
        (torch.bfloat16, (520,), None),
        (torch.bfloat16, (77,), "offset"),
        (torch.float16, (1031,), "padded"),
        (torch.bfloat16, (3, 24), "padded"),
        (torch.float16, (3, 4), "transposed"),
    ):
        args = with_grad(entry.sample(Maker(device, dtype, n=40, row=row, layout=layout)))
        eps = torch.finfo(dtype).eps
        expected = gradients(entry.expected(args), args)
        assert_close(gradients(entry.pure(*args), args), expected, rtol=4 * eps, atol=max(8 * eps, 1e-4))


@each_differentiable
def test_each_input_alone(entry, device):
    args = entry.sample(Maker(device, torch.float64))
    everything = with_grad(args)
    expected = gradients(entry.expected(everything), everything)
    for i, want in enumerate(expected):
        data = [t.detach().requires_grad_(j == i) for j, t in enumerate(data_of(args))]
        outputs = [y for y in of_data(entry.pure_data, args)(*data) if y.requires_grad]
        assert_close(gradients(outputs, data[i])[0] if outputs else torch.zeros_like(want), want)


@each_differentiable
def test_func_transforms(entry, device):
    args, tangents = (entry.sample(Maker(device, torch.float64, seed=seed)) for seed in (0, 1))
    data, tangents = data_of(args), data_of(tangents)
    results = []
    for function in of_data(entry.pure_data, args), of_data(lambda *a: data_of(entry.expected(a)), args):
        loss = lambda *data, f=function: sum(y.sin().sum() for y in f(*data))  # noqa: E731
        gradient = torch.func.grad(loss, argnums=tuple(range(len(data))))
        if entry.has_higher_derivatives:
            results.append([torch.func.jvp(f, data, tangents) for f in (function, gradient)])
        else:
            results.append(gradient(*data))
    assert_close(*results)


@each_entry
def test_only_written_arguments_get_a_new_version(entry, device):
    args = entry.sample(Maker(device))
    tensors = [
        (t, t._version, i in entry.writes)
        for i, a in enumerate(args)
        for t in tree_leaves(a)
        if torch.is_tensor(t)
    ]
    entry.run(args)
    assert all((tensor._version > version) == written for tensor, version, written in tensors)


@each_differentiable
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_backward_overwrites_nothing(entry, device, dtype):
    """Autograd may share a gradient or run again, and a kernel's write would leave the version as it was."""
    args = with_grad(entry.sample(Maker(device, dtype, n=40, row=(64,))))
    inputs = list(filter(torch.is_tensor, tree_leaves(args)))
    before = [tensor.clone() for tensor in inputs]
    outputs = entry.pure_data(*args)
    upstream = [torch.randn_like(out) for out in outputs]
    before += [tensor.clone() for tensor in (*outputs, *upstream)]
    with entry.reproducibly():
        first, second = (
            torch.autograd.grad(outputs, data_of(args), upstream, retain_graph=True, materialize_grads=True)
            for _ in range(2)
        )
    for got, want in zip((*inputs, *outputs, *upstream, *second), (*before, *first), strict=True):
        assert_same_bits(got, want)


@each_in_place
def test_in_place_on_views(entry, device):
    args = with_grad(entry.sample(Maker(device, torch.float64, n=5, row=(2,))))

    def on_views(*args):
        # All the written arguments are disjoint views of one buffer.
        written = [args[i] for i in entry.writes]
        buffer = torch.cat([t.flatten() for t in written] + [written[0].flatten()])
        args, start = list(args), 0
        for i, tensor in zip(entry.writes, written, strict=True):
            args[i] = buffer[start : start + tensor.numel()].view(tensor.shape)
            start += tensor.numel()
        entry.run(args)
        return buffer

    assert torch.autograd.gradcheck(
        of_data(on_views, args), data_of(args), check_forward_ad=True, fast_mode=True
    )


@each_in_place
def test_in_place_refuses_a_leaf_and_shared_memory(entry, device):
    args = entry.sample(Maker(device))
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        entry.run(with_grad(args))
    args = [a[..., :1].expand(a.shape) if i in entry.writes else a for i, a in enumerate(args)]
    with pytest.raises(RuntimeError, match="share one memory location"):
        entry.run(args)


FUSED = mm.varlen_attention, mm.layer_norm, mm.add_layer_norm, mm.add_rms_norm, mm.rms_norm, mm.lora_linear
FUSED += mm.linear_log_probs, mm.linear_kl_div, mm.gated_activation, mm.gated_linear


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry.function in FUSED], ids=str)
def test_a_backward_is_fused(entry, device):
    """Beside our own ops it calls only views, matrix products and the sum for a bias."""
    args = with_grad(entry.sample(Maker(device, torch.bfloat16, row=(16,))))
    outputs = entry.pure_data(*args)
    seeds = [torch.ones_like(output) for output in outputs]
    with OpNames() as seen:
        torch.autograd.grad(outputs, data_of(args), seeds, allow_unused=True)
    others = {name.removeprefix("aten::").split(".")[0] for name in seen.names if "mmops::" not in name}
    assert len(others) < len(seen.names)
    assert others <= {"view", "_unsafe_view", "t", "detach", "alias", "empty", "mm", "addmm", "sum"}
