"""The patch for attention that numbers its tokens itself, as Llama 4's does to scale its queries.

Without padding, `torch.arange(hidden_states.shape[1])` would count along all the rows at once. The patch
gives each token the column that it had in the padded batch.
"""

import ast
from typing import Any

import torch
from torch import Tensor, nn

import torch_mmops as mm
from torch_mmops.transformers.core import modules, source
from torch_mmops.transformers.core.patch import Patch, recipe
from torch_mmops.transformers.sequences.layout import Sequences


def _is_count_of_tokens(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name("torch"), "arange"), [length]):
            return ast.unparse(length) == "hidden_states.shape[1]"
    return False


def numbers_its_tokens(attention: nn.Module) -> bool:
    forward = modules.own_class(attention).forward
    return "arange" in source.names_in(forward) and any(
        map(_is_count_of_tokens, ast.walk(source.tree(forward)))
    )


def _columns(mask: Any, tokens: int, **options: Any) -> Tensor:
    if not isinstance(mask, Sequences) or mask.padding is None:
        return torch.arange(tokens, **options)
    is_computed = mask.padding.is_computed
    columns = torch.ones_like(is_computed, dtype=torch.long).cumsum(1) - 1
    return mm.masked_select_rows(columns, is_computed, tokens).to(**options)


def _edit(forward: ast.FunctionDef) -> dict[str, Any]:
    for call in [
        node for node in ast.walk(forward) if isinstance(node, ast.Call) and _is_count_of_tokens(node)
    ]:
        call.func = ast.Name("_mmops_columns", ast.Load())
        call.args.insert(0, ast.Name("attention_mask", ast.Load()))
    return {"_mmops_columns": _columns}


@recipe
def padded_columns() -> Patch:
    return Patch(None, edits={"forward": _edit}, needed_by=("skip_padding",))
