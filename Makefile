PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Two test processes share the cores, so idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2

.PHONY: build demo test test-full gpu-check compat torchtext-parity lint format benchmark sweep

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' 'setuptools>=77' ninja
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[test,lint,demo]'
	touch $@

build: $(VENV)/.installed
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/python -m benchmarks.demo runs/demo

test: build
	$(PYTEST)

test-full: build
	$(PYTEST) -m ''

# Installs nothing: it uses the Python and torch that the machine already has.
gpu-check:
	$(PYTHON) -m tests.gpu_check

compat: build
	$(BIN)/python -m tests.compat

# torchtext 0.18 runs only beside torch 2.3, so it gets an environment of its own.
TORCHTEXT_VENV ?= build/torchtext
torchtext-parity: build
	test -x $(TORCHTEXT_VENV)/bin/python || $(PYTHON) -m venv $(TORCHTEXT_VENV)
	$(TORCHTEXT_VENV)/bin/python -m pip install --quiet torch==2.3.0 torchtext==0.18.0 'numpy<2'
	$(BIN)/python -m tests.torchtext_parity $(TORCHTEXT_VENV)/bin/python

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)

benchmark: build
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[benchmark]'
	$(BIN)/python -m benchmarks --chart docs/speed.svg

sweep: build
	$(BIN)/python -m benchmarks.sweep
