"""The patch that lets a language model hand `Sequences` to its layers, and that keeps packed samples apart.

Stock keeps packed samples apart with a mask of all the tokens squared. The patch passes `_MAYBE_PACKED` where
the mask is None. Our `create_causal_mask` then looks at the position ids, as stock's does, and returns
`Sequences`.
"""

from functools import partial
from typing import Any, NamedTuple

from torch_mmops.transformers.core import counts, guards, modes, modules, settings, source
from torch_mmops.transformers.core.patch import Guard, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.settings import Settings
from torch_mmops.transformers.sequences import attention, caches
from torch_mmops.transformers.sequences.layout import Sequences

KIND, NEEDED_BY = "positions", ("skip_padding",)
CAUSAL_MASK = "create_causal_mask"

_OTHER_MASKS = "create_sliding_window_causal_mask", "create_chunked_causal_mask"
_OVERLAYS = "or_mask_function", "and_mask_function", "block_sequence_ids"
_MAYBE_PACKED, _UNUSED_MASK = object(), object()


class Form(NamedTuple):
    """What a language model was like when it was proved to use its mask in attention alone."""

    stack: tuple[str, str]
    """The path of its list of layers, and the name of the attention in each."""
    layer_classes: frozenset[type]
    layer_code: tuple[Guard, ...]
    settings: Settings

    @classmethod
    def of(cls, model: Any) -> "Form":
        stack = attention.stack_of(model)
        classes = _layer_classes(model, stack)
        code = tuple(guard for layer in sorted(classes, key=repr) for guard in source.reach(layer).guards)
        return cls(stack, frozenset(classes), code, settings.of(model))


def _layer_classes(model: Any, stack: tuple[str, str]) -> set[type]:
    return {modules.own_class(modules.unwrapped(layer)) for layer in model.get_submodule(stack[0])}


def obstacle_in_call(model: Any, kwargs: dict[str, Any]) -> str | None:
    """Returns the reason why a call with these arguments cannot run on `Sequences`, if there is one."""
    config = model.config
    if reason := caches.obstacle(caches.cache_in(kwargs)):
        return reason
    if kwargs.get("output_attentions", config.output_attentions):
        return "it asks for `output_attentions`: leave that off"
    if kwargs.get("is_causal", getattr(config, "is_causal", True)) is False:
        return "it asks for attention that is not causal"
    return None if attention.is_ordinary(config) else attention.REPLACED


def obstacle_in_layers(form: Form, model: Any) -> str | None:
    """Returns the reason why the layers cannot be given `Sequences` for tokens in stock's layout, if any."""
    if not settings.are_unchanged(model, form.settings):
        return settings.CHANGED
    if not (_layer_classes(model, form.stack) <= form.layer_classes and guards.all_hold(form.layer_code)):
        return "its layers have changed since the patch: call `patch` again"
    reason = attention.obstacle(attention.in_stack(model, form.stack), is_causal=True)
    return reason or attention.hook_that_sees_the_mask(model, form.stack)


def _lengths_of_samples(positions: Any, rows: int) -> list[int]:
    """A sample starts wherever the position does not follow the one before. Reading them takes a sync."""
    positions = positions.cpu().expand(rows, -1)
    starts = (positions.diff(prepend=positions[:, :1]) != 1).flatten().nonzero()[:, 0]
    return starts.diff(append=starts.new_tensor([positions.numel()])).tolist()


def _create_causal_mask(names: list[str], stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    arguments = {**dict(zip(names, args, strict=False)), **kwargs}
    mask = arguments.pop("attention_mask")
    is_ours = mask is _MAYBE_PACKED or isinstance(mask, Sequences)
    if is_ours and any(arguments.get(name) is not None for name in _OVERLAYS):
        raise Unfit("its mask is not only causal")
    if isinstance(mask, Sequences):
        return mask
    if mask is _MAYBE_PACKED:
        mask, positions, embeds = None, arguments.get("position_ids"), arguments["inputs_embeds"]
        # Only then does stock look for packed samples.
        if positions is not None and caches.cache_in(arguments) is None:
            lengths = _lengths_of_samples(positions, len(embeds))
            if len(lengths) > len(embeds):
                return Sequences.of_lengths(lengths, embeds.device)
            arguments["position_ids"] = None  # or stock would look again
    return stock(attention_mask=mask, **arguments)


def _create_other_mask(names: list[str], stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Some models make a mask for every sort of layer. A layer that used this one would fail the probe."""
    mask = {**dict(zip(names, args, strict=False)), **kwargs}["attention_mask"]
    return _UNUSED_MASK if mask is _MAYBE_PACKED or isinstance(mask, Sequences) else stock(*args, **kwargs)


def _forward(form: Form, stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args and kwargs.get("attention_mask") is None and attention.is_sdpa(model.config):
        reason = obstacle_in_call(model, kwargs) or obstacle_in_layers(form, model)
        if reason is None:
            kwargs["attention_mask"] = _MAYBE_PACKED
        elif caches.cache_in(kwargs) is None:  # with one, stock has no square mask either
            counts.record(model, KIND, reason)
    return stock(model, *args, **kwargs)


@recipe
def packed(form: Form) -> Patch:
    def stand_in(ours: Method) -> Method:
        return lambda stock: partial(ours, [*source.parameters(stock)], stock)

    return Patch(
        KIND,
        wraps={"forward": partial(_forward, form)},
        calls={CAUSAL_MASK: stand_in(_create_causal_mask)}
        | dict.fromkeys(_OTHER_MASKS, stand_in(_create_other_mask)),
        needed_by=NEEDED_BY,
        modes=frozenset({modes.EAGER}),
    )
