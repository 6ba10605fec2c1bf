import contextlib
import gc
import os
import sys

# Idle threads of parallel workers would spin on one another's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Inductor's own CPU code need not be fast here, and its vector headers are slow to compile.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_mmops
from torch_mmops._extension import BUILD

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

needs_cuda = pytest.mark.skipif(
    not (torch.cuda.is_available() and BUILD["cuda"]),
    reason="no CUDA device" if BUILD["cuda"] else "torch_mmops was built without CUDA",
)
CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, needs_cuda])


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests marked large")


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not item.config.getoption("--large"):
        pytest.skip("needs much memory: pass --large")
    # Two exercise the kernels' threading. A tiny model would spend a fifth of its time waking the second.
    torch.set_num_threads(1 if item.path.parent.name == "models" else 2)


def pytest_configure():
    torch.backends.cudnn.allow_tf32 = False  # or a stock model's convolution would be a poor oracle


def pytest_collection_finish():
    """Spares the garbage collector its many walks over all of torch and transformers."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[CUDA])
def cuda(request):
    return request.param


@pytest.fixture(autouse=True)
def isolated():
    """Each test is seeded, compiles afresh and must leave no fault behind."""
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    if state := sys.modules.get("accelerate.state"):  # a trainer fixes its precision for the whole process
        state.AcceleratorState._reset_state(reset_partial_state=True)
    torch_mmops.check_errors()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def graphs(device, monkeypatch):
    """A device on which graphs replay. The CPU has a stand-in for them."""
    import graph_stand_in  # it imports transformers

    with graph_stand_in.installed(monkeypatch) if device == "cpu" else contextlib.nullcontext():
        yield device


@pytest.fixture
def model_for_fla(cuda):
    import patterned_models  # it imports transformers

    return patterned_models.model_for_fla(cuda)
