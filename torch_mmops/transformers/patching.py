"""Changing one module instance, in a way that can be copied, pickled, wrapped and undone.

Other tools wrap a module by assigning `module.forward`. We change the instance's class to a subclass instead,
as `parametrize` and FSDP2 do. So their wrappers stay on top whichever came first, a method binds to whichever
copy of the module is called, and the module holds no reference to itself.
"""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from torch import nn

from torch_mmops.transformers import wrappers

Method = Callable[..., Any]
_BY_NAME: dict[str, "Patch"] = {}


@dataclass(frozen=True, eq=False)
class Patch:
    """How to change an instance of one of transformers' classes."""

    name: str
    """Pickles hold this, so it must keep its meaning."""
    kinds: tuple[str, ...]
    """It is applied if `patch` is asked for any of these kinds or options."""
    replaces: Mapping[str, Method] = field(default_factory=dict)
    """Methods, by name. Each has the parameters of the one that it stands in for."""
    wraps: Mapping[str, Method] = field(default_factory=dict)
    """Likewise, but before the module they take the method as it was, unbound."""
    calls: Mapping[str, Any] = field(default_factory=dict)
    """What the class's own `forward` is to find under the names of some of its module's globals."""
    attributes: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """What to note on the module, each as a function of it."""
    forward_uses: tuple[str, ...] = ()
    """Names that the class's own `forward` must use, or the patch would be passed by."""
    otherwise: "Patch | None" = None
    """For releases of transformers in which this one does not fit."""
    must_fit: bool = False
    """Whether a class that it does not fit is an error, rather than left as it is."""
    refusal: Callable[[Any], str | None] = lambda module: None
    """Why it would be wrong for a module."""

    def __post_init__(self) -> None:
        _BY_NAME[self.name] = self

    def mismatch(self, stock: type[nn.Module], actual: type[nn.Module]) -> str | None:
        """Why this does not fit `actual`, which is `stock` or a subclass of it."""
        for method in *self.replaces, *self.wraps:
            if not hasattr(stock, method):
                return f"it has no method {method}"
        for method, function in {**self.wraps, **self.replaces}.items():
            expected = _parameters(function, 1 if method in self.replaces else 2)
            if "args" in expected:  # it passes on whatever it is given
                continue
            if getattr(actual, method) is not getattr(stock, method):
                return f"{actual.__name__} overrides {method}"
            if (found := _parameters(getattr(stock, method), 1)) != expected:
                return f"{method} takes ({', '.join(found)}) rather than ({', '.join(expected)})"
        if self.calls and actual.forward is not stock.forward:
            return f"{actual.__name__} overrides forward"
        code = inspect.unwrap(stock.forward).__code__
        unused = [
            name for name in (*self.forward_uses, *self.calls) if name not in code.co_names + code.co_varnames
        ]
        return f"its forward does not use {unused[0]}" if unused else None


def _parameters(method: Method, skipped: int) -> list[str]:
    """Those that take a keyword only are ours."""
    parameters = list(inspect.signature(method).parameters.values())[skipped:]
    return [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `forward`, all as keywords."""
    if len(args) == 0:
        return kwargs
    return dict(zip(_parameters(type(module).forward, 1), args, strict=False)) | kwargs


def patches_of(module: nn.Module) -> tuple[Patch, ...]:
    return getattr(type(module), "_mmops_patches", ())


def own_class(module: nn.Module) -> Any:
    """The class that `module` was made with, beneath ours and those that torch has put over it."""
    cls: Any = type(module)
    if patches_of(module):
        return cls._mmops_own_class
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
    module.__class__ = _rebased(before, _subclass(own, old_patches), _subclass(own, patches))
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


@functools.cache  # with a class for each instance, torch.compile would compile each layer again
def _subclass(own: Any, patches: tuple[Patch, ...]) -> type[nn.Module]:
    if not patches:
        return own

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
    }
    if calls := {name: value for patch in patches for name, value in patch.calls.items()}:
        namespace["forward"] = _with_globals(own.forward, calls)
    for patch in patches:
        for name, function in patch.replaces.items():
            namespace[name] = _disguised(function, getattr(own, name))
        for name, function in patch.wraps.items():
            inner = namespace.get(name) or _looked_up(own, name)
            namespace[name] = _disguised(functools.partial(function, inner), getattr(own, name))
    return type(own.__name__, (own,), namespace)


def _with_globals(function: Any, names: dict[str, Any]) -> Method:
    """A copy of `function`, and of the decorators round it, in which some globals are others.

    It runs the installed release's own code, and other instances of the class are not affected.
    """
    scope, closure = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        copy = types.CellType(_with_globals(inner, names))
        closure = tuple(copy if cell.cell_contents is inner else cell for cell in closure)
    else:  # with a `__name__`, torch.compile would look the globals up in that module
        scope = {name: value for name, value in scope.items() if name != "__name__"} | names
    clone = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(clone, function)


def _looked_up(cls: type, name: str) -> Method:
    """A method that sees what is assigned to its class later, as Liger-Kernel does."""
    return lambda *args, **kwargs: getattr(cls, name)(*args, **kwargs)


def _disguised(function: Method, stock: Method) -> Method:
    """`function` with the name and signature of `stock`, which `generate` and `Trainer` inspect."""

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return method


def _new(own: Any, names: list[str]) -> nn.Module:
    """Pickles name this: a subclass of ours cannot be found by the name that it shares."""
    return object.__new__(_subclass(own, tuple(_BY_NAME[name] for name in names)))
