"""Runs the data movement of a transformers model on our ops: see `patch`.

Importing this also registers `experts_implementation="mmops"`.
"""

import warnings
from collections.abc import Iterator

import transformers
from torch import nn

from torch_mmops.transformers import experts, format1, wrappers
from torch_mmops.transformers.models import PATCHES
from torch_mmops.transformers.patching import Patch, own_class, patches_of, set_patches

__all__ = ["patch", "unpatch"]


def _patches_for(module: nn.Module) -> Iterator[Patch]:
    own = own_class(module)
    for cls in own.__mro__:
        if cls.__module__.startswith("transformers.models.") and cls.__name__ in PATCHES:
            for found in PATCHES[cls.__name__]:
                while found.otherwise and found.mismatch(cls, own):
                    found = found.otherwise
                if reason := found.mismatch(cls, own):
                    raise RuntimeError(
                        f"cannot patch {cls.__name__} of transformers {transformers.__version__}: {reason}. "
                        "Nothing was changed."
                    )
                yield found
            return


def _reason_to_leave(module: nn.Module, change: Patch) -> str | None:
    for method in *change.replaces, *change.wraps:
        if (other := wrappers.replacement(module, method)) is not None:
            return f"its {method} has been replaced, by {getattr(other, '__module__', None) or other}"
    return None


def patch(module: nn.Module) -> list[str]:
    """Patches a model, or any part of one, in place, and returns the names of the submodules that it changed.

    Only this instance changes. Its parameters and `state_dict` keys stay as they are, a deep copy is patched
    too, and a second call does nothing. Quantized experts, and methods that another tool has replaced, are
    left as they are, with a warning.

    Raises:
        ValueError: if there is nothing in `module` that can be patched.
        RuntimeError: if a class lacks what its patch relies on, as in some transformers releases.
    """
    found = [(name, sub, tuple(_patches_for(sub))) for name, sub in module.named_modules()]
    if not any(patches for _, _, patches in found):
        raise ValueError(
            f"nothing to patch in {type(module).__name__}; supported modules: {', '.join(PATCHES)}"
        )
    changed: list[str] = []
    left: dict[str, list[str]] = {}
    for name, sub, patches in found:
        if reason := experts.reason_to_leave(sub, experts.EXPERTS in patches):
            left.setdefault(reason, []).append(name)
            continue
        reasons = {
            change: _reason_to_leave(sub, change) for change in patches if change not in patches_of(sub)
        }
        for reason in set(filter(None, reasons.values())):
            left.setdefault(reason, []).append(name)
        if fresh := [change for change, reason in reasons.items() if not reason]:
            set_patches(sub, (*patches_of(sub), *fresh))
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
