"""Changing one module instance, in a way that can be copied, pickled, wrapped and undone.

Other tools wrap a module by assigning `module.forward`. We change the instance's class to a subclass instead,
as `parametrize` and FSDP2 do. So their wrappers stay on top whichever came first, a method binds to whichever
copy of the module is called, and the module holds no reference to itself.
"""

import functools
import inspect
import sys
import types
from typing import Any, SupportsIndex

from torch import nn

from torch_mmops.transformers import wrappers
from torch_mmops.transformers.patches import BY_NAME, Method, Patch, parameters

# Each is a class or a Python module, an attribute of it, and its value.
Assumptions = tuple[tuple[Any, str, Any], ...]
_SUBCLASSES: dict[Any, type[nn.Module]] = {}


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `forward`, all as keywords."""
    if len(args) == 0:
        return kwargs
    cls: Any = type(module)
    while (names := parameters(cls.forward, 1)) is None:  # a subclass that passes its arguments on
        cls = cls.__bases__[-1]
    return dict(zip(names, args, strict=False)) | kwargs


def patches_of(module: nn.Module) -> tuple[Patch, ...]:
    return getattr(type(module), "_mmops_patches", ())


def is_current(module: nn.Module) -> bool:
    """False once another tool has changed the code that its patches stand in for, which then runs."""
    return _hold(getattr(type(module), "_mmops_assumptions", ()))


def is_in_force(module: nn.Module, patch: Patch) -> bool:
    return patch in patches_of(module) and is_current(module)


def _hold(assumptions: Assumptions) -> bool:
    for holder, name, value in assumptions:  # noqa: SIM110  (a generator would cost each call more)
        if getattr(holder, name) is not value:
            return False
    return True


def own_class(module: nn.Module) -> Any:
    """The class that `module` was made with, beneath ours and those that torch has put over it."""
    cls: Any = type(module)
    if patches_of(module):
        return cls._mmops_own_class
    # `FSDPFoo` and `ParametrizedFoo` both have `Foo` as their last base.
    while cls.__module__.startswith("torch.") and cls.__name__.endswith(cls.__bases__[-1].__name__):
        if cls.__bases__[-1] is nn.Module:
            break
        cls = cls.__bases__[-1]
    return cls


def set_patches(module: nn.Module, patches: tuple[Patch, ...]) -> None:
    """Makes `patches` the ones that `module` has. With none, it is as it was made."""
    before, own, old_patches = type(module), own_class(module), patches_of(module)
    for patch in set(old_patches) - set(patches):
        for name in patch.attributes:
            del vars(module)[name]
    for patch in set(patches) - set(old_patches):
        vars(module).update({name: make(module) for name, make in patch.attributes.items()})
    module.__class__ = _rebased(before, getattr(before, "_mmops_subclass", own), _subclass(own, patches))
    wrappers.rebind(module, before)


def _rebased(cls: type, old: type, new: type) -> Any:
    """`cls` with `new` in place of its ancestor `old`.

    The classes that FSDP2 and `parametrize` make must stay on top, where they expect to find themselves.
    """
    if cls is old:
        return new
    if not issubclass(cls, old):
        return cls
    return type(cls.__name__, tuple(_rebased(base, old, new) for base in cls.__bases__), dict(vars(cls)))


def _assumptions(own: Any, patches: tuple[Patch, ...]) -> Assumptions:
    places = [(own, name) for patch in patches for name in patch.methods]
    if any(patch.calls for patch in patches):  # its `forward` will have a copy of the globals
        forward = inspect.unwrap(own.forward)
        scope = sys.modules[forward.__module__]
        places += [(scope, name) for name in forward.__code__.co_names if hasattr(scope, name)]
    return tuple((holder, name, getattr(holder, name)) for holder, name in dict.fromkeys(places))


def _subclass(own: Any, patches: tuple[Patch, ...]) -> type[nn.Module]:
    """Instances share it. With a class for each, torch.compile would compile each layer again."""
    if not patches:
        return own
    assumptions = _assumptions(own, patches)
    key = own, patches, *(id(value) for *_, value in assumptions)
    if key not in _SUBCLASSES:
        _SUBCLASSES[key] = _derive(own, patches, assumptions)
    return _SUBCLASSES[key]


def _derive(own: Any, patches: tuple[Patch, ...], assumptions: Assumptions) -> type[nn.Module]:
    @functools.wraps(own.__init__)
    def construct(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.__class__ = own  # `type(module)(config)` makes a stock module
        own.__init__(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
        reduced = own.__reduce_ex__(self, 2)
        return (_new, (own, [patch.name for patch in patches]), *reduced[2:])

    # Wrap policies, `_no_split_modules`, `save_pretrained` and output capturing go by the class's names.
    namespace: dict[str, Any] = {
        name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")
    }
    namespace |= {
        "__init__": construct,
        "__reduce_ex__": reduce,
        "_mmops_patches": patches,
        "_mmops_own_class": own,
        "_mmops_assumptions": assumptions,
    }
    methods: dict[str, Method] = {}
    if calls := {name: value for patch in patches for name, value in patch.calls.items()}:
        methods["forward"] = _with_globals(own.forward, calls)
    for patch in patches:
        methods |= patch.replaces
        for name, function in patch.wraps.items():
            methods[name] = functools.partial(function, methods.get(name) or _looked_up(own, name))
    namespace |= {name: _guarded(function, own, name, assumptions) for name, function in methods.items()}
    cls: Any = type(own.__name__, (own,), namespace)
    cls._mmops_subclass = cls
    return cls


def _with_globals(function: Any, names: dict[str, Any]) -> Method:
    """A copy of `function`, and of the decorators round it, in which some globals are others.

    It runs the installed release's own code, and other instances of the class are not affected.
    """
    scope, closure = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        copy = types.CellType(_with_globals(inner, names))
        closure = tuple(copy if cell.cell_contents is inner else cell for cell in closure or ())
    else:  # with a `__name__`, torch.compile would look the globals up in that module
        scope = {name: value for name, value in scope.items() if name != "__name__"} | names
    clone = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(clone, function)


def _looked_up(cls: type, name: str) -> Method:
    """A method that sees what is assigned to its class later, as Liger-Kernel does."""
    return lambda *args, **kwargs: getattr(cls, name)(*args, **kwargs)


def _guarded(function: Method, own: type, name: str, assumptions: Assumptions) -> Method:
    """`function` while the assumptions hold. It has stock's signature, which `generate` inspects."""

    @functools.wraps(getattr(own, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        return (function if _hold(assumptions) else getattr(own, name))(*args, **kwargs)

    return method


def _new(own: Any, names: list[str]) -> nn.Module:
    """Pickles name this: a subclass of ours cannot be found by the name that it shares."""
    return object.__new__(_subclass(own, tuple(BY_NAME[name] for name in names)))
