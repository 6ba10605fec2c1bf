"""Running the tower and the prefill once for all the samples of a prompt.

`generate` repeats its inputs before it decodes. The patch leaves a note of them as they were, on the ids.
"""

import copy
import inspect
from typing import Any, NamedTuple

from torch import Tensor
from transformers import GenerationMixin

from torch_mmops.transformers.core import guards, modules, notes, source

EXPAND = "_expand_inputs_for_generation"


class Prompts(NamedTuple):
    input_ids: Tensor
    arguments: dict[str, Any]
    samples: int
    """Of each prompt."""

    @classmethod
    def of(cls, input_ids: Tensor, arguments: dict[str, Any]) -> "Prompts":
        """Returns the distinct prompts among the repeated inputs, as far as a note tells."""
        if not isinstance(noted := notes.read(input_ids), Prompts):
            return cls(input_ids, arguments, 1)
        before = {name: x for name, x in noted.arguments.items() if not isinstance(x, source.PLAIN)}
        return cls(noted.input_ids, arguments | before, noted.samples)


def _copied(value: Any) -> Any:
    """Copies dicts and lists, but not their tensors. Newer releases repeat a tower's outputs in place."""
    if not isinstance(value, (dict, list)):
        return value
    clone = copy.copy(value)
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        clone[key] = _copied(value[key])
    return clone


def _has_a_row_for_each_prompt(model: Any, ids: Tensor, arguments: dict[str, Any]) -> bool:
    """Whether the plain method, which repeats each tensor by its first dimension, gives like samples.

    If that dimension counts images or patches, the samples of one prompt get different ones. Images may be as
    many as the prompts by chance, but then some prompt has none.
    """
    tensors = [x for name, x in arguments.items() if isinstance(x, Tensor) and name != "position_ids"]
    if any(x.shape[:1] != ids.shape[:1] for x in tensors):
        return False
    if len(ids) == 1 or all(x.shape[:2] == ids.shape for x in tensors):
        return True
    tokens = (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    holders = (int((ids == token).any(1).sum()) for token in tokens if isinstance(token, int))
    return all(count in (0, len(ids)) for count in holders)


def expand(
    model: Any,
    expand_size: int = 1,
    is_encoder_decoder: bool = False,
    input_ids: Any = None,
    **arguments: Any,
) -> tuple[Any, dict[str, Any]]:
    """Stands in for that method, which is static in some releases."""
    own = modules.own_class(model)
    method, before = inspect.getattr_static(own, EXPAND), _copied(arguments) if expand_size > 1 else {}
    ids, repeated = method.__get__(model)(
        expand_size=expand_size, is_encoder_decoder=is_encoder_decoder, input_ids=input_ids, **arguments
    )
    if expand_size == 1 or input_ids is None or not guards.is_stock(getattr(own, EXPAND)):
        return ids, repeated
    is_plain = method is vars(GenerationMixin)[EXPAND] or "super" in source.names_in(getattr(own, EXPAND))
    if is_plain and not _has_a_row_for_each_prompt(model, input_ids, arguments):
        return ids, repeated
    return notes.attach(ids, Prompts(input_ids, before, expand_size)), repeated
