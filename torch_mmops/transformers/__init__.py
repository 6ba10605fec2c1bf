"""Runs everything between a transformers model's matrix products on our ops: see `patch`.

Importing this also registers `experts_implementation="mmops"`.
"""

import warnings
from collections.abc import Collection

from torch import nn

from torch_mmops.transformers import format1, models
from torch_mmops.transformers.matching import Match, match
from torch_mmops.transformers.patches import Patch
from torch_mmops.transformers.patching import is_current, patches_of, set_patches

__all__ = ["patch", "unpatch"]

KINDS = "merge", "experts", "norm", "rotary", "mlp", "vision", "positions"


def _kinds(names: Collection[str]) -> set[str]:
    kinds = {names} if isinstance(names, str) else set(names)
    if unknown := kinds - {*KINDS}:
        raise ValueError(f"unknown kind {min(unknown)!r}; the kinds are {', '.join(KINDS)}")
    return kinds


def _check_option(option: str, root: nn.Module, matches: list[Match]) -> None:
    needed = [
        (found.name, change, reason)
        for found in matches
        for change, reason in found.reasons.items()
        if option in change.kinds
    ]
    if not any(change.kinds == (option,) for _, change, _ in needed):  # the others only support an option
        raise ValueError(
            f"{type(root).__name__} cannot take {option}: "
            "it has no module for which that is known to be right"
        )
    for name, _, reason in needed:
        if reason:
            raise ValueError(
                f"{name or type(root).__name__} cannot take {option}: {reason}. Nothing was changed."
            )


def patch(
    module: nn.Module,
    only: Collection[str] | None = None,
    skip: Collection[str] | None = None,
    *,
    skip_padding: bool = False,
    skip_logits: bool = False,
) -> list[str]:
    """Patches a model, or any part of one, in place, and returns the names of the submodules that it changed.

    With neither option, every output is stock's, to rounding. Only this instance changes. Its parameters and
    `state_dict` keys stay as they are, and a deep copy is patched too. A second call does nothing, or applies
    its own arguments if they differ. Quantized experts, and methods that another tool has replaced, are left
    as they are, with a warning.

    Args:
        module: a transformers model, or a part of one.
        only: the kinds of patch to apply, out of "merge", "experts", "norm", "rotary", "mlp", "vision" and
            "positions". None means all.
        skip: kinds to leave out.
        skip_padding: the language model computes real tokens only. Outputs keep their shapes, and are finite
            at padding.
        skip_logits: in training mode with `labels`, the loss is computed from the labelled rows alone, and
            `logits` is None.

    Raises:
        ValueError: if there is nothing in `module` that can be patched, or it cannot honour an option.
        RuntimeError: if a class lacks what the merge of features relies on, as in some transformers releases.
    """
    options = {
        name for name, is_on in {"skip_padding": skip_padding, "skip_logits": skip_logits}.items() if is_on
    }
    wanted = _kinds(KINDS if only is None else only) - _kinds(skip or ()) | options
    matches = list(match(module, wanted))
    if all(found.is_foreign_experts for found in matches):
        raise ValueError(
            f"nothing to patch in {type(module).__name__}; supported modules: {', '.join(models.PATCHES)}"
        )
    for option in sorted(options):
        _check_option(option, module, matches)

    changed: list[str] = []
    left: dict[str, list[str]] = {}
    for name, sub, patches in matches:
        asked: dict[Patch, str | None] = {
            change: reason for change, reason in patches.items() if wanted & {*change.kinds}
        }
        for reason in set(filter(None, asked.values())):
            left.setdefault(reason, []).append(name)
        fitting = tuple(change for change, reason in asked.items() if not reason)
        if fitting != patches_of(sub) or not is_current(sub):
            set_patches(sub, fitting)
            changed.append(name)
    for reason, names in left.items():
        others = f" and {len(names) - 1} like it" * (len(names) > 1)
        warnings.warn(
            f"torch_mmops leaves {names[0] or 'the model'}{others} unpatched: {reason}", stacklevel=2
        )
    return changed


def unpatch(module: nn.Module) -> None:
    """Makes a patched model, or a part of one, stock again. What other tools have done to it stays."""
    for sub in module.modules():
        if patches_of(sub):
            set_patches(sub, ())


format1.install(patch)
