"""What setup.py, the build backend and the Makefile do in environments unlike this one."""

import importlib.metadata
import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import setuptools
import torch
from torch.torch_version import TorchVersion
from torch.utils import cpp_extension

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_setup(tmp_path, monkeypatch):
    """Runs setup.py on a source tree of empty files, and returns the setup's names."""
    (tmp_path / "csrc/ops/core").mkdir(parents=True)
    for name in "empty.cpp", "precompiled.h":
        (tmp_path / "csrc/ops/core" / name).touch()
    (tmp_path / "csrc/python").mkdir()
    (tmp_path / "csrc/python/empty.cpp").touch()
    shutil.copy(ROOT / "setup.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", cpp_extension.CUDA_HOME)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.delenv("MMOPS_CUDA", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["setup.py", "--quiet", *arguments])
        return runpy.run_path("setup.py")

    return run


def fake_toolkit(folder, release, torchs, monkeypatch):
    for name in "include/cuda_runtime.h", "bin/nvcc":
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.1")
        (folder / name).chmod(0o755)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(folder))
    monkeypatch.setattr(torch.version, "cuda", torchs)


def test_without_ninja_a_library_for_another_torch_is_not_kept(run_setup, monkeypatch):
    monkeypatch.setenv("MMOPS_CUDA", "0")
    monkeypatch.setattr(cpp_extension, "is_ninja_available", lambda: False)
    library = Path("out/torch_mmops/_C.so")
    run_setup("build_ext", "--build-lib", "out")
    library.write_text("left from another torch")
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.99.0"))
    run_setup("build_ext", "--build-lib", "out")
    assert json.loads(library.with_name("_build.json").read_text())["torch"] == "2.99.0"
    assert library.read_bytes().startswith(b"\x7fELF")


def test_the_digest_follows_the_source_alone(run_setup, tmp_path, monkeypatch):
    digest = run_setup("--name")["source_digest"]
    Path("torch_mmops").mkdir()
    seen = [digest()]
    for name in "csrc/ops/core/empty.cpp", "csrc/ops/core/precompiled.h", "torch_mmops/rules.py":
        Path(name).write_text("changed")
        seen.append(digest())
    assert len(set(seen)) == len(seen)
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path / "elsewhere"))
    Path("torch_mmops/_build.json").write_text("{}")
    assert digest() == seen[-1]


@pytest.mark.parametrize(("release", "torchs"), [("12.8", "13.0"), ("13.0", "12.6"), ("12.0", "12.6")])
def test_a_toolkit_of_the_wrong_version_is_explained(run_setup, release, torchs, tmp_path, monkeypatch):
    fake_toolkit(tmp_path / "cuda", release, torchs, monkeypatch)
    with pytest.raises(
        SystemExit, match=rf"(?s)of CUDA {release}, but torch .* uses CUDA {torchs}.*MMOPS_CUDA=0"
    ):
        run_setup("--name")
    monkeypatch.setenv("MMOPS_CUDA", "0")
    assert run_setup("--name")["TOOLKIT"] is None


def test_rocm_and_macos_are_told(run_setup, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "7.5" in run_setup("--name")["DEFAULT_ARCHITECTURES"]
    assert "no ROCm kernels, so it is built for the CPU alone" in capsys.readouterr().err
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SystemExit, match="Linux only"):
        run_setup("--name")


@pytest.mark.parametrize("isolated_by_uv", [False, True])
def test_uv_is_told_not_to_hide_torch(isolated_by_uv, tmp_path, monkeypatch):
    (tmp_path / "pyvenv.cfg").write_text("home = /usr/bin\nuv = 0.9.0\n")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr("subprocess.check_output", lambda *args, **options: "")
    if isolated_by_uv:  # pip's isolation keeps setuptools outside the environment, even in one that uv made
        monkeypatch.setattr(setuptools, "__file__", str(tmp_path / "lib/setuptools/__init__.py"))
    requires = runpy.run_path(str(ROOT / "tools/build_backend.py"))["get_requires_for_build_wheel"]
    if isolated_by_uv:
        with pytest.raises(SystemExit, match=r"uv pip install --no-build-isolation \."):
            requires()
    else:
        assert requires()[:2] == ["torch>=2.11", "numpy"]


@pytest.mark.parametrize("frontend", ["required", "another", None])
def test_cudnn_is_built_in_with_the_frontend_that_the_build_requires(
    frontend, run_setup, tmp_path, monkeypatch, capsys
):
    fake_toolkit(tmp_path / "toolkit", "13.0", "13.0", monkeypatch)
    monkeypatch.setattr(sys, "version_info", min(sys.version_info, (3, 14)))
    (required,) = runpy.run_path(str(ROOT / "tools/build_backend.py"))["for_cuda"]()
    versions = {
        "nvidia-cudnn-cu13": "9.19",
        "nvidia-cudnn-frontend": required.split("==")[1] if frontend == "required" else "1.35",
    }

    def distribution(name):
        if frontend is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return types.SimpleNamespace(version=versions[name], locate_file=tmp_path.joinpath)

    options = run_setup("--name")["cudnn_options"]
    monkeypatch.setattr(importlib.metadata, "distribution", distribution)
    capsys.readouterr()
    assert ("-DMMOPS_WITH_CUDNN" in options()[0]) == (frontend == "required")
    assert (required in capsys.readouterr().err) == (frontend != "required")
    assert all(required in (ROOT / path).read_text() for path in (".ci/run", "docs/building.md"))


@pytest.mark.parametrize(
    ("has_gpu", "asked", "demo_builds"),
    [(False, "", "0"), (True, "", "1"), (False, "1", "1"), (True, "0", "0")],
)
def test_the_demo_alone_leaves_out_cuda_where_there_is_no_gpu(has_gpu, asked, demo_builds, tmp_path):
    """A stand-in for Python prints the setting that each build is given."""
    python = tmp_path / "bin/python"
    python.parent.mkdir()
    python.write_text(
        f'#!/bin/sh\ncase "$*" in *is_available*) echo {int(has_gpu)};; *--editable*) echo "[$MMOPS_CUDA]";; esac'
    )
    python.chmod(0o755)
    env = {"PATH": os.environ["PATH"], "VIRTUAL_ENV": str(tmp_path)} | (
        {"MMOPS_CUDA": asked} if asked else {}
    )
    printed = subprocess.check_output(["make", "--silent", "demo", "test"], cwd=ROOT, env=env, text=True)
    assert [line for line in printed.splitlines() if line.startswith("[")] == [
        f"[{demo_builds}]",
        f"[{asked}]",
    ]
