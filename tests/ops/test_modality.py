"""The masked and text/image ops, beyond what the op table covers."""

import pytest
import torch
from expecttest import assert_expected_inline

import torch_mmops as mm

from helpers import capture, fault_of, message_of


def column(values, device):
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1)


def move(input, text, image, types, is_scatter):
    mm.text_image_gather_scatter(input, text, image, types, *mm.text_image_index(types), is_scatter)


@pytest.mark.parametrize(
    ("types", "text", "image"),
    [([1, 1], [9], [1, 2]), ([0, 1, -1, 0], [1, 4], [2, 9]), ([0, 2, 1], [1], [2, 3]), ([0, 0], [1, 2], [])],
    ids=["empty side", "padding", "video", "empty buffer"],
)
def test_scatter_examples(device, types, text, image):
    buffers = column([9] * len(text), device), column([9] * len(image), device)
    move(column(range(1, len(types) + 1), device), *buffers, torch.tensor(types, device=device), True)
    assert [buffer.flatten().tolist() for buffer in buffers] == [text, image]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.uint32], ids=str)
def test_type_dtypes(device, dtype):
    types = torch.tensor([1, 0, 1], device=device).to(dtype)
    assert [index.tolist() for index in mm.text_image_index(types)] == [[-1, 0, -1], [0, -1, 1]]
    out, text, image = column([0] * 3, device), column([1], device), column([2, 3], device).requires_grad_()
    move(out, text, image, types, False)
    out.backward(column([4, 5, 6], device))
    assert (out.flatten().tolist(), image.grad.flatten().tolist()) == ([2, 1, 3], [4, 6])


def test_compiled_gather_declares_its_write(device):
    def gather_and_add(text, image, types):
        out = torch.zeros(2, 1, device=device)
        move(out, text, image, types, False)
        return out + 1

    compiled = torch.compile(gather_and_add, fullgraph=True, backend="aot_eager")
    assert compiled(
        column([1], device), column([2], device), torch.tensor([1, 0], device=device)
    ).tolist() == [[3], [2]]


def test_compiled_scatter_leaves_its_input_alone(device):
    x = column([1, 2], device).requires_grad_()
    saved = x.exp()
    buffers = column([0], device), column([0], device)
    torch.compile(move, fullgraph=True, backend="aot_eager")(
        saved, *buffers, torch.tensor([1, 0], device=device), True
    )
    (saved.sum() + buffers[0].sum()).backward()
    torch.testing.assert_close(x.grad, x.exp() * column([1, 2], device))


def test_the_last_duplicate_wins_when_deterministic(device, deterministic):
    x, types = column(range(20_000), device).expand(-1, 40), torch.arange(20_000, device=device) % 2
    text, image, index = x.new_zeros(1, 40), x.new_zeros(1, 40), torch.zeros_like(types)
    mm.text_image_gather_scatter(x, text, image, types, index, index, True)
    assert (text.unique().tolist(), image.unique().tolist()) == ([19_998], [19_999])


def test_one_buffer_conjugated(device):
    x = torch.tensor([[1j], [2j]], device=device)
    text, image = torch.zeros_like(x[:1]).conj(), torch.zeros_like(x[:1])
    move(x, text, image, torch.tensor([0, 1], device=device), True)
    assert (text.item(), image.item()) == (1j, 2j)


