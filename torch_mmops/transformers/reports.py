"""What is patched, what is left, and why."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from torch_mmops.transformers.matching import match
from torch_mmops.transformers.patches import KINDS, OPTIONS, Unfit
from torch_mmops.transformers.patching import is_current, patches_of


def grouped(reasons: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each reason, after the modules for which it holds: "layers.0.mlp and 27 like it"."""
    for reason in dict.fromkeys(reasons.values()):
        first, *others = (name for name in reasons if reasons[name] == reason)
        yield (first or "the model") + f" and {len(others)} like it" * bool(others), reason


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table. Both fields have an entry for each kind and each option."""

    patched: dict[str, list[str]]
    """The names of the modules that run our ops."""
    left: dict[str, dict[str, str]]
    """The reason for each module that looks like that kind, and runs as stock."""

    @classmethod
    def of(cls, root: nn.Module) -> "Report":
        names = {module: name for name, module in root.named_modules()}
        report = cls({kind: [] for kind in KINDS + OPTIONS}, {kind: {} for kind in KINDS + OPTIONS})
        for module, kind, outcome in match(root):
            if kind is None:
                continue
            kind = kind if isinstance(outcome, Unfit) else outcome.kinds[0]
            if isinstance(outcome, Unfit):
                report.left[kind][names[module]] = str(outcome)
            elif not is_current(module):
                report.left[kind][names[module]] = "its code has changed since the patch"
            elif outcome not in patches_of(module):
                report.left[kind][names[module]] = "it fits, but was not asked for"
            elif names[module] not in report.patched[kind]:
                report.patched[kind].append(names[module])
        return report

    def __repr__(self) -> str:
        lines = [f"{'kind':<12}  patched  left  why"]
        for kind, left in self.left.items():
            first, *others = [f"{names}: {reason}" for names, reason in grouped(left)] or [""]
            lines += [f"{kind:<12}  {len(self.patched[kind]):>7}  {len(left):>4}  {first}".rstrip()]
            lines += [" " * 29 + reason for reason in others]
        return "\n".join(lines)
