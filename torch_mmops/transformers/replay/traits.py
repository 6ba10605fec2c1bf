"""What a layer's parts and settings say of how its calls can be replayed. A snapshot covers all of them."""

from typing import Any, NamedTuple

from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_mmops.transformers.core import modules, source
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.core.subclasses import is_in_force, parameters_of
from torch_mmops.transformers.multimodal import tower_attention
from torch_mmops.transformers.replay import fitness
from torch_mmops.transformers.sequences import attention, delta_rule, places, recurrences
from torch_mmops.transformers.sequences.layout import FLASH_ARGUMENTS

_CHECKPOINT_OPTIONS = {"use_reentrant", "preserve_rng_state", "determinism_check"}
# A model may pass these on to layers that have no use for them.
_PASSING = {"num_items_in_batch", "labels", "shift_labels", "mm_token_type_ids", "output_hidden_states"}
_OF_PACKED_SAMPLES = {"seq_idx", *FLASH_ARGUMENTS}  # in whose place our mixers read `Sequences`


class Interface(NamedTuple):
    """All that reading a call depends on, beside its arguments. The layers of a stack mostly share it."""

    parameters: tuple[str, ...]
    unread: frozenset[str]
    """The keywords that it may be given and does not use."""
    is_sdpa: bool
    is_causal: bool
    takes_offsets: bool
    """Whether its attention runs over all of a tower's images in one call."""
    numbers_columns: bool
    has_delta_net: bool


class Traits(NamedTuple):
    interface: Interface
    places_in_cache: tuple[Any, ...]
    recomputes: bool
    """Whether transformers would checkpoint it."""
    is_reentrant: bool
    delta_nets: tuple[nn.Module, ...]

    @classmethod
    def of(cls, layer: Any) -> "Traits":
        """Raises `Unfit` if no call of the layer can be replayed."""
        parts = mixers_in(layer)
        delta_nets = tuple(part for part in parts if is_in_force(part, delta_rule.over_sequences))
        if not parts or not all(attention.is_attention(part) or part in delta_nets for part in parts):
            raise Unfit("its convolution or recurrence goes by the lengths on the host")
        interface = Interface(
            tuple(parameters_of(layer)),
            _unread_keywords(layer),
            is_sdpa=all(hasattr(part, "config") and attention.is_sdpa(part.config) for part in parts),
            is_causal=any(getattr(part, "is_causal", True) for part in parts),
            takes_offsets=all(is_in_force(part, tower_attention.in_one_call) for part in parts),
            numbers_columns=any(is_in_force(part, places.padded_columns) for part in parts),
            has_delta_net=bool(delta_nets),
        )
        recomputes = bool(getattr(layer, "gradient_checkpointing", False) and layer.training)
        is_reentrant = recomputes and _checkpoint_options(layer).get("use_reentrant") is not False
        places_in_cache = tuple(vars(part).get("layer_idx") for part in parts)
        return cls(interface, places_in_cache, recomputes, is_reentrant, delta_nets)


def mixers_in(module: nn.Module) -> list[Any]:
    """Returns a layer's attentions and recurrences, without their wrappers. BERT has its own a level down."""
    found = []
    for part in map(modules.unwrapped, modules.children(module).values()):
        if attention.is_attention(part):
            found.append(part)
        elif inside := mixers_in(part):
            found += inside
        elif recurrences.takes_a_mask(part):
            found.append(part)
    return found


def _unread_keywords(layer: nn.Module) -> frozenset[str]:
    """Returns those that no part takes by name, and that no code of the user's looks for."""
    classes = set(map(type, layer.modules()))
    taken = {name for cls in classes for name in source.method_parameters(modules.beneath(cls))}
    sought = {name for cls in classes for f in fitness.users_functions(cls) for name in source.names_in(f)}
    return frozenset(((_PASSING - taken) | _OF_PACKED_SAMPLES) - sought - {*parameters_of(layer)})


def _checkpoint_options(layer: Any) -> dict[str, Any]:
    function = layer._gradient_checkpointing_func
    if getattr(function, "func", None) is not checkpoint or function.keywords.keys() - _CHECKPOINT_OPTIONS:
        raise Unfit("its checkpointing offloads, or is selective")
    return function.keywords
