"""What a layer does beside returning its result: it fills a cache or a dict, and its outputs are collected.

In a capture, these go to stand-ins, and become further results of the graph. After each replay, those results
are handed to the call's own cache, dict and collector.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache
from transformers.utils.output_capturing import _active_collector

from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.sequences import caches
from torch_mmops.transformers.sequences.layout import Sequences


class CacheStandIn(Cache):
    """An empty cache, which notes its updates."""

    def __init__(self) -> None:
        self.updates: list[tuple[Any, ...]] = []

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else Unfit)(f"it uses the {name} of its cache")

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        # Newer releases pass the attention's own keywords on as `kwargs`, which only a paged cache reads.
        if kwargs.keys() - {"kwargs"} or len(args) != 3:
            raise Unfit("it gives its cache more than keys and values")
        self.updates.append(args)
        return args[:2]


def fill(cache: Any, mask: Any, updates: tuple[Any, ...]) -> None:
    """Gives a call's cache the keys and values of its tokens, with any padding that `mask` has dropped."""
    slots = mask.padding.slots if isinstance(mask, Sequences) and mask.padding else None
    for update in updates:
        caches.Prefill(cache, slots).update(*update)


def new_items(before: dict[Any, Any], after: dict[Any, Any]) -> tuple[tuple[Any, Any], ...]:
    """Returns what a layer has stored in a dict that it was given."""
    if before.keys() - after.keys():
        raise Unfit("it removes an item from a dict that it is given")
    return tuple((key, new) for key, new in after.items() if key not in before or before[key] is not new)


def wanted_outputs() -> tuple[str, ...]:
    """Returns the names of the outputs that the calling model is collecting."""
    collector = _active_collector.get() or {}
    return tuple([name for name in collector if not name.startswith("_")])


@contextmanager
def collecting(names: tuple[str, ...]) -> Iterator[dict[str, list[Any]]]:
    collector: dict[str, list[Any]] = {name: [] for name in names}
    token = _active_collector.set(collector)
    try:
        yield collector
    finally:
        _active_collector.reset(token)
    if collector.get("hidden_states"):  # what that hook appends depends on what the list holds
        raise Unfit("hidden states are collected from inside it")


def hand_over(collected: tuple[tuple[str, tuple[Any, ...]], ...]) -> None:
    for name, outputs in collected:
        _active_collector.get()[name].extend(outputs)
