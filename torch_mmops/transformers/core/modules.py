"""Looking at a module's structure, through the wrappers and subclasses that other tools put over it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torch_mmops.transformers.core import guards

# Where the wrappers of PEFT and of torch keep the module that they wrap.
_WRAPPED = frozenset(
    {"base_layer", "original_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"}
)

_WHOLE_SHAPES = WeakIdKeyDictionary()
_PLAIN_TENSORS = Tensor, nn.Parameter
PROXIED = "_mmops_model"  # where a proxy keeps its module


class Opaque:
    """The base of what a patch keeps on a module, such as its graphs. No copy, twin or snapshot has it."""

    def __reduce__(self) -> Any:
        return type(None), ()


def own_class(module: nn.Module) -> Any:
    """Returns the class that `module` was made with, beneath ours and those that torch has put over it."""
    return beneath(type(module))


def beneath(cls: Any) -> Any:
    """Returns `own_class` of the modules that have this class."""
    if own := getattr(cls, "_mmops_own_class", None):
        return own
    # `FSDPFoo` and `ParametrizedFoo` both have `Foo` as their last base.
    while cls.__module__.startswith("torch.") and cls.__name__.endswith(cls.__bases__[-1].__name__):
        if cls.__bases__[-1] is nn.Module:
            break
        cls = cls.__bases__[-1]
    return cls


def behind_proxy(module: Any) -> Any:
    """Returns the module itself, given the `self` of its `forward`. Under `skip_logits` that is a proxy."""
    return module.__dict__.get(PROXIED, module)


def is_wrapper(module: nn.Module) -> bool:
    """Whether it is one of PEFT's or torch's wrappers round another module."""
    return not _WRAPPED.isdisjoint(module._modules) and guards.is_in(
        type(module).__module__, ("peft", "torch")
    )


def _inside(wrapper: Any) -> Any:
    """Returns what it wraps. That for PEFT's `trainable_token_indices` keeps it in an adapter."""
    part = wrapper._modules[min(_WRAPPED & wrapper._modules.keys())]
    return wrapper._modules["token_adapter"] if part is None else part


def unwrapped(module: Any) -> Any:
    """Returns the module inside any such wrappers."""
    while is_wrapper(module):
        module = _inside(module)
    return module


def all_unwrapped(module: Any) -> list[Any]:
    """Returns the module inside any such wrappers, and the copies of it that `modules_to_save` has made."""
    if not is_wrapper(module):
        return [module]
    inside = [_inside(module), *module._modules.get("modules_to_save", {}).values()]
    return [found for part in inside for found in all_unwrapped(part)]


def children(module: nn.Module) -> dict[str, Any]:
    """Returns its submodules by name, less those in which `parametrize` computes its weights."""
    found = module._modules.items()
    return {name: child for name, child in found if child is not None and name != "parametrizations"}


def first_part(module: nn.Module, fits: Callable[[nn.Module], bool]) -> str | None:
    """Returns the name of its first submodule that fits, inside any wrappers."""
    return next((name for name, part in children(module).items() if fits(unwrapped(part))), None)


def parts_of(root: nn.Module, leaving_out: Any = None) -> list[Any]:
    """Returns all that is inside `root`, less one part and what `parametrize` adds.

    It takes a third of the time of `modules()`, which matters at each call.
    """
    parts: list[Any] = [root]
    for part in parts:  # the list grows as the loop finds more
        if inside := part._modules:
            for name, child in inside.items():
                if child is not None and child is not leaving_out and name != "parametrizations":
                    parts.append(child)
    return parts[1:]


def tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns its own parameters and buffers, wherever `parametrize` or FSDP has put them."""
    # Not by key, for which ZeRO-3 would gather a weight from the other processes.
    found: dict[str, Any] = {**vars(module), **module._buffers, **dict(module._parameters.items())}
    for name, steps in getattr(module._modules.get("parametrizations"), "_modules", {}).items():
        found[name] = getattr(steps, "original", None)
    return {
        name: value for name, value in found.items() if isinstance(value, Tensor) and name != "_flat_param"
    }


def tensor(module: nn.Module, name: str) -> Any:
    """Returns `getattr(module, name)`, and is several times as quick for a parameter."""
    is_parameter = name in module._parameters and name not in module.__dict__
    return module._parameters.get(name) if is_parameter else getattr(module, name)


def shape_of(weight: Tensor) -> tuple[int, ...]:
    """Returns a weight's whole shape. DeepSpeed empties a weight that it shards, and FSDP1 flattens it."""
    return tuple(getattr(weight, "ds_shape", None) or _WHOLE_SHAPES.get(weight, weight.shape))


def find_whole_shapes(root: nn.Module) -> None:
    """Tells `shape_of` the shapes of weights that FSDP1 has flattened, which only its wrappers record."""
    for module in root.modules():
        flat: Any = getattr(vars(module).get("_handle"), "flat_param", None)
        if getattr(flat, "_params", None):
            _WHOLE_SHAPES.update(zip(flat._params, flat._shapes, strict=True))


def features(module: Any) -> tuple[int, int] | None:
    """Returns its input and output widths, if it is a projection. A model's own router is not one."""
    module = unwrapped(module)
    sizes: Any = vars(module).get("in_features"), vars(module).get("out_features")
    is_models_own = own_class(module).__module__.startswith(("transformers.models", "transformers_modules"))
    return None if None in sizes or is_models_own else sizes


def is_distributed(tensor: Tensor | None) -> bool:
    """Whether it is a DTensor, which the ops for layers do not take."""
    return type(tensor) not in _PLAIN_TENSORS and hasattr(tensor, "device_mesh")


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it, so that its weights are whole during its `forward`."""
    return hasattr(type(module), "unshard")
