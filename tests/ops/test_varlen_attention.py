"""varlen_attention by each of its kernels, and the choice among them."""

import contextlib
import gc
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_mmops as mm

from conftest import CUDA
from helpers import assert_same_bits, capture, fault_of, message_of, no_sync
from table.attention import attention_reference
from table.entry import with_grad

pytestmark = pytest.mark.filterwarnings("error:.*cuDNN has no plan")
OPS = torch.ops.mmops


def flash_stand_in(q, k, v, q_starts, k_starts, max_q, max_k, causal, scale, left, right, saved=None):
    """FlashAttention's contract, in plain PyTorch. What its kernels would leave unwritten is NaN."""
    assert 0 < len(q_starts) - 1 <= 65_535 and len(q_starts) == len(k_starts) and max_q > 1
    assert len(q_starts) * 128 <= 9 * len(q) + 2**16  # the rows that its backward allocates
    for starts, rows in (q_starts, len(q)), (k_starts, len(k)):
        assert (
            starts.dtype == torch.int32
            and starts[0] >= 0
            and starts[-1] <= rows
            and (starts.diff() >= 0).all()
        )
    out, q_grad, k_grad, v_grad = (torch.full(t.shape, torch.nan, dtype=t.dtype) for t in (q, q, k, v))
    lse = torch.full((q.shape[1], len(q)), torch.nan, dtype=q.dtype)
    right, group = 0 if causal else right, q.shape[1] // k.shape[1]
    for (a, b), (c, d) in zip(*(itertools.pairwise(s.tolist()) for s in (q_starts, k_starts)), strict=True):
        if a == b or c == d:
            continue
        assert b - a == d - c <= min(max_q, max_k)
        ahead = torch.arange(b - a) - torch.arange(b - a)[:, None]
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        keys, values = (t[c:d].repeat_interleave(group, 1) for t in (k, v))
        logits = (torch.einsum("ihd,jhd->hij", q[a:b], keys) * scale).masked_fill(hidden, -torch.inf)
        if saved is None:
            lse[:, a:b], out[a:b] = (
                logits.logsumexp(-1),
                torch.einsum("hij,jhd->ihd", logits.softmax(-1), values),
            )
            continue
        grad, weights = saved[0][a:b], (logits - saved[2][:, a:b, None]).exp()
        centred = torch.einsum("ihd,jhd->hij", grad, values) - (grad * saved[1][a:b]).sum(-1).T[..., None]
        q_grad[a:b] = torch.einsum("hij,jhd->ihd", weights * centred * scale, keys)
        for target, factors, rows in (k_grad, weights * centred * scale, q[a:b]), (v_grad, weights, grad):
            target[c:d] = torch.einsum("hij,ihd->jhd", factors, rows).unflatten(1, (-1, group)).sum(2)
    return (q_grad, k_grad, v_grad) if saved else (out, lse, *torch.empty(3, 0))


@contextlib.contextmanager
def flash_on_the_cpu():
    def forward(q, k, v, q_starts, k_starts, max_q, max_k, dropout, causal, debug, **options):
        return flash_stand_in(q, k, v, q_starts, k_starts, max_q, max_k, causal, *named(options))

    def backward(grad, q, k, v, out, lse, q_starts, k_starts, max_q, max_k, dropout, causal, *_, **options):
        assert lse.is_contiguous()
        assert (len(q) + 128 * (len(q_starts) - 1)) * q.shape[1] * max(q.shape[2], 64) < 2**31
        return flash_stand_in(
            q, k, v, q_starts, k_starts, max_q, max_k, causal, *named(options), (grad, out, lse)
        )

    def named(options):
        return options["scale"], options["window_size_left"], options["window_size_right"]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


