"""Running transformers' common logits processors, its draw and its stop test as one kernel."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process, stopping_criteria

from torch_mmops.transformers.core import guards
from torch_mmops.transformers.generation.step_cache import Buffers

_IS_REPEATED, _ENDS_ROW, _FIRST_BAN = 1, 2, 4  # the bits of a token's mark
_MOST_CLASSES = 2**24 - 1
_STOCK_CHOICE = guards.on_stock((torch, "argmax"), (torch, "multinomial"), (torch.nn.functional, "softmax"))
# Those that the kernel has, in its order, which is that of `generate`. Each gives the lengths of a sequence
# at which it bans some tokens, or else the name of its setting.
_PROCESSORS: dict[type, Any] = {
    logits_process.RepetitionPenaltyLogitsProcessor: "penalty",
    logits_process.MinLengthLogitsProcessor: lambda p: (p.eos_token_id, range(p.min_length)),
    logits_process.MinNewTokensLengthLogitsProcessor: lambda p: (
        p.eos_token_id,
        range(p.prompt_length_to_skip + p.min_new_tokens),
    ),
    logits_process.SuppressTokensLogitsProcessor: lambda p: (p.suppress_tokens, range(2**62)),
    logits_process.SuppressTokensAtBeginLogitsProcessor: lambda p: (
        p.begin_suppress_tokens,
        range(p.begin_index, p.begin_index + 1),
    ),
    logits_process.TemperatureLogitsWarper: "temperature",
    logits_process.TopKLogitsWarper: "top_k",
    logits_process.TopPLogitsWarper: "top_p",
    logits_process.MinPLogitsWarper: "min_p",
}


def are_transformers_own(calls: Any) -> bool:
    """Whether a processor or a stopping rule, or a list of them, runs only transformers' code.

    One of its own classes may hold other code, such as a `prefix_allowed_tokens_fn` or a guiding model.
    """
    if not (
        guards.is_in(type(calls).__module__, ("transformers",)) and guards.is_stock(type(calls).__call__)
    ):
        return False
    if isinstance(calls, list):
        return all(map(are_transformers_own, calls))
    return not any(map(callable, vars(calls).values()))


@dataclass
class Rules:
    """How a call chooses its tokens, and when a sequence ends."""

    is_random: bool
    max_length: int
    stops: Tensor | None
    positions: int | None
    """How many the model has, if its config says."""
    bans: list[tuple[Tensor, range]] = field(default_factory=list)
    penalty: float = 1.0
    unpenalised: Tensor | int = 0
    """The tokens at the start of each prompt that the penalty leaves out."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, processors: Any, criteria: Any, config: Any, logits: Tensor, length: int) -> "Rules | None":
        """Returns None unless the kernel does all that these do, after prompts of this length."""
        kinds, by_kind = list(map(type, processors)), {type(each): each for each in criteria}
        stop = by_kind.pop(stopping_criteria.EosTokenCriteria, None)
        if [*by_kind] != [stopping_criteria.MaxLengthCriteria] or len(criteria) != 1 + bool(stop):
            return None
        if kinds != [kind for kind in _PROCESSORS if kind in kinds] or logits.shape[1] > _MOST_CLASSES:
            return None
        if not (are_transformers_own(processors) and are_transformers_own(criteria)):
            return None
        if not guards.all_hold(_STOCK_CHOICE):
            return None
        (limit,) = by_kind.values()
        stops = stop and stop.eos_token_id
        rules = cls(bool(config.do_sample), limit.max_length, stops, limit.max_position_embeddings)
        for processor, read in zip(processors, map(_PROCESSORS.__getitem__, kinds), strict=True):
            state = vars(processor)
            usual = state.get("filter_value", -math.inf), state.get("min_tokens_to_keep", 1)
            if usual != (-math.inf, 1):
                return None
            if (ignored := state.get("prompt_ignore_length")) is not None:
                rules.unpenalised = torch.as_tensor(ignored, device=logits.device).view(-1, 1)
                if (rules.unpenalised > length).any():
                    return None
            if isinstance(read, str):
                setattr(rules, read, state[read])
            else:
                rules.bans.append(read(processor))
        # Top-p may cut between equal scores, and on the CPU torch's sort leaves those in an order of its own.
        has_known_ties = rules.top_p == 1 or (logits.is_cuda and logits.shape[1] > 32)
        return rules if has_known_ties and (stop is None or config._pad_token_tensor is not None) else None


class Sampler:
    """Chooses a batch's tokens by some rules."""

    def __init__(self, rules: Rules, prompts: Tensor, classes: int) -> None:
        self.rules, device = rules, prompts.device
        every, marks = torch.arange(classes, device=device), prompts.new_zeros(classes, dtype=torch.uint8)
        marked = {_FIRST_BAN << place: tokens for place, (tokens, _) in enumerate(rules.bans)}
        for bit, tokens in (marked | {_ENDS_ROW: rules.stops}).items():
            if tokens is not None:
                marks.add_(torch.isin(every, tokens.to(device)), alpha=bit)
        self.marks = marks.expand(len(prompts), -1)
        if rules.penalty != 1:  # a spare class takes the tokens that do not count
            is_counted = torch.arange(prompts.shape[1], device=device) >= rules.unpenalised
            counted = prompts.long().clamp(max=classes).where(is_counted, classes)
            repeated = marks.new_zeros(len(prompts), classes + 1).scatter_(1, counted, _IS_REPEATED)
            self.marks = repeated[:, :-1] | marks
        self.noise = marks.new_empty(self.marks.shape, dtype=torch.float32) if rules.is_random else None

    def draw_noise(self) -> None:
        """Draws what `torch.multinomial` would: a number for each class of each sequence, ended or not."""
        if self.noise is not None:
            self.noise.exponential_()

    def choose(self, logits: Tensor, buffers: Buffers, length: int) -> Tensor:
        """Returns the token that follows `length` others in each row, and makes it the next step's input.

        It is -1 if the row has ended, or if its scores are no distribution.
        """
        rules, rows = self.rules, len(logits)
        banned = sum(_FIRST_BAN << i for i, (_, lengths) in enumerate(rules.bans) if length in lengths)
        ids, firsts = buffers.inputs["input_ids"][:rows, 0], buffers.firsts[:rows]
        options = banned, rules.penalty, rules.temperature, rules.top_k, rules.top_p, rules.min_p
        return torch.ops.mmops._choose_tokens(
            logits, buffers.sequences[:rows], self.marks, self.noise, ids, firsts, *options
        )
