# Each target builds the environment it needs in $(VENV). Only Python 3.11+ has to be installed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# WITH=cuda adds JAX's GPU build to the environment.
ALSO := $(WITH:%=$(VENV)/.has-%)
# XLA's GPU compiler goes into an environment of its own, with this version of JAX.
H100_JAX ?= 0.11.2
H100 := $(VENV)-h100

.PHONY: demo test test-h100 lint notebooks bench bench-gpu estimate report docs
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.has-test $(ALSO)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-h100: $(H100)/.jax-$(H100_JAX)
	$(H100)/bin/python -m pytest -q tests/on_h100_compiler.py $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/.has-notebooks
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python notebooks/run.py $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.table $(ARGS)

bench-gpu: $(VENV)/.has-bench $(ALSO)
	$(BIN)/python -m benchmarks.gpu.measure $(ARGS)

estimate: $(H100)/.jax-$(H100_JAX)
	$(H100)/bin/python -m benchmarks.gpu.estimate $(ARGS)

report: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.report

docs: $(VENV)/.has-docs
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(H100)/.jax-$(H100_JAX): pyproject.toml
	$(PYTHON) -m venv $(H100)
	rm -f $(H100)/.jax-*
	$(H100)/bin/python -m pip install -q -e ".[estimate]" $(foreach name,jax jax-cuda13-pjrt jax-cuda13-plugin,$(name)==$(H100_JAX))
	touch $@

$(VENV)/.has-%: pyproject.toml .ci/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c .ci/constraints.txt -e ".[$*]"
	touch $@