KERNELS = [
    *(("cpu", kernel, torch.float64) for kernel in ("cpu", "composed", "masked")),
    *(("cpu", kernel, torch.float32) for kernel in ("tiled_flash", "flash")),
    ("cpu", "cpu", torch.bfloat16),
    ("cuda", "composed", torch.float64),
    ("cuda", "composed", torch.bfloat16),
    ("cuda", "masked", torch.float32),
    ("cuda", "masked", torch.float16),
    ("cuda", "tiled_flash", torch.bfloat16),
    ("cuda", "flash", torch.float16),
    ("cuda", "flash", torch.bfloat16),
    ("cuda", "cudnn", torch.float16),
    ("cuda", "cudnn", torch.bfloat16),
]


class Kernel:
    """Runs calls by one kernel, whichever the op would choose."""

    def __init__(self, device, name, dtype):
        self.device, self.name, self.dtype = device, name, dtype

    def draw(self, tokens, heads=4, kv_heads=2, width=16):
        """q, k, v and the result's gradient."""
        shapes = [(tokens, count, width) for count in (heads, kv_heads, kv_heads, heads)]
        return [torch.randn(shape, device=self.device, dtype=self.dtype) for shape in shapes]

    def run(self, tensors, offsets, max_length, causal=False, scale=None, window=None, spans=None):
        *inputs, grad = tensors
        spans = None if spans is None else torch.as_tensor(spans, device=self.device)
        options = torch.tensor(offsets, device=self.device), max_length, causal, scale, window, spans
        return OPS._attend_by(self.name, *inputs, *options, grad), options

    def check(self, tensors, offsets, max_length=None, **options):
        longest = max((b - a for a, b in itertools.pairwise(offsets)), default=0)
        results, options = self.run(
            tensors, offsets, longest if max_length is None else max_length, **options
        )
        assert_near(results, expected_of(tensors, options))


@pytest.fixture(
    params=[
        pytest.param(case, marks=CUDA.marks * (case[0] == "cuda"), id="-".join(map(str, case)))
        for case in KERNELS
    ]
)
def kernel(request):
    device, name, _ = request.param
    if device == "cuda" and "flash" in name and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no FlashAttention")
    if name == "cudnn" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("cuDNN is chosen only on Hopper")
    with flash_on_the_cpu():
        yield Kernel(*request.param)


def with_gradients(function, tensors, options):
    inputs = with_grad(tensors[:3])
    out = function(*inputs, *options)
    if not out.requires_grad:  # the reference, with no sequence
        return [out, *map(torch.zeros_like, inputs)]
    return [out.detach(), *torch.autograd.grad(out, inputs, tensors[3])]


def length_by_length(q, k, v, offsets, _, causal=False, scale=None, window=None, spans=None):
    """The reference pads its sequences to the longest, which for some of these would take too much memory."""
    begin, parts = int(offsets[0]), []
    for length, run in itertools.groupby(offsets.diff().tolist()):
        starts = length * torch.arange(len([*run]) + 1, device=q.device)
        *own, marks = (t if t is None else t[begin : begin + starts[-1]] for t in (q, k, v, spans))
        parts.append(attention_reference(*own, starts, length, causal, scale, window, marks))
        begin += int(starts[-1])
    return torch.cat([torch.zeros_like(q[: offsets[0]]), *parts, torch.zeros_like(q[begin:])])


def expected_of(tensors, options):
    """On the CPU, since the reference's many small kernels are slow under compute-sanitizer."""
    given = tree_map_only(torch.Tensor, torch.Tensor.cpu, options)
    results = with_gradients(length_by_length, [tensor.cpu().double() for tensor in tensors], given)
    return [result.to(tensors[0].device) for result in results]


def assert_near(results, expected):
    """Row by row, so that one wrong token is not lost among many."""
    for got, want in zip(results, expected, strict=True):
        assert got.shape == want.shape and got.is_contiguous()
        errors, sizes = ((tensor.flatten(1).norm(dim=1)) for tensor in (got - want, want))
        tolerance = {torch.float64: 1e-11, torch.float32: 2e-5}.get(got.dtype, 4 * torch.finfo(got.dtype).eps)
        assert (errors <= tolerance * (sizes + sizes.mean() + 0.4)).all()


