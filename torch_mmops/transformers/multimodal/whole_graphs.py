"""Lets a model compile or export into one graph, for any number of images.

Stock splits the tower's features into a piece for each image, only for `forward` to join them again, and a
graph would keep that count. So under a compiler, `forward` calls copies of its methods that leave one piece.
"""

import ast
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._dynamo.comptime import comptime
from transformers import PreTrainedModel
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from torch_mmops.transformers.core import dispatch, guards, modes, modules, rewriting, source
from torch_mmops.transformers.core.patch import Found, Guard, Method, Patch, recipe
from torch_mmops.transformers.layers import fusing
from torch_mmops.transformers.multimodal import merge, pieces

KIND = None

_GETTERS = "get_image_features", "get_video_features"
_POSITIONS = "compute_3d_position_ids"


def _look_at_the_cache_first(method: ast.FunctionDef) -> None:
    """A prefill then never reads the last call's `rope_deltas`, for which it would be compiled again."""
    for node in ast.walk(method):
        match node:
            case ast.BoolOp(ast.Or(), [first, ast.Compare(ast.Name(), [ast.Eq()], [ast.Constant(0)])]):
                if ast.unparse(first) == "self.rope_deltas is None":
                    node.values.reverse()


def _reads_hidden_states(own: type) -> bool:
    return "hidden_states" in source.names_in(getattr(own, _GETTERS[0]))


def _install_hooks_while_tracing(frame: Any) -> None:
    for part in modes.traced_module(frame, "model").children():
        if isinstance(part, PreTrainedModel) and part.main_input_name == "pixel_values":
            maybe_install_capturing_hooks(part)


class _Copies:
    """The methods of one class that a compiled `forward` calls in place of stock's."""

    def __init__(self, own: Any, names: tuple[str, ...]) -> None:
        self.names, self.joined = names, pieces.only_joined(source.tree(own.forward))
        self.methods = tuple(guards.on(own, name) for name in names)
        frozen: list[Guard] = []
        self.copies = {n: rewriting.rewritten(getattr(own, n), {}, self._edit_copy, frozen) for n in names}
        self.guards = tuple(frozen)
        self.reads_hidden_states = _reads_hidden_states(own)

    def bound(self, model: nn.Module, name: str) -> Method:
        if not (guards.all_hold(self.guards) and dispatch.inherits(model, self.methods)):
            return getattr(model, name)
        if self.reads_hidden_states and torch.compiler.is_dynamo_compiling():
            # transformers installs the hooks that collect them under a lock, which cannot be traced.
            comptime(_install_hooks_while_tracing)
        return partial(self.copies[name], model)

    def redirect(self, method: ast.FunctionDef) -> dict[str, Any]:
        """Makes the method call the copies while it is compiled."""
        calls: dict[ast.AST, ast.expr] = {}
        # Only `forward` is known to join the pieces. Another method may hand them on, unread.
        returned = (node.value for node in ast.walk(method) if isinstance(node, ast.Return))
        for node in ast.walk(method) if method.name == "forward" else returned:
            match node:
                case ast.Call(ast.Attribute(ast.Name("self"), name) as callee) if name in self.names:
                    code = f"_mmops_copies.bound(self, {name!r}) if _mmops_is_compiled() else self.{name}"
                    calls[callee] = fusing.statement(code, callee).value
        fusing.replace(method, calls)
        return {"_mmops_copies": self, "_mmops_is_compiled": modes.is_compiled}

    def _edit_copy(self, method: ast.FunctionDef) -> dict[str, Any]:
        _look_at_the_cache_first(method)
        scope = pieces.leave_whole(method, self.joined) if method.name in _GETTERS else {}
        return scope | self.redirect(method)


@recipe
def in_one_graph(own: type, methods: tuple[tuple[str, Method], ...]) -> Patch:
    """`methods` holds the functions too, so that new code gets new copies."""
    copies = _Copies(own, tuple(name for name, _ in methods if name != "forward"))
    return Patch(KIND, fusion=copies.redirect, needed_by=(merge.KIND,))


def recognise(module: nn.Module) -> Found:
    """Looks for a model whose own `forward` merges features, which it joins or takes from hidden states."""
    own: Any = modules.own_class(module)
    called = {*source.names_in(own.forward), "forward"}
    if {"masked_scatter", _GETTERS[0]} <= called:
        names = [name for name in ("forward", *_GETTERS, _POSITIONS) if name in called]
        if pieces.only_joined(source.tree(own.forward)) or _reads_hidden_states(own):
            yield module, in_one_graph(own, tuple((name, getattr(own, name)) for name in names))
