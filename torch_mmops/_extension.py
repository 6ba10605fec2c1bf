"""Loads the compiled library, once it is known to be for this torch."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import torch

_HERE = Path(__file__).parent
_REBUILD = (
    "Rebuild it in this environment, from its source folder or git URL:\n"
    "    pip install --force-reinstall --no-deps --no-cache-dir ."
)


class Build(TypedDict):
    """What the library was compiled from and against. `cuda` is None in a build for the CPU alone."""

    torch: str
    cuda: str | None
    python: str
    source: str  # a digest


def _release(version: str | None, parts: int) -> list[str]:
    return (version or "").split(".")[:parts]


def _load() -> Build:
    try:
        build: Build = json.loads((_HERE / "_build.json").read_text())
    except FileNotFoundError:
        raise ImportError(f"torch_mmops in {_HERE} has not been compiled. {_REBUILD}") from None
    # A library for another minor release may load and then crash, so this cannot be left to the loader.
    same_torch = _release(build["torch"], 2) == _release(torch.__version__, 2)
    same_cuda = build["cuda"] is None or _release(build["cuda"], 1) == _release(torch.version.cuda, 1)
    if not (same_torch and same_cuda):
        raise ImportError(
            f"torch_mmops was compiled for torch {build['torch']}, but this is torch {torch.__version__}. "
            + _REBUILD
        )
    if build.keys() != Build.__annotations__.keys():
        raise ImportError(f"torch_mmops was compiled from another version of its source. {_REBUILD}")
    if build["python"] != sys.implementation.cache_tag:
        raise ImportError(f"torch_mmops was compiled for another release of Python. {_REBUILD}")
    torch.ops.load_library(str(_HERE / "_C.so"))
    return build


def _shorten_calls() -> None:
    """Each of `torch.ops.mmops` stays the object that tracers know, and gets a `__call__` in C++."""
    from torch_mmops._calls import make_caller

    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("mmops::"):
            op = getattr(torch.ops.mmops, name.removeprefix("mmops::"))
            cls = type(op)
            namespace = {
                "__call__": staticmethod(make_caller(name, partial(cls.__call__, op))),
                "__module__": cls.__module__,
            }
            op.__class__ = type(cls.__name__, (cls,), namespace)


def _tag_compile_caches(source: str) -> None:
    """torch.compile's caches outlive an upgrade, and their keys know our ops only by name.

    An entry holds their derivatives, decompositions and strides as the build that traced them had them.
    See https://github.com/pytorch/pytorch/issues/144344.
    """
    config: Any = torch.compiler.config
    config.cache_key_tag = f"{config.cache_key_tag}+mmops.{source}"
    # In torch 2.13 a setting holds only in the thread that made it. The others fall back on this.
    config._config["cache_key_tag"].env_value_default = config.cache_key_tag


BUILD = _load()
_shorten_calls()
_tag_compile_caches(BUILD["source"])