def offsets_of(lengths, first=0):
    return list(itertools.accumulate(lengths, initial=first))


def spans_of(lengths):
    """Text and spans by turns."""
    return [i // 2 if i % 2 else -1 for i, length in enumerate(lengths) for _ in range(length)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 70])
def test_bands(kernel, causal, window):
    if kernel.name == "cudnn" and window and not causal:
        pytest.skip("cuDNN is not chosen for it")
    offsets = offsets_of([0, 300, 1, 0, 0, 128, 64, 64, 2, 700, 129, 0], first=5)
    kernel.check(kernel.draw(offsets[-1] + 9), offsets, causal=causal, window=window)


@pytest.mark.parametrize(
    ("causal", "window"), [(True, None), (True, 5), (True, 200), (False, 5), (False, 200)]
)
def test_spans(kernel, causal, window):
    """They lie within a tile, end at its border, cross several, pass the window, touch, and cross sequences."""
    if kernel.name == "cudnn" and not causal:
        pytest.skip("cuDNN is not chosen for it")
    spans = spans_of([0, 20, 3, 1, 0, 2, 2, 100, 0, 128, 127, 2, 30, 450, 0, 256, 40, 60, 9, 50])
    for offsets in [0, len(spans)], [2, 10, 10, 700, 1190, len(spans) - 3]:
        kernel.check(kernel.draw(len(spans)), offsets, causal=causal, window=window, spans=spans)


def test_drawn_calls(kernel):
    rng = random.Random(0)
    for _ in range(25):
        sizes = [0, 1, 2, 7, 127, 128, 129, 260]
        offsets = offsets_of(rng.choices(sizes, k=rng.randint(0, 5)), first=rng.choice([0, 0, 1, 128]))
        tokens = max(offsets[-1] + rng.choice([0, 0, 3]), 1)
        spans = (spans_of(rng.choices(sizes, k=20)) + [-1] * tokens)[:tokens]
        options = {"causal": rng.random() < 0.6, "window": rng.choice([None, 1, 2, 128, 129, 200])}
        if kernel.name == "cudnn":  # few plans
            options = {"causal": True, "window": rng.choice([None, 129])}
        kernel.check(kernel.draw(tokens), offsets, rng.choice([None, 2**40]), spans=spans, **options)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width"),
    [(1, 1, 3), (2, 2, 64), (2, 2, 72), (4, 2, 72), (3, 1, 80), (8, 4, 128), (2, 1, 256)],
)
def test_heads_of_real_models(kernel, heads, kv_heads, width):
    tensors, spans = kernel.draw(600, heads, kv_heads, width), spans_of([30, 256, 100, 20, 194])
    kernel.check(tensors, [0, 333, 590])
    kernel.check(tensors, [0, 333, 590], causal=True, spans=spans)


@pytest.mark.parametrize(
    ("kv_heads", "width", "causal"),
    [(1, 64, True), (2, 64, False), (2, 72, False), (1, 72, False), (1, 80, True)],
)
def test_more_sequences_than_a_plan_holds(kernel, kv_heads, width, causal):
    offsets = offsets_of([0, 140, 3, 1, 33] * 14, first=2)
    for max_length in None, 2000:
        kernel.check(kernel.draw(offsets[-1] + 3, 2, kv_heads, width), offsets, max_length, causal=causal)


