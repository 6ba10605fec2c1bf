"""Runs everything between a transformers model's matrix products on our ops: see `patch`.

Importing this also registers `experts_implementation="mmops"`.
"""

import warnings
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_mmops.transformers import migration, registry, storage
from torch_mmops.transformers.core import counts
from torch_mmops.transformers.core.modules import own_class
from torch_mmops.transformers.core.patch import KINDS, OPTIONS, Foreign, Patch, Unfit
from torch_mmops.transformers.core.subclasses import is_current, patches_of, set_patches, subclass
from torch_mmops.transformers.heads import log_probs
from torch_mmops.transformers.layers import hub_defaults, lora
from torch_mmops.transformers.matching import Finding, match
from torch_mmops.transformers.reports import Report, grouped
from torch_mmops.transformers.sequences import structure

__all__ = ["patch", "register", "report", "token_log_probs", "unpatch"]


def _kinds(names: Collection[str]) -> set[str]:
    kinds = {names} if isinstance(names, str) else set(names)
    if unknown := kinds - {*KINDS}:
        raise ValueError(f"unknown kind {min(unknown)!r}; the kinds are {', '.join(KINDS)}")
    return kinds


def _check_option(option: str, findings: list[Finding], names: dict[nn.Module, str], model: str) -> None:
    outcomes = [(finding.module, finding.outcome) for finding in findings if finding.kind == option]
    if not outcomes:
        raise ValueError(
            f"{model} cannot take {option}: it has no module for which that is known to be right"
        )
    # An encoder beside a language model, such as a Q-Former, is left as it is.
    has_decoder = any(structure.is_decoder(module) for module, _ in outcomes)
    for module, outcome in outcomes:
        if isinstance(outcome, Unfit) and not (has_decoder and structure.is_encoder(module)):
            raise ValueError(
                f"{names[module] or model} cannot take {option}: {outcome}. Nothing was changed."
            )


def patch(
    module: nn.Module,
    only: Collection[str] | None = None,
    skip: Collection[str] | None = None,
    *,
    skip_padding: bool = False,
    skip_logits: bool = False,
    cuda_graphs: bool = False,
) -> list[str]:
    """Patches a model, or any part of one, in place, and returns the names of the submodules that it changed.

    A module is recognised by its structure, and patched only if a probe shows that ours computes the same.
    `report` says what was left, and why. With no option, every output is stock's, to rounding. Only this
    instance changes. Its parameters and `state_dict` keys stay as they are, and a deep copy is patched too. A
    second call does nothing, or applies its own arguments if they differ. Quantized experts, and methods that
    another tool has replaced, are left as they are, with a warning.

    Args:
        module: a transformers model, or a part of one.
        only: the kinds of patch to apply, out of "merge", "experts", "norm", "rotary", "mlp", "vision",
            "positions", "lora" and "generate". None means all.
        skip: kinds to leave out.
        skip_padding: the language model computes only real tokens, and the pads that the model itself reads.
            Outputs keep their shapes, and have a finite filler at the other pads.
        skip_logits: in training mode with `labels`, the loss is computed from the labelled rows alone, and
            `logits` is None. So it is when `Trainer` evaluates for the loss alone.
        cuda_graphs: on a GPU, the layers of the tower and of the language model replay CUDA graphs, in
            training and in prefill. It needs `skip_padding`, and changes no result, except that
            dropout draws other masks.

    Raises:
        ValueError: if there is nothing in `module` that can be patched, or it cannot honour an option.
    """
    if cuda_graphs and not skip_padding:
        raise ValueError("cuda_graphs needs skip_padding=True, under which a few graphs serve all batches")
    options = {
        name for name, is_on in zip(OPTIONS, (skip_padding, skip_logits, cuda_graphs), strict=True) if is_on
    }
    skipped = _kinds(skip or ())
    skipped |= {"generate"} if "positions" in skipped else set()  # which would bring its attention back
    asked = frozenset(_kinds(KINDS if only is None else only) - skipped | options)
    with storage.LOCK:
        findings, names = match(module), {sub: name for name, sub in module.named_modules()}
        if not any(f.kind in KINDS or (f.kind and isinstance(f.outcome, Patch)) for f in findings):
            raise ValueError(f"nothing to patch in {type(module).__name__}; the kinds are {', '.join(KINDS)}")
        for option in sorted(options):
            _check_option(option, findings, names, type(module).__name__)
        changed = _apply(findings, list(names), asked)
    # The language model's recogniser also finds the patches for packed samples.
    warned = asked | ({"skip_padding"} if "positions" in asked else set())
    foreign = {
        names[f.module]: str(f.outcome)
        for f in findings
        if isinstance(f.outcome, Foreign) and f.kind in warned
    }
    for modules, reason in grouped(foreign):
        warnings.warn(f"torch_mmops leaves {modules} unpatched: {reason}", stacklevel=2)
    return [names[sub] for sub in changed]


