"""Loading the patched models that were pickled in format 1.

Those hold `partial`s and hooks of ours, and on each patched module an `Edits` that lists them. Loading takes
them all out, and patches the module afresh.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

# What such a pickle may name. It is never called, but it must be found.
_NAMES = {
    "ernie": ["_block_forward", "_share_sides"],
    "experts": ["_forward"],
    "faults": ["_generate", "poll"],
    "merge": ["_add_deepstack", "_image_and_video_masks", "_image_mask", "_merge_idefics3", "_merge_smolvlm"],
    "patching": ["_call_method"],
    "pixel_shuffle": ["_shuffle_grid", "_shuffle_sequence"],
}


def install(patch: Callable[[nn.Module], Any]) -> None:
    def load(module: nn.Module, edits: dict[str, Any], state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"], state["_mmops_edits"]
        for method, earlier in edits["_replaced"].items():
            del state[method]
            if earlier is not None:
                state[method] = earlier
        module.__setstate__(state)
        for hook in edits["_hooks"]:
            hook.remove()
        patch(module)

    class Edits:
        def __setstate__(self, edits: dict[str, Any]) -> None:
            # The module is still empty: its own state, of which this is a part, comes next.
            vars(edits["module"])["__setstate__"] = partial(load, edits["module"], edits)

    for file, names in _NAMES.items():
        namespace = vars(importlib.import_module(f"{__package__}.{file}"))
        for name in names:
            namespace.setdefault(name, _retired)
    vars(importlib.import_module(f"{__package__}.patching"))["Edits"] = Edits


def _retired(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("this part of a pickled patch is gone: pickle the whole module, not a method of it")
