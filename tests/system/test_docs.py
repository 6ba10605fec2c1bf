"""The examples, and the Python blocks of the manual, run as written."""

import re
import runpy
import types
from pathlib import Path

import pytest
import torch

import torch_mmops

from helpers import OpNames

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


def test_the_example_of_adding_a_kind_of_module(tmp_path, monkeypatch):
    from torch_mmops.transformers import matching, patch

    class ScaledSilu(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(8))

        def forward(self, x):
            return x * torch.sigmoid(x) * self.weight

    (code,) = BLOCK.findall(re.sub(r"(?m)^   ", "", (ROOT / "CONTRIBUTING.md").read_text()))
    exec(code, vars(added := types.ModuleType("scaled_silu")))
    monkeypatch.setattr(matching, "RECOGNISERS", [*matching.RECOGNISERS, added])
    module, x = ScaledSilu(), torch.randn(3, 8)
    expected = module(x)
    assert patch(module) == [""]
    with OpNames() as seen:
        torch.testing.assert_close(module(x), expected)
    assert "mmops::gated_activation" in seen.names
    torch.testing.assert_close(module(x=x), expected)
    torch.testing.assert_close(module(x[:, :1]), ScaledSilu.forward(module, x[:, :1]))


def test_sparse_convolution_matches_conv3d(device, capsys):
    runpy.run_path(str(ROOT / "examples/sparse_conv.py"))["main"](device)
    assert "match conv3d" in capsys.readouterr().out


def test_the_reference_is_current_and_complete():
    page = (ROOT / "docs/api.md").read_text()
    assert page == runpy.run_path(str(ROOT / "tools/write_reference.py"))["page"](), "run `make docs`"
    public = [*torch_mmops.__all__, *torch_mmops.transformers.__all__]
    assert sorted(re.findall(r"^### (\w+)", page, re.MULTILINE)) == sorted(public)


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_pooling_and_pruning_match_plain_pytorch(device, capsys):
    runpy.run_path(str(ROOT / "examples/pool_and_prune.py"))["main"](device, images=5)
    assert "The results match" in capsys.readouterr().out
