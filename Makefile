# `make TORCH=torch==2.11.0 VENV=.venv-2.11 test` tries another release of torch.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks package bench

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[test]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/python -m torchkreg.demo

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

notebooks: $(VENV)/installed
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute notebooks/*.ipynb

package: $(VENV)/installed
	.ci/package $(abspath $(BIN))/python '$(TORCH)'

bench: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks $(TOPICS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
