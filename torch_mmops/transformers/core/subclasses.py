"""Putting patches on one module instance, in a way that can be copied, wrapped and undone.

Other tools wrap a module by assigning `module.forward`. We change the instance's class to a subclass instead,
as `parametrize` and FSDP2 do. So their wrappers stay on top whichever came first, a method binds to whichever
copy of the module is called, and the module holds no reference to itself.
"""

import functools
from types import CellType, FunctionType
from typing import Any

from torch import nn

from torch_mmops.transformers.core import dispatch, guards, methods, source, wrappers
from torch_mmops.transformers.core.modules import own_class
from torch_mmops.transformers.core.patch import Guard, Method, Patch

_SUBCLASSES: dict[Any, Any] = {}


def patches_of(module: nn.Module) -> tuple[Patch, ...]:
    return getattr(type(module), "_mmops_patches", ())


def is_current(module: nn.Module) -> bool:
    """Whether the code for which all of its patches were proved is still what it was."""
    cls: Any = type(module)
    if not patches_of(module):
        return True
    return guards.all_hold(cls._mmops_guards) and dispatch.inherits(module, cls._mmops_relied_on)


def is_in_force(module: Any, recipe: Method) -> bool:
    """Whether a call of `module` runs a patch that this recipe made."""
    if not (recipe in getattr(type(module), "_mmops_recipes", ()) and is_current(module)):
        return False
    return "forward" not in vars(module) or wrappers.replacement(module, "forward") is None


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a call of `forward`, all as keywords."""
    return dict(zip(parameters_of(module), args, strict=False)) | kwargs if args else kwargs


def parameters_of(module: Any) -> list[str]:
    """Returns the names of the parameters of its `forward`. Another thread may just have unpatched it."""
    return getattr(type(module), "_mmops_parameters", None) or source.method_parameters(type(module))


def set_patches(module: nn.Module, patches: tuple[Patch, ...]) -> None:
    """Makes `patches` the ones that `module` has. With none, it is as it was made."""
    before, own, old_patches = type(module), own_class(module), patches_of(module)
    new_class = _rebased(before, getattr(before, "_mmops_subclass", own), subclass(own, patches))
    for patch in set(old_patches) - set(patches):
        for name in patch.attributes:
            vars(module).pop(name, None)
    for patch in patches:
        for name, make in patch.attributes.items():
            vars(module).setdefault(name, make(module))  # an unpickled module has it already
    module.__class__ = new_class
    wrappers.rebind(module, before)


def _rebased(cls: type, old: type, new: type) -> Any:
    """Returns `cls` with `new` in place of its ancestor `old`.

    The classes that FSDP2, `parametrize` and users put over ours stay on top, where they expect to be.
    """
    if cls is old:
        return new
    if not issubclass(cls, old):
        return cls
    rebased = type(cls.__name__, tuple(_rebased(base, old, new) for base in cls.__bases__), dict(vars(cls)))
    for name, function in vars(cls).items():
        if isinstance(function, FunctionType) and "__class__" in function.__code__.co_freevars:
            setattr(rebased, name, _with_class(function, rebased))
    return rebased


def _with_class(method: FunctionType, cls: type) -> Method:
    """Returns a copy of a method whose `super()` starts from `cls`."""
    cells = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
    closure = tuple((cells | {"__class__": CellType(cls)}).values())
    clone = FunctionType(method.__code__, method.__globals__, method.__name__, method.__defaults__, closure)
    clone.__kwdefaults__ = method.__kwdefaults__
    return clone


def subclass(own: Any, patches: tuple[Patch, ...]) -> type[nn.Module]:
    """Returns `own` with these patches.

    Instances share it, or torch.compile would compile each layer again.
    """
    if not patches:
        return own
    if (own, patches) not in _SUBCLASSES or not guards.all_hold(_SUBCLASSES[own, patches]._mmops_guards):
        _SUBCLASSES[own, patches] = _derive(own, patches)
    return _SUBCLASSES[own, patches]


def guards_of(own: Any, patch: Patch) -> tuple[Guard, ...]:
    """Returns the guards that a patch needs on this class. It raises `Unfit` if the class cannot take it."""
    return subclass(own, (patch,))._mmops_guards  # type: ignore[attr-defined]


def _derive(own: Any, patches: tuple[Patch, ...]) -> type[nn.Module]:
    built = methods.build(own, patches)

    @functools.wraps(own.__init__)
    def construct(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.__class__ = own  # `type(module)(config)` makes a stock module
        own.__init__(self, *args, **kwargs)

    # Wrap policies, `_no_split_modules`, `save_pretrained` and output capturing go by the class's names.
    namespace = {name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {
        "__init__": construct,
        "_mmops_patches": patches,
        "_mmops_recipes": tuple(patch.recipe for patch in patches),
        "_mmops_special_modes": {name: patch.modes for patch in patches for name in patch.special_methods},
        "_mmops_own_class": own,
        "_mmops_parameters": source.method_parameters(own),
        "_mmops_guards": built.guards,
        "_mmops_relied_on": built.relied_on,
    }
    cls: Any = type(own.__name__, (own,), namespace | built.by_name)
    cls._mmops_subclass = cls
    return cls
