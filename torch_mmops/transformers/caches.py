"""Filling an empty cache, in stock's layout, from sequences that lie end to end."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

import torch_mmops as mm
from torch_mmops.transformers import source


def cache_in(kwargs: dict[str, Any]) -> Any:
    """Releases of transformers differ in its name."""
    return kwargs.get("cache") if kwargs.get("past_key_values") is None else kwargs["past_key_values"]


def is_ordinary(cache: Any) -> bool:
    """Whether a first update returns its arguments, as transformers' own do. Given None, a model makes one."""
    later_layers = getattr(cache, "layer_class_to_replicate", DynamicLayer)
    parts = DynamicCache if cache is None else cache, later_layers, *getattr(cache, "layers", ())
    return all(source.is_trusted(getattr(part, "update", None)) for part in parts)


def _only_concatenates(cache: Any, index: Any) -> bool:
    """Whether an update of that layer would join its arguments to nothing, which is a slow copy."""
    if type(cache) is not DynamicCache or cache.offloading or type(index) is not int:
        return False
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    return type(layer) is DynamicLayer and layer.get_seq_length() == 0


class Prefill:
    """Stands in for an ordinary cache. `slots`, if padding was dropped, has the token at each place."""

    def __init__(self, cache: Any, slots: Tensor | None) -> None:
        self.cache, self.slots = cache, slots

    def _as_stored(self, states: Tensor) -> Tensor:
        """A contiguous `[B, heads, S, D]`, in one pass."""
        if self.slots is None:
            return mm.permute(states, [0, 1, 2, 3])
        rows, heads = len(self.slots), states.shape[1]
        index = self.slots[:, None].expand(-1, heads, -1)
        return mm.gather_rows(states.expand(rows, -1, -1, -1), index, batch_dims=2)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if args and _only_concatenates(self.cache, args[0]):
            stored = self._as_stored(keys), self._as_stored(values)
            self.cache.update(*(states[:, :, :0] for states in stored), *args, **kwargs)  # it sets itself up
            layer = self.cache.layers[args[0]]
            layer.keys, layer.values = stored
        elif self.slots is None:  # the cache makes its own copy
            self.cache.update(keys, values, *args, **kwargs)
        else:
            self.cache.update(self._as_stored(keys), self._as_stored(values), *args, **kwargs)
        return keys, values
