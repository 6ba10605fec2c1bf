from collections.abc import Callable
from typing import Any

def make_caller(name: str, general: Callable[..., Any], /) -> Callable[..., Any]: ...
