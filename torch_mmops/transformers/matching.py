"""Deciding which patches each module gets, before any is changed."""

from collections.abc import Iterator
from typing import NamedTuple

import transformers
from torch import nn

from torch_mmops.transformers import experts, models, vision, wrappers
from torch_mmops.transformers.patches import Patch
from torch_mmops.transformers.patching import own_class, patches_of


class Match(NamedTuple):
    name: str
    module: nn.Module
    reasons: dict[Patch, str | None]
    """Each patch that is meant for the module's class, with the reason to leave it out, if there is one."""

    @property
    def is_foreign_experts(self) -> bool:
        """Whether it is a bank of experts that we found only to warn of it."""
        return bool(self.reasons.get(experts.EXPERTS))


def _known_class(own: type[nn.Module]) -> type[nn.Module] | None:
    for cls in own.__mro__:
        if cls.__name__ in models.PATCHES and cls.__module__.rpartition(".")[0] in models.PACKAGES:
            return cls
    return None


def _fit(
    change: Patch, stock: type[nn.Module], module: nn.Module, kinds: set[str]
) -> tuple[Patch, str | None]:
    own = own_class(module)
    while change.otherwise and change.mismatch(stock, own):
        change = change.otherwise
    if reason := change.mismatch(stock, own):
        if change.must_fit and kinds & {*change.kinds}:
            raise RuntimeError(
                f"cannot patch {stock.__name__} of transformers {transformers.__version__}: {reason}. "
                "Nothing was changed."
            )
        return change, reason
    if reason := change.foreign_code(stock):
        return change, reason
    if change not in patches_of(module):
        for method in *change.replaces, *change.wraps, *change.methods:
            if (other := wrappers.replacement(module, method)) is not None:
                return (
                    change,
                    f"its {method} has been replaced, by {getattr(other, '__module__', None) or other}",
                )
    return change, change.refusal(module)


def match(root: nn.Module, kinds: set[str]) -> Iterator[Match]:
    in_towers: set[nn.Module] = set()
    for name, module in root.named_modules():
        own = own_class(module)
        if stock := _known_class(own):
            patches = dict(_fit(change, stock, module, kinds) for change in models.PATCHES[stock.__name__])
        elif module in in_towers:
            patches = dict(_fit(change, own, module, kinds) for change in models.IN_TOWERS.get(own, ()))
        else:
            patches = {}
        if vision.TOWERS & {*patches}:
            in_towers.update(module.modules())
        if reason := experts.reason_to_leave(module, experts.EXPERTS in patches):
            patches = {experts.EXPERTS: reason}
        if patches:
            yield Match(name, module, patches)
