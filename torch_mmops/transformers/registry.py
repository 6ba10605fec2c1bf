"""The user's own classes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from torch_mmops.transformers import probe, twins
from torch_mmops.transformers.patches import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import own_class


class Entry(NamedTuple):
    forward: Method | None
    example: Callable[[Any], tuple[Any, ...]] | None


ENTRIES: dict[tuple[type, str], Entry] = {}


@recipe
def registered(kind: str, forward: Method) -> Patch:
    return Patch(
        (kind,), {"forward": lambda stock, /, *args, **kwargs: forward(*args, **kwargs)}, knows=("forward",)
    )


@probe.proof()
def _prove(module: nn.Module, patch: Patch, example: Callable[[Any], tuple[Any, ...]]) -> Patch:
    twin = twins.twin(module)
    trial = partial(probe.observe, twin, *example(twin), weights=[*twin.parameters()])
    return probe.choose("the forward that was registered for it", twin, [patch], [trial], probe.LOOSE)


def recognise(kind: str, module: nn.Module) -> Found:
    forward, example = ENTRIES[own_class(module), kind]
    if forward is None:
        raise Unfit("it is registered to be left")
    patch = registered(kind, forward)
    yield module, patch if example is None else _prove(module, patch, example)
