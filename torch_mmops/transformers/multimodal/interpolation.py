"""Runs a tower's interpolation of its learned positions as one weighted sum.

Stock gathers the four neighbours of every patch, widens them in a product, and then sums that.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.core import guards, hooks, modes, modules, source
from torch_mmops.transformers.core.patch import Found, Patch, recipe
from torch_mmops.transformers.layers import fusing
from torch_mmops.transformers.multimodal import towers

KIND = None

_SUM = re.compile(r"(\w+) = \((self\.\w+)\((\w+)\) \* (\w+)\[:, :, None\]\)\.sum\(1\)")
_STOCK_EMBEDDING = guards.on_stock((nn.Embedding, "forward"), (F, "embedding"))


def _is_plain(table: Any, dtype: torch.dtype) -> bool:
    """Whether a call only gathers rows of that dtype, and backward only sums them."""
    if type(table) is not nn.Embedding or hooks.is_watched(table) or not guards.all_hold(_STOCK_EMBEDDING):
        return False
    has_options = (
        table.sparse or table.scale_grad_by_freq or (table.padding_idx, table.max_norm) != (None, None)
    )
    return not has_options and type(table.weight) in (nn.Parameter, Tensor) and table.weight.dtype == dtype


def _interpolate(table: Any, index: Any, weights: Any, dtype: torch.dtype) -> Any:
    is_served = modes.is_eager() and fusing.is_ordinary(index) and fusing.is_ordinary(weights)
    is_served = is_served and weights.dtype == torch.float32 and index.shape == weights.shape
    if not (is_served and index.dim() == 2 and index.numel() and _is_plain(table, dtype)):
        return (table(index) * weights[:, :, None]).sum(1)
    offsets = torch.arange(0, index.numel() + 1, index.shape[1], device=index.device)
    return mm.segment_reduce(table.weight, offsets, index.flatten(), weights.flatten())


def _sums(forward: ast.FunctionDef) -> Iterator[tuple[ast.Assign, str]]:
    """Yields each `y = (self.table(index) * weights[:, :, None]).sum(1)`, with the arguments of ours.

    Its only use must be in the next statement, as `y.to(x.dtype)`, since our op rounds to that dtype at once.
    """
    for place, statement in enumerate(forward.body[:-1]):
        if isinstance(statement, ast.Assign) and (found := _SUM.fullmatch(ast.unparse(statement))):
            result, *arguments = found.groups()
            uses = [node for node in ast.walk(forward) if getattr(node, "id", None) == result]
            cast = re.fullmatch(
                rf"(\w+) = \1 \+ {result}\.to\(\1\.dtype\)", ast.unparse(forward.body[place + 1])
            )
            if cast and len(uses) == 2:
                yield statement, ", ".join([*arguments, f"{cast[1]}.dtype"])


def _edit(forward: ast.FunctionDef) -> dict[str, Any]:
    for statement, arguments in list(_sums(forward)):
        statement.value = fusing.statement(f"_mmops_interpolate({arguments})", statement).value
    return {"_mmops_interpolate": _interpolate}


@recipe
def weighted_sum() -> Patch:
    return Patch(KIND, fusion=_edit, needed_by=(towers.KIND,))


def recognise(module: nn.Module) -> Found:
    if towers.takes_grids(module) and any(_sums(source.tree(modules.own_class(module).forward))):
        yield module, weighted_sum()
