"""Loading the patched models that were pickled in formats 1 and 2.

Those name private functions and classes in Python modules that no longer exist. Placeholders take their
names. Loading works out from them what `patch` was asked for, and then patches the module as `storage.load`
would.

- Format 1 holds `partial`s and hooks of ours, and on each patched module an `Edits` that lists them. It had
  no options.
- Format 2 makes each patched module with `_new`, from its class and from a call of each of its patches'
  recipes.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from torch_mmops.transformers import registry, storage

# The old Python modules, with the kind that asked for their recipes.
_KINDS_BY_FILE = {
    **dict.fromkeys(("experts", "dense_experts", "ernie"), "experts"),
    **dict.fromkeys(("mlp", "gelu_mlp"), "mlp"),
    **dict.fromkeys(("vision", "pixel_shuffle"), "vision"),
    **dict.fromkeys(("towers", "positions", "padding"), "positions"),
    **{"norms": "norm", "rotary": "rotary", "merge": "merge", "loss": "skip_logits"},
    **dict.fromkeys(("attention", "faults", "patching", "sizes")),
}


class _OldPatch(NamedTuple):
    kind: str | None
    """None if it only helped others."""
    forward: Any = None
    """The user's, if it was registered."""


class _Form(tuple[Any, ...]):
    """What a proof found. It is not used."""

    def __new__(cls, *fields: Any) -> "_Form":
        return super().__new__(cls)


def _old_recipe(file: str, name: str, *arguments: Any) -> _OldPatch:
    if name == "unpadded":
        return _OldPatch("skip_padding")
    return _OldPatch(arguments[0] if file == "attention" else _KINDS_BY_FILE[file])


def _new(own: type[nn.Module], patches: tuple[_OldPatch, ...], release: str) -> nn.Module:
    def finish(state: dict[str, Any]) -> None:
        state.pop("_mmops_router", None)
        forwards = {kind: forward for kind, forward in patches if kind and forward}
        storage.load(module, (state, tuple(kind for kind, _ in patches if kind), forwards))

    module = object.__new__(own)
    storage.when_loaded(module, finish)
    return module


class _Edits:
    patch: Callable[[nn.Module], Any]

    def __setstate__(self, edits: dict[str, Any]) -> None:
        def finish(state: dict[str, Any]) -> None:
            del state["_mmops_edits"]
            for method, earlier in edits["_replaced"].items():
                del state[method]
                if earlier is not None:
                    state[method] = earlier
            edits["module"].__setstate__(state)
            for hook in edits["_hooks"]:
                hook.remove()
            _Edits.patch(edits["module"])

        # The module is still empty: its own state, of which this is a part, comes next.
        storage.when_loaded(edits["module"], finish)


def _placeholder(file: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return {"_new": _new, "Edits": _Edits, "Form": _Form}.get(name) or partial(_old_recipe, file, name)


def install(patch: Callable[[nn.Module], Any]) -> None:
    """Gives the old Python modules' names to placeholders, where `pickle` will find them."""
    _Edits.patch = patch
    for file in _KINDS_BY_FILE:
        placeholder = sys.modules[f"{__package__}.{file}"] = ModuleType(f"{__package__}.{file}")
        vars(placeholder)["__getattr__"] = partial(_placeholder, file)
    vars(registry)["registered"] = _OldPatch  # the one old name in a Python module that still exists
