"""Filling an empty cache, in stock's layout, from sequences that lie end to end."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

import torch_mmops as mm
from torch_mmops.transformers import source


def cache_in(kwargs: dict[str, Any]) -> Any:
    """Releases of transformers differ in its name."""
    return kwargs.get("cache") if kwargs.get("past_key_values") is None else kwargs["past_key_values"]


def is_ordinary(cache: Any) -> bool:
    """Whether a first update returns its arguments, as stock's do. Given None, a model makes one."""
    later_layers = getattr(cache, "layer_class_to_replicate", DynamicLayer)
    parts = DynamicCache if cache is None else cache, later_layers, *getattr(cache, "layers", ())
    return all(source.is_trusted(getattr(part, "update", None)) for part in parts)


def _empty_layer(cache: Any, index: Any) -> Any:
    """That layer, if its update would only join the arguments to nothing, which is a slow copy."""
    if type(cache) is not DynamicCache or cache.offloading or type(index) is not int:
        return None
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    return layer if type(layer) is DynamicLayer and layer.get_seq_length() == 0 else None


@functools.cache
def _first_state(keys: torch.dtype, values: torch.dtype, device: torch.device) -> dict[str, Any]:
    """What a layer notes at its first update, beside the states. A short prompt is bound by such calls."""
    layer: Any = DynamicLayer()
    layer.lazy_initialization(*(torch.empty(0, dtype=dtype, device=device) for dtype in (keys, values)))
    return {name: value for name, value in vars(layer).items() if name not in ("keys", "values")}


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
        if args and (layer := _empty_layer(self.cache, args[0])) is not None:
            vars(layer).update(_first_state(keys.dtype, values.dtype, keys.device))
            layer.keys, layer.values = self._as_stored(keys), self._as_stored(values)
        elif self.slots is None:  # the cache makes its own copy
            self.cache.update(keys, values, *args, **kwargs)
        else:
            self.cache.update(self._as_stored(keys), self._as_stored(values), *args, **kwargs)
        return keys, values
