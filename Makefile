# Each target installs into the active environment, or into .venv if there is none.
ENV ?= $(or $(VIRTUAL_ENV),$(CONDA_PREFIX),$(CURDIR)/.venv)
PYTHON := $(ENV)/bin/python
# The torch to install if the environment has none.
TORCH ?= torch>=2.11
export PATH := $(ENV)/bin:$(PATH)

SOURCES := $(shell find csrc -type f)

.PHONY: demo test lint format bench install

demo: install
	$(PYTHON) -m torch_mmops

test: install
	$(PYTHON) -m pip install --quiet $(call extra,test)
	$(PYTHON) -m pytest -n auto --maxprocesses 8 $(ARGS)

bench: install
	$(PYTHON) -m pip install --quiet $(call extra,test)
	$(PYTHON) -m benchmarks $(ARGS)

# Without build isolation the object files are kept, so only the first install compiles everything.
install: $(PYTHON)
	$(PYTHON) -m pip install --quiet '$(TORCH)' numpy ninja 'setuptools>=77'
	$(PYTHON) -m pip install --no-build-isolation --editable .

$(PYTHON):
	python3 -m venv $(ENV)
