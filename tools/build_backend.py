"""setuptools, compiling against the torch of the environment that is being installed into.

pip builds in an isolated environment, where a `torch` requirement would fetch the newest release. A library
built for that one fails to load under the user's, or loads and crashes.
"""

import importlib.machinery
import importlib.util
import subprocess
import sys
from typing import Any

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


_MISSING = [] if _borrow_torch() else ["torch>=2.11", "numpy"]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _MISSING


get_requires_for_build_editable = get_requires_for_build_sdist = get_requires_for_build_wheel
