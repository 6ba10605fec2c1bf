"""The libraries behind `varlen_attention`, called directly with all that they need worked out beforehand."""

import importlib.util
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

HAS_CUDNN = (
    bool(importlib.util.find_spec("cudnn"))
    and torch.cuda.is_available()
    and torch.cuda.get_device_capability() >= (9, 0)
)


def flash(offsets: Tensor, longest: int, causal: bool) -> Callable[..., Tensor]:
    forward = torch.ops.aten._flash_attention_forward.default
    return lambda q, k, v: forward(q, k, v, offsets, offsets, longest, longest, 0.0, causal, False)[0]


class CudnnPlan:
    """For exactly these lengths, and for contiguous bfloat16 tensors."""

    def __init__(self, lengths: list[int], q: Tensor, k: Tensor, causal: bool, is_backward: bool) -> None:
        import cudnn

        self.types, self.lengths, self.constants = cudnn.data_type, lengths, {}
        self.handle, self.set_stream = cudnn.create_handle(), cudnn.set_stream
        wide = self.types.FLOAT
        self.graph = cudnn.pygraph(
            io_data_type=self.types.BFLOAT16,
            intermediate_data_type=wide,
            compute_data_type=wide,
            handle=self.handle,
        )
        rows = [
            q.shape[1:],
            k.shape[1:],
            k.shape[1:],
            q.shape[1:],
            (q.shape[1], 1),
        ]  # of q, k, v, out and lse
        options = {"attn_scale": q.shape[2] ** -0.5, "use_causal_mask": causal, "use_padding_mask": True}
        options |= {name: self.constant(lengths, torch.int32) for name in ("seq_len_q", "seq_len_kv")}
        if is_backward:
            inputs = [self.ragged(row) for row in (*rows[:4], rows[0], rows[4])]
            options |= dict.fromkeys(["max_total_seq_len_q", "max_total_seq_len_kv"], -(-len(q) // 64) * 64)
            outputs = zip(rows[:3], self.graph.sdpa_backward(*inputs, **options), strict=True)
        else:
            inputs = [self.ragged(row) for row in rows[:3]]
            outputs = zip(rows[3:], self.graph.sdpa(*inputs, generate_stats=True, **options), strict=True)
        self.nodes = inputs + [self.ragged(row, node).set_output(True) for row, node in outputs]
        self.graph.build([cudnn.heur_mode.A])

    def constant(self, values: list[int], dtype: torch.dtype) -> Any:
        tensor = torch.tensor(values, dtype=dtype, device="cuda").view(-1, 1, 1, 1)
        node = self.graph.tensor_like(tensor)
        self.constants[node] = tensor
        return node

    def ragged(self, row: Any, node: Any = None) -> Any:
        (heads, width), longest = row, max(self.lengths)
        shape = [len(self.lengths), heads, longest, width]
        strides = [longest * heads * width, width, heads * width, 1]
        node = (
            self.graph.tensor(dim=shape, stride=strides)
            if node is None
            else node.set_dim(shape).set_stride(strides)
        )
        node.set_data_type(self.types.FLOAT if width == 1 else self.types.BFLOAT16)
        node.set_ragged_offset(
            self.constant(
                [start * heads * width for start in accumulate(self.lengths, initial=0)], torch.int64
            )
        )
        return node

    def __call__(self, *tensors: Tensor) -> None:
        self.set_stream(self.handle, torch.cuda.current_stream().cuda_stream)
        workspace = torch.empty(self.graph.get_workspace_size(), dtype=torch.uint8, device="cuda")
        self.graph.execute(
            self.constants | dict(zip(self.nodes, tensors, strict=True)), workspace, handle=self.handle
        )


def cudnn(
    lengths: list[int], q: Tensor, k: Tensor, causal: bool, with_backward: bool
) -> Callable[..., Tensor]:
    plans = [
        CudnnPlan(lengths, q, k, causal, is_backward) for is_backward in (False, True)[: 1 + with_backward]
    ]

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            results = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
            plans[0](q, k, v, *results)
            context.save_for_backward(q, k, v, *results)
            return results[0]

        @staticmethod
        def backward(context: Any, grad: Tensor) -> tuple[Tensor, ...]:
            *inputs, out, lse = context.saved_tensors
            grads = tuple(map(torch.empty_like, inputs))
            plans[1](*inputs, out, grad, lse, *grads)
            return grads

    return Attention.apply
