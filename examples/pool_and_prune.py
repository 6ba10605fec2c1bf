"""Attention pooling over each image's patches, and then pruning to each image's best patches.

Images have different numbers of patches, and lie end to end. No shape depends on where they part, so there
is no host sync, and on a GPU one CUDA graph serves every batch of that size.

    python examples/pool_and_prune.py
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer

import torch_mmops as mm

HEADS, WIDTH, KEPT = 8, 128, 64
Step = Callable[[], tuple[Tensor, Tensor]]


def pool_and_prune(patches: Tensor, scores: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each image's token and best patches, from patches `[N, heads, D]` and scores `[N, heads]`.

    The patches lie end to end too, with zeros after them if some images have fewer than KEPT.
    """
    attention = mm.segment_softmax(scores, offsets)
    pooled = mm.segment_reduce(patches, offsets, weights=attention)

    best_first = scores.amax(1).argsort(descending=True, stable=True)
    images = mm.gather_rows(mm.segment_ids(offsets, len(patches)), best_first)
    kept = mm.route_plan(images, len(pooled), capacity=KEPT).source[: len(pooled) * KEPT]
    return pooled, mm.gather_rows(patches, torch.where(kept < 0, -1, best_first[kept]))


def in_plain_pytorch(patches: Tensor, scores: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    lengths, pooled, kept = offsets.diff().tolist(), [], []
    for own, own_scores in zip(patches.split(lengths), scores.split(lengths), strict=True):
        pooled.append(torch.einsum("nh,nhd->hd", own_scores.softmax(0), own))
        kept.append(own[own_scores.amax(1).argsort(descending=True, stable=True)[:KEPT]])
    return torch.stack(pooled), torch.cat(kept)


def captured(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay() -> tuple[Tensor, Tensor]:
        graph.replay()
        return results

    return replay


def main(device: str, images: int = 64) -> None:
    torch.manual_seed(0)
    offsets = F.pad(torch.randint(KEPT // 2, 1024, (images,)).cumsum(0), (1, 0))
    count = int(offsets[-1])
    inputs = [t.to(device) for t in (torch.randn(count, HEADS, WIDTH), torch.randn(count, HEADS), offsets)]
    steps: dict[str, Step] = {
        "plain PyTorch": partial(in_plain_pytorch, *inputs),
        "torch_mmops": partial(pool_and_prune, *inputs),
    }
    if device == "cuda":
        steps["as a CUDA graph"] = captured(steps["torch_mmops"])

    expected = in_plain_pytorch(*inputs)
    for name, step in steps.items():
        pooled, kept = step()
        torch.testing.assert_close((pooled, kept[: len(expected[1])]), expected)
        timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
        print(f"{name:>16}: {timer.timeit(10).median * 1e3:.2f} ms")
    print(f"The results match, for {images} images with {count} patches on {device}.")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
