"""Changing one module instance, in a way that can be copied, pickled, wrapped and undone.

Other tools wrap a module by assigning `module.forward`. We change the instance's class to a subclass instead,
as `parametrize` and FSDP2 do. So their wrappers stay on top whichever came first, a method binds to whichever
copy of the module is called, and the module holds no reference to itself.
"""

import functools
import warnings
from collections.abc import Iterable
from typing import Any, SupportsIndex

import transformers
from torch import nn

from torch_mmops.transformers import source, wrappers
from torch_mmops.transformers.patches import Method, Patch
from torch_mmops.transformers.source import Link, hold

_SUBCLASSES: dict[Any, Any] = {}


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `forward`, all as keywords."""
    if len(args) == 0:
        return kwargs
    return dict(zip(type(module)._mmops_parameters, args, strict=False)) | kwargs


def patches_of(module: nn.Module) -> tuple[Patch, ...]:
    return getattr(type(module), "_mmops_patches", ())


def is_current(module: nn.Module) -> bool:
    """False once another tool has changed the code that its patches stand in for, which then runs."""
    helpers = getattr(type(module), "_mmops_helpers", ())
    return hold(getattr(type(module), "_mmops_assumptions", ())) and _inherits(module, helpers)


def _inherits(module: nn.Module, helpers: Iterable[Link]) -> bool:
    """Whether neither the instance, nor a subclass that was put over ours, overrides these methods."""
    for _, name, method in helpers:
        if name in module.__dict__ or getattr(type(module), name) is not method:
            return False
    return True


def is_in_force(module: Any, recipe: Method) -> bool:
    """Whether a call of `module` runs a patch of that recipe."""
    if not (recipe in getattr(type(module), "_mmops_recipes", ()) and is_current(module)):
        return False
    return "forward" not in vars(module) or wrappers.replacement(module, "forward") is None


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
            vars(module).pop(name, None)
    for patch in set(patches) - set(old_patches):
        vars(module).update({name: make(module) for name, make in patch.attributes.items()})
    module.__class__ = _rebased(before, getattr(before, "_mmops_subclass", own), subclass(own, patches))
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


def subclass(own: Any, patches: tuple[Patch, ...]) -> type[nn.Module]:
    """Instances share it. With a class for each, torch.compile would compile each layer again."""
    if not patches:
        return own
    if (own, patches) not in _SUBCLASSES or not hold(_SUBCLASSES[own, patches]._mmops_assumptions):
        _SUBCLASSES[own, patches] = _derive(own, patches)
    return _SUBCLASSES[own, patches]


def assumptions(own: Any, patch: Patch) -> tuple[Link, ...]:
    """It raises if the class cannot take the patch."""
    return subclass(own, (patch,))._mmops_assumptions  # type: ignore[attr-defined]


def _methods(own: Any, patches: tuple[Patch, ...]) -> tuple[dict[str, Method], tuple[Link, ...]]:
    """Also returns what they assume. Of the patches that wrap one method, the later is the outer."""
    calls = {name: make for patch in patches for name, make in patch.calls.items()}
    edits = {name: edit for patch in patches for name, edit in patch.edits.items()}
    links = [link for patch in patches for name in patch.knows for link in source.reach(own, name).links]
    methods: dict[str, Method] = {}
    for name in {*edits, "forward"} if calls else edits:
        links.append((own, name, getattr(own, name)))
        methods[name] = source.rebuilt(getattr(own, name), calls, edits.get(name), links)
    for patch in patches:
        for name, function in patch.wraps.items():
            methods[name] = functools.partial(function, methods.get(name) or _looked_up(own, name))
    return methods, tuple({(holder, name): (holder, name, value) for holder, name, value in links}.values())


def _derive(own: Any, patches: tuple[Patch, ...]) -> type[nn.Module]:
    methods, links = _methods(own, patches)
    helpers = tuple(link for link in links if link[0] is own and link[1] not in ("forward", *methods))

    @functools.wraps(own.__init__)
    def construct(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.__class__ = own  # `type(module)(config)` makes a stock module
        own.__init__(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
        if type(self) is not cls:  # a subclass over ours, which the copy must keep
            return own.__reduce_ex__(self, protocol)
        kept = patches if hold(links) else ()
        return (_new, (own, kept, transformers.__version__), *own.__reduce_ex__(self, 2)[2:])

    # Wrap policies, `_no_split_modules`, `save_pretrained` and output capturing go by the class's names.
    namespace: dict[str, Any] = {
        name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")
    }
    namespace |= {
        "__init__": construct,
        "__reduce_ex__": reduce,
        "_mmops_patches": patches,
        "_mmops_recipes": tuple(patch.made_by[0] for patch in patches),
        "_mmops_own_class": own,
        "_mmops_parameters": source.method_parameters(own),
        "_mmops_assumptions": links,
        "_mmops_helpers": helpers,
    }
    namespace |= {name: _guarded(function, own, name, links, helpers) for name, function in methods.items()}
    cls: Any = type(own.__name__, (own,), namespace)
    cls._mmops_subclass = cls
    return cls


def _looked_up(cls: type, name: str) -> Method:
    """A method that sees what is assigned to its class later, as Liger-Kernel does."""
    return lambda *args, **kwargs: getattr(cls, name)(*args, **kwargs)


def _guarded(
    function: Method, own: type, name: str, links: Iterable[Link], helpers: Iterable[Link]
) -> Method:
    """`function` while the links hold. It has stock's signature, which `generate` inspects."""

    @functools.wraps(getattr(own, name))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        holds = hold(links) and (not helpers or _inherits(self, helpers))
        return (function if holds else getattr(own, name))(self, *args, **kwargs)

    return method


def _new(own: Any, patches: tuple[Patch, ...], release: str) -> nn.Module:
    """Pickles name this: a subclass of ours cannot be found by the name that it shares."""
    if release != transformers.__version__:
        warnings.warn(f"a model was patched under transformers {release}: patch it again", stacklevel=1)
        patches = ()
    return object.__new__(subclass(own, patches))
