"""Finding the modules that are given a model's mask, and telling whether they can take `Sequences` now."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from torch_mmops.transformers.core import hooks, modules
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.core.subclasses import is_in_force
from torch_mmops.transformers.proof import probe
from torch_mmops.transformers.sequences import attention, recurrences
from torch_mmops.transformers.sequences.layout import MisplacedSequences


class Parts(NamedTuple):
    """The modules of a stack, as they are now."""

    layers: list[Any]
    mixers: list[Any]
    """Both without their wrappers. A layer that has no mixer gives None."""
    given_the_mask: list[Any]
    """Both, and their wrappers."""

    def hook_that_sees_the_mask(self) -> str | None:
        """Returns the reason to keep stock's mask if a user's hook is on a layer or on a mixer."""
        hook = hooks.first_users_hook(self.given_the_mask)
        return hook and f"{hook} would see its mask: remove the hook"


def _with_wrapped(module: nn.Module) -> list[nn.Module]:
    """Returns the module, and if it is a wrapper all that leads to what it wraps."""
    if not (modules.is_wrapper(module) or isinstance(module, nn.ModuleDict)):
        return [module]
    return [module, *(part for child in module.children() for part in _with_wrapped(child))]


class Stack(NamedTuple):
    """A model's layers. In each, attention or a recurrence mixes the tokens: those modules are its mixers."""

    path: str
    """Of the list of layers."""
    mixers: tuple[str, ...]
    """The names that the mixers have in a layer."""

    @classmethod
    def of(cls, model: nn.Module) -> "Stack":
        def names_in(layer: nn.Module) -> set[str]:
            parts = {n: modules.unwrapped(m) for n, m in modules.children(modules.unwrapped(layer)).items()}
            return {
                n
                for n, part in parts.items()
                if attention.is_attention(part) or recurrences.takes_a_mask(part)
            }

        lists = {path: part for path, part in model.named_modules() if isinstance(part, nn.ModuleList)}
        paths = [path for path, layers in lists.items() if any(map(names_in, layers))]
        if len(paths) != 1:
            raise Unfit("it does not have one list of layers with attention")
        names = list(map(names_in, lists[paths[0]]))
        if not all(names):
            raise Unfit("some of its layers have no attention")
        stack = cls(paths[0], tuple(sorted(set().union(*names))))
        found = set(filter(attention.is_attention, model.modules()))
        if not found or found - set(stack.mixers_in(model)):
            raise Unfit("its layers do not take their attention from transformers' registry")
        return stack

    def parts_of(self, model: nn.Module) -> Parts:
        """Walks through the layers once, since each call of the model does."""
        found = Parts([], [], [])

        def inside(outer: Any) -> list[Any]:
            found.given_the_mask.extend(_with_wrapped(outer))
            return modules.all_unwrapped(outer)

        for outer in model.get_submodule(self.path).children():
            for layer in inside(outer):
                parts = [part for name in self.mixers if (part := layer._modules.get(name)) is not None]
                found.layers.append(layer)
                found.mixers.extend([inner for part in parts for inner in inside(part)] or [None])
        return found

    def layers_in(self, model: nn.Module) -> list[Any]:
        return self.parts_of(model).layers

    def mixers_in(self, model: nn.Module) -> list[Any]:
        return self.parts_of(model).mixers


def obstacle(mixers: Iterable[Any], is_causal: bool | None) -> str | None:
    """Returns the reason why one of these mixers cannot take `Sequences` now, if there is one.

    Args:
        mixers: as `Stack.mixers_in` returns them.
        is_causal: what each attention must say of itself, if stock might go by that and not by a mask.
    """
    for module in mixers:
        if not is_in_force(module, attention.over_sequences):
            if is_in_force(module, recurrences.row_by_row):
                continue
            return "an attention is not patched, or its code has changed: call `patch` again"
        if is_causal is not None and getattr(module, "is_causal", True) != is_causal:
            return 'its attention says that it is otherwise causal than its mask: use "sdpa"'
        if attention.drops_out(module):
            return "its attention has dropout: set its rate, such as `attention_dropout`, to 0"
    return None


def check_only_attention_mixes(expected: probe.Expected, hidden: str) -> None:
    """Raises `Unfit` unless a twin that has been patched to drop its padding gives the expected results.

    `hidden` names what only its attention may read, for the reason.
    """
    try:
        expected.trials[0]()  # in which a twin finds the patterns of its masks
        if not expected.is_met():
            raise Unfit("something other than attention mixes its tokens, or tells their places")
    except (AttributeError, TypeError, MisplacedSequences):
        raise Unfit(f"it uses {hidden} outside attention") from None
