"""The patch for a multimodal model that makes its language model's masks itself, as Gemma 3 and PaliGemma do.

They do so to let the tokens of an image, or of a prefix, see each other. Under the patch, each mask is only
described, as `Deferred`. The language model then turns it into `Sequences` with spans, or else has it made.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_mmops.transformers.core import guards, modes, modules, notes, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.subclasses import by_name, is_in_force, parameters_of
from torch_mmops.transformers.proof import probe, runner, stubs, twins
from torch_mmops.transformers.sequences import caches, masks, padding, plans, reading_proof, structure
from torch_mmops.transformers.sequences.masks import Deferred

KIND = padding.KIND

_FOR_EACH_SORT = "create_masks_for_generate"
_BY_SORT = {sort: masks.BY_SORT[sort] for sort in ("full_attention", "sliding_attention")}
_TYPES = "token_type_ids", "mm_token_type_ids"

Rule = Callable[[Tensor], Tensor]
"""Works out a model's spans from its token types. With one, the host need not read the spans themselves."""


def _runs_of(kinds: tuple[int, ...], types: Tensor) -> Tensor:
    is_in = torch.isin(types, types.new_tensor(kinds))
    starts = is_in > F.pad(is_in[:, :-1], (1, 0))
    return (starts.cumsum(1) - 1).where(is_in, -1)


# A span for each image; for each image or video; and one for the prefix.
_RULES: list[Rule] = [partial(_runs_of, (1,)), partial(_runs_of, (1, 2)), lambda types: -(types != 0).long()]


def name_of_types(model: nn.Module, kwargs: dict[str, Any]) -> str | None:
    """Returns the argument that the model's spans are made of, if they are to be read with the mask."""
    given = [name for name in _TYPES if isinstance(kwargs.get(name), Tensor) and name in parameters_of(model)]
    return given[0] if len(given) == 1 and is_in_force(model, deferring) else None


def _create_mask(rule: Rule | None, name: str, stock: Method, arguments: dict[str, Any]) -> Any:
    mask = arguments.get("attention_mask")
    if not isinstance(mask, Tensor) or (batch := notes.read(mask)) is None:
        return stock(**arguments)
    made = cache(partial(stock, **arguments))
    types = batch.token_types() if isinstance(batch, plans.Batch) else None
    on_host = None if rule is None or types is None else rule(types)

    def wanted(function: str) -> masks.Wanted:
        return masks.wanted(function, arguments)._replace(spans_on_host=on_host)

    def deferred(sort: Any) -> Deferred:
        return Deferred(wanted(_BY_SORT[sort]), mask, lambda: made()[sort])

    with suppress(Unfit):
        if name != _FOR_EACH_SORT:
            return Deferred(wanted(name), mask, made)
        if (sorts := set(getattr(arguments["config"], "layer_types", None) or [None])) <= _BY_SORT.keys():
            return {sort: deferred(sort) for sort in sorts}
    return made()


def _forward(decoder: str, edited: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A note on the mask says that the language model will take deferred masks."""
    kwargs = by_name(model, args, kwargs)
    mask = kwargs.get("attention_mask")
    is_unread = isinstance(mask, Tensor) and mask.dim() == 2 and notes.read(mask) is None
    is_prefill = is_unread and not caches.obstacle(caches.cache_in(kwargs))
    if is_prefill and structure.patched_part(model, decoder, padding.unpadded):
        kwargs["attention_mask"] = notes.attach(kwargs["attention_mask"], plans.UNREAD)
    return edited(model, **kwargs)


@recipe
def deferring(decoder: str, rule: Rule | None = None) -> Patch:
    calls = masks.stand_ins(partial(_create_mask, rule), (*masks.SQUARE, _FOR_EACH_SORT))
    return Patch(
        KIND, wraps={"forward": partial(_forward, decoder)}, calls=calls, modes=frozenset({modes.EAGER})
    )


def _as_square(wanted: masks.Wanted, mask: Tensor) -> Tensor:
    """Returns `[B, S, S]`: what we take a mask function's arguments to mean."""
    behind = torch.arange(mask.shape[1])[:, None] - torch.arange(mask.shape[1])
    is_near = behind.abs() < (wanted.pattern.window or mask.shape[1])
    sees = is_near & ((behind >= 0) | (not wanted.pattern.is_causal))
    if (spans := wanted.spans) is not None:
        sees = sees | ((spans[:, :, None] == spans[:, None]) & (spans[:, None] >= 0))
    return sees & mask[:, None]


@runner.proof(is_deep=False)
def _prove(model: nn.Module, decoder: str) -> Patch:
    """Checks that the masks reach the language model unread, and that each means what we take it to."""
    mask = torch.tensor([[0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0]])
    types = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1, 0, 0]])
    states = stubs.draw(*mask.shape, modules.unwrapped(model._modules[decoder]).config.hidden_size)
    twin, given = reading_proof.twin_round(model, [states]), list[Any]()
    twins.shrink_windows(twin.config.get_text_config(), 5)

    def language_model(attention_mask: Any, **kwargs: Any) -> stubs.Output:
        given.append(attention_mask)
        return stubs.Output(states)

    vars(twin._modules[decoder])["forward"] = language_model
    names = [name for name in _TYPES if name in source.method_parameters(type(twin))]

    def masks_for(types: Tensor | None) -> list[Deferred]:
        ids, arguments = torch.randint(3, twins.TOKENS, mask.shape), dict.fromkeys(names, types)
        try:
            twin(input_ids=ids, attention_mask=notes.attach(mask, plans.UNREAD), use_cache=False, **arguments)
        except (AttributeError, TypeError):
            raise Unfit("it makes its language model's masks itself, and reads them") from None
        if not masks.are_all(given[-1], Deferred):
            raise Unfit("it makes its language model's masks itself, in a way that we do not know")
        return masks.deferred_in(given[-1])

    with probe.patched([(twin, deferring(decoder))]):
        for each in *masks_for(None), *masks_for(types):
            is_real = mask.bool()
            if not torch.equal(each.make()[:, 0][is_real], _as_square(each.wanted, is_real)[is_real]):
                raise Unfit("the masks that it makes for its language model are not those that we know")
        varied = torch.tensor([[1, 1, 0, 1, 2, 2, 0, 3], [2, 0, 0, 1, 3, 1, 4, 1]])
        found = [
            (t, d.wanted.spans) for t in (types, varied) for d in masks_for(t) if d.wanted.spans is not None
        ]
    rules = (rule for rule in _RULES if all(torch.equal(rule(t), spans.long()) for t, spans in found))
    return deferring(decoder, next(rules, None) if found else None)


def recognise(module: nn.Module) -> Found:
    if structure.makes_masks(module) and not structure.is_decoder(module) and structure.holds_decoder(module):
        own, decoder = modules.own_class(module), modules.first_part(module, structure.is_decoder)
        if decoder is None:
            raise Unfit("it makes the masks of a language model that is not its own part")
        guards.check_authors(own, source.globals_among(own.forward, masks.SQUARE))
        yield module, _prove(module, decoder)
