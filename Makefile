# Each target installs into the active environment, or into .venv if there is none.
PREFIX := $(or $(VIRTUAL_ENV),$(CONDA_PREFIX),$(CURDIR)/.venv)
PYTHON := $(PREFIX)/bin/python
INSTALL := $(PYTHON) -m pip install
CSRC = $(shell find csrc -type f)
# The torch to install if the environment has none.
TORCH ?= torch>=2.11
export PATH := $(PREFIX)/bin:$(PATH)

.PHONY: demo test bench lint format toolchain

demo: toolchain
	$(INSTALL) --no-build-isolation --editable .
	$(PYTHON) -m torch_mmops

test: toolchain
	$(INSTALL) --no-build-isolation --editable '.[test]'
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 8 $(ARGS)

bench: toolchain
	$(INSTALL) --no-build-isolation --editable '.[transformers]'
	$(PYTHON) -m benchmarks $(ARGS)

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

toolchain: $(PYTHON)
	$(INSTALL) --quiet '$(TORCH)' numpy ninja 'setuptools>=77'
	@echo "Compiling what has changed. The first build takes a few minutes."

$(PYTHON):
	python3 -m venv $(PREFIX)
