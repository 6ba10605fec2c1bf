"""Puts image, video and audio features into the text embeddings, with no host sync.

A model counts its placeholder tokens on the host, and then calls `masked_scatter` in the middle of `forward`.
So we run a copy of its code, in which that call is ours and the count is left to our op.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_or_false

import torch_mmops as mm
from torch_mmops.transformers.core import guards, modes, modules, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.layers import fusing
from torch_mmops.transformers.multimodal import faults
from torch_mmops.transformers.proof import probe, runner, stubs, twins

KIND = "merge"

_SCATTER, _MERGER, _DEEPSTACK = "masked_scatter", "inputs_merger", "_deepstack_process"
_PUT = re.compile(r"(\w+)\[(\w+), :\] = (\w+)")


def _fill_from_front(embeds: Tensor, mask: Tensor, features: Tensor, strays: Tensor | None = None) -> Tensor:
    """Returns `embeds` with the first features in the masked rows. Too few are a fault, as is a stray token.

    Some may be left over. Stock allows that, and SmolVLM relies on it: a batch of text keeps one blank image,
    so that every rank of a job runs the vision tower.
    """
    keys = torch.where(mask, 0 if strays is None else strays.long(), -1)
    try:
        rows = mm.combine(features.to(embeds).flatten(0, -2), mm.route_plan(keys.flatten(), 1))
    except IndexError as fault:
        raise faults.explained(fault) from None
    return torch.where(mask.unsqueeze(-1), rows.view_as(embeds), embeds)


def _scatter(embeds: Tensor, mask: Tensor, features: Tensor, is_counted: bool) -> Tensor:
    """Returns `embeds.masked_scatter(mask, features)`. If `is_counted`, no feature may be left over."""
    width = embeds.shape[-1]
    is_by_row = mask.dim() == embeds.dim() > 1 and (mask.shape[-1] == 1 or mask.stride(-1) == 0)
    if (
        not is_by_row
        or features.numel() % width
        or mask.shape[:-1] != embeds.shape[:-1]
        or modules.is_distributed(embeds)
    ):
        if is_counted and mask.expand_as(embeds).sum() != features.numel():
            raise faults.mismatch(f"they have {features.numel()} elements")
        return embeds.masked_scatter(mask, features)
    mask, features = mask[..., 0], features.reshape(-1, width)
    if not is_counted:
        return _fill_from_front(embeds, mask, features)
    try:
        return mm.masked_scatter_rows(embeds, mask, features)
    except IndexError as fault:
        raise faults.explained(fault) from None


def _put_rows(target: Any, mask: Any, rows: Any) -> None:
    """Does `target[mask, :] = rows`, with which Qwen3-VL joins the deepstack features of images and videos.

    In a graph, the gradient of torch's would have an unknown size, on which Inductor fails in torch 2.11.
    """
    if modes.is_compiled() and all(map(fusing.is_ordinary, (target, mask, rows))):
        are_rows = (target.dim(), mask.dim(), rows.dim()) == (2, 1, 2) and mask.dtype == torch.bool
        is_alike = rows.dtype == target.dtype and rows.device == mask.device == target.device
        if are_rows and is_alike and not any(guard_or_false(size == 1) for size in rows.shape):
            mm.masked_scatter_rows_(target, mask, rows)
            return
    target[mask, :] = rows


def _scatters(tree: ast.AST) -> list[Any]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and len(node.args) == 2)
    return [call for call in calls if getattr(call.func, "attr", None) == _SCATTER]


def _counted_by(statement: ast.AST) -> str | None:
    """Returns the features' variable, if the statement only checks that they fill their placeholders."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("torch_compilable_check"), [test, *_])) | ast.If(
            test, [ast.Raise()], []
        ):
            for node in ast.walk(test):
                match node:
                    case ast.Compare(
                        _, [ast.Eq() | ast.NotEq()], [ast.Call(ast.Attribute(ast.Name(name), "numel"))]
                    ):
                        return name
    return None


def _variable(features: ast.expr) -> str | None:
    """Returns "x" for the expressions `x` and `x.to(...)`."""
    match features:
        case ast.Call(ast.Attribute(inner, "to")):
            return _variable(inner)
    return getattr(features, "id", None)


def _counts(tree: ast.AST, counters: tuple[str, ...]) -> Iterator[tuple[str | None, str | None]]:
    """Yields each variable that a method counts, with the other method that does the counting, if any."""
    for node in ast.walk(tree):
        if name := _counted_by(node):
            yield name, None
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), method), args, keywords) if method in counters:
                yield from (
                    (_variable(arg), method) for arg in (*args, *(keyword.value for keyword in keywords))
                )


