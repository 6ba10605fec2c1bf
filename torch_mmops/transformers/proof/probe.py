"""Probing a patch: a twin runs as stock and as patched, forward and backward, and the results must agree."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from torch_mmops.transformers.core.patch import Method, Patch, Unfit
from torch_mmops.transformers.core.subclasses import patches_of, set_patches

Trial = Callable[[], list[Tensor]]
"""One run of a twin, which returns the tensors to compare."""
# Errors, relative to a tensor's norm. The first tells GELU from its approximation.
TIGHT, LOOSE, HALF_PRECISION = 2e-5, 1e-3, 5e-2


def observe(function: Method, *inputs: Any, weights: Iterable[Tensor] = ()) -> list[Tensor]:
    """Returns the tensors of `function(*inputs)`, their nesting, and the gradients of inputs and weights."""
    inputs = tuple(x.detach().requires_grad_() if _is_real(x) else x for x in inputs)
    results, nesting = tree_flatten(function(*inputs))
    outputs = [*(leaf for leaf in results if isinstance(leaf, Tensor)), torch.tensor(hash(str(nesting)))]
    roots, leaves = [out for out in outputs if out.requires_grad], [*filter(_is_real, inputs), *weights]
    if not (roots and leaves):
        return outputs
    generator = torch.Generator().manual_seed(1)  # not the inputs' seed
    seeds = [torch.randn(root.shape, generator=generator, dtype=torch.float32).to(root) for root in roots]
    return [*outputs, *torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)]


def under_autocast(function: Method) -> Method:
    return torch.autocast("cpu", torch.bfloat16, cache_enabled=False)(function)


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def agree(ours: list[Tensor], stock: list[Tensor], tolerance: float = TIGHT) -> bool:
    """Whether the tensors have the same shapes and dtypes, and the same values to rounding."""
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in stock]:
        return False
    if any(tensor.dtype == torch.bfloat16 for tensor in stock):
        tolerance = HALF_PRECISION
    return all(
        (a - b).norm() <= tolerance * b.norm() if _is_real(b) else torch.equal(a, b)
        for a, b in zip(ours, stock, strict=True)
    )


@contextmanager
def patched(placed: Iterable[tuple[nn.Module, Patch]]) -> Iterator[None]:
    """Gives each of these modules that patch too, for the length of a `with` block."""
    before: dict[nn.Module, tuple[Patch, ...]] = {}
    for module, patch in placed:
        before.setdefault(module, patches_of(module))
        set_patches(module, (*patches_of(module), patch))
    try:
        yield
    finally:
        for module, patches in before.items():
            set_patches(module, patches)


class WithoutNoise(TorchDispatchMode):
    """Makes every random op give ones, so that a twin in training repeats itself, whatever its dropout."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        is_noise = torch.Tag.nondeterministic_seeded in op.tags and isinstance(out, Tensor)
        return out.fill_(1) if is_noise else out


class _Ops(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


class Expected:
    """The results of some trials as stock, against which to check them once patches are in place."""

    def __init__(self, trials: Sequence[Trial], tolerance: float = TIGHT) -> None:
        self.trials, self.tolerance = trials, tolerance
        self.results, self.ops = [trial() for trial in trials], self._ops()

    def _ops(self) -> list[Any]:
        with _Ops() as ops:
            self.trials[0]()
        return ops.seen

    def is_met(self) -> bool:
        pairs = zip(self.trials, self.results, strict=True)
        if not all(agree(trial(), stock, self.tolerance) for trial, stock in pairs):
            return False
        if self._ops() == self.ops:  # a patch that hands a call back to stock proves nothing
            raise Unfit("the probe does not reach our code")
        return True


def choose(
    what: str, twin: nn.Module, candidates: Iterable[Patch], trials: Sequence[Trial], tolerance: float = TIGHT
) -> Patch:
    """Returns the first candidate with which every trial gives stock's results.

    `what` names it in a refusal.
    """
    expected = Expected(trials, tolerance)
    for patch in candidates:
        with patched([(twin, patch)]):
            if expected.is_met():
                return patch
    raise Unfit(f"its results are not those of {what}")
