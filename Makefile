# Each target installs into the active environment, or into .venv if there is none.
PREFIX := $(or $(VIRTUAL_ENV),$(CONDA_PREFIX),$(CURDIR)/.venv)
PYTHON := $(PREFIX)/bin/python
INSTALL := $(PYTHON) -m pip install
WORKERS := --numprocesses auto --maxprocesses 8 --dist worksteal
CSRC = $(shell find csrc -type f)
# The torch to install if the environment has none.
TORCH ?= torch>=2.11
# The test extra pins the oldest release of transformers that we support. This is the newest.
NEWEST := 5.27.1
NEWEST_DIR := $(PREFIX)/transformers-$(NEWEST)
# Asked only when a recipe uses it, by which time torch is installed.
HAS_GPU = $(shell $(PYTHON) -c 'import torch; print(int(torch.cuda.is_available()))')
export PATH := $(PREFIX)/bin:$(PATH)

.PHONY: demo test test-newest sanitize-cpu sanitize-cuda check-kernels check-packaging bench docs lint format test-build toolchain

# With no GPU to run them on, the demo compiles the CUDA kernels only if MMOPS_CUDA=1 asks for them.
demo: toolchain
	MMOPS_CUDA=$(or $(MMOPS_CUDA),$(HAS_GPU)) $(INSTALL) --quiet --no-build-isolation --editable '.[transformers]'
	$(PYTHON) -m torch_mmops

test: test-build
	$(PYTHON) -m pytest $(WORKERS) $(ARGS)

# The model tests again. Inductor and the downloaded weights are slow, and test nothing that differs by release.
test-newest: test-build $(NEWEST_DIR)
	PYTHONPATH=$(NEWEST_DIR) $(PYTHON) -m pytest $(WORKERS) tests/models \
		-k 'not inductor and not real_weights' $(ARGS)

sanitize-cpu: test-build
	tools/sanitize_cpu.sh $(WORKERS) $(ARGS)

sanitize-cuda: test-build
	$(PYTHON) tools/sanitize_cuda.py $(WORKERS) $(ARGS)

check-kernels:
	python3 tools/check_kernels.py $(ARGS)

check-packaging:
	tools/check_packaging.sh '$(TORCH)'

bench: toolchain
	$(INSTALL) --no-build-isolation --editable '.[bench]'
	$(PYTHON) -m benchmarks $(ARGS)

docs: test-build
	$(INSTALL) matplotlib
	$(PYTHON) tools/write_reference.py
	$(PYTHON) -m benchmarks.publish
	PYTHONPATH=tests $(PYTHON) -m every_type.survey

lint: toolchain
	$(INSTALL) --no-build-isolation --editable '.[lint,transformers]'
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(CSRC)

format:
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CSRC)

test-build: toolchain
	$(INSTALL) --no-build-isolation --editable '.[test]'

# It and its dependencies go in a folder of their own, so the environment keeps the oldest release.
$(NEWEST_DIR): | $(PYTHON)
	$(INSTALL) --quiet --no-warn-conflicts --target $@ transformers==$(NEWEST)

toolchain: $(PYTHON)
	$(INSTALL) --quiet '$(TORCH)' numpy ninja 'setuptools>=77'
	PYTHONPATH=tools $(PYTHON) -c 'from build_backend import for_cuda; print(*for_cuda())' | xargs -r $(INSTALL) --quiet
	@echo "Compiling what has changed. The first build takes a few minutes."

$(PYTHON):
	python3 -m venv $(PREFIX)
