PYTHON ?= python3
VENV ?= .venv
# Any torch from 2.11 to 2.14 works: make test TORCH=torch==2.11.0 VENV=.venv-2.11
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin

.PHONY: install demo test test-slow lint gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/autokernel optimize tasks/models/gpt2.py --minutes 8

test: install
	$(BIN)/python -m pytest

test-slow: install
	$(BIN)/python -m pytest -m slow $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so that it runs on a GPU machine with no network: in $(VENV) if there is one, else in $(PYTHON).
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check
