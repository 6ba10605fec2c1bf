"""The heads. These do hold all the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_mmops._plain.table import spell_with_extras, spells, widened


def capped_logits(input: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    logits = widened(F.linear(input, weight, bias))
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def _of_targets(logs: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    is_ignored = target.long() == ignore_index
    picked = logs.gather(-1, target.long().masked_fill(is_ignored, 0).unsqueeze(-1)).squeeze(-1)
    return picked.masked_fill(is_ignored, 0)


def _expectation(logs: Tensor, values: Tensor) -> Tensor:
    """Returns each row's mean of `values`, under the distribution with these log-probabilities.

    A class that cannot occur is left out. Its value may be so large that its gradient would be inf times 0.
    """
    probabilities = logs.exp()
    return (probabilities * values.masked_fill(probabilities == 0, 0)).sum(-1)


def scores(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Returns each target's log-probability and each row's entropy, or zeros for an ignored row."""
    logs = logits.log_softmax(-1)
    entropy = -_expectation(logs, logs)
    return _of_targets(logs, target, ignore_index), entropy.masked_fill(target.long() == ignore_index, 0)


@spells("linear_cross_entropy")
def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    reduction: str,
    ignore_index: int,
    softcap: float | None,
) -> Tensor:
    losses = -_of_targets(capped_logits(input, weight, bias, softcap).log_softmax(-1), target, ignore_index)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target.long() != ignore_index).sum()


@spells("linear_log_probs")
def linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    temperature: float,
    ignore_index: int,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    logits = capped_logits(input, weight, bias, softcap) / temperature
    argmax = logits.argmax(-1).masked_fill(target.long() == ignore_index, -1)
    return *scores(logits, target, ignore_index), argmax


@spells("linear_kl_div")
def linear_kl_div(
    input: Tensor,
    weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    temperature: float,
    reverse: bool,
) -> Tensor:
    taught = F.linear(teacher_input, teacher_weight).detach().to(input.dtype)
    student, teacher = (
        (widened(logits) / temperature).log_softmax(-1) for logits in (F.linear(input, weight), taught)
    )
    p, q = (student, teacher) if reverse else (teacher, student)
    return _expectation(p, p - q)


spell_with_extras(
    "_class_losses",
    lambda x, weight, bias, target, ignored, cap, _: (
        linear_cross_entropy(x, weight, target, bias, "none", ignored, cap),
    ),
    extras=2,
)
spell_with_extras(
    "_class_log_probs",
    lambda x, weight, bias, target, ignored, cap, temperature, _: linear_log_probs(
        x, weight, target, bias, temperature, ignored, cap
    ),
    extras=2,
)
spell_with_extras("_class_divergences", lambda *args: (linear_kl_div(*args[:-1]),), extras=2)
