"""Loads the compiled library, once it is known to be for this torch."""

import json
from pathlib import Path
from typing import TypedDict

import torch

_HERE = Path(__file__).parent
_REBUILD = (
    "Rebuild it in this environment, from its source folder or git URL:\n"
    "    pip install --force-reinstall --no-deps --no-cache-dir ."
)


class Build(TypedDict):
    """What the library was compiled against. `cuda` is None in a build for the CPU alone."""

    torch: str
    cuda: str | None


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
    torch.ops.load_library(str(_HERE / "_C.so"))
    return build


BUILD = _load()
