PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Idle BLAS threads would otherwise spin on the cores that the other test processes need.
PYTEST := OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-all lint bench

demo: $(VENV)/.base
	$(BIN)/gpupca demo

test: $(VENV)/.test
	$(PYTEST) --quick

test-all: $(VENV)/.test
	$(PYTEST)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/pytest -q bench --benchmark-quiet $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@
