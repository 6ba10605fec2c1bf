"""A summary of some modules that is cheap enough to take at every call.

A fact about a whole model, such as that only attention mixes its tokens, ends when any part of it is replaced
or set otherwise. Such a fact is proved under the model's signature, and so is proved again once that changes.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from torch_mmops.transformers.core import settings, source
from torch_mmops.transformers.core.modules import own_class
from torch_mmops.transformers.proof import fingerprints

# transformers' decorators and mask functions read these, on a module's behalf.
_READ_ELSEWHERE = {"rope_type", "is_causal", "sliding_window", "attention_chunk_size", "layer_types"}
_LARGE = 64  # more than any size in a probe's batch
_NAMES: dict[Any, frozenset[str]] = {}


def _setting_names(code: source.Reach) -> frozenset[str]:
    """Returns the attributes that the code may read, less those in which it keeps state of its own."""
    if (names := _NAMES.get(code.code)) is None:
        left_out = source.stored_by(code) | settings.BOOKKEEPING | fingerprints.ignored_settings(code)
        names = _NAMES[code.code] = frozenset(code.names - left_out | _READ_ELSEWHERE)
    return names


def of_function(function: Any) -> Any:
    """Returns a key for a function that does not keep it alive, since its closure may hold a model."""
    return getattr(function, "__code__", type(function)), id(function)


def _summary(value: Any) -> Any:
    """Keeps of a number only what a probe could tell apart, since a schedule may change it at each step."""
    if type(value) is float:
        return value == 0, value == 1
    if type(value) is int:
        return min(value, _LARGE)
    if isinstance(value, source.PLAIN):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return tuple(value)
    return getattr(value, "__code__", type(value))


def _values(holder: Any, names: frozenset[str]) -> tuple[Any, ...]:
    state = holder.__dict__
    return tuple([(name, _summary(state[name])) for name in sorted(state.keys() & names)])


def of(parts: Iterable[nn.Module]) -> frozenset[Any]:
    """Returns the distinct classes among `parts`, with their code and settings, and their configs' too."""
    names_by_class: dict[type, frozenset[str]] = {}
    configs_seen: set[tuple[type, int]] = set()
    found: set[Any] = set()
    for part in parts:
        cls = type(part)
        if (names := names_by_class.get(cls)) is None:
            code = source.reach(own_class(part))
            names = names_by_class[cls] = _setting_names(code)
            found.add((own_class(part), code.code))
        if cls is nn.Linear:  # the commonest, and it has no settings
            continue
        if values := _values(part, names):
            found.add((names, values))
        if (config := part.__dict__.get("config")) is not None and (cls, id(config)) not in configs_seen:
            configs_seen.add((cls, id(config)))
            for holder in config, getattr(config, "__dict__", {}).get("text_config"):
                found.add((names, _values(holder, names) if hasattr(holder, "__dict__") else None))
    return frozenset(found)
