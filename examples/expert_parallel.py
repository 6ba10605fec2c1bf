"""Expert parallelism: each rank holds some of the experts, and tokens travel to them and back.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/expert_parallel.py

It runs on NCCL if there is a GPU for each rank, and else on gloo and the CPU. It checks its output and its
gradients against a plain computation with all the experts on one rank.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.nn.functional import all_to_all_single

import torch_mmops as mm

EXPERTS_PER_RANK, HIDDEN, CHOICES = 4, 64, 2


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Differentiable: gradients travel the other way."""
    return all_to_all_single(rows.new_empty(sum(received), *rows.shape[1:]), rows, received, sent)


def expert_parallel(x: Tensor, keys: Tensor, weights: Tensor, local_experts: Tensor) -> Tensor:
    ranks, per_rank = dist.get_world_size(), len(local_experts)

    # Sorted by expert is also sorted by rank, so one dispatch fills the whole send buffer.
    plan = mm.route_plan(keys, ranks * per_rank)
    counts = plan.offsets.diff()
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts)
    # The one host sync: all_to_all_single takes its sizes as lists.
    sent, received = torch.stack([counts, arriving]).view(2, ranks, per_rank).sum(2).tolist()
    rows = exchange(mm.dispatch(x, plan), sent, received)

    # Rows arrive by sender and then by expert. A second plan brings each expert's together.
    owners = torch.arange(per_rank, device=x.device).repeat(ranks)
    local = mm.route_plan(owners.repeat_interleave(arriving, output_size=sum(received)), per_rank)
    rows = F.gelu(F.grouped_mm(mm.dispatch(rows, local), local_experts, offs=local.offsets[1:]))

    return mm.combine(exchange(mm.combine(rows, local), received, sent), plan, weights)


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    experts = (
        (torch.randn(ranks * EXPERTS_PER_RANK, HIDDEN, HIDDEN) / HIDDEN**0.5).to(device).requires_grad_()
    )
    torch.manual_seed(1 + rank)
    x = torch.randn(100 + 20 * rank, HIDDEN, device=device, requires_grad=True)
    weights, keys = torch.randn(len(x), len(experts), device=device).softmax(1).topk(CHOICES)

    out = expert_parallel(x, keys, weights, experts.chunk(ranks)[rank])
    expected = (F.gelu(torch.einsum("th,tkho->tko", x, experts[keys])) * weights.unsqueeze(2)).sum(1)

    results = [(y, *torch.autograd.grad(y.square().sum(), (x, experts))) for y in (out, expected)]
    for _, _, of_experts in results:
        dist.all_reduce(of_experts)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print(f"rank {rank} on {dist.get_backend()}: {len(x)} tokens and their gradients match")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
