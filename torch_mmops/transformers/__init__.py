"""Runs the data movement of a transformers model on our ops: see `patch`.

Importing this also registers `experts_implementation="mmops"`.
"""

from collections.abc import Iterator

import transformers
from torch import nn

from torch_mmops.transformers.models import PATCHES
from torch_mmops.transformers.patching import Edits, Patch

__all__ = ["patch", "unpatch"]


def _find(module: nn.Module) -> Iterator[tuple[str, nn.Module, Patch]]:
    for name, sub in module.named_modules():
        for cls in type(sub).__mro__:
            if cls.__module__.startswith("transformers.models.") and (found := PATCHES.get(cls.__name__)):
                while found.otherwise and found.missing_seam(cls, type(sub)):
                    found = found.otherwise
                if reason := found.missing_seam(cls, type(sub)):
                    raise RuntimeError(
                        f"cannot patch {cls.__name__} of transformers {transformers.__version__}: {reason}. "
                        "Nothing was changed."
                    )
                yield name, sub, found
                break


def patch(module: nn.Module) -> list[str]:
    """Patches a model, or any part of one, in place, and returns the names of the submodules that it changed.

    Only this instance changes. Its parameters and `state_dict` keys stay as they are, a deep copy is patched
    too, and a second call does nothing.

    Raises:
        ValueError: if there is nothing in `module` that can be patched.
        RuntimeError: if a class lacks what its patch relies on, as in some transformers releases.
    """
    found = list(_find(module))
    if not found:
        raise ValueError(
            f"nothing to patch in {type(module).__name__}; supported modules: {', '.join(PATCHES)}"
        )
    fresh = [(name, sub, change) for name, sub, change in found if Edits.of(sub) is None]
    for _, sub, change in fresh:
        Edits(sub, change)
    return [name for name, _, _ in fresh]


def unpatch(module: nn.Module) -> None:
    """Makes a patched model, or a part of one, stock again."""
    for sub in module.modules():
        if (edits := Edits.of(sub)) is not None:
            edits.undo()
