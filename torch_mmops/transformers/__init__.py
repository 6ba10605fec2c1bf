"""Runs the data movement of a transformers model on our ops: see `patch`."""

from torch import nn

from torch_mmops.transformers import ernie
from torch_mmops.transformers.patching import Edits

__all__ = ["patch", "unpatch"]

_PATCHES = ernie.PATCHES


def patch(module: nn.Module) -> list[str]:
    """Patches a model, or any part of one, in place, and returns the names of the submodules that it changed.

    Only this instance changes. Its parameters and `state_dict` keys stay as they are, a deep copy is patched
    too, and a second call does nothing.

    Raises:
        ValueError: if there is nothing in `module` that can be patched.
    """
    found = [
        (name, sub, _PATCHES[cls])
        for name, sub in module.named_modules()
        for cls in _PATCHES
        if isinstance(sub, cls)
    ]
    if not found:
        supported = ", ".join(cls.__name__ for cls in _PATCHES)
        raise ValueError(f"nothing to patch in {type(module).__name__}; supported modules: {supported}")
    fresh = [(name, sub, apply) for name, sub, apply in found if Edits.of(sub) is None]
    for _, sub, apply in fresh:
        apply(Edits(sub))
    return [name for name, _, _ in fresh]


def unpatch(module: nn.Module) -> None:
    """Makes a patched model, or a part of one, stock again."""
    for sub in module.modules():
        if (edits := Edits.of(sub)) is not None:
            edits.undo()
