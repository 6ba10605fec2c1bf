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
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from torch_mmops.transformers import registry, storage
from torch_mmops.transformers.core.patch import KINDS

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


def _when_loaded(module: nn.Module, finish: Any) -> None:
    """Has `finish(module, state)` take the state of a module that is still empty."""

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        finish(module, state)

    vars(module)["__setstate__"] = set_state


def _new(own: type[nn.Module], patches: tuple[_OldPatch, ...], release: str) -> nn.Module:
    def finish(module: nn.Module, state: dict[str, Any]) -> None:
        state.pop("_mmops_router", None)
        module.__setstate__(state)
        forwards = {kind: forward for kind, forward in patches if kind and forward}
        storage.patch_again(module, frozenset(kind for kind, _ in patches if kind), forwards)

    module = object.__new__(own)
    _when_loaded(module, finish)
    return module


class _Edits:
    def __setstate__(self, edits: dict[str, Any]) -> None:
        # The module is still empty: its own state, of which this is a part, comes next.
        _when_loaded(edits["module"], partial(self._finish, edits))

    @staticmethod
    def _finish(edits: dict[str, Any], module: nn.Module, state: dict[str, Any]) -> None:
        del state["_mmops_edits"]
        for method, earlier in edits["_replaced"].items():
            del state[method]
            if earlier is not None:
                state[method] = earlier
        module.__setstate__(state)
        for hook in edits["_hooks"]:
            hook.remove()
        sys.modules[__package__].patch(module, KINDS)


def _placeholder(file: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return {"_new": _new, "Edits": _Edits, "Form": _Form}.get(name) or partial(_old_recipe, file, name)


def install() -> None:
    """Gives the old Python modules' names to placeholders, where `pickle` will find them."""
    for file in _KINDS_BY_FILE:
        placeholder = sys.modules[f"{__package__}.{file}"] = ModuleType(f"{__package__}.{file}")
        vars(placeholder)["__getattr__"] = partial(_placeholder, file)
    vars(registry)["registered"] = _OldPatch
