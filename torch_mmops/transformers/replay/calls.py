"""Taking a layer's call apart into its tensors and its form, which says which graphs can serve it."""

import weakref
from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from torch_mmops.transformers.core import counts, guards, notes, source
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.moe import ernie
from torch_mmops.transformers.replay import slots
from torch_mmops.transformers.replay.slots import Filling, Layout, Slot, Sort
from torch_mmops.transformers.replay.traits import Interface
from torch_mmops.transformers.sequences import attention, fla, places
from torch_mmops.transformers.sequences.layout import Sequences

MASK, OFFSETS = "attention_mask", "cu_seqlens"
_LONGEST = "max_seqlen"
# Attention picks its kernel by the longest sequence, and FlashAttention pays for a loose bound.
_SHORT, _MEDIUM = 128, 4096


@dataclass(frozen=True)
class Longest:
    """Stands for a bound on the sequences' lengths. None leaves that to the bucket."""

    bound: int | None

    @classmethod
    def of(cls, length: int) -> "Longest":
        return cls(_SHORT if length <= _SHORT else _MEDIUM if length <= _MEDIUM else None)


@dataclass(frozen=True)
class Shared:
    """Stands for a dict in which layers leave their keys and values for later ones, as Gemma 4's do."""

    items: tuple[tuple[Any, Any], ...]


@dataclass(frozen=True, eq=False)
class Form:
    """All that the calls which share a family of graphs have in common. Equal forms are one object."""

    arguments: tuple[tuple[str, Any], ...]
    """By name. A `Slot` stands for each tensor, and the class `Cache` for a cache."""
    slots: tuple[Slot, ...]
    unfilled: tuple[int, ...]
    """The tokens' shape, with 0 for the bucket."""
    filling: Filling
    joins_rows: bool


_form = lru_cache(1024)(Form)


class Call(NamedTuple):
    form: Form
    tensors: list[Tensor]
    """In the order of their slots. The first is the hidden states."""
    layout: Layout
    cache: Any
    mask: Any
    shared: Any
    """The dict for which the form has a `Shared`, or None."""