def _apply(findings: list[Finding], modules: list[nn.Module], asked: frozenset[str]) -> list[nn.Module]:
    """Gives each module the patches that are asked for and no others.

    Returns the modules that this changed.
    """
    chosen: dict[nn.Module, dict[Patch, None]] = {module: {} for module in modules}
    # A model must learn of the adapters that PEFT adds later.
    involved: set[nn.Module] = {m for m in modules if isinstance(m, PreTrainedModel) and lora.KIND in asked}
    for module, _, outcome, found_in in findings:
        if isinstance(outcome, Patch) and outcome.is_asked_for(asked):
            chosen[module][outcome] = None
            involved |= {module, found_in}
    changed = [m for m in modules if {*chosen[m]} != {*storage.real_patches(m)} or not is_current(m)]
    # Every class is made before any module changes, since two patches may clash.
    patches = {m: (*chosen[m], storage.asked_for(asked)) if m in involved else () for m in modules}
    for module in involved:
        subclass(own_class(module), patches[module])
    for module in modules:
        if patches[module] != patches_of(module) or not is_current(module):
            _set(module, patches[module])
    return changed


def _set(module: nn.Module, patches: tuple[Patch, ...]) -> None:
    set_patches(module, patches)
    hub_defaults.settle(module)
    counts.forget(module)


def unpatch(module: nn.Module) -> None:
    """Makes a patched model, or a part of one, stock again. What other tools have done to it stays."""
    with storage.LOCK:
        for sub in filter(patches_of, module.modules()):
            _set(sub, ())


def report(module: nn.Module) -> Report:
    """Returns, for each kind and option, which submodules are patched, which are left and why, and what ran.

    The result prints as a table. Its `patched[kind]` lists names, and its `left[kind]` maps names to reasons.
    `calls[option]` counts the calls that took an option, and `fallbacks[kind]` maps each reason for which a
    call took stock's path to their number. A compiled call counts once. Before `patch`, it says what would
    fit.
    """
    with storage.LOCK:
        return Report.of(module)


def token_log_probs(model: nn.Module, temperature: float = 1.0, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Scores a batch's labelled tokens without its logits, for DPO, GRPO or perplexity.

    It returns each token's log-probability, and the entropy of the distribution that predicts it. Both are
    float32, or float64 for float64, and `[B, S - 1]`: entry i is for label i + 1, and is 0 where that is
    -100. Both have first derivatives. Only labelled rows reach the head.

    Args:
        model: a causal language model, patched or not, in training or evaluation. It may be inside wrappers
            such as PEFT's, DDP's and FSDP's.
        temperature: divides the logits, after the model's own scale and soft cap.
        **inputs: the model's, with `labels`, `[B, S]`.
    """
    return log_probs.score(model, temperature, inputs)


def register(
    cls: type[nn.Module],
    kind: str,
    forward: Callable[..., Any] | None,
    example: Callable[[Any], tuple[Any, ...]] | None = None,
) -> None:
    """Tells later calls of `patch` how to treat a class, in place of what they would find by themselves.

    Args:
        cls: the class itself. Its subclasses are not affected.
        kind: the kind by which `only`, `skip` and `report` know it.
        forward: takes the module, and then the arguments of its own `forward`. With None, the class is left
            as it is. Without an `example`, a pickle of the model holds this function.
        example: given a copy of the module, on the CPU in float32, returns arguments for it. A module is then
            patched only if both give the same results and gradients. Without one, `forward` is trusted.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"expected a subclass of nn.Module, but got {cls!r}")
    if not (forward is None or callable(forward)):
        raise TypeError(f"expected forward to be a function or None, but got {forward!r}")
    (kind,) = _kinds([kind])
    registry.ENTRIES[cls, kind] = registry.Entry(forward, example)


migration.install(patch)
