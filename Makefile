# Each target builds the environment it needs in $(VENV). Only Python 3.11+ has to be installed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks bench docs
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/.has-notebooks
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python notebooks/run.py $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.table $(ARGS)

docs: $(VENV)/.has-bench
	$(BIN)/python docs/make_reference.py
	$(BIN)/python -m benchmarks.report

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml .ci/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c .ci/constraints.txt -e ".[$*]"
	touch $@