def test_a_fused_projection_and_other_layouts(kernel):
    q, k, v, grad = kernel.draw(300, kv_heads=4, width=64)
    for lay_out in (
        lambda q, k, v, grad: (q, k, torch.stack([q, k, v], 1)[:, 2], grad),
        lambda *parts: torch.stack(parts, 1).unbind(1),
        lambda *parts: torch.stack(parts, 2).unbind(2),
        lambda *parts: [part.transpose(0, 1).contiguous().transpose(0, 1) for part in parts],
        lambda *parts: [part[:1].expand_as(part) if i == 0 else part for i, part in enumerate(parts)],
        lambda *parts: [torch.cat([part.flatten()[:1], part.flatten()])[1:].view_as(part) for part in parts],
    ):
        kernel.check(lay_out(q, k, v, grad), [0, 140, 300], causal=True)


def test_sequences_of_one_token_with_grouped_heads(kernel):
    """FlashAttention has a shortcut for a length of 1, in which row s is taken to be sequence s."""
    kernel.check(kernel.draw(9), [1, 2, 2, 3, 4, 4, 4, 5], 1)


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-60])
def test_any_scale(kernel, scale):
    kernel.check(kernel.draw(200), [0, 60, 200], causal=True, scale=scale)


def test_logits_far_below_zero(kernel):
    """A padded key with a logit of 0 would outweigh them all."""
    q, k, v, grad = kernel.draw(500)
    q[..., 0], k[..., 0] = 24, -24
    results, options = kernel.run([q, k, v, grad], [0, 192, 256, 499], 243)
    for got, want in zip(results, expected_of([q, k, v, grad], options), strict=True):
        assert got.isfinite().all() and (got - want)[..., 1:].norm() < 0.02 * want[..., 1:].norm()


def test_rows_outside_may_hold_anything(kernel):
    tensors, spans = kernel.draw(400), [0] * 20 + [-1] * 300 + [1] * 80
    for tensor in tensors:
        tensor[:3], tensor[350:] = torch.nan, torch.inf
    results, options = kernel.run(tensors, [3, 100, 350], 250, causal=True, spans=spans)
    assert_near(results, expected_of(tensors, options))
    assert not any(result[:3].any() or result[350:].any() for result in results)


@pytest.mark.parametrize("bad", ["nan", "inf", "largest"])
@pytest.mark.parametrize("spoiled", range(4), ids=["q", "k", "v", "grad"])
def test_a_bad_value_stays_in_its_sequence(kernel, spoiled, bad):
    """The largest number is finite, but its products are not."""
    offsets = offsets_of([20, 3, 9, 30, 200, 150, 1, 1, 5], first=2)
    tensors, spans = kernel.draw(offsets[-1]), spans_of([3, 15, 0, 12, 4, 20, 10, 300, 1, 56])
    is_bad = torch.zeros(offsets[-1], dtype=torch.bool, device=kernel.device)
    for s in 1, 4, 6:
        is_bad[offsets[s] : offsets[s + 1]] = True
    for options in {}, {"causal": True, "spans": spans}:
        given = [tensor.clone() for tensor in tensors]
        given[spoiled][is_bad] = torch.finfo(kernel.dtype).max if bad == "largest" else float(bad)
        results, arguments = kernel.run(given, offsets, 200, **options)
        expected = expected_of(tensors, arguments)
        assert_near([got[~is_bad] for got in results], [want[~is_bad] for want in expected])
        if bad == "nan" and spoiled >= 2:  # it is not hidden, either
            assert results[spoiled - 2][is_bad].isnan().all()


def test_a_nan_in_a_wide_head_stays_in_its_sequence(device):
    tensors = Kernel(device, None, torch.float32).draw(20, width=300)
    options = torch.tensor([0, 12, 20], device=device), 12, True, None, 5, None
    expected = expected_of(tensors, options)
    for tensor in tensors:
        tensor[12] = torch.nan
    results = OPS._attend_by("masked", *tensors[:3], *options, tensors[3])
    assert_near([got[:12] for got in results], [want[:12] for want in expected])


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def narrow(request, cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has the kernel for narrow heads")
    return Kernel(cuda, "narrow", request.param)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(16, 16, 72), (6, 2, 80), (1, 1, 65), (2, 1, 8)])
