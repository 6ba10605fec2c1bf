"""Telling whether a graph can stand in for the modules of a step of decoding, and whether it still does.

The step runs all of a model but its towers. The *outer* modules, from the model down to the embedding, also
keep state that each prompt changes, such as `rope_deltas`. So those are watched by the attributes that their
code reads, and their other parts whole.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_mmops.transformers.core import guards, modules, settings, source, wrappers
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.replay import fitness
from torch_mmops.transformers.replay.frozen import Snapshot

_MIXED_PRECISION = "accelerate.utils", "torch.amp"
# `enable_input_require_grads` puts one on the embedding. It does nothing for a call with no gradient.
_IDLE_HOOKS = "transformers.modeling_utils", "peft.peft_model", "peft.utils.other"
_ALWAYS_READ = settings.BOOKKEEPING | {"config", "_hf_hook", "_compiled_call_impl"}
_CHANGES = {"STORE_ATTR", "STORE_GLOBAL", "append", "extend"}  # instructions and names


def _changes_an_object(function: Any) -> bool:
    steps = {instruction.opname for instruction in source.instructions(function.__code__)}
    return bool(_CHANGES & (steps | source.names_in(function)))


class Watch:
    """A snapshot of all that a model's step depends on. It does not keep the model alive."""

    def __init__(self, model: Any, path: str) -> None:
        """`path` is that of the language model."""
        language_model = model.get_submodule(path)
        embedding = language_model.get_input_embeddings()
        name = next(name for name, part in language_model.named_modules() if part is embedding)
        self._names = f"{path}.{name}".lstrip(".").split(".")
        outer, inner = self._split(model)
        code = [source.reach(modules.own_class(module)) for module in outer]
        self._stored = {name for each in code for name in source.stored_by(each)}
        self._read = {name for each in code for name in each.names} - {"forward"} | _ALWAYS_READ
        self._shells = list(map(self._shell, outer))
        self._snapshots = list(map(Snapshot, self._shells + inner))

    def _split(self, model: Any) -> tuple[list[Any], list[Any]]:
        """Returns the outer modules, and their other parts but the towers."""
        outer = [model]
        for name in self._names:
            if (part := outer[-1]._modules.get(name)) is None or modules.is_wrapper(part):
                break  # a wrapper is watched whole
            outer.append(part)
        beside = [part for module in outer for part in module._modules.values() if part not in (None, *outer)]
        return outer, [part for part in beside if not isinstance(modules.unwrapped(part), PreTrainedModel)]

    def _is_state(self, name: str, value: Any) -> bool:
        return name in self._stored and (value is None or isinstance(value, Tensor))

    def _shell(self, module: nn.Module) -> Any:
        """Returns a module of this class with no parts, and only the attributes that a step may depend on."""
        shell, items = object.__new__(type(module)), vars(module).items()
        state, hooks = vars(shell), module._forward_hooks.items()
        state.update({name: x for name, x in items if name in self._read and not self._is_state(name, x)})
        state["_modules"] = {}
        state["_forward_hooks"] = {key: hook for key, hook in hooks if not guards.is_by(hook, _IDLE_HOOKS)}
        if (forward := vars(module).get("forward")) is not None:  # which holds the module
            authors = wrappers.authors_round_forward(module)
            is_autocast = all(guards.is_in(author, _MIXED_PRECISION) for author in authors)
            state.update({"_wrapper": id(forward)} if is_autocast else {"forward": None})
        return shell

    def holds(self, model: nn.Module) -> bool:
        outer, inner = self._split(model)
        if len(outer) != len(self._shells) or len(outer + inner) != len(self._snapshots):
            return False
        for place, new in enumerate(map(self._shell, outer)):
            if not _are_alike(new, self._shells[place]):
                self._shells[place] = new
        for place, root in enumerate(self._shells + inner):
            if not self._snapshots[place].holds(root):
                if (snapshot := Snapshot(root)).key != self._snapshots[place].key:
                    return False
                self._snapshots[place] = snapshot
        return True

    def check(self, model: nn.Module, device: torch.device) -> bool:
        """Raises `Unfit` if a step does what a graph would not. Returns whether it runs a user's code."""
        outer, inner = self._split(model)
        if len(outer) < len(self._names):
            raise Unfit("its language model is wrapped")
        classes = set[type]()
        for root, snapshot in zip(self._shells + inner, self._snapshots, strict=True):
            fitness.check(root, snapshot, device)
            classes.update(map(type, (root, *snapshot.parts)))
        users_code = {cls: fitness.users_functions(cls) for cls in classes}
        for cls, functions in users_code.items():
            if any(map(_changes_an_object, functions)):  # which even a trial may not do
                raise Unfit(f"its {cls.__name__} changes an object, which a graph would not")
        return any(users_code.values())

    def unwatched(self, model: nn.Module) -> Iterator[Tensor]:
        """Yields the tensors that a prompt has left on the model."""
        for module in self._split(model)[0]:
            yield from (x for name, x in vars(module).items() if self._is_state(name, x) and x is not None)


def _are_alike(shell: Any, other: Any) -> bool:
    """Whether two shells have the same attributes. Only those that `_shell` makes are compared by value."""
    ours, theirs, made = vars(shell), vars(other), ("_modules", "_forward_hooks", "_wrapper")
    if type(shell) is not type(other) or ours.keys() != theirs.keys():
        return False
    return all(x == theirs[name] if name in made else x is theirs[name] for name, x in ours.items())