def _edit(counters: tuple[str, ...], method: ast.FunctionDef) -> dict[str, Any]:
    """Makes the method's `masked_scatter` ours, and drops the counts that our op makes on the device."""
    scatters = _scatters(method)
    merged = {_variable(call.args[1]) for call in scatters}
    counted = {name for name, _ in _counts(method, counters)} - {None}
    for call in scatters:
        call.args = [call.func.value, *call.args, ast.Constant(_variable(call.args[1]) in counted)]
        call.func = ast.Name("_mmops_scatter", ast.Load())

    class Editor(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if isinstance(node, ast.Assign) and (put := _PUT.fullmatch(ast.unparse(node))):
                return fusing.statement(f"_mmops_put_rows({', '.join(put.groups())})", node)
            name = _counted_by(node)
            is_dropped = name is not None and (name in merged or method.name in counters)
            return ast.copy_location(ast.Pass(), node) if is_dropped else self.generic_visit(node)

    Editor().visit(method)
    return {"_mmops_scatter": _scatter, "_mmops_put_rows": _put_rows}


@recipe
def scattered(mergers: tuple[str, ...], counters: tuple[str, ...]) -> Patch:
    """`mergers` are the methods that call `masked_scatter`, and `counters` those that count for them."""
    edits = dict.fromkeys([*mergers, *counters], partial(_edit, counters))
    return Patch(KIND, edits=edits, guards=guards.on_stock((Tensor, _SCATTER)))


@cache
def _methods(own: type) -> list[str]:
    """Returns the methods that the class defines, or a base that is a model's too."""
    bases = [base for base in own.__mro__ if not source.is_library(base)]
    return sorted({name for base in bases for name, value in vars(base).items() if inspect.isfunction(value)})


def _scattered(own: Any, mergers: list[str]) -> Patch:
    trees = {name: source.tree(getattr(own, name)) for name in mergers}
    maskers = [name for name in _methods(own) if name.endswith("placeholder_mask")]
    checking = tuple(
        name for name in maskers if any(map(_counted_by, ast.walk(source.tree(getattr(own, name)))))
    )
    counters = {
        counter
        for tree in trees.values()
        for name, counter in _counts(tree, checking)
        if counter and name in {_variable(call.args[1]) for call in _scatters(tree)}
    }
    if not any(map(_scatters, trees.values())):
        raise Unfit(f"it does not call {_SCATTER} with a mask and features")
    return scattered(tuple(mergers), tuple(sorted(counters)))


def _merge_whole_images(
    stock: Method, model: Any, /, input_ids: Tensor | None, inputs_embeds: Tensor, image_hidden_states: Tensor
) -> Tensor:
    if input_ids is None:
        return stock(model, input_ids, inputs_embeds, image_hidden_states)
    mask = (input_ids == model.config.image_token_id).to(inputs_embeds.device)
    has_partial_image = mask.sum(1, keepdim=True) % image_hidden_states.shape[1] != 0
    return _fill_from_front(inputs_embeds, mask, image_hidden_states, strays=has_partial_image)


def _add_deepstack(
    stock: Method, model: nn.Module, /, hidden_states: Tensor, visual_pos_masks: Tensor, visual_embeds: Tensor
) -> Tensor:
    if visual_embeds.dim() < 2 or guard_or_false(visual_embeds.shape[0] == 1):  # stock broadcasts it
        return stock(model, hidden_states, visual_pos_masks, visual_embeds)
    mask, features = visual_pos_masks.to(hidden_states.device), visual_embeds.to(hidden_states)
    return mm.masked_scatter_rows(hidden_states, mask, features, accumulate=True)


_REPLACEMENTS: dict[str, Method] = {_MERGER: _merge_whole_images, _DEEPSTACK: _add_deepstack}


@recipe
def replaced(method: str) -> Patch:
    return Patch(KIND, wraps={method: _REPLACEMENTS[method]}, replaces=(method,))


def _prove(model: Any, method: str) -> Patch:
    if (
        source.method_parameters(modules.own_class(model), method)
        != list(source.parameters(_REPLACEMENTS[method]))[2:]
    ):
        raise Unfit(f"its {method} has other parameters than ours")
    twin, embeds = twins.twin(model, lambda part: stubs.TokenWise()), stubs.draw(2, 5, 8)
    mask = torch.tensor([[1, 1, 0, 1, 1], [0, 0, 1, 1, 0]]).bool()
    if method == _DEEPSTACK:
        inputs = embeds, mask, stubs.draw(6, 8)
    else:  # with an image left over
        inputs = torch.where(mask, twin.config.image_token_id, -1), embeds, stubs.draw(4, 2, 8)
    trial = partial(probe.observe, lambda *inputs: getattr(twin, method)(*inputs), *inputs)
    return probe.choose("a merge of rows", twin, [replaced(method)], [trial])


def recognise(module: nn.Module) -> Found:
    own = modules.own_class(module)
    mergers = [name for name in _methods(own) if _SCATTER in source.names_in(getattr(own, name, None))]
    if mergers:
        guards.check_authors(own, [(own, name, getattr(own, name)) for name in mergers])
        yield module, _scattered(own, mergers)
    elif hasattr(own, "get_placeholder_mask") and "get_placeholder_mask" in source.reach(own).names:
        raise Unfit(f"its own forward does not call {_SCATTER}")
    for method in _REPLACEMENTS:
        if method not in mergers and method in source.reach(own).names and hasattr(own, method):
            yield module, runner.proof(method, is_deep=False)(_prove)(module, method)