def test_narrow_heads(narrow, heads, kv_heads, width):
    """Its tiles have 192 queries and 112 keys, and with 16 heads each block takes several."""
    offsets = offsets_of([0, 1, 111, 112, 113, 0, 191, 192, 193, 224, 729, 5, 1024, 0], first=3)
    narrow.check(narrow.draw(offsets[-1] + 2, heads, kv_heads, width), offsets)
    narrow.check(narrow.draw(5, heads, kv_heads, width), [0, 5], scale=-0.7)
    narrow.check(narrow.draw(5, heads, kv_heads, width), [2])


@pytest.mark.parametrize("slope", [0.01, 0.3, -0.3])
def test_narrow_heads_whose_logits_grow_or_fall(narrow, slope):
    tensors = narrow.draw(900, 2, 2, 80)
    tensors[0][..., 0], tensors[1][..., 0] = 8, slope * torch.arange(900)[:, None]
    results, options = narrow.run(tensors, [0, 900], 900)
    expected = expected_of(tensors, options)
    assert_near(results[::3], expected[::3])  # the gradient of v shows that the log-sum-exps are right


def test_narrow_heads_of_a_fused_projection_read_only_their_own(narrow):
    tensors, offsets = narrow.draw(700, 4, 4, 72), [1, 300, 350, 690]
    tensors[0][..., 0], tensors[1][..., 0] = 24, -24  # an absent key's logit of 0 would outweigh them all
    expected = expected_of(tensors, narrow.run(tensors, offsets, 340)[1])[0]
    for tensor in tensors:
        tensor[:1] = tensor[300:350] = tensor[690:] = tensor[:, 3] = torch.nan
    for dim in 1, 2:
        out = narrow.run(torch.stack(tensors, dim).unbind(dim), offsets, 2**20)[0][0]
        for rows in slice(300), slice(350, None):
            assert_near([out[rows, :3].contiguous()], [expected[rows, :3]])


@pytest.mark.caching_allocator
def test_narrow_heads_run_only_in_inference_and_replay(narrow):
    tensors, offsets = narrow.draw(900, 4, 4, 72), torch.tensor([0, 900, 900, 900], device=narrow.device)
    graph, out = capture(lambda: mm.varlen_attention(*tensors[:3], offsets, 900))
    offsets.copy_(torch.tensor([0, 200, 200, 850]))
    graph.replay()
    assert_same_bits(out, narrow.run(tensors, offsets.tolist(), 900)[0][0])
    trained = with_gradients(mm.varlen_attention, tensors, (offsets, 900))
    assert_near(trained, expected_of(tensors, (offsets, 900)))
    assert not torch.equal(out, trained[0])


@pytest.mark.parametrize(
    ("offsets", "max_length", "spans", "expected"),
    [
        ([0, 4, 10], 9, None, "offset 10 is outside 0..9"),
        ([-1, 4], 9, None, "offset -1 is outside 0..9"),
        ([2**40], 9, None, f"offset {2**40} is outside 0..9"),
        ([0, 6, 5, 9], 9, None, "offsets decrease, from 6 to 5"),
        ([0, 3, 9], 5, None, "a sequence has 6 rows, but max_length is 5"),
        ([0, 1], 0, None, "a sequence has 1 rows, but max_length is 0"),
        (
            [0, 3, 9],
            9,
            [7, 7, -1, 7, 7, -1, 7, 1, 1],
            "span 7 is not one run of tokens in the sequence that starts at row 3",
        ),
    ],
)
def test_faults(kernel, offsets, max_length, spans, expected):
    fault = fault_of(kernel.run, kernel.draw(9), offsets, max_length, True, None, None, spans)
    assert fault == f"mmops::varlen_attention: {expected}"
    kernel.check(kernel.draw(9), [0, 3, 9], causal=True)