def read(interface: Interface, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Returns a layer's call, whose first argument is the hidden states, or raises `Unfit`."""
    names = interface.parameters
    if len(args) > len(names):
        raise Unfit(counts.OTHER_ARGUMENTS)
    named = dict(zip(names, args, strict=False)) | kwargs
    ernie.check_replay(named)
    hidden, mask, filling = named[names[0]], named.get(MASK), _filling(interface, named)
    if hidden.dim() != 3 and not (hidden.dim() == 2 and filling is Filling.AFTER_SEQUENCES):
        raise Unfit("its hidden states are not `[batch, tokens, width]`")
    arguments = {names[0]: hidden} | {n: value for n, value in named.items() if n not in interface.unread}
    if interface.numbers_columns and isinstance(mask, Sequences):
        arguments[MASK] = mask._replace(columns=places.columns_of(mask, hidden))
    reader = _Reader(interface, layout := Layout(tuple(hidden.shape[:-1]), filling), hidden.device)
    described = tuple((name, reader.argument(name, value, arguments)) for name, value in arguments.items())
    form = _form(described, tuple(reader.slots), layout.filled(0), filling, layout.joins_rows)
    return Call(form, reader.tensors, layout, reader.cache, mask, reader.shared)


def _filling(interface: Interface, arguments: dict[str, Any]) -> Filling:
    """Returns where the layer's attention would not see filler. `filler_proof` checks that."""
    if isinstance(mask := arguments.get(MASK), Sequences):  # the model has checked its attention
        return Filling.AFTER_SEQUENCES
    if not interface.is_sdpa:
        raise Unfit(attention.NOT_SDPA)
    if OFFSETS not in arguments:
        return Filling.COLUMNS if interface.is_causal or mask is not None else Filling.ROWS
    if not interface.takes_offsets:
        raise Unfit('its attention loops over the images: patch the kind "vision" too')
    return Filling.AFTER_SEQUENCES


class _Rest(NamedTuple):
    """A call, less its hidden states."""

    outline: tuple[Any, ...]
    values: tuple[Any, ...]
    call: Call


class Chain:
    """Spares a layer the reading of its call, if it gets the last one's result and its other arguments.

    It holds those arguments only while that result lives.
    """

    def __init__(self) -> None:
        self._last: tuple[Callable[[], Any], _Rest] | None = None
        self._forget = partial(_clear, weakref.ref(self))

    def read(
        self, interface: Interface, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, _Rest | None]:
        """Also returns what `link` needs."""
        if not args:
            return read(interface, args, kwargs), None
        hidden, values, last = args[0], (*args[1:], *kwargs.values()), self._last
        outline = (
            interface,
            *kwargs,
            len(args),
            hidden.shape,
            hidden.dtype,
            hidden.requires_grad,
            torch.is_grad_enabled(),
        )
        if (
            last
            and last[0]() is hidden
            and (rest := last[1]).outline == outline
            and all(map(is_, rest.values, values))
        ):
            form, tensors, *others = rest.call
            return Call(form, [hidden, *tensors], *others), rest
        call = read(interface, args, kwargs)
        if call.shared is not None:  # the next layer may find more in it
            return call, None
        return call, _Rest(outline, values, call._replace(tensors=call.tensors[1:]))

    def link(self, rest: _Rest | None, out: Any) -> None:
        """Notes that a layer has returned `out` from that call."""
        if rest and isinstance(result := out[0] if isinstance(out, tuple) else out, Tensor):
            self._last = weakref.ref(result, self._forget), rest


def _clear(chain: Callable[[], Chain | None], _: Any) -> None:
    if alive := chain():
        alive._last = None


def _is_a_plain_dict(value: Any) -> bool:
    """transformers uses a `UserDict`, or a subclass of its own, since FSDP would copy a `dict`."""
    is_stock = guards.is_in(type(value).__module__, ("collections", "transformers"))
    return type(value) is dict or (isinstance(value, UserDict) and is_stock)


class _Reader:
    def __init__(self, interface: Interface, layout: Layout, device: torch.device) -> None:
        self.interface, self.layout, self.device = interface, layout, device
        self.cache: Cache | None = None
        self.shared: Any = None
        self.slots: list[Slot] = []
        self.tensors: list[Tensor] = []

    def argument(self, name: str, value: Any, arguments: dict[str, Any]) -> Any:
        if name == _LONGEST and OFFSETS in arguments:  # "sdpa" ignores it, so it may be stale
            return self._longest(arguments[OFFSETS])
        if isinstance(value, source.PLAIN):
            return value
        if isinstance(value, Tensor):
            if name == OFFSETS:
                return self._offsets(value, self._longest(value))
            return self._mask(value) if name == MASK else self._by_token(name, value)
        if isinstance(value, Sequences):
            return self._sequences(value)
        if type(value) is tuple:
            return tuple([self.argument(name, item, arguments) for item in value])
        if isinstance(value, Cache):
            self.cache = value
            return Cache
        if _is_a_plain_dict(value) and self.shared is None and value is arguments[name]:
            self.shared = value
            return Shared(tuple([(key, self._by_head(name, item)) for key, item in value.items()]))
        raise Unfit(f"its {name} is a {type(value).__name__}, which a graph cannot take")

    def _take(self, tensor: Tensor, slot: Slot) -> Slot:
        if type(tensor) is not Tensor or tensor.device != self.device or tensor.is_nested:
            raise Unfit("its arguments are not all plain tensors on one device")
        self.slots.append(slot)
        self.tensors.append(tensor)
        return slot

    def _by_token(self, name: str, tensor: Tensor) -> Slot:
        shape, tokens = tuple(tensor.shape), self.layout.shape
        requires_grad = tensor.requires_grad and torch.is_grad_enabled()
        if not shape:
            return self._take(tensor, Slot(Sort.SCALAR, tensor.dtype, requires_grad=requires_grad))
        if len(tokens) == 1:
            places = [0] * (shape[:1] == tokens)
        else:  # the rows may share a table, and multimodal positions have their axes in front
            places = [at for at in (0, 1) if shape[at : at + 2] in (tokens, (1, tokens[1]))]
        if not places and tokens == (1, shape[0]):
            return self._take(tensor, Slot(Sort.FLAT, tensor.dtype, (), shape[1:], requires_grad))
        if not places or (len(places) > 1 and self.tensors):
            raise Unfit(f"we cannot tell where the tokens are in its {name}")
        before, after = shape[: places[0]], shape[places[0] + len(tokens) :]
        return self._take(tensor, Slot(Sort.BY_TOKEN, tensor.dtype, before, after, requires_grad))

    def _by_head(self, name: str, value: Any) -> Any:
        if type(value) is tuple:
            return tuple([self._by_head(name, item) for item in value])
        if (slot := slots.by_head(value, self.layout.shape)) is None:
            raise Unfit(f"its {name} holds more than keys and values of its own tokens")
        return self._take(value, slot._replace(requires_grad=value.requires_grad and torch.is_grad_enabled()))

    def _mask(self, mask: Tensor) -> Slot:
        if (
            mask.dtype != torch.bool
            or mask.dim() != 4
            or mask.shape[2:] != (self.layout.size,) * 2
            or self.layout.joins_rows
        ):
            raise Unfit("its mask is not a square of bools")
        return self._take(mask, Slot(Sort.MASK, torch.bool, tuple(mask.shape[:2])))

    def _longest(self, offsets: Tensor) -> Longest:
        return Longest.of(notes.read(offsets) or self.layout.size)

    def _offsets(self, offsets: Tensor, longest: Longest) -> Slot:
        count = len(offsets) - 1
        if self.interface.has_delta_net:  # to which each empty sequence costs a chunk
            most = min(2 ** (count - 1).bit_length(), fla.MOST_IN_A_GRAPH)
        elif longest.bound == _SHORT and count <= slots.most_windows(self.layout.size):
            most = None
        elif count <= slots.MORE_SEQUENCES:
            most = slots.FEW_SEQUENCES if count <= slots.FEW_SEQUENCES else slots.MORE_SEQUENCES
        else:
            most = 2 ** (count - 1).bit_length()
        return self._take(offsets, Slot(Sort.OFFSETS, offsets.dtype, sequences=most))

    def _sequences(self, sequences: Sequences) -> Any:
        if sequences.is_eager:
            raise Unfit('its "eager" attention loops over the sequences: use "sdpa"')

        def flat(tensor: Tensor | None, filler: int) -> Any:
            return (
                None if tensor is None else self._take(tensor, Slot(Sort.FLAT, tensor.dtype, filler=filler))
            )

        longest: Any = Longest.of(sequences.longest)
        offsets: Any = self._offsets(sequences.offsets, longest)
        spans, is_pad, columns = (
            flat(sequences.spans, -1),
            flat(sequences.is_pad, False),
            flat(sequences.columns, 0),
        )
        return Sequences(offsets, longest, sequences.pattern, spans=spans, is_pad=is_pad, columns=columns)


def filled_in(form: Any, tensors: Iterator[Tensor], bucket: int, cache: Any) -> Any:
    """Returns arguments of this form, with the next of `tensors` for each slot."""
    if isinstance(form, Slot):
        return next(tensors)
    if isinstance(form, tuple):
        make: Callable[[Any], Any] = getattr(type(form), "_make", tuple)
        return make([filled_in(item, tensors, bucket, cache) for item in form])
    if isinstance(form, Shared):
        return dict(filled_in(form.items, tensors, bucket, cache))
    if isinstance(form, Longest):
        return min(form.bound or bucket, bucket)
    return cache if form is Cache else form
