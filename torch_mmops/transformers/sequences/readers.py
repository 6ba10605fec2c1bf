"""Finding out which places of a padded batch the language model's callers will read.

Note [Who reads the padding]
A head may read the hidden state at a pad: a loss whose label follows one, a classifier that pools the last
column, or a softmax over the whole row. So before the language model drops its padding, it asks each model
that is calling it. It finds those, with their arguments, on Python's stack. A wrapper round a head's
`forward` could not tell it, because TRL and Liger-Kernel replace that method, and the head may not be patched
at all.

Each caller follows one of the few rules in `reading_rules.py`, and `reading_proof.py` finds out which.
"""

import operator
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_mmops.transformers.core import guards, hooks, modules, wrappers
from torch_mmops.transformers.core.callers import Caller
from torch_mmops.transformers.core.patch import Found, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import patches_of
from torch_mmops.transformers.proof import runner, signatures
from torch_mmops.transformers.sequences import reading_proof, reading_rules, structure
from torch_mmops.transformers.sequences.reading_rules import Rule

KIND = None
_TRAINERS = "liger_kernel", "trl"  # their own `forward` computes the usual loss of the next token


class Reads(NamedTuple):
    places: Tensor | None
    """bool, `[B, S]`."""
    is_only_the_end: bool
    """Whether no result comes back for the earlier places, as in `generate`."""


def of(callers: Iterable[Caller], mask: Tensor) -> Reads:
    """Returns what these callers of a language model read. It raises `Unfit` if that may be anything."""
    found: list[Tensor | None] = []
    rules: dict[nn.Module, Rule] = {}
    is_generating, kept = False, 0
    for model, method, arguments in callers:
        if hooks.has_users_on_output(model):
            raise Unfit(f"a hook on its {type(model).__name__} would see the padding: remove the hook")
        if method == "generate":
            is_generating = True
        elif _is_a_reader(model):
            rule = rules.get(model) or rules.setdefault(model, _rule_of(model))
            found.append(rule(model, arguments, mask))
            kept = max(kept, count) if type(count := arguments.get("logits_to_keep")) is int else kept
    if is_generating:
        found.append(reading_rules.last_columns(max(kept, 1), mask))
    places = [read for read in found if read is not None]
    return Reads(reduce(operator.or_, places) if places else None, is_generating or kept == 1)


def _is_a_reader(model: nn.Module) -> bool:
    """Whether what it reads must be stock's. Code round the patched module is promised no values at pads."""
    if isinstance(model, PreTrainedModel):
        return not structure.is_decoder(model)
    return holds_a_language_model() in patches_of(model)


def _rule_of(model: Any) -> Rule:
    name, parts = type(model).__name__, reading_proof.own_parts(model)
    if reading_proof.may_have_a_head(model) and (hook := hooks.first_users(parts)):
        raise Unfit(f"{hook} would see the padding: remove the hook")
    replaced = wrappers.replacement(model, "forward") if "forward" in vars(model) else None
    forward = replaced or modules.own_class(model).forward
    if guards.is_in(next(guards.authors(forward)), _TRAINERS):
        return reading_rules.before_labels
    try:
        if replaced:
            raise Unfit("its forward has been replaced")
        return runner.once(
            (reading_proof.prove, signatures.of([model, *parts])), partial(reading_proof.prove, model)
        )
    except Unfit as unfit:
        advice = (
            ""
            if isinstance(model, PreTrainedModel)
            else ". If it does not, patch the model inside it instead"
        )
        raise Unfit(f"its {name} may read any padded place ({unfit}){advice}") from None


@recipe
def holds_a_language_model() -> Patch:
    """Marks a module of the user's that was given to `patch`, so that what it reads counts as a model's."""
    return Patch(None, needed_by=("skip_padding",))


def recognise(module: nn.Module) -> Found:
    own = modules.own_class(module)
    is_users = not isinstance(module, PreTrainedModel) and not guards.is_in(
        own.__module__, ("peft", "deepspeed")
    )
    if is_users and own.forward is not nn.Module.forward and structure.holds_decoder(module):
        yield module, holds_a_language_model()
