"""The examples, and the Python blocks of the manual, run as written."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, device, tmp_path):
    """A page's blocks share their names, and state their results as assertions."""
    script = tmp_path / "page.py"  # TorchScript reads a function's source from its file
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    if "torch.jit" in script.read_text() and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with torch.device(device):
        runpy.run_path(str(script))


def test_sparse_convolution_matches_conv3d(device, capsys):
    runpy.run_path(str(ROOT / "examples/sparse_conv.py"))["main"](device)
    assert "match conv3d" in capsys.readouterr().out
