"""Token routing, in bfloat16."""

from functools import partial

import torch
from torch import Tensor

import torch_mmops as mm
from benchmarks.case import Case, Setting, Work, size_of


def image_mask(tokens: int, device: str) -> Tensor:
    """In each 1,024 tokens the first 256 are text; in a small batch, 2 of each 8."""
    period = 1024 if tokens >= 1024 else 8
    return torch.arange(tokens, device=device) % period >= period // 4


def sized(setting: Setting, tokens: int) -> int:
    return setting.scaled(tokens) if tokens > 64 else tokens


def sides(setting: Setting, tokens: int, width: int) -> tuple[Tensor, Tensor, mm.RoutePlan, list[int]]:
    x = setting.randn(sized(setting, tokens), width)
    is_image = image_mask(len(x), setting.device)
    plan = mm.route_plan(is_image, 2)
    return x, is_image, plan, plan.offsets.diff().tolist()


def split(tokens: int, width: int, setting: Setting) -> Work:
    x, is_image, plan, sizes = sides(setting, tokens, width)
    text, image = plan.source.long().split(sizes)
    each = is_image[:, None].expand_as(x)
    return Work(
        (x,),
        lambda x: mm.split_rows(x, plan, sizes),
        {"index_select": lambda x: [x.index_select(0, text), x.index_select(0, image)]},
        2 * size_of(x),
        others={"transformers": lambda x: [x[~each], x[each]]},
    )


def join(tokens: int, width: int, setting: Setting) -> Work:
    x, is_image, plan, sizes = sides(setting, tokens, width)
    slot, each = plan.slot.long(), is_image[:, None].expand_as(x)

    def by_element(parts: list[Tensor]) -> Tensor:
        out = torch.zeros_like(x)
        out[~each], out[each] = parts[0].flatten(), parts[1].flatten()
        return out

    return Work(
        (mm.split_rows(x, plan, sizes),),
        lambda parts: mm.join_rows(parts, plan),
        {"cat, index_select": lambda parts: torch.cat(parts).index_select(0, slot)},
        2 * size_of(x),
        others={"transformers": by_element},
    )


def text_image_gather(tokens: int, width: int, setting: Setting) -> Work:
    x, is_image, plan, sizes = sides(setting, tokens, width)
    types, slot, out = is_image.int(), plan.slot.long(), torch.empty_like(x)
    indices = mm.text_image_index(types)

    def ours(text: Tensor, image: Tensor) -> Tensor:
        mm.text_image_gather_scatter(out, text, image, types, *indices, False)
        return out

    return Work(
        tuple(mm.split_rows(x, plan, sizes)),
        ours,
        {"cat, index_select": lambda *parts: torch.cat(parts).index_select(0, slot)},
        2 * size_of(x),
    )


def plan(count: int, groups: int, setting: Setting) -> Work:
    keys = torch.randint(groups, (setting.scaled(count),), device=setting.device)
    ranks, bounds = torch.arange(len(keys), device=keys.device), torch.arange(groups + 1, device=keys.device)

    def eager(keys: Tensor) -> tuple[Tensor, ...]:
        ordered, source = keys.sort(stable=True)
        return (
            torch.empty_like(source).scatter_(0, source, ranks),
            source,
            torch.searchsorted(ordered, bounds),
        )

    return Work((keys,), lambda keys: mm.route_plan(keys, groups), {"sort": eager}, 2 * size_of(keys))


def top_k(setting: Setting, tokens: int, choices: int) -> tuple[mm.RoutePlan, Tensor]:
    experts = {6: 64, 8: 128}[choices]
    scores, keys = torch.rand(sized(setting, tokens), experts, device=setting.device).topk(choices)
    return mm.route_plan(keys, experts), scores.softmax(1).bfloat16()


def dispatch(tokens: int, width: int, choices: int, backward: bool, setting: Setting) -> Work:
    plan, weights = top_k(setting, tokens, choices)
    x, token = setting.randn(len(weights), width), plan.source.long() // choices
    return Work(
        (x,),
        lambda x: mm.dispatch(x, plan),
        {"x[token]": lambda x: x[token], "index_select": lambda x: x.index_select(0, token)},
        (1 + backward) * (1 + choices) * size_of(x),
        backward=backward,
        tolerance=0.01 * backward,
    )


def combine(tokens: int, width: int, choices: int, backward: bool, setting: Setting) -> Work:
    plan, weights = top_k(setting, tokens, choices)
    rows, slot = setting.randn(weights.numel(), width), plan.slot.long()
    return Work(
        (rows, weights),
        lambda rows, weights: mm.combine(rows, plan, weights),
        {"gather, sum": lambda rows, weights: (rows[slot] * weights[..., None]).sum(1)},
        size_of(rows) * (1 + 2 * backward) + size_of(rows) // choices * (1 + backward),
        backward=backward,
        tolerance=0.01,
    )


def masked_scatter(in_place: bool, backward: bool, setting: Setting) -> Work:
    base, src = setting.randn(setting.scaled(16384), 3584), setting.randn(setting.scaled(12288), 3584)
    mask = image_mask(len(base), setting.device)
    ours = mm.masked_scatter_rows_ if in_place else mm.masked_scatter_rows
    index_copy = Tensor.index_copy_ if in_place else Tensor.index_copy
    by_element = Tensor.masked_scatter_ if in_place else Tensor.masked_scatter
    return Work(
        (base, src),
        lambda base, src: ours(base, mask, src),
        {"index_copy": lambda base, src: index_copy(base, 0, mask.nonzero_static(size=len(src))[:, 0], src)},
        2 * size_of(src if in_place else base) + backward * (2 * size_of(base) + size_of(src)),
        others={"transformers": lambda base, src: by_element(base, mask[:, None].expand_as(base), src)},
        backward=backward,
    )


def side_cases(tokens: int, width: int, bar: float | None) -> list[Case]:
    ops = {"split_rows": split, "join_rows": join} | (
        {"text_image gather": text_image_gather} if width == 2560 else {}
    )
    return [Case(f"{name} {tokens}x{width}", partial(op, tokens, width), bar) for name, op in ops.items()]


def expert_cases(
    tokens: int, width: int, choices: int, backward: bool, bars: tuple[float | None, ...]
) -> list[Case]:
    label = f"{' fwd+bwd' * backward} {tokens}x{width} top-{choices}"
    return [
        Case(op.__name__ + label, partial(op, tokens, width, choices, backward), bar)
        for op, bar in zip((dispatch, combine), bars, strict=True)
    ]


CASES = [
    *side_cases(16384, 2560, 95),
    *side_cases(16384, 8192, 95),
    *side_cases(16384, 3420, 93),
    *side_cases(64, 2560, None),
    *(
        Case(f"route_plan {count} keys {groups} groups", partial(plan, count, groups), speedup=4)
        for count, groups in ((16384, 2), (98304, 64), (1048576, 3))
    ),
    *expert_cases(16384, 2560, 6, False, (88, 95)),
    *expert_cases(16384, 2560, 6, True, (88, 88)),
    *expert_cases(8192, 4096, 8, False, (88, 95)),
    *expert_cases(8192, 4096, 8, True, (88, 88)),
    *expert_cases(64, 2560, 6, False, (None, None)),
    Case("masked_scatter_rows", partial(masked_scatter, False, False), 88),
    Case("masked_scatter_rows fwd+bwd", partial(masked_scatter, False, True), 85),
    Case("masked_scatter_rows_", partial(masked_scatter, True, False), 85),
]
