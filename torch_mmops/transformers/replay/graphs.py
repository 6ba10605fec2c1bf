"""The graphs of one layer: finding the one for a call, capturing it if that pays, and dropping stale ones.

A layer has a *state* for each way that it has been set up, such as in training or with its adapter off. A
state has a *family* of graphs for each form of call, and a family has a recording for each bucket.
"""

import logging
import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torch_mmops.transformers.core import modules
from torch_mmops.transformers.core.patch import Unfit
from torch_mmops.transformers.replay import buffers, effects, filler_proof, fitness, frozen, running
from torch_mmops.transformers.replay.buckets import Buckets
from torch_mmops.transformers.replay.calls import Call
from torch_mmops.transformers.replay.capture import Lane
from torch_mmops.transformers.replay.copies import LayerCopy
from torch_mmops.transformers.replay.frozen import Snapshot
from torch_mmops.transformers.replay.recording import Recording
from torch_mmops.transformers.replay.traits import Traits


class Routine(Unfit):
    """A reason for an eager call that is nothing to warn of."""


FIRST_CALL = "it is the layer's first call as it is now set up"
LARGE = "its kernels take longer than Python does"
NO_MEMORY = "there was no memory for a capture"

_MOST_STATES, _MOST_FAMILIES = 4, 16
# A replay pays while a layer's tokens times its squared width are less than this, for each multiprocessor and
# each module that has weights. On an H100 with a quick host, the kernels then take as long as Python does.
_WORK_OF_A_MODULE = 5.5e6
_UNDER_CHECKPOINTING = 1.5  # whose hooks add to Python's time
# After a call that is too large, this many more are turned away with no look at the layer. Its eager call is
# right whatever has changed.
_UNCHECKED_CALLS = 16


class _Family:
    def __init__(self, layer: nn.Module, call: Call, break_even: int) -> None:
        self.buckets = Buckets(math.prod(call.layout.filled(1)), break_even)
        self.recordings: dict[int, Recording] = {}
        self.obstacle: str | None = None
        self.too_large = math.inf
        """The least bucket for which there was no memory."""
        try:
            filler_proof.check(layer, call)
        except Unfit as unfit:
            self.obstacle = str(unfit)


class _State:
    def __init__(self, layer: nn.Module, snapshot: Snapshot, lane: Lane) -> None:
        self.snapshot = snapshot
        """The first. It keeps alive the objects whose ids are in its key."""
        self.families: dict[Hashable, _Family] = {}
        self._work = _WORK_OF_A_MODULE * lane.multiprocessors
        self._work *= sum(bool(part._parameters) for part in snapshot.parts)
        self._last_key: Hashable = None
        self._last_family: _Family
        self.settings_met: set[Hashable] = set()
        self.records_outputs = any(map(fitness.records_outputs, snapshot.parts))
        self.obstacle: str | None = None
        try:
            fitness.check(layer, snapshot, lane.device)
            self.traits = Traits.of(layer)
        except Unfit as unfit:
            self.obstacle = str(unfit)

    def family(self, key: tuple[Hashable, ...], layer: nn.Module, call: Call) -> _Family:
        """Returns the graphs for this call. The key starts with torch's settings."""
        if key == self._last_key:  # which is quicker than a hash
            return self._last_family
        if key[0] not in self.settings_met:  # it lets libraries set up, and a passing state cost nothing
            self.settings_met.add(key[0])
            raise Routine(FIRST_CALL)
        family = self.families.get(key) or _Family(layer, call, self.break_even(call.tensors[0]))
        self._last_key, self._last_family = key, _used(self.families, key, family, _MOST_FAMILIES)
        return family

    def break_even(self, hidden_states: Tensor) -> int:
        """Returns the number of such tokens whose kernels take as long as Python does in an eager call."""
        recomputes = self.traits.recomputes and torch.is_grad_enabled()
        return int(self._work * (_UNDER_CHECKPOINTING if recomputes else 1) / hidden_states.shape[-1] ** 2)

    def is_too_large(self, hidden_states: Tensor) -> bool:
        return hidden_states.numel() > self.break_even(hidden_states) * hidden_states.shape[-1]


def _used(items: dict[Any, Any], key: Hashable, value: Any, most: int) -> Any:
    """Makes `key` the newest in `items`, drops the oldest past `most`, and returns `value`."""
    items.pop(key, None)
    items[key] = value
    if len(items) > most:
        del items[next(iter(items))]
    return value


