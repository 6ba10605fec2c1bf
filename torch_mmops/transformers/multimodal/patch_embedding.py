"""Speeds up the embedding of an image's patches: as a matrix product, and with its result in rows."""

import ast
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_mmops.transformers.core import hooks, modes, modules, source
from torch_mmops.transformers.core.patch import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.layers import fusing
from torch_mmops.transformers.multimodal import towers

KIND = "vision"


def _tiles_its_input(conv: Any) -> bool:
    is_unpadded = conv.padding == "valid" or (conv.padding != "same" and not any(conv.padding))
    return is_unpadded and conv.stride == conv.kernel_size and max(conv.dilation) == conv.groups == 1


def _as_product(stock: Method, conv: Any, /, input: Tensor) -> Tensor:
    """A convolution whose input is the size of its kernel is a matrix product."""
    if not (_tiles_its_input(conv) and input.shape[2:] == conv.kernel_size):
        return stock(conv, input)  # it is a real convolution
    # Not by its name in `F`: what a tool puts there is not meant for a convolution.
    out = torch._C._nn.linear(input.flatten(1), conv.weight.flatten(1), conv.bias)
    return out.view(*out.shape, *[1] * len(conv.kernel_size))


@recipe
def as_product() -> Patch:
    return Patch(KIND, wraps={"forward": _as_product}, replaces=("forward", "_conv_forward"))


def _by_patches(stock: Method, conv: Any, /, input: Tensor) -> Tensor:
    """Cuts whole images into patches, and multiplies those. cuDNN is slow on three channels."""
    if hooks.has_users_output_hook(conv):  # which may need stock's strides
        return stock(conv, input)
    weight, (height, width) = conv.weight, conv.kernel_size
    is_plain = fusing.is_ordinary(input) and type(weight) in (nn.Parameter, Tensor) and input.dim() == 4
    is_tiled = _tiles_its_input(conv) and weight.shape[2:] == conv.kernel_size  # a new weight may differ
    if not (is_plain and is_tiled and input.shape[2] >= height and input.shape[3] >= width):
        return stock(conv, input)
    patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    missing = 0, -weight[0].numel() % 8  # cuBLAS's fast kernels need rows of whole vectors
    rows, weight = F.pad(patches.flatten(3), missing), F.pad(weight.flatten(1), missing)
    return torch.ops.mmops._projections(rows, [weight], [conv.bias])[0].permute(0, 3, 1, 2)


@recipe
def by_patches() -> Patch:
    """The result has its channels last."""
    wraps: dict[str, Method] = {"forward": _by_patches}
    return Patch(KIND, wraps=wraps, modes=modes.UNTRACED, replaces=("forward", "_conv_forward"))


def _as_rows(stock: Method, embeddings: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    out = stock(embeddings, *args, **kwargs)
    return out.contiguous() if isinstance(out, Tensor) and out.dim() == 3 else out


@recipe
def as_rows() -> Patch:
    """Makes SigLIP's tokens contiguous.

    They are a transposed view, and each residual sum keeps those strides.
    """
    return Patch(KIND, wraps={"forward": _as_rows})


def _at_one_size(size: tuple[int, ...], stock: Method, embeddings: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(images := args[0], Tensor) and tuple(images.shape[2:]) == size:
        args = images.view(*images.shape[:2], *size), *args[1:]
    return stock(embeddings, *args, **kwargs)


@recipe
def at_one_size(size: tuple[int, ...]) -> Patch:
    """Makes the tower's own size of image a constant of a graph.

    InternVL's graph serves no other size, but keeps a symbol for it, on which Inductor fails in torch 2.11.
    """
    wraps: dict[str, Method] = {"forward": partial(_at_one_size, size)}
    return Patch(None, wraps=wraps, needed_by=(KIND,), modes=modes.UNDER_COMPILER)


def _convolutions_of_whole_images(module: nn.Module) -> dict[str, nn.Conv2d]:
    """Returns its parts that embed patches, if it goes on to lay their results out as tokens."""
    parts = {name: modules.unwrapped(part) for name, part in modules.children(module).items()}
    found = {
        n: p for n, p in parts.items() if isinstance(p, nn.Conv2d) and p.stride == p.kernel_size != (1, 1)
    }
    return (
        found if found and {"flatten", "transpose"} <= source.reach(modules.own_class(module)).names else {}
    )


def _is_only_flattened(own: Any, name: str) -> bool:
    """Whether the class at once makes tokens of that convolution's result, so that its strides are free."""
    function, *helpers = source.reach(own).functions
    forward = source.tree(function)
    nodes = list(ast.walk(forward))
    results: list[Any] = [
        n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == f"self.{name}"
    ]
    for place, statement in enumerate(forward.body):
        match statement:
            case ast.Assign([ast.Name(variable)], value) if [value] == results:
                reads = fusing.reads_of(forward.body[place + 1 :], variable)
                results = [read for user, read in reads if getattr(user, "attr", "") not in ("shape", "size")]
    is_named_elsewhere = any(name in source.names_in(helper) for helper in helpers)
    return bool(results) and not is_named_elsewhere and {*results} <= {*map(_source_of_tokens, nodes)}


def _source_of_tokens(node: ast.AST) -> ast.AST | None:
    """Returns the `x` of `x.flatten(2).transpose(1, 2)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Attribute(x, "flatten"), [ast.Constant(2)]), "transpose")):
            return x if ast.unparse(node).endswith("(1, 2)") else None
    return None


def recognise(module: nn.Module) -> Found:
    """No patch needs a probe: those of a convolution check each call, and the other changes no value."""
    if towers.takes_grids(module):  # it is given its images already cut into patches
        for part in module.modules():
            if modules.own_class(part) in (nn.Conv2d, nn.Conv3d) and part.stride == part.kernel_size:
                yield part, as_product()
    own, convolutions = modules.own_class(module), _convolutions_of_whole_images(module)
    if convolutions and source.reach(own).names.isdisjoint({"cls_token", "class_embedding"}):
        yield module, as_rows()
    if convolutions and isinstance(size := vars(module).get("image_size"), (list, tuple)):
        yield module, at_one_size(tuple(size))
    for name, part in convolutions.items():
        with suppress(Unfit):  # it has no source
            if modules.own_class(part) is nn.Conv2d and _is_only_flattened(own, name):
                yield part, by_patches()
