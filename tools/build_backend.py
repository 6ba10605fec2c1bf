"""setuptools, compiling against the torch of the environment that is being installed into.

pip builds in an isolated environment, where a `torch` requirement would fetch the newest release. A library
built for that one fails to load under the user's, or loads and crashes.
"""

import importlib.machinery
import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

import setuptools
from setuptools.build_meta import *  # noqa: F403


def _borrow_torch() -> bool:
    """Puts the target environment's packages after the build's own, and says whether torch is among them."""
    if importlib.util.find_spec("torch"):
        return True
    # The isolation is done with environment variables, which -E makes the same interpreter ignore.
    script = "import sys; print(*sys.path[1:], sep='\\n')"
    paths = subprocess.check_output([sys.executable, "-E", "-c", script], text=True).splitlines()
    if not importlib.machinery.PathFinder.find_spec("torch", paths):
        return False
    sys.path.extend(paths)
    return True


def _is_isolated_by_uv() -> bool:
    """uv builds in a virtual environment of its own, from which the target cannot be seen."""
    prefix, settings = Path(sys.prefix), Path(sys.prefix, "pyvenv.cfg")
    is_uvs = settings.exists() and any(line.startswith("uv =") for line in settings.read_text().splitlines())
    return is_uvs and Path(setuptools.__file__).is_relative_to(prefix)


def for_cuda() -> list[str]:
    """The headers of cuDNN's frontend, unless torch has no CUDA or this Python has no wheel of them."""
    has_cuda = _MISSING or importlib.import_module("torch").version.cuda
    return ["nvidia-cudnn-frontend==1.18.0"] if has_cuda and sys.version_info < (3, 15) else []


def get_requires_for_build_sdist(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _MISSING


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    if _MISSING and _is_isolated_by_uv():
        raise SystemExit(
            "torch_mmops must be compiled against the torch that it will run with, which uv hides from a "
            "build. Use:\n"
            "    uv pip install torch numpy ninja 'setuptools>=77'\n"
            "    uv pip install --no-build-isolation ."
        )
    return _MISSING + for_cuda()


get_requires_for_build_editable = get_requires_for_build_wheel
_MISSING = [] if _borrow_torch() else ["torch>=2.11", "numpy"]