@pytest.mark.parametrize("max_length", [100, 300])
def test_after_a_fault_on_the_gpu_every_row_is_zero(cuda, max_length):
    q = torch.randn(500, 2, 64, device=cuda, dtype=torch.bfloat16)
    out = mm.varlen_attention(q, q, q, torch.tensor([0, 50, 400, 500], device=cuda), max_length)
    assert "a sequence has 350 rows" in fault_of(mm.check_errors)
    assert not out.any()


@pytest.mark.parametrize("name", ["cpu", "tiled_flash", pytest.param(None, marks=CUDA.marks)])
def test_more_than_65535_sequences(name):
    """Packed position ids that are padded with zeros make a sequence of each pad."""
    kernel = Kernel(*(("cpu", name, torch.float32) if name else ("cuda", None, torch.bfloat16)))
    tensors, offsets = kernel.draw(66_500, 2, 1, 8), offsets_of([300, 0, 200] + [1] * 66_000)
    with flash_on_the_cpu():
        options = torch.tensor(offsets, device=kernel.device), 300, True
        results = (
            kernel.run(tensors, offsets, 300, True)[0]
            if name
            else with_gradients(mm.varlen_attention, tensors, options)
        )
    assert_near(
        [r[:500] for r in results], expected_of([t[:500] for t in tensors], (options[0][:4], 300, True))
    )
    _, _, v, grad = (tensor[500:].double() for tensor in tensors)
    assert_near([results[0][500:], results[3][500:]], [v.expand(-1, 2, -1), grad.sum(1, keepdim=True)])


