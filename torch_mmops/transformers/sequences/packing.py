"""The patch that lets a language model hand `Sequences` to its layers, and that keeps packed samples apart.

Stock keeps packed samples apart with a mask of all the tokens squared. The patch passes `_MaybePacked` where
the mask is None. Our mask functions then look at the position ids, as stock's do, and return
`Sequences`.
"""

from functools import partial
from typing import Any, NamedTuple

from transformers import masking_utils

from torch_mmops.transformers.core import counts, guards, modes, modules, settings, source
from torch_mmops.transformers.core.patch import Guard, Method, Patch, Unfit, recipe
from torch_mmops.transformers.core.settings import Settings
from torch_mmops.transformers.core.subclasses import parameters_of
from torch_mmops.transformers.sequences import attention, caches, masks, stacks, structure
from torch_mmops.transformers.sequences.layout import Sequences
from torch_mmops.transformers.sequences.stacks import Stack
from torch_mmops.transformers.sequences.stand_ins import StepMask

KIND, NEEDED_BY = "positions", ("skip_padding", "generate")
MASK_FUNCTIONS = *masks.SQUARE, masks.RECURRENT
KEPT = "logits_to_keep"
"""Gemma 4's language model takes this in later releases, and gives its last layers only those columns."""
SLICED = f"its last layers compute only the columns of `{KEPT}`"
# transformers cuts the chunks of packed samples by their position ids. Older releases cut them by the column.
_CHUNKS_BY_POSITION = hasattr(masking_utils, "remap_positions_for_packed_sequence")


class _MaybePacked:
    """Stands in for a mask of None. All of a call's masks share one read of its positions."""

    def __init__(self) -> None:
        self.is_read = False
        self.samples: Sequences | None = None

    def read(self, arguments: dict[str, Any]) -> Sequences | None:
        """Returns the packed samples, if stock would find any: where a position does not follow the last."""
        positions, embeds = arguments.get("position_ids"), arguments["inputs_embeds"]
        is_causal = getattr(arguments["config"], "is_causal", True)
        if not self.is_read and is_causal and positions is not None and caches.cache_in(arguments) is None:
            self.is_read, rows = True, positions.cpu().expand(len(embeds), -1)
            starts = (rows.diff(prepend=rows[:, :1]) != 1).flatten().nonzero()[:, 0]
            if len(starts) > len(rows):
                lengths = starts.diff(append=starts.new_tensor([rows.numel()])).tolist()
                firsts = rows.flatten()[starts] if _CHUNKS_BY_POSITION else starts % rows.shape[1]
                self.samples = Sequences.of_lengths(lengths, embeds.device, first_places=firsts.tolist())
        return self.samples


class Form(NamedTuple):
    """What a language model was like when it was proved to use its masks in its mixers alone."""

    stack: Stack
    layer_classes: frozenset[type]
    layer_code: tuple[Guard, ...]
    settings: Settings
    is_causal: bool
    has_recurrence: bool
    slices_its_masks: bool

    @classmethod
    def of(cls, model: Any) -> "Form":
        stack = Stack.of(model)
        classes = set(map(modules.own_class, stack.layers_in(model)))
        code = tuple(guard for layer in sorted(classes, key=repr) for guard in source.reach(layer).guards)
        is_causal = structure.makes_masks(model) and getattr(model.config, "is_causal", True)
        has_recurrence = not all(map(attention.is_attention, stack.mixers_in(model)))
        slices = KEPT in parameters_of(model)
        return cls(stack, frozenset(classes), code, settings.of(model), is_causal, has_recurrence, slices)


def _drops_columns(model: Any, kept: Any) -> bool:
    """Whether stock may drop some. Gemma 4 does so before its layers that share keys, if it has any."""
    keeps_all = type(kept) is int and kept == 0
    has_such_layers = getattr(model.config, "num_kv_shared_layers", None) != 0
    return not keeps_all and has_such_layers and KEPT in parameters_of(model)


def obstacle_in_call(model: Any, kwargs: dict[str, Any]) -> str | None:
    """Returns the reason why a call with these arguments cannot run on `Sequences`, if there is one."""
    config = model.config
    if reason := caches.obstacle(caches.cache_in(kwargs)):
        return reason
    if kwargs.get("output_attentions", config.output_attentions):
        return "it asks for `output_attentions`: leave that off"
    if kwargs.get("is_causal") not in (None, getattr(config, "is_causal", True)):
        return "it asks for another causality than its config has: set `is_causal` there"
    if kwargs.get(KEPT) is not None and _drops_columns(model, kwargs[KEPT]):
        return SLICED
    return None if attention.is_ordinary(config) else attention.REPLACED


def obstacle_in_layers(form: Form, model: Any) -> str | None:
    """Returns the reason why the layers cannot be given `Sequences` for tokens in stock's layout, if any."""
    if not settings.are_unchanged(model, form.settings):
        return settings.CHANGED
    found = form.stack.parts_of(model)
    if not (
        form.layer_classes.issuperset(map(modules.own_class, found.layers))
        and guards.all_hold(form.layer_code)
    ):
        return "its layers have changed since the patch: call `patch` again"
    # With no padding, stock may make no mask, and its attention then goes by its own `is_causal`.
    is_causal = form.is_causal and getattr(model.config, "is_causal", True)
    return stacks.obstacle(found.mixers, is_causal) or found.hook_that_sees_the_mask()


def _create_mask(name: str, stock: Method, arguments: dict[str, Any]) -> Any:
    mask = arguments["attention_mask"]
    if isinstance(mask, _MaybePacked):
        is_read_by_stock = "position_ids" in source.parameters(stock) or name == masks.RECURRENT
        samples = mask.read(arguments) if is_read_by_stock else None
        if samples is None:  # without the positions, or stock would look at them again
            unused = ["attention_mask", *["position_ids"] * (mask.is_read and is_read_by_stock)]
            return stock(**arguments | dict.fromkeys(unused))
        mask = samples
    if not isinstance(mask, (Sequences, StepMask)):
        return stock(**arguments)
    if name == masks.RECURRENT or mask.pattern:  # as stock's do, it leaves a mask that has been made
        return mask
    wanted = masks.wanted(name, arguments)
    if wanted.spans is not None:
        raise Unfit("it makes spans of its own")
    return mask.under(wanted.pattern)


def _forward(form: Form, stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args and kwargs.get("attention_mask") is None and attention.is_sdpa(model.config):
        reason = None if modes.can_read_the_device() else modes.CAPTURED
        reason = reason or obstacle_in_call(model, kwargs) or obstacle_in_layers(form, model)
        if reason is None:
            kwargs["attention_mask"] = _MaybePacked()
        elif caches.cache_in(kwargs) is None:  # with one, stock has no square mask either
            counts.record(model, KIND, reason)
    if form.slices_its_masks and masks.are_all(kwargs.get("attention_mask"), (Sequences, _MaybePacked)):
        kwargs[KEPT] = None  # given a number, even 0, stock would index our masks
    return stock(model, *args, **kwargs)


@recipe
def packed(form: Form) -> Patch:
    return Patch(
        KIND,
        wraps={"forward": partial(_forward, form)},
        calls=masks.stand_ins(_create_mask, MASK_FUNCTIONS),
        needed_by=NEEDED_BY,
        modes=modes.UNTRACED,
    )
