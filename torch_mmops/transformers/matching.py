"""Deciding which patches each module gets, before any is changed."""

from collections.abc import Iterator
from typing import NamedTuple

import transformers
from torch import nn

from torch_mmops.transformers import experts, models, vision, wrappers
from torch_mmops.transformers.patching import Patch, own_class, patches_of


class Match(NamedTuple):
    name: str
    module: nn.Module
    patches: dict[Patch, str | None]
    """Each one that is meant for the module's class, with the reason to leave it out, if there is one."""


def _known_class(own: type[nn.Module]) -> type[nn.Module] | None:
    for cls in own.__mro__:
        if cls.__name__ in models.PATCHES and cls.__module__.rpartition(".")[0] in models.PACKAGES:
            return cls
    return None


def _fit(change: Patch, stock: type[nn.Module], module: nn.Module) -> tuple[Patch, str | None]:
    own = own_class(module)
    while change.otherwise and change.mismatch(stock, own):
        change = change.otherwise
    if reason := change.mismatch(stock, own):
        if change.must_fit:
            raise RuntimeError(
                f"cannot patch {stock.__name__} of transformers {transformers.__version__}: {reason}. "
                "Nothing was changed."
            )
        return change, reason
    if change not in patches_of(module):
        for method in *change.replaces, *change.wraps, *["forward"] * bool(change.calls):
            if (other := wrappers.replacement(module, method)) is not None:
                return (
                    change,
                    f"its {method} has been replaced, by {getattr(other, '__module__', None) or other}",
                )
    return change, change.refusal(module)


def match(root: nn.Module) -> Iterator[Match]:
    in_towers: set[nn.Module] = set()
    for name, module in root.named_modules():
        own = own_class(module)
        if stock := _known_class(own):
            patches = dict(_fit(change, stock, module) for change in models.PATCHES[stock.__name__])
        elif module in in_towers:
            patches = dict(_fit(change, own, module) for change in models.IN_TOWERS.get(own, ()))
        else:
            patches = {}
        if vision.TOWERS & {*patches}:
            in_towers.update(module.modules())
        if reason := experts.reason_to_leave(module, experts.EXPERTS in patches):
            patches = {experts.EXPERTS: reason}
        if patches:
            yield Match(name, module, patches)