class Largest(TorchDispatchMode):
    """The most bytes that any tensor of an op inside the kernel has."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is OPS._attend_by.default:
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        results = op(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves((args, results))):
            self.bytes = max(self.bytes, tensor.untyped_storage().nbytes())
        return results


@pytest.mark.parametrize("name", ["cpu", "composed", "masked"])
def test_no_tensor_grows_with_the_square_of_a_length(name):
    kernel, sizes = Kernel("cpu", name, torch.float32), []
    for tokens in 1500, 3000:
        with Largest() as largest:
            kernel.run(kernel.draw(tokens, 2, 1, 8), [0, tokens], tokens, True, None, 900, [0] * tokens)
        sizes.append(largest.bytes)
    assert 1500 * 256 * 4 <= sizes[0] < sizes[1] <= 2.1 * sizes[0]


@pytest.mark.caching_allocator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [None, 1], ids=["one", "many"])
def test_memory_is_linear_in_the_tokens(cuda, dtype, length):
    peaks = []
    for tokens in 8192, 16384:
        tensors, longest = Kernel(cuda, None, dtype).draw(tokens, 4, 2, 64), length or tokens
        options = torch.arange(0, tokens + 1, longest, device=cuda), longest, True
        gc.collect()  # or an earlier test's tensors might be freed during the call
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with_gradients(mm.varlen_attention, tensors, options)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= min(2.3 * peaks[0], 100 * tensors[0].nbytes)


def gemma_call(device, dtype, tokens=1500, width=256, seed=0):
    torch.manual_seed(seed)
    spans = torch.tensor((spans_of([10 + seed, 256, 5, 9, 700, 256]) + [-1] * tokens)[:tokens], device=device)
    offsets = torch.tensor([0, 200 + 50 * seed, tokens - seed], device=device)
    return Kernel(device, None, dtype).draw(tokens, 4, 2, width), [offsets, tokens, True, None, 1024, spans]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [64, 256])
def test_backward_is_reproducible_under_the_flag(cuda, deterministic, dtype, width):
    tensors, options = gemma_call(cuda, dtype, width=width)
    first = with_gradients(mm.varlen_attention, tensors, options)
    assert_near(first, expected_of(tensors, options))
    for _ in range(3):
        for got, want in zip(with_gradients(mm.varlen_attention, tensors, options), first, strict=True):
            assert_same_bits(got, want)


@pytest.mark.caching_allocator
@pytest.mark.parametrize("width", [72, 256])
def test_the_fast_kernels_replay_and_make_no_sync(cuda, width):
    tensors, options = gemma_call(cuda, torch.bfloat16, width=width)
    graph, results = capture(lambda: with_gradients(mm.varlen_attention, tensors, options))
    for seed in 1, 2:
        new_tensors, new_options = gemma_call(cuda, torch.bfloat16, width=width, seed=seed)
        for old, new in zip(
            [*tensors, options[0], options[5]], [*new_tensors, new_options[0], new_options[5]], strict=True
        ):
            old.copy_(new)
        graph.replay()
        with no_sync():
            eager = with_gradients(mm.varlen_attention, tensors, options)
        expected = expected_of(tensors, options)
        assert_near(results, expected), assert_near(eager, expected)


@pytest.mark.caching_allocator
def test_a_plan_is_built_during_a_capture_in_a_new_thread(cuda):
    tensors, options = (
        Kernel(cuda, None, torch.bfloat16).draw(700, 5, 5, 48),
        (torch.tensor([0, 300, 700], device=cuda), 400),
    )

    def first_call():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = with_gradients(mm.varlen_attention, tensors, options)
        graph.replay()
        return results

    assert_near(ThreadPoolExecutor().submit(first_call).result(), expected_of(tensors, options))


@pytest.mark.parametrize("max_length", [100, 400], ids=["short", "long-enough-for-cudnn"])
def test_the_users_choice_of_kernels_may_change_before_backward(cuda, max_length):
    tensors, options = (
        Kernel(cuda, None, torch.bfloat16).draw(300, width=64),
        (torch.arange(0, 301, 100, device=cuda), max_length),
    )
    settings = (
        [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION],
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    )
    for in_forward, in_backward in itertools.product(settings, repeat=2):
        inputs = with_grad(tensors[:3])
        with sdpa_kernel(in_forward):
            out = mm.varlen_attention(*inputs, *options)
        with sdpa_kernel(in_backward):
            assert_near([out, *torch.autograd.grad(out, inputs, tensors[3])], expected_of(tensors, options))


def plan(
    tokens,
    sequences,
    max_length,
    heads=(16, 16, 64),
    dtype=torch.bfloat16,
    causal=False,
    window=None,
    major=9,
    is_backward=False,
):
    q, k = (torch.empty(1, dtype=dtype).expand(tokens, count, heads[2]) for count in heads[:2])
    return OPS._plan_attention(q, k, sequences, max_length, causal, window, major, is_backward)


@pytest.mark.parametrize("kv_heads", [1, 3, 3 * 1024])
def test_flash_attentions_backward_takes_some_heads_at_a_time_if_its_offsets_would_overflow(kv_heads, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no FlashAttention")
    kernel = Kernel(device, "flash", torch.float16 if device == "cuda" else torch.float32)
    with flash_on_the_cpu():
        kernel.check(kernel.draw(12, 3 * 1024, kv_heads, 8), [0] * 90 + [5, 11], causal=True)


def test_the_choice_of_kernel():
    gemma = {"heads": (8, 4, 256), "causal": True, "window": 1024}
    for expected, (name, _) in (
        ("cudnn", plan(16384, 8, 4096)),
        ("cudnn", plan(4096, 4, 2048, **gemma)),
        ("flash", plan(4096, 4, 2048, **gemma, major=8)),
        ("flash", plan(16384, 8, 4096, window=128)),
        ("flash", plan(16384, 300, 64)),
        ("flash", plan(16384, 300, 500, causal=True)),
        ("cudnn", plan(16384, 12, 3072, heads=(16, 16, 80), is_backward=True)),
        ("flash", plan(1024, 1, 1024, heads=(16, 16, 80), is_backward=True)),
        ("flash", plan(2**18, 1, 2**18)),
        ("flash", plan(16384, 8, 4096, major=12)),
        ("tiled_flash", plan(70_000, 66_000, 2048)),
        ("tiled_flash", plan(2**21, 66_000, 64)),
        ("tiled_flash", plan(4000, 2000, 2048)),
        ("masked", plan(16384, 8, 4096, dtype=torch.float32)),
        ("masked", plan(16384, 8, 4096, heads=(4, 4, 512))),
        ("masked", plan(16384, 8, 4096, dtype=torch.float16, major=7)),
        ("composed", plan(16384, 8, 4096, major=7)),
        ("composed", plan(16384, 8, 4096, dtype=torch.float64)),
        ("cpu", plan(16384, 8, 4096, major=0)),
    ):
        assert name == expected


@pytest.mark.parametrize("tower", [(16, 16, 64), (16, 16, 72), (16, 16, 80)], ids=str)
@pytest.mark.parametrize("patches", [(729, 729), (200, 4500)], ids=["fixed", "varied"])
def test_a_model_builds_few_plans(tower, patches):
    rng, plans, names = random.Random(0), set(), []
    for _ in range(200):
        images = [rng.randint(*patches) for _ in range(rng.randint(1, 60))]
        texts = [rng.randint(20, 9000) for _ in range(rng.randint(1, 80))]
        for (lengths, heads), is_backward in itertools.product(
            [(images, tower), (texts, (16, 8, 128))], [False, True]
        ):
            name, bucket = plan(
                sum(lengths),
                len(lengths),
                max(lengths),
                heads,
                causal=lengths is texts,
                is_backward=is_backward,
            )
            names.append(name)
            if name == "cudnn":
                assert bucket[1] >= max(lengths)
                plans.add((heads, is_backward, *bucket))
    assert 4 <= len(plans) <= 8 and names.count("cudnn") > 0.9 * len(names)


def test_higher_derivatives_are_refused(device):
    q, offsets = torch.randn(4, 1, 8, device=device, requires_grad=True), torch.tensor([0, 4], device=device)

    def attend(q):
        return mm.varlen_attention(q, q, q, offsets, 4)

    (grad,) = torch.autograd.grad(attend(q).sum(), q, create_graph=True)
    assert "has no second derivative" in message_of(grad.sum().backward, kind=NotImplementedError)
    assert "has no derivative in forward mode" in message_of(
        torch.func.jvp, attend, (q,), (q,), kind=NotImplementedError
    )


def test_errors():
    q, offsets = torch.ones(4, 4, 8), torch.tensor([0, 4])
    for expected, args in {
        "expected q to have 3 dimension(s)": (q[0], q, q, offsets, 4),
        "expected q to be float16, bfloat16, float32 or float64": (q.int(), q, q, offsets, 4),
        "expected k to have the dtype of q": (q, q.double(), q, offsets, 4),
        "expected k to have shape [4, 4, 8] (the tokens and the width of q)": (q, q[:3], q, offsets, 4),
        "expected v to have rows of shape [4, 4, 8], like k": (q, q, q[..., :4], offsets, 4),
        "expected the heads of k to divide those of q, but they are 3 and 4": (
            q,
            q[:, :3],
            q[:, :3],
            offsets,
            4,
        ),
        "but they are 0 and 4": (q, q[:, :0], q[:, :0], offsets, 4),
        "expected offsets to be int32 or int64": (q, q, q, offsets.float(), 4),
        "expected offsets to have at least one element": (q, q, q, offsets[:0], 4),
        "expected max_length not to be negative": (q, q, q, offsets, -1),
        "expected scale to be finite": (q, q, q, offsets, 4, False, torch.inf),
        "expected window to be positive, but it is 0": (q, q, q, offsets, 4, False, None, 0),
        "expected spans to have shape [4]": (q, q, q, offsets, 4, True, None, None, offsets),
    }.items():
        assert expected in message_of(mm.varlen_attention, *args)
