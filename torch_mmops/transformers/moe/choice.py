"""Keeps `get_experts_implementation` and `set_experts_implementation` true once the experts are ours."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from torch_mmops.transformers.core.patch import Method, Patch, recipe
from torch_mmops.transformers.moe import experts


def _banks_by_config(model: Any) -> dict[str, list[nn.Module]]:
    """Returns the experts that run ours, by their config's key in `get_experts_implementation`."""
    configs = {"": model.config} | {key: getattr(model.config, key) for key in model.config.sub_configs}
    banks = [module for module in model.modules() if experts.runs_ours(module)]
    found = {key: [bank for bank in banks if bank.config is config] for key, config in configs.items()}
    return {key: banks for key, banks in found.items() if banks}


def _get(stock: Method, model: nn.Module) -> dict[str, str | None]:
    return stock(model) | dict.fromkeys(_banks_by_config(model), experts.NAME)


def _set(stock: Method, model: nn.Module, experts_implementation: str | dict[str, str]) -> None:
    ours, asked = _banks_by_config(model), experts_implementation
    if isinstance(asked, dict):  # `generate` passes back what it got, which is no new choice
        asked = {key: name for key, name in asked.items() if not (name == experts.NAME and key in ours)}
    stock(model, asked)
    for key, banks in ours.items():
        for bank in banks if isinstance(asked, str) or key in asked else ():
            experts.overrule(bank)


@recipe
def choice() -> Patch:
    wraps: dict[str, Method] = {"get_experts_implementation": _get, "set_experts_implementation": _set}
    return Patch(None, wraps=wraps, needed_by=(experts.KIND,))


def helpers(model: nn.Module, inside: list[tuple[nn.Module, Patch]]) -> Iterator[Patch]:
    """Yields the patches that a model needs, given those of the modules in it."""
    if any(patch is experts.in_place() for _, patch in inside):
        yield choice()
