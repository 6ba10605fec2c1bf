"""The paged cache's ops, and the private ones of a step of `generate`."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import generation

import torch_mmops as mm
from torch_mmops._plain.layers import ACTIVATIONS

from helpers import fault_of, message_of
from table.entry import plain

ops = torch.ops.mmops
ENDED, IS_REPEATED, ENDS_ROW, BANNED = 2**63 - 1, 1, 2, 4


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    limit = {torch.float64: 1e-12, torch.float32: 1e-5}.get(actual.dtype, 3 * torch.finfo(actual.dtype).eps)
    errors = (actual.double() - expected).flatten(1).norm(dim=1)
    assert (errors <= limit * expected.flatten(1).norm(dim=1)).all()


def cache_of(lengths, page_size, kv_heads, width, dtype, device, window=None):
    """Shuffled pages with NaN, and a table with garbage, wherever no row may read."""
    columns = -(-max(lengths) // page_size) + 1
    table = torch.randperm(len(lengths) * columns).view(-1, columns)
    pages = torch.randn(2, table.numel(), kv_heads, page_size, width).to(dtype).transpose(2, 3)
    tokens, ends = torch.arange(columns * page_size), torch.tensor(lengths)[:, None]
    is_seen = ((tokens < ends) & (tokens >= ends - (window or ends))).view(-1, columns, page_size)
    pages[:, table] = pages[:, table].where(is_seen[..., None, None], math.nan)
    return *pages.to(device), table.where(is_seen.any(2), 2**40).to(device), ends[:, 0].int().to(device)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "width", "page_size", "window"),
    [
        (torch.bfloat16, 4, 2, 128, 16, None),
        (torch.float16, 7, 1, 64, 1, 70),
        (torch.bfloat16, 22, 2, 80, 7, None),
        (torch.float16, 2, 2, 256, 256, 1),
        (torch.bfloat16, 8, 1, 200, 32, 129),
        (torch.bfloat16, 2, 1, 20, 16, None),
        (torch.float32, 4, 2, 72, 16, 200),
        (torch.float64, 3, 3, 5, 3, None),
    ],
    ids=str,
)
def test_attention_reads_only_what_a_row_sees(dtype, heads, kv_heads, width, page_size, window, device):
    """A few rows are split among many blocks, and many rows are not."""
    for lengths in [0, 1, 15, 16, 17, 63, 64, 65, 256, 700], [5000], [70, 3, 0] * (100 if width < 100 else 1):
        if device == "cpu" and len(lengths) != 10:
            continue
        keys, values, *rest = cache_of(lengths, page_size, kv_heads, width, dtype, device, window)
        q = (2 * torch.randn(len(lengths), heads, width, device=device)).to(dtype)
        expected = plain(mm.paged_attention)(q.double(), keys.double(), values.double(), *rest, None, window)
        assert_near(mm.paged_attention(q, keys, values, *rest, window=window), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_that_a_row_sees_stays_in_its_head(dtype, device):
    keys, values, table, lengths = cache_of([100, 100], 16, 2, 64, dtype, device)
    keys[table[0, 5], 3, 1, 7] = math.nan
    out = mm.paged_attention(torch.randn(2, 4, 64, device=device).to(dtype), keys, values, table, lengths)
    assert out.isnan().all(2).tolist() == out.isnan().any(2).tolist() == [[0, 0, 1, 1], [0] * 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_faults(dtype, device):
    keys, values, table, lengths = cache_of([5, 9], 4, 1, 8, dtype, device)
    q = keys.new_ones(2, 1, 8)
    longer = lengths.where(lengths < 9, 17)
    assert "count 17 is outside 0..16" in fault_of(mm.paged_attention, q, keys, values, table, longer)
    assert "count -1 is outside 0..16" in fault_of(mm.paged_attention, q, keys, values, table, lengths - 6)
    bad = table.index_fill(1, lengths[:1].long() * 0, 8)
    assert "index 8 is out of range for size 8" in fault_of(mm.paged_attention, q, keys, values, bad, lengths)
    for slot in -2, 32:
        slots = torch.tensor([0, slot], device=device)
        assert f"index {slot} is out of range for size 32" in fault_of(
            mm.append_kv_, keys, values, q, q, slots
        )


def test_errors_name_their_cause():
    keys, values, table, lengths = cache_of([5, 9], 4, 2, 8, torch.float32, "cpu")
    q, k, attend = torch.ones(2, 4, 8), torch.ones(2, 2, 8), mm.paged_attention
    for expected, call in {
        "heads to divide those of q": (attend, q[:, :3], keys, values, table, lengths),
        "key_pages to have the dtype of q": (attend, q.half(), keys, values, table, lengths),
        "value_pages to have shape": (attend, q, keys, values[1:], table, lengths),
        "page_table to have shape": (attend, q, keys, values, table[:1], lengths),
        "lengths to be int32 or int64": (attend, q, keys, values, table, lengths.float()),
        "window to be positive": (attend, q, keys, values, table, lengths, None, 0),
        "k to have rows of shape [2, 8]": (mm.append_kv_, keys, values, q, q, lengths),
        "slots to have shape [2]": (mm.append_kv_, keys, values, k, k, lengths[:1]),
        "key_pages and value_pages: they may share": (mm.append_kv_, keys, keys, k, k, lengths),
    }.items():
        assert expected in message_of(*call)


def test_derivatives_are_refused(device):
    keys, values, table, lengths = cache_of([5, 9], 4, 2, 8, torch.float32, device)
    q = keys.new_ones(2, 2, 8)
    for call in (
        lambda q: mm.paged_attention(q, keys, values, table, lengths),
        lambda q: mm.append_kv_(keys.clone(), values.clone(), q, q, lengths),
    ):
        with pytest.raises(NotImplementedError, match="has no derivative"):
            call(q.clone().requires_grad_())
        with pytest.raises(NotImplementedError, match="has no derivative"):
            torch.func.jvp(call, (q,), (q,))
        with torch.no_grad():
            call(q.clone().requires_grad_())


def normed(x, weight, eps, offset):
    return F.rms_norm(x.double(), x.shape[-1:], weight.double() + offset, eps)


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "turned", "interleaved", "offset", "window", "chunk"),
    [
        (torch.bfloat16, 4, 128, 128, False, 0.0, None, None),
        (torch.float16, 20, 80, 32, True, None, 50, None),
        (torch.bfloat16, 2, 256, 64, False, 1.0, None, 48),
        (torch.bfloat16, 6, 64, 0, False, None, None, None),
        (torch.float32, 4, 16, 16, False, 1.0, 70, None),
    ],
    ids=str,
)
def test_a_step_adds_its_token_and_attends(
    dtype, heads, width, turned, interleaved, offset, window, chunk, device
):
    def draw(*shape):
        return torch.randn(shape, device=device).to(dtype)

    firsts, ends = [0, 37, 5, ENDED, 0], [1, 200, 65, 90, 224]
    pages = draw(5, 7, 2, 2, 32, width)
    addresses = pages.data_ptr() + torch.arange(35, device=device).view(5, 7) * pages[0, 0].nbytes
    q, k, v = draw(5, heads, width), draw(5, 2, width), draw(5, 2, width)
    norms = (None, None, 0.0, 0.0) if offset is None else (draw(width) / 2, draw(width) / 2, 0.1, offset)
    angles = draw(5, 1, turned)
    tables = (angles.cos(), angles.sin()) if turned else (None, None)

    def prepared(x, weight):
        x = x if weight is None else mm.rms_norm(x, weight, *norms[2:])
        return (mm.rotary(x, *tables, interleaved) if turned else x).double()

    by_token, expected = pages.permute(2, 0, 1, 4, 3, 5).flatten(2, 3).double(), torch.zeros_like(q).double()
    for row, (first, end) in enumerate(zip(firsts, ends, strict=True)):
        if first != ENDED:
            by_token[:, row, end - 1] = torch.stack([prepared(k, norms[1])[row], v[row].double()])
            seen = min((end - 1 - first) % (chunk or end) + 1, window or end)
            rest = addresses[:1, :1] * 0, torch.tensor([end], device=device), None, seen
            expected[row] = plain(mm.paged_attention)(
                prepared(q, norms[0])[row, None], *by_token[:, row, None], *rest
            )
    bounds = (torch.tensor(values, device=device) for values in (firsts, ends))
    out = ops._attend_step(q, k, v, addresses, *bounds, 32, None, window, chunk, *norms, *tables, interleaved)
    assert_near(out, expected)
    assert_near(pages.permute(2, 0, 1, 4, 3, 5).flatten(0, 3), by_token.flatten(0, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("rows", "depth", "widths", "ranks", "offset", "activation", "has_residual"),
    [
        (1, 2048, (64, 32, 32), (0, 0, 0), 0.0, None, False),
        (5, 4104, (21, 8, 50), (16, 0, 3), 1.0, None, False),
        (8, 72, (36, 36), (0, 0), 0.0, "silu", False),
        (11, 2560, (40, 40), (8, 4), 1.0, "gelu_tanh", False),
        (3, 6144, (48,), (0,), None, None, True),
        (12, 520, (24,), (0,), None, None, True),
        (24, 520, (24,), (0,), None, None, False),
        (31, 520, (24,), (5,), 0.0, None, True),
        (17, 2048, (256, 132, 4), (0, 2, 0), 1.0, None, False),
        (33, 64, (200, 200), (2, 2), 0.0, "silu", False),
        (64, 4104, (136,), (0,), None, None, True),
        (50, 392, (40_000,), (0,), 0.0, None, False),
        (65, 64, (200, 200), (2, 2), 0.0, "silu", False),
        (2, 20, (16,), (0,), 0.5, None, True),
    ],
    ids=str,
)
def test_thin_linear(dtype, rows, depth, widths, ranks, offset, activation, has_residual, device):
    if device == "cpu" and max(depth, *widths) > 4000:
        pytest.skip("the CPU composes the op, whatever its sizes")

    def draw(*shape, dtype=dtype):
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).to(dtype)

    x, weights = 3 * depth**0.5 * draw(rows, depth), [draw(width, depth) for width in widths]
    biases = [draw(width) if i != 1 else None for i, width in enumerate(widths)]
    adapter_dtypes = torch.float32, dtype, dtype
    a = [draw(r, depth, dtype=each) if r else None for r, each in zip(ranks, adapter_dtypes, strict=False)]
    b = [draw(n, r, dtype=d) if r else None for n, r, d in zip(widths, ranks, adapter_dtypes, strict=False)]
    norm = None if offset is None else depth**0.5 * draw(depth)
    residual = 5 * draw(rows, widths[0]) if has_residual else None

    wide = x.double() if norm is None else normed(x, norm, 0.5, offset)
    expected = [
        wide @ (weight.double() + (0 if down is None else 0.5 * up.double() @ down.double())).T
        + (0 if bias is None else bias)
        for weight, bias, down, up in zip(weights, biases, a, b, strict=True)
    ]
    if activation:
        expected = [ACTIVATIONS[activation](expected[0]) * expected[1]]
    scales = [0.5] * len(widths)
    outs = ops._thin_linear(x, weights, biases, a, b, scales, norm, 0.5, offset or 0.0, activation, residual)
    for out, want in zip(outs, expected, strict=True):
        assert_near(out, want + residual if has_residual else want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("normalises", [False, True])
def test_choosing_experts(dtype, normalises, device):
    """The logits have ties, and one row has NaN."""
    for experts, count in (128, 8), (5, 5), (1000, 32), (1025, 2):
        logits = (torch.randn(9, experts, device=device) * 16).round().div(8).sub(2).to(dtype)
        logits[-1, 3] = math.nan
        weights, chosen = ops._choose_experts(logits, count, normalises)
        expected, theirs = logits[:-1].float().softmax(1).topk(count)
        assert torch.equal(chosen[:-1].sort().values, theirs.sort().values)
        assert_near(weights[:-1], (expected / expected.sum(1, True) if normalises else expected).double())
        assert weights[-1].isnan().all() and chosen.min() >= 0 and chosen.max() < experts


def choose(logits, marks=None, noise=None, penalty=1.0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    sequences = torch.arange(len(logits), device=logits.device)
    marks = torch.zeros_like(logits, dtype=torch.uint8) if marks is None else marks
    ids, firsts = torch.zeros_like(sequences), torch.zeros_like(sequences)
    options = BANNED, penalty, temperature, top_k, top_p, min_p
    chosen = ops._choose_tokens(logits, sequences, marks, noise, ids, firsts, *options)
    assert torch.equal(ids, chosen.clamp(min=0))
    return chosen, firsts == ENDED


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 1},
        {"top_p": 0.0},
        {"top_p": 0.613},
        {"min_p": 0.2},
        {"top_k": 2000},
        {"top_k": 7, "temperature": 3.0},
        {"top_k": 50, "top_p": 0.907, "temperature": 0.7, "penalty": 1.3, "min_p": 0.01},
    ],
    ids=str,
)
def test_a_draw_is_that_of_transformers(options, device, monkeypatch):
    """The logits have many ties, and in the last two rows all are equal or most are -inf."""
    if device == "cpu":  # where torch's sort leaves ties in any order
        monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))
    cases = [(torch.bfloat16, 5003), (torch.float32, 96), *[(torch.bfloat16, 151_936)] * (device == "cuda")]
    warpers = {
        "penalty": generation.RepetitionPenaltyLogitsProcessor,
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
    }
    for dtype, classes in cases:
        logits = (torch.randn(24, classes, device=device) * 8).round().div(4).to(dtype)
        logits[-1], logits[-2, 3:] = 1, -math.inf
        history, scores = logits.topk(9).indices[:, ::2], logits.float()
        for name in filter(options.__contains__, warpers):
            scores = warpers[name](options[name])(history, scores)
        torch.manual_seed(1)
        expected = torch.multinomial(scores.softmax(-1), 1)[:, 0]
        torch.manual_seed(1)
        noise = torch.empty_like(scores).exponential_()
        marks = torch.zeros_like(logits, dtype=torch.uint8).scatter(1, history, IS_REPEATED)
        assert torch.equal(choose(logits, marks, noise, **options)[0], expected)


def test_the_likeliest_token_is_that_of_argmax(device):
    logits = torch.randn(6, 9000, device=device).round().bfloat16()
    logits[0], logits[1, [70, 8000]], logits[2, [5, 4000]] = -math.inf, math.nan, math.inf
    logits[3] = -logits[3].abs()  # zeros of both signs
    logits[3, 8999] = 0
    for view in logits, logits[:, 1:], logits.half(), logits.half()[:, 1:], logits.double():
        assert torch.equal(choose(view)[0], view.argmax(1))


def test_marks_ban_tokens_and_end_rows(device):
    logits = torch.tensor([[3.0, 2, 1], [1, 2, 3], [math.nan, 0, 0], [0, math.inf, 0]], device=device)
    marks = torch.tensor([[BANNED, ENDS_ROW, 0]] * 4, dtype=torch.uint8, device=device)
    logits[2, 2] = math.nan
    chosen, has_ended = choose(logits, marks, torch.ones_like(logits), penalty=2.0)
    assert chosen.tolist() == [1, 2, -1, -1] and has_ended.tolist() == [True, False, True, True]
    assert (marks & IS_REPEATED).nonzero().tolist() == [[0, 1], [1, 2]]
