"""A self-check: routes a mixed batch on the best device there is, beside plain PyTorch."""

import platform
from importlib import metadata

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import torch_mmops as mm
from torch_mmops._extension import BUILD

HIDDEN, EXPERTS_PER_SIDE, CHOICES = 2560, 64, 6


def ours(x: Tensor, keys: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    plan = mm.route_plan(keys, 2 * EXPERTS_PER_SIDE)
    packed = mm.dispatch(x, plan)
    return packed, mm.combine(packed, plan, weights)


def plain(x: Tensor, keys: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    source = keys.flatten().argsort(stable=True)
    slot = torch.empty_like(source).scatter_(0, source, torch.arange(len(source), device=x.device))
    packed = x.index_select(0, source // CHOICES)
    return packed, (packed[slot.view_as(keys)] * weights[..., None]).sum(1)


def main() -> None:
    on_gpu = torch.cuda.is_available() and BUILD["cuda"] is not None
    device, tokens = ("cuda", 16384) if on_gpu else ("cpu", 1024)
    built_for = f"CUDA {BUILD['cuda']}" if BUILD["cuda"] else "the CPU alone"
    version = next((found.version for found in metadata.distributions(name="torch_mmops")), "(not installed)")
    print(f"torch_mmops {version}, built with torch {BUILD['torch']} for {built_for}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, on", end=" ")
    print(torch.cuda.get_device_name() if on_gpu else f"the CPU with {torch.get_num_threads()} threads")

    torch.manual_seed(0)
    is_image = torch.arange(tokens, device=device) % 1024 >= 256
    x = torch.randn(tokens, HIDDEN, device=device, dtype=torch.bfloat16)
    scores, experts = torch.rand(tokens, EXPERTS_PER_SIDE, device=device).topk(CHOICES)
    batch = x, experts + EXPERTS_PER_SIDE * is_image[:, None], scores.softmax(1).to(x.dtype)
    images = int(is_image.sum())
    print(f"Routing {tokens - images} text and {images} image tokens to {CHOICES} experts each, and back")

    torch.testing.assert_close(ours(*batch), plain(*batch))
    mm.check_errors()
    print("  the results match")
    for name, route in (("plain PyTorch", plain), ("torch_mmops", ours)):
        timer = Timer(
            "route(*batch)", globals={"route": route, "batch": batch}, num_threads=torch.get_num_threads()
        )
        print(f"  {name:14}{timer.blocked_autorange(min_run_time=0.5).median * 1e3:8.2f} ms")


if __name__ == "__main__":
    main()
