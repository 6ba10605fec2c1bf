"""The user's own classes, as `register` describes them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.proof import probe, runner, twins


class Entry(NamedTuple):
    """The arguments of `register`, after the class and the kind."""

    forward: Method | None
    example: Callable[[Any], tuple[Any, ...]] | None


ENTRIES: dict[tuple[type, str], Entry] = {}


@recipe
def users_forward(kind: str, forward: Method, is_trusted: bool) -> Patch:
    """`is_trusted` says that it came with no example to prove it on."""
    wraps = {"forward": lambda stock, /, *args, **kwargs: forward(*args, **kwargs)}
    return Patch(kind, wraps=wraps, replaces=("forward",))


@runner.proof()
def _prove(module: nn.Module, patch: Patch, example: Callable[[Any], tuple[Any, ...]]) -> Patch:
    twin = twins.twin(module)
    trial = partial(probe.observe, twin, *example(twin), weights=[*twin.parameters()])
    return probe.choose("the forward that was registered for it", twin, [patch], [trial], probe.LOOSE)


def recognise(kind: str, entry: Entry, module: nn.Module) -> Found:
    if entry.forward is None:
        raise Unfit("it is registered to be left")
    patch = users_forward(kind, entry.forward, entry.example is None)
    yield module, patch if entry.example is None else _prove(module, patch, entry.example)