class LayerGraphs(modules.Opaque):
    """Use it only inside `with lane:`."""

    def __init__(self, lane: Lane) -> None:
        self.buffers = buffers.of(lane)
        self._states: dict[Hashable, _State] = {}
        self._present: tuple[Snapshot, _State] | None = None
        self._copy: LayerCopy | None = None
        """Of the layer as its present snapshot has it, once a capture has needed that."""
        self._unchecked_calls = 0

    def check(self, layer: nn.Module, hidden_states: Tensor) -> Traits:
        """Returns the layer's traits as it is now, or raises `Unfit` if it is not to be replayed."""
        if self._unchecked_calls and self._present and self._present[1].is_too_large(hidden_states):
            self._unchecked_calls -= 1
            raise Routine(LARGE)
        self._unchecked_calls = 0
        if self._present is None or not self._present[0].holds(layer):
            self._present = self._copy = None
            fitness.check_parts([layer, *modules.parts_of(layer)])  # FSDP's state is too large to look into
            snapshot = Snapshot(layer)
            addresses = set(snapshot.addresses)
            self._states = {
                k: s for k, s in self._states.items() if addresses.issuperset(s.snapshot.addresses)
            }
            state = self._states.get(snapshot.key) or _State(layer, snapshot, self.buffers.lane)
            self._present = snapshot, _used(self._states, snapshot.key, state, _MOST_STATES)
        if (state := self._present[1]).obstacle:
            raise Unfit(state.obstacle)
        if state.is_too_large(hidden_states):
            self._unchecked_calls = _UNCHECKED_CALLS
            raise Routine(LARGE)
        return state.traits

    def replay(self, layer: nn.Module, call: Call) -> Any:
        """Returns the result of a layer that `check` has passed, or raises `Unfit` having done nothing."""
        assert self._present
        snapshot, state = self._present
        settings = frozen.torch_settings(self.buffers.lane.device.type)
        wanted = effects.wanted_outputs() if state.records_outputs else ()
        family = state.family((settings, call.form, wanted), layer, call)
        if family.obstacle:
            raise Unfit(family.obstacle)

        bucket = family.buckets.choose(call.layout.size, family.recordings)
        if bucket not in family.recordings:
            family.recordings[bucket] = self._capture(layer, call, wanted, bucket, family)
        return running.run(family.recordings[bucket], call, snapshot)

    @contextmanager
    def first_call(self) -> Iterator[None]:
        """Goes round that eager call. Dropout in a pass with no gradient ends the replays of this state.

        Such a pass is there to be repeated under the same seed, as by GradCache or a reentrant checkpoint. It
        must then draw the same masks, which a replay at another bucket would not.
        """
        present, generator = self._present, self.buffers.lane.generator
        before = None if torch.is_grad_enabled() else generator.get_state()
        yield
        if present and before is not None and not torch.equal(generator.get_state(), before):
            present[1].obstacle = "it has dropout in a pass with no gradient, which another pass may repeat"

    def has_moved(self) -> bool:
        """Whether the layer's tensors have moved since one of its captures."""
        return any(state.snapshot.has_moved() for state in self._states.values())

    def _capture(
        self, layer: nn.Module, call: Call, wanted: tuple[str, ...], bucket: int, family: _Family
    ) -> Recording:
        assert self._present
        snapshot, state = self._present
        if bucket >= family.too_large:
            raise Unfit(NO_MEMORY)
        recomputes = state.traits.recomputes
        rehearses = bool(state.traits.delta_nets) and not family.recordings
        for _ in range(2):
            copy = self._copy or LayerCopy(layer, snapshot, self.buffers.lane)
            self._copy = None  # a failure may change it
            try:
                recording = Recording(copy, call, wanted, bucket, self.buffers, recomputes, rehearses)
                if copy.has_changed() or not snapshot.holds(layer):
                    raise Unfit("it changes its own attributes")
                self._copy = copy
                return recording
            except torch.OutOfMemoryError:
                pass  # its traceback holds the failed capture's tensors
            except Exception as error:
                logging.getLogger("torch_mmops").debug("A layer could not be captured.", exc_info=error)
                cause = str(error).partition("\n")[0]
                family.obstacle = cause if isinstance(error, Unfit) else f"its capture failed: {cause}"
                if isinstance(error, (Unfit, RuntimeError)):  # as for a sync, which an eager call may make
                    raise Unfit(family.obstacle) from None
                raise
            self.buffers.lane.free_cached_memory()
        family.too_large = bucket
        raise Unfit(NO_MEMORY)
