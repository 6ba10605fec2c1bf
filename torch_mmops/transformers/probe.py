"""Proving a patch: a twin runs as stock and as patched, forward and backward, and the results must agree.

Numbers alone would miss a clamp that they do not reach, or a branch that they do not take. So where a patch
does a module's work, the module may use only certain ops, and may not branch on its input.
"""

import ast
import dis
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_mmops.transformers import source, twins
from torch_mmops.transformers.patches import Method, Patch, Unfit
from torch_mmops.transformers.patching import own_class, patches_of, set_patches

Trial = Callable[[], list[Tensor]]
Result = TypeVar("Result")
Prover = TypeVar("Prover", bound=Method)
# Errors, relative to a tensor's norm. The first tells GELU from its approximation.
TIGHT, LOOSE, HALF_PRECISION = 2e-5, 1e-3, 5e-2
_COPIES = {"_to_copy", "_unsafe_view", "clone", "cat", "stack"}
_OUTCOMES: dict[Any, Any] = {}


def _isolated(proof: Callable[[], Result]) -> Result | Unfit:
    """A new thread has none of the caller's modes: no_grad, autocast, a default device, fake tensors."""

    def run() -> Result | Unfit:
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return proof()
        except Unfit as unfit:
            return type(unfit)(*unfit.args)  # without the frames, which hold the module
        except Exception as error:
            return Unfit(f"it cannot be probed ({type(error).__name__}: {str(error).partition(chr(10))[0]})")

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def once(key: Any, proof: Callable[[], Result]) -> Result:
    if key not in _OUTCOMES:
        _OUTCOMES[key] = _isolated(proof)
    if isinstance(outcome := _OUTCOMES[key], Unfit):
        raise type(outcome)(*outcome.args)
    return outcome


def proof(method: str = "forward", is_deep: bool = True) -> Callable[[Prover], Prover]:
    """For a function that probes a method of its first argument. It runs once for all modules like that."""

    def decorate(prove: Prover) -> Any:
        @functools.wraps(prove)
        def cached(module: nn.Module, *args: Any) -> Any:
            own = own_class(module)
            source.check_authors(own, source.reach(own, method).links)
            return once(
                (prove, twins.fingerprint(module, method, is_deep), args), lambda: prove(module, *args)
            )

        return cached

    return decorate


class Vocabulary(TorchDispatchMode):
    """Refuses the ops that `what` has no use for."""

    def __init__(
        self, what: str, allowed: Collection[str] | None = None, banned: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.what, self.allowed, self.banned = what, allowed, banned

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.rstrip("_")
        is_allowed = self.allowed is None or name in self.allowed or name in _COPIES or op.is_view
        if name in self.banned or not is_allowed:
            raise Unfit(f"it uses {name}, which {self.what} does not")
        return op(*args, **(kwargs or {}))


def _looks_at_input(test: ast.expr, inputs: Collection[str]) -> bool:
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.Is, ast.IsNot)):
        return False
    if isinstance(test, ast.Name):
        return test.id in inputs
    parts = ast.iter_child_nodes(test)
    return any(_looks_at_input(part, inputs) for part in parts if isinstance(part, ast.expr))


def check_branches(reach: source.Reach) -> None:
    """A branch may depend on the module's settings, which the patch watches, or only raise."""
    for function in reach.functions:
        if not any("JUMP" in instruction.opname for instruction in dis.get_instructions(function)):
            continue
        inputs = {*function.__code__.co_varnames, *function.__globals__} - {"self", "torch"}
        for node in ast.walk(source.tree(function)):
            is_check = isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
            is_branch = isinstance(node, (ast.If, ast.IfExp, ast.While)) and not is_check
            if is_branch and _looks_at_input(test := node.test, inputs):  # type: ignore[attr-defined]
                raise Unfit(f"it branches on {ast.unparse(test)}")


def observe(function: Method, *inputs: Any, weights: Iterable[Tensor] = ()) -> list[Tensor]:
    """The tensors that `function` returns, and then the gradients of its inputs and of `weights`."""
    inputs = tuple(x.detach().requires_grad_() if _is_real(x) else x for x in inputs)
    outputs = [leaf for leaf in tree_leaves(function(*inputs)) if isinstance(leaf, Tensor)]
    roots, leaves = [out for out in outputs if out.requires_grad], [*filter(_is_real, inputs), *weights]
    if not (roots and leaves):
        return outputs
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(root.shape, generator=generator, dtype=torch.float32).to(root) for root in roots]
    return [*outputs, *torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)]


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def agree(ours: list[Tensor], stock: list[Tensor], tolerance: float = TIGHT) -> bool:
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
    before: dict[nn.Module, tuple[Patch, ...]] = {}
    for module, patch in placed:
        before.setdefault(module, patches_of(module))
        set_patches(module, (*patches_of(module), patch))
    try:
        yield
    finally:
        for module, patches in before.items():
            set_patches(module, patches)


def choose(
    what: str, twin: nn.Module, candidates: Iterable[Patch], trials: Sequence[Trial], tolerance: float = TIGHT
) -> Patch:
    """The first candidate with which every trial gives what it gives with none."""
    expected = [trial() for trial in trials]
    for patch in candidates:
        with patched([(twin, patch)]):
            if all(agree(run(), stock, tolerance) for run, stock in zip(trials, expected, strict=True)):
                return patch
    raise Unfit(f"its results are not those of {what}")
