"""A demo and a self-check: `python -m torch_mmops` runs the ops and the patch beside what they replace.

It uses the best device there is, downloads nothing, and fails if any result differs.
"""

import importlib.util
import platform
from importlib import metadata

import torch
from torch.torch_version import TorchVersion

from torch_mmops._demo import ops
from torch_mmops._extension import BUILD

OLDEST_TRANSFORMERS = "5.17"


def describe_install(device: str) -> None:
    built_for = f"CUDA {BUILD['cuda']}" if BUILD["cuda"] else "the CPU alone"
    version = next((found.version for found in metadata.distributions(name="torch_mmops")), "(not installed)")
    print(f"torch_mmops {version}, built with torch {BUILD['torch']} for {built_for}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, on", end=" ")
    threads = torch.get_num_threads()
    cpu = f"the CPU with {threads} thread{'s' * (threads > 1)}"
    print(torch.cuda.get_device_name() if device == "cuda" else cpu)


def has_transformers() -> bool:
    if importlib.util.find_spec("transformers") is None:
        return False
    return TorchVersion(metadata.version("transformers")) >= OLDEST_TRANSFORMERS


def main() -> None:
    device = "cuda" if torch.cuda.is_available() and BUILD["cuda"] else "cpu"
    describe_install(device)
    torch.manual_seed(0)
    ops.show(device)
    if has_transformers():
        from torch_mmops._demo import model

        model.show(device)
    else:
        print("\nTo see a model's training step too, stock and patched, run this again after:")
        print(f"    pip install 'transformers>={OLDEST_TRANSFORMERS}'")
    print("\nEach result was checked before it was timed, and the results match.")


if __name__ == "__main__":
    main()