def test_masks_of_any_rank(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    assert mm.masked_select_rows(x, x > 3).tolist() == [4, 5]
    assert mm.masked_select_rows(x, x[0, 1] > 0).tolist() == [x.tolist()]
    assert mm.masked_scatter_rows(x, x > 3, x[0, :2]).tolist() == [[0, 1, 2], [3, 0, 1]]


@pytest.mark.caching_allocator
def test_replay_with_a_new_mask(cuda):
    base, src, mask = (
        column([0] * 3, cuda),
        column([7], cuda),
        torch.tensor([True, False, False], device=cuda),
    )
    graph, out = capture(lambda: mm.masked_scatter_rows(base, mask, src))
    mask.copy_(mask.flip(0))
    graph.replay()
    assert out.tolist() == [[0], [0], [7]]


def test_faults(device):
    x, mask = torch.ones(4, 2, device=device), torch.tensor([True, True, False, True], device=device)
    types, index = torch.tensor([0, 1, 0, -1], device=device), torch.tensor([0, 1, 2, 99], device=device)
    messages = [
        fault_of(mm.masked_scatter_rows, x, mask, x[:2]),
        fault_of(mm.masked_scatter_rows, x[1:], mask[1:], x[:3]),
        fault_of(mm.masked_scatter_rows_, x.clone(), mask, x[:2], True),
        fault_of(mm.masked_select_rows, x, mask, 2),
        fault_of(mm.text_image_gather_scatter, x, x[:2].clone(), x.clone(), types, index, index, True),
        fault_of(mm.text_image_gather_scatter, x.clone(), x, x, types, index, -index, False),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
mmops::masked_scatter_rows: the mask has 3 true entries, but 2 are needed
mmops::masked_scatter_rows: the mask has 2 true entries, but 3 are needed
mmops::masked_scatter_rows_: the mask has 3 true entries, but 2 are needed
mmops::masked_select_rows: the mask has 3 true entries, but size is 2
mmops::text_image_gather_scatter: index 2 is out of range for size 2
mmops::text_image_gather_scatter: index -1 is out of range for size 4""",
    )
    assert mm.masked_scatter_rows(x, mask, 2 * x[:3]).sum() == 14


def test_errors():
    x, mask, types = torch.ones(4, 2), torch.ones(4).bool(), torch.zeros(4).int()
    messages = [
        message_of(mm.masked_scatter_rows, x, types, x),
        message_of(mm.masked_scatter_rows, x, mask[:3], x),
        message_of(mm.masked_scatter_rows, x, mask, x.half()),
        message_of(mm.masked_scatter_rows, x, mask, x.T),
        message_of(mm.masked_scatter_rows_, x, mask, x),
        message_of(mm.masked_select_rows, x, mask.view(4, 1, 1), 1),
        message_of(mm.masked_select_rows, x, mask, -1),
        message_of(mm.text_image_index, types.view(2, 2)),
        message_of(mm.text_image_gather_scatter, x, x.clone(), x.clone(), types, types[:3], types, True),
        message_of(mm.text_image_gather_scatter, x.clone(), x, x[1:], types, types, types, True),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
mmops::masked_scatter_rows: expected mask to be bool, but it is Int
mmops::masked_scatter_rows: expected mask to have shape [4] (the dimensions that number the rows), but it has shape [3]
mmops::masked_scatter_rows: expected src to have the dtype of base, Float, but it has Half
mmops::masked_scatter_rows: expected src to have rows of shape [2], like base, but it has shape [2, 4]
mmops::masked_scatter_rows_: cannot write to base: it shares memory with src; clone that first
mmops::masked_select_rows: expected mask to have 0 to 2 dimension(s), but it has shape [4, 1, 1]
mmops::masked_select_rows: expected size to be at least 0, but it is -1
mmops::text_image_index: expected token_type_ids to have 1 dimension(s), but it has shape [2, 2]
mmops::text_image_gather_scatter: expected text_index to have shape [4] (an entry for each row of input), but it has shape [3]
mmops::text_image_gather_scatter: cannot write to text_input: it shares memory with image_input; clone that first""",
    )


def test_zeroed_rows_are_not_read(device):
    mask = torch.tensor([False, True], device=device)
    x = torch.tensor([[1.0], [torch.nan]], device=device, requires_grad=True)
    out = mm.masked_zero_rows(x, mask)
    assert out.tolist() == torch.autograd.grad(out, x, x.detach())[0].tolist() == [[1], [0]]
    assert torch.equal(torch.ops.mmops._masked_zero_rows(x, mask), out)
