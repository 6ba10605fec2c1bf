"""Reading a step's sizes from the device together, in one sync, before any of its work is queued."""

import ast
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_mmops.transformers import decoders, padding, positions, source, towers
from torch_mmops.transformers.patches import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import is_in_force, own_class


class Form(NamedTuple):
    decoder: str | None
    tower: str | None
    grids: tuple[str, ...]
    """The arguments that may stay on the host."""


def _grids_to_read(form: Form, model: Any, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    if not (form.tower and is_in_force(model._modules.get(form.tower), towers.positions)):
        return {}
    if hasattr(model, positions.METHOD) and not is_in_force(model, positions.rope_index):
        return {}
    return {name: kwargs[name] for name in form.grids if getattr(kwargs.get(name), "is_cuda", False)}


def _lengths_to_read(form: Form, model: Any, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    mask, ids = kwargs.get("attention_mask"), kwargs.get("input_ids")
    if not (form.decoder and is_in_force(model._modules.get(form.decoder), padding.unpadded)):
        return {}
    if not isinstance(mask, Tensor) or ids is None or mask.shape != ids.shape:
        return {}
    image, video = (getattr(model.config, f"{kind}_token_id", None) or -1 for kind in ("image", "video"))
    is_feature = (ids == image) | (ids == video)
    return {"attention_mask": padding.lengths_to_read(mask.to(ids.device, torch.bool), is_feature)}


def _forward(form: Form, stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not padding.is_prefill(kwargs):
        return stock(model, *args, **kwargs)
    wanted = _grids_to_read(form, model, kwargs) | _lengths_to_read(form, model, kwargs)
    if len({tensor.device for tensor in wanted.values()}) == 1:
        read = torch.cat([tensor.flatten() for tensor in wanted.values()]).cpu()
        for name, values in zip(wanted, read.split([t.numel() for t in wanted.values()]), strict=True):
            kwargs[name] = (
                values.view(-1, 3) if name in form.grids else padding.with_lengths(kwargs[name], values)
            )
    return stock(model, *args, **kwargs)


@recipe
def read_once(form: Form) -> Patch:
    return Patch(
        padding.KINDS, {"forward": partial(_forward, form)}, knows=("forward",) if form.grids else ()
    )


def _may_be_on_host(own: type, method: str, name: str, tower: str) -> bool:
    """Whether the method only reads that argument's values, or hands it to code of ours."""

    def is_handed_on(call: ast.Call, place: int | str | None) -> bool:
        holder, _, callee = ast.unparse(call.func).partition(".")
        if holder != "self" or not (callee == tower or hasattr(own, callee)):
            return False
        if callee in (tower, positions.METHOD):
            return True
        names = source.method_parameters(own, callee)
        taken = names[place] if isinstance(place, int) else place
        return taken in names and _may_be_on_host(own, callee, taken, tower)

    def is_it(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == name

    def is_safe(node: ast.AST) -> bool:
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return True
        if isinstance(node, ast.Attribute) and node.attr == "tolist":
            variables = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
            return variables <= {name, "self"} or is_safe(node.value)
        if isinstance(node, ast.Call):
            arguments = [*enumerate(node.args), *((keyword.arg, keyword.value) for keyword in node.keywords)]
            parts = [
                node.func,
                *(value for at, value in arguments if not (is_it(value) and is_handed_on(node, at))),
            ]
        return not is_it(node) and all(map(is_safe, parts))

    try:
        return is_safe(source.tree(getattr(own, method)))
    except Unfit:
        return False


def recognise(module: nn.Module) -> Found:
    """A model that has its tower and its language model as its own parts."""
    parts = dict(module.named_children())
    decoder = next((name for name, part in parts.items() if decoders.is_decoder(part)), None)
    tower = next((name for name, part in parts.items() if towers.takes_grids(part)), None)
    own = own_class(module)
    if (decoder or tower) and {"input_ids", "pixel_values"} <= {*source.method_parameters(own)}:
        names = set(source.method_parameters(own)) & set(positions.GRIDS)
        grids = tuple(
            name for name in sorted(names) if tower and _may_be_on_host(own, "forward", name, tower)
        )
        yield module, read_once(Form(decoder, tower, grids))
