"""Runs everything between a transformers model's matrix products on our ops: see `patch`.

Importing this also registers `experts_implementation="mmops"`.
"""

import warnings
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from torch_mmops.transformers import format1, registry
from torch_mmops.transformers.matching import Finding, match
from torch_mmops.transformers.patches import KINDS, Foreign, Patch, Unfit
from torch_mmops.transformers.patching import is_current, patches_of, set_patches
from torch_mmops.transformers.reports import Report, grouped

__all__ = ["patch", "register", "report", "unpatch"]


def _kinds(names: Collection[str]) -> set[str]:
    kinds = {names} if isinstance(names, str) else set(names)
    if unknown := kinds - {*KINDS}:
        raise ValueError(f"unknown kind {min(unknown)!r}; the kinds are {', '.join(KINDS)}")
    return kinds


def _check_option(option: str, findings: list[Finding], names: dict[nn.Module, str], model: str) -> None:
    outcomes = [(module, outcome) for module, kind, outcome in findings if kind == option]
    if not outcomes:
        raise ValueError(
            f"{model} cannot take {option}: it has no module for which that is known to be right"
        )
    for module, outcome in outcomes:
        if isinstance(outcome, Unfit):
            raise ValueError(
                f"{names[module] or model} cannot take {option}: {outcome}. Nothing was changed."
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

    A module is recognised by its structure, and patched only if a probe shows that ours computes the same.
    `report` says what was left, and why. With neither option, every output is stock's, to rounding. Only this
    instance changes. Its parameters and `state_dict` keys stay as they are, and a deep copy is patched too. A
    second call does nothing, or applies its own arguments if they differ. Quantized experts, and methods that
    another tool has replaced, are left as they are, with a warning.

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
    """
    options = {
        name for name, is_on in {"skip_padding": skip_padding, "skip_logits": skip_logits}.items() if is_on
    }
    wanted = _kinds(KINDS if only is None else only) - _kinds(skip or ()) | options
    findings, names = match(module), {sub: name for name, sub in module.named_modules()}
    if not any(kind in KINDS or (kind and isinstance(outcome, Patch)) for _, kind, outcome in findings):
        raise ValueError(f"nothing to patch in {type(module).__name__}; the kinds are {', '.join(KINDS)}")
    for option in sorted(options):
        _check_option(option, findings, names, type(module).__name__)

    chosen: dict[nn.Module, dict[Patch, None]] = {sub: {} for sub in names}
    foreign: dict[str, str] = {}
    for sub, kind, outcome in findings:
        if isinstance(outcome, Patch) and wanted & {*outcome.kinds}:
            chosen[sub][outcome] = None
        elif isinstance(outcome, Foreign) and (
            kind in wanted or (kind == "skip_padding" and "positions" in wanted)
        ):
            foreign[names[sub]] = str(outcome)
    changed = [
        sub for sub, patches in chosen.items() if tuple(patches) != patches_of(sub) or not is_current(sub)
    ]
    for sub in changed:
        set_patches(sub, tuple(chosen[sub]))
    for modules, reason in grouped(foreign):
        warnings.warn(f"torch_mmops leaves {modules} unpatched: {reason}", stacklevel=2)
    return [names[sub] for sub in changed]


def unpatch(module: nn.Module) -> None:
    """Makes a patched model, or a part of one, stock again. What other tools have done to it stays."""
    for sub in module.modules():
        if patches_of(sub):
            set_patches(sub, ())


def report(module: nn.Module) -> Report:
    """Returns, for each kind and option, which submodules are patched, which are left, and why.

    The result prints as a table. Its `patched[kind]` lists names, and its `left[kind]` maps names to reasons.
    Before `patch`, it says what would fit.
    """
    return Report.of(module)


def register(
    cls: type[nn.Module],
    kind: str,
    forward: Callable[..., Any] | None,
    example: Callable[[Any], tuple[Any, ...]] | None = None,
) -> None:
    """Tells later calls of `patch` how to treat a class, in place of what they would find by themselves.

    Args:
        cls: the class itself. Its subclasses are not affected.
        kind: the kind by which `only`, `skip` and `report` know it.
        forward: takes the module, and then the arguments of its own `forward`. With None, the class is left
            as it is. A patched model can be pickled if this can.
        example: given a copy of the module, on the CPU in float32, returns arguments for it. A module is then
            patched only if both give the same results and gradients. Without one, `forward` is trusted.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"expected a subclass of nn.Module, but got {cls!r}")
    if not (forward is None or callable(forward)):
        raise TypeError(f"expected forward to be a function or None, but got {forward!r}")
    (kind,) = _kinds([kind])
    registry.ENTRIES[cls, kind] = registry.Entry(forward, example)


format1.install(patch)
