"""The patch's folders import one way, and no two patches, or C++ types, claim one thing."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest
from torch import nn

import torch_mmops.transformers
from torch_mmops.transformers.core.patch import Patch
from torch_mmops.transformers.core.subclasses import set_patches

ROOT = Path(torch_mmops.transformers.__file__).parent
# Each may import those before it. The files at the top may import any.
FOLDERS = "core", "proof", "layers", "sequences", "multimodal", "moe", "heads", "replay", "generation"


def imported_by(path):
    """The folders, or files at the top, that a file imports. "" is the package itself."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{name}" for name in names]
        ours = (name for name in names if name.startswith(torch_mmops.transformers.__name__))
        yield from ([*name.split("."), ""][2] for name in ours)


def test_imports_point_one_way():
    assert {path.parent.name for path in ROOT.glob("*/*.py")} == set(FOLDERS)
    for place, folder in enumerate(FOLDERS):
        imports = {(path.name, name) for path in (ROOT / folder).glob("*.py") for name in imported_by(path)}
        assert imports and not {each for each in imports if each[1] not in FOLDERS[: place + 1]}, folder


def test_no_two_headers_define_one_type():
    """The linker would silently merge the members of the two."""
    types = Counter()
    for path in (Path(__file__).parents[2] / "csrc/common").rglob("*.h"):
        text = re.sub(r"(?ms)^namespace (cpu|cuda) \{$.*?^\}(  // namespace \1)?$", "", path.read_text())
        types.update(set(re.findall(r"(?m)^(?:struct|class|enum class) (\w+)[^;\n]*\{", text)))
    assert types and [name for name, count in types.items() if count > 1] == []


def helper(x):
    return x


class Calling(nn.Module):
    def forward(self, x):
        return helper(x)


@pytest.mark.parametrize(
    ("field", "name", "change"),
    [("calls", "helper", lambda stock: stock), ("edits", "forward", lambda tree: {})],
)
def test_two_patches_that_claim_one_thing_raise(field, name, change):
    module, patches = Calling(), tuple(Patch(kind, **{field: {name: change}}) for kind in ("norm", "mlp"))
    with pytest.raises(RuntimeError, match=f"the patches norm and mlp both claim {name} of Calling"):
        set_patches(module, patches)
    assert type(module) is Calling
    set_patches(module, patches[:1])
    assert module(3) == 3
