"""Deciding which patches each module gets, before any is changed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from torch_mmops.transformers import (
    decoders,
    dense_experts,
    ernie,
    experts,
    faults,
    gelu_mlp,
    loss,
    merge,
    mlp,
    norms,
    patching,
    pixel_shuffle,
    positions,
    registry,
    rotary,
    sizes,
    source,
    towers,
    twins,
    vision,
    wrappers,
)
from torch_mmops.transformers.patches import KINDS, Foreign, Found, Patch, Unfit

# With the kind under which each is reported. Of the patches that wrap one method, the later is the outer.
_RECOGNISERS: list[tuple[str | None, Callable[[nn.Module], Found]]] = [
    ("merge", merge.recognise),
    ("experts", experts.recognise),
    ("experts", dense_experts.recognise),
    ("experts", ernie.recognise),
    (None, ernie.recognise_text_model),
    ("norm", norms.recognise),
    ("rotary", rotary.recognise),
    ("mlp", mlp.recognise),
    ("mlp", gelu_mlp.recognise),
    ("vision", vision.recognise_attention),
    ("vision", vision.recognise_embedding),
    ("vision", vision.recognise_transposed_embedding),
    ("vision", pixel_shuffle.recognise),
    ("positions", towers.recognise),
    ("positions", positions.recognise),
    ("skip_padding", decoders.recognise),
    (None, sizes.recognise),
    ("skip_logits", loss.recognise),
]


class Finding(NamedTuple):
    module: nn.Module
    kind: str | None
    """None for a patch that only supports others."""
    outcome: Patch | Unfit


def _checked(module: nn.Module, outcome: Patch | Unfit) -> Patch | Unfit:
    """A patch must not pass by what another tool has assigned to the instance, its class or its file."""
    if isinstance(outcome, Unfit):
        return outcome
    own = patching.own_class(module)
    try:
        links = [link for link in patching.assumptions(own, outcome) if isinstance(link[0], type)]
        source.check_authors(own, links)
        for name in vars(module).keys() & {*outcome.wraps, *(name for _, name, _ in links)}:
            if (other := wrappers.replacement(module, name)) is not None:
                raise Foreign(
                    f"its {name} has been replaced, by {getattr(other, '__module__', None) or other}"
                )
    except Exception as error:
        return Unfit.of(error)
    return outcome


def _recognised(module: nn.Module) -> Iterator[Finding]:
    own = patching.own_class(module)
    users = [kind for kind in KINDS if (own, kind) in registry.ENTRIES]
    is_wrapper = twins.unwrapped(module) is not module  # what it holds has its own turn
    if (own.__module__.startswith("torch.") or is_wrapper) and not users:
        return
    recognisers = [entry for entry in _RECOGNISERS if entry[0] not in users]
    for kind, recognise in recognisers + [(kind, partial(registry.recognise, kind)) for kind in users]:
        try:
            found = list(recognise(module))
        except Exception as error:  # a module may be anything
            found = [(module, Unfit.of(error))]
        yield from (Finding(part, kind, _checked(part, outcome)) for part, outcome in found)


def _supports(module: nn.Module, findings: list[Finding]) -> Iterator[Patch]:
    """For a model, given what is found in it."""
    fitting = [finding for finding in findings if isinstance(finding.outcome, Patch)]
    faulting = [finding.module for finding in fitting if finding.kind in ("merge", "positions")]
    if module in faulting and "input_ids" in source.method_parameters(patching.own_class(module)):
        yield faults.poll()
    if faulting and hasattr(patching.own_class(module), "generate"):
        yield faults.wait()
    if any(finding.outcome is experts.standing_in() for finding in fitting):
        yield experts.choice()


def match(root: nn.Module) -> list[Finding]:
    findings = [finding for module in root.modules() for finding in _recognised(module)]
    # A part that its parent's patch serves is not left, whatever its own recogniser said.
    served = {
        (finding.module, finding.kind) for finding in findings if finding.outcome is dense_experts.packed()
    }
    findings = [f for f in findings if isinstance(f.outcome, Patch) or (f.module, f.kind) not in served]
    for model in root.modules():
        if isinstance(model, PreTrainedModel):
            parts = set(model.modules())
            inside = [finding for finding in findings if finding.module in parts]
            findings += [Finding(model, None, _checked(model, patch)) for patch in _supports(model, inside)]
    return findings
