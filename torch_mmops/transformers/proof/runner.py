"""Running a proof apart from the user's program, and remembering its result for modules that are alike."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torch_mmops.transformers.core import guards, source
from torch_mmops.transformers.core.modules import own_class
from torch_mmops.transformers.core.patch import Method, Unfit
from torch_mmops.transformers.proof import fingerprints

Result = TypeVar("Result")
Prover = TypeVar("Prover", bound=Method)

_MOST_OUTCOMES = 4096
_OUTCOMES: dict[Any, Any] = {}


class _Sandbox(TorchDispatchMode):
    """Gives random ops a generator of their own, since other threads share torch's. It bans collectives."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise Unfit("it communicates with other processes")
        if seeded := _with_generator(op):
            op, kwargs = seeded, kwargs | {"generator": kwargs.get("generator") or self.generator}
        return op(*args, **kwargs)


@functools.cache
def _with_generator(op: Any) -> Any:
    """Returns the overload of a random op that also takes a generator, or None for any other op."""

    def names(overload: Any) -> set[str]:
        return {argument.name for argument in overload._schema.arguments}

    if torch.Tag.nondeterministic_seeded not in op.tags:
        return None
    overloads = [op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())]
    return next((other for other in overloads if names(other) == names(op) | {"generator"}), None)


def _isolated(proof: Callable[[], Result]) -> Result | Unfit:
    """Runs a proof in a new thread, which has none of the caller's modes, such as no_grad or autocast."""

    def run() -> Result | Unfit:
        try:
            with _Sandbox():
                return proof()
        except Exception as error:  # a module may do anything
            return Unfit.of(error)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def once(key: Any, proof: Callable[[], Result]) -> Result:
    """Returns what `proof` returns, or raises its `Unfit`. It runs only if this key is new."""
    if (outcome := _OUTCOMES.get(key, _OUTCOMES)) is _OUTCOMES:
        if len(_OUTCOMES) > _MOST_OUTCOMES:
            _OUTCOMES.pop(next(iter(_OUTCOMES)), None)
        outcome = _OUTCOMES[key] = _isolated(proof)
    if isinstance(outcome, Unfit):
        raise Unfit.of(outcome)
    return outcome


def forget_failures() -> None:
    """Lets failed proofs run again. Their cause may have passed, as a lack of memory does."""
    for key, outcome in list(_OUTCOMES.items()):
        if isinstance(outcome, Unfit):
            _OUTCOMES.pop(key, None)


def proof(method: str = "forward", is_deep: bool = True) -> Callable[[Prover], Prover]:
    """Decorates a function that probes a method of its first argument, to run once for all modules like that.

    Args:
        method: the one that it probes.
        is_deep: with False, modules are alike whatever is inside their parts.
    """

    def decorate(prove: Prover) -> Any:
        @functools.wraps(prove)
        def cached(module: nn.Module, *args: Any) -> Any:
            own = own_class(module)
            guards.check_authors(own, source.reach(own, method).guards)
            return once((prove, fingerprints.of(module, method, is_deep), args), lambda: prove(module, *args))

        return cached

    return decorate
